"""Time users' definitions, forward plus backward with per-channel parameters, beside eager PyTorch and torch.compile.

The exit status is 1 if one is under 3 times eager, slower than torch.compile, or takes over 0.3 s in its first call.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from published import PUBLISHED
from torch.nn.functional import softplus

import nonlin

Function = Callable[..., torch.Tensor]

# In PyTorch's own operations, with the first value of each per-channel parameter.
PEERS: dict[str, tuple[Function, tuple[float, ...]]] = {
    "acon_c": (lambda x, p1, p2, beta: (gap := (p1 - p2) * x) * torch.sigmoid(beta * gap) + p2 * x, (1, 0.25, 1)),
    "gcu": (lambda x, beta: x * torch.cos(beta * x), (1,)),
    "golu": (lambda x, beta: x * torch.exp(-torch.exp(-beta * x)), (0.5,)),
    "isrlu": (lambda x, alpha: torch.where(x >= 0, x, x * torch.rsqrt(1 + alpha * x * x)), (1,)),
    "logish": (lambda x, beta: x * torch.log1p(torch.sigmoid(beta * x)), (1,)),
    "pelu": (lambda x, a, b: a * torch.where(x >= 0, (z := x / b), torch.expm1(z)), (1, 1)),
    "serf": (lambda x, beta: x * torch.erf(softplus(beta * x)), (1,)),
    "smu": (lambda x, mu: x * (0.625 + 0.375 * torch.erf(0.75 * mu * x)), (1,)),
    "tanhexp": (lambda x, beta: x * torch.tanh(torch.exp(beta * x)), (1,)),
    "xatlu": (lambda x, alpha: x * (0.5 + (1 + 2 * alpha) / math.pi * torch.atan(x)), (0.25,)),
}


def step(f: Function, args: Sequence[torch.Tensor], g: torch.Tensor) -> list[torch.Tensor]:
    y = f(*args)
    return [y.detach(), *torch.autograd.grad(y, args, g)]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The contenders take turns, so that a change in the machine's load reaches them all."""
    times = [[min(seconds(call) for _ in range(3)) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PEERS)} (default: all)")
    parser.add_argument("--shape", type=int, nargs="+", default=[16, 64, 32, 32], help="channels are axis 1")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PEERS):
        parser.error(f"there is no {unknown.pop()}")
    torch.set_num_threads(options.threads)
    nonlin.set_num_threads(options.threads)
    torch.manual_seed(0)
    x, g = torch.randn(options.shape, requires_grad=True), torch.randn(options.shape)
    channels = (x.shape[1], *[1] * (x.ndim - 2))

    print(f"float32 {tuple(x.shape)}, {options.threads} thread(s), PyTorch {torch.__version__}\n")
    print("| Activation | First call, s | nonlin, ms | × eager | × torch.compile |\n|---|---|---|---|---|")
    missed = []
    for f in (each for each in PUBLISHED if each.__name__ in (options.names or PEERS)):
        peer, values = PEERS[f.__name__]
        args = [x, *((value * (0.9 + 0.2 * torch.rand(channels))).requires_grad_() for value in values)]
        expected = step(peer, [each.detach().double().requires_grad_() for each in args], g.double())
        contenders = [f, peer] if options.no_compile else [f, peer, torch.compile(peer, dynamic=False)]
        calls = [partial(step, each, args, g) for each in contenders]
        first = seconds(calls[0])
        torch.testing.assert_close(calls[0](), expected, rtol=1e-4, atol=1e-3, check_dtype=False)
        calls[-1]()
        ours, *others = medians(calls, options.rounds)
        ratios = [other / ours for other in others]
        cells = [f"{first:.2f}", f"{1e3 * ours:.2f}", *(f"{ratio:.1f}" for ratio in ratios), ""][:4]
        print(f"| {f.__name__} | {' | '.join(cells)} |", flush=True)
        if first > 0.3 or ratios[0] < 3 or min(ratios) < 1:
            missed.append(f.__name__)
    print(f"\nShort of a target: {', '.join(missed)}" if missed else "\nAll targets are met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
