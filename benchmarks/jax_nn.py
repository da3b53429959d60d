"""Time nonlin beside jax.nn under `jax.jit`, forward and forward with backward. A ratio above 1 favours nonlin.

python benchmarks/jax_nn.py [--size 1048576] [--dtype float32]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import nonlin

Function = Callable[[Any], Any]

RENAMED = {
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
    "hardtanh": "hard_tanh",
    "logsigmoid": "log_sigmoid",
    "softsign": "soft_sign",
}


def pairs(precision: str) -> dict[str, tuple[Function, Function]]:
    """Every function that both libraries have."""
    peers = {name: getattr(jax.nn, RENAMED.get(name, name), None) for name in nonlin.catalog()}
    found: dict[str, tuple[Function, Function]] = {k: (nonlin.catalog()[k], v) for k, v in peers.items() if v}
    found["gelu"] = nonlin.gelu, partial(jax.nn.gelu, approximate=False)
    found["gelu, tanh"] = partial(nonlin.gelu, approximate="tanh"), partial(jax.nn.gelu, approximate=True)
    return {name: (partial(ours, precision=precision), peer) for name, (ours, peer) in sorted(found.items())}


def with_backward(f: Function) -> Callable[[Any, Any], Any]:
    def step(x: Any, g: Any) -> Any:
        y, pull_back = jax.vjp(f, x)
        return y, pull_back(g)

    return step


def seconds(functions: Sequence[Callable[..., Any]], args: Sequence[Any], rounds: int) -> list[float]:
    """The best time of each. They take turns, so that a change in the machine's load reaches both."""
    compiled = [jax.jit(f) for f in functions]
    times: list[list[float]] = [[] for _ in compiled]
    for _ in range(rounds):
        for f, own in zip(compiled, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(f(*args))
            own.append(time.perf_counter() - start)
    return [min(own) for own in times]


def ratios(pair: tuple[Function, Function], x: Any, rounds: int) -> list[float]:
    both = seconds([*map(with_backward, pair)], [x, jnp.cos(pair[0](x))], rounds)
    return [theirs / ours for ours, theirs in (seconds(pair, [x], rounds), both)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1 << 20)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "float64")

    x = 3 * jax.random.normal(jax.random.key(0), (max(options.size // 1024, 1), 1024), options.dtype)
    print("| Function | Forward | with backward | Fast, forward | with backward |\n|---|--:|--:|--:|--:|")
    tiers, rows = [pairs("default"), pairs("fast")], []
    for name in options.only or tiers[0]:
        rows.append([ratio for tier in tiers for ratio in ratios(tier[name], x, options.rounds)])
        print(f"| {name} |", *(f"{each:.2f}× |" for each in rows[-1]), flush=True)
    print("| Geometric mean |", *(f"{statistics.geometric_mean(each):.2f}× |" for each in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
