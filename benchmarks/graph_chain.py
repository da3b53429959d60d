"""Time chains in nonlin.graph beside NumPy and numexpr. The exit status is 1 if one is under 2× numexpr."""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numexpr
import numpy as np

import nonlin
from nonlin import graph
from nonlin import math as m

# Each as numexpr's text, and as a function of a namespace that is NumPy or nonlin.math. Numbers are passed to numexpr
# by name, since it would take a literal for a float64 and widen the whole chain.
NUMBERS = {"slope": 0.2, "half": 0.5, "one": 1.0}
CHAINS: dict[str, Callable[..., Any]] = {
    "tanh(a * x + b) * x + log1p(exp(-abs(x)))": lambda n, x, a, b: n.tanh(a * x + b) * x + n.log1p(n.exp(-abs(x))),
    "x / (one + exp(-x)) * a + b": lambda n, x, a, b: x / (1 + n.exp(-x)) * a + b,
    "where(x > 0, x, slope * x) * a + half * b": lambda n, x, a, b: n.where(x > 0, x, 0.2 * x) * a + 0.5 * b,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1 << 20)
    parser.add_argument("--threads", type=int, default=nonlin.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    nonlin.set_num_threads(options.threads)
    numexpr.set_num_threads(options.threads)

    print(f"{options.size} elements, {options.threads} thread(s), numexpr {numexpr.__version__}\n")
    print("| Chain | dtype | nonlin, ms | × NumPy | × numexpr |\n|---|---|---|---|---|")
    slowest = float("inf")
    for text, chain in CHAINS.items():
        executor = graph.Executor(chain(m, *map(graph.placeholder, "xab")))
        for dtype in (np.float32, np.float64):
            feed = {
                name: np.random.default_rng(k).normal(size=options.size).astype(dtype) for k, name in enumerate("xab")
            }
            names = feed | {name: dtype(value) for name, value in NUMBERS.items()}
            calls = [partial(executor.run, feed), partial(chain, np, **feed), partial(numexpr.evaluate, text, names)]
            for call in calls[1:]:
                np.testing.assert_allclose(calls[0](), call(), rtol=1e-4, atol=1e-5, strict=True)
            times = [[min(timeit.repeat(call, number=1, repeat=3)) for call in calls] for _ in range(options.rounds)]
            ours, plain, peer = map(statistics.median, zip(*times, strict=True))
            print(f"| `{text}` | {dtype.__name__} | {1e3 * ours:.2f} | {plain / ours:.1f} | {peer / ours:.1f} |")
            slowest = min(slowest, peer / ours)
    return slowest < 2


if __name__ == "__main__":
    sys.exit(main())
