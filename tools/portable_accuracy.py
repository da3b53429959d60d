"""Measure the portable backend against mpmath, under each library that it runs on.

    python tools/portable_accuracy.py numpy torch jax jax.nn
    python tools/portable_accuracy.py tensorflow

JAX is measured under `jit` and TensorFlow under `tf.function`, both through their own reverse mode.
"""

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cases import CASES, Case
from support.portable import eagerly, scalar_function, worst_errors

from nonlin._frontends.numpy_library import NUMPY

Compute = Callable[[Any], list[Any]]
ORDERS = 3
JAX_NN = {"logsigmoid": "log_sigmoid", "softsign": "soft_sign"}


def under_torch(case: Case) -> Compute:
    library = importlib.import_module("nonlin._frontends.torch.portable").CPU_LIBRARY
    return eagerly(case, library, importlib.import_module("torch").from_numpy, ORDERS)


def under_jax(f: Callable[[Any], Any]) -> Compute:
    jax = importlib.import_module("jax")

    def derivative(g: Callable[[Any], Any]) -> Any:
        return jax.grad(lambda x: g(x).sum())

    def compute(x: Any) -> list[Any]:
        with jax.enable_x64(x.dtype == np.float64):
            return [np.asarray(jax.jit(each)(x)) for each in (f, derivative(f), derivative(derivative(f)))]

    return compute


def under_jax_nn(case: Case) -> Compute | None:
    f = getattr(importlib.import_module("jax.nn"), JAX_NN.get(case.name, case.name), None)
    if f is None or case.name == "glu" or case.kinks not in ((), (0,)) or "relu" in case.name:
        return None
    return under_jax((lambda x: f(x, approximate=bool(case.parameters))) if case.name == "gelu" else f)


def under_tensorflow(case: Case) -> Compute:
    tf = importlib.import_module("tensorflow")

    def orders(x: Any) -> list[Any]:
        found = [scalar_function(case, tf)(x)]
        while len(found) < ORDERS:
            found += tf.gradients(found[-1], x, unconnected_gradients="zero")
        return found

    return lambda x: [each.numpy() for each in tf.function(orders, autograph=False)(tf.constant(x))]


LIBRARIES: dict[str, Callable[[Case], Compute | None]] = {
    "numpy": lambda case: eagerly(case, NUMPY, np.asarray, ORDERS),
    "torch": under_torch,
    "jax": lambda case: under_jax(scalar_function(case, importlib.import_module("jax.numpy"))),
    "jax.nn": under_jax_nn,
    "tensorflow": under_tensorflow,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--points", type=int, default=4400, help="for each function")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--where", action="store_true", help="print the input that attains each error")
    options = parser.parse_args()

    print("| Worst error in ULP: value, first, second derivative |", " | ".join(options.libraries), "|")
    print("|---" * (len(options.libraries) + 1) + "|")
    overall = {name: np.zeros(ORDERS) for name in options.libraries}
    for case in CASES:
        if options.only is None or case.name in options.only:
            cells = dict.fromkeys(options.libraries, "")
            for name in cells:
                if compute := LIBRARIES[name](case):
                    worst = worst_errors(case, np.dtype(options.dtype), options.points // 11, ORDERS, compute)
                    overall[name] = np.maximum(overall[name], [error for error, _ in worst])
                    cells[name] = ", ".join(f"{e:.3g} at {x:.6g}" if options.where else f"{e:.3g}" for e, x in worst)
            print(f"| {case} |", " | ".join(cells.values()), "|", flush=True)
    print("| worst |", " | ".join(", ".join(f"{error:.3g}" for error in each) for each in overall.values()), "|")


if __name__ == "__main__":
    main()
