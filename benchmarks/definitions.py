"""Time users' formulas, forward plus backward with every gradient, beside eager PyTorch and torch.compile.

The exit status is 1 if one is under 3 times eager, is slower than torch.compile, keeps more than eager does, or takes
over 0.5 s in the first call of a fresh process.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from formulas import CASES, saved_bytes, step

import nonlin


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The contenders take turns, so that a change in the machine's load reaches them all."""
    times = [[min(seconds(call) for _ in range(3)) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def first_call(name: str, shape: Sequence[int]) -> float:
    """An eager step goes first, since PyTorch loads much in its own first backward pass, and leaves a full
    garbage collection due."""
    args = CASES[name].arguments(shape)
    step(CASES[name].function, args, g := torch.ones_like(args[0]))
    gc.collect()
    return seconds(partial(step, nonlin.activation(CASES[name].function), args, g))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--shape", type=int, nargs="+", default=[16, 64, 32, 32], help="channels are axis 1")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no {unknown.pop()}")
    torch.set_num_threads(options.threads)
    nonlin.set_num_threads(options.threads)
    torch.manual_seed(0)

    print(f"float32 {tuple(options.shape)}, {options.threads} thread(s), PyTorch {torch.__version__}\n")
    print("| Formula | First call, s | ms | × eager | × torch.compile | Kept | Eager keeps |\n|---|" + "--:|" * 6)
    missed = []
    for name in options.names or CASES:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            first = fresh.apply(first_call, (name, options.shape))
        plain, args = CASES[name].function, CASES[name].arguments(options.shape)
        g, f = torch.randn_like(args[0]), nonlin.activation(plain)
        contenders = [f, plain] if options.no_compile else [f, plain, torch.compile(plain, dynamic=False)]
        calls = [partial(step, each, args, g) for each in contenders]
        expected = step(plain, [each.detach().double().requires_grad_() for each in args], g.double())
        torch.testing.assert_close(calls[0](), expected, rtol=1e-4, atol=1e-3, check_dtype=False)
        calls[-1]()
        ours, *others = medians(calls, options.rounds)
        ratios, kept = [other / ours for other in others], [saved_bytes(each, args) / g.nbytes for each in (f, plain)]
        cells = [f"{first:.2f}", f"{1e3 * ours:.2f}", *(f"{ratio:.1f}" for ratio in ratios), ""][:4]
        print(f"| {name} | {' | '.join(cells)} | {kept[0]:.2f} | {kept[1]:.2f} |", flush=True)
        if first > 0.5 or ratios[0] < 3 or min(ratios) < 1 or kept[0] > kept[1]:
            missed.append(name)
    print(f"\nShort of a target: {', '.join(missed)}" if missed else "\nAll targets are met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
