"""What a call on small tensors costs beside PyTorch's own op, and whether that depends on how many lengths there are.

    python benchmarks/calls.py
    NONLIN_TORCH_FALLBACKS=all python benchmarks/calls.py

A step through 3,000 lengths should cost at most twice what one through 100 does. Both have the same mean length.
"""

from collections.abc import Callable
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

import nonlin
from nonlin._cli.bench.timing import interleaved

LONGEST = 3000
Function = Callable[[Tensor], Tensor]
SLOPES = torch.full((2,), 0.25, requires_grad=True)
PAIRS: dict[str, tuple[Function, Function]] = {
    "silu": (nonlin.silu, functional.silu),
    "leaky_relu": (lambda x: nonlin.leaky_relu(x, 0.2), lambda x: functional.leaky_relu(x, 0.2)),
    "prelu": (lambda x: nonlin.prelu(x, SLOPES), lambda x: functional.prelu(x, SLOPES)),
}


def through(lengths: int, f: Function, backward: bool) -> Callable[[], object]:
    """Each call takes the next length. All have been seen once."""
    gap = LONGEST // lengths
    tensors = cycle([torch.randn(gap // 2 + 1 + k * gap, 2, requires_grad=backward) for k in range(lengths)])

    def step() -> object:
        x = next(tensors)
        return torch.autograd.grad(f(x), x, x) if backward else f(x)

    for _ in range(lengths):
        step()
    return step


def main() -> None:
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}; µs a call\n")
    print("| Call | PyTorch | nonlin, 100 lengths | nonlin, 3,000 lengths | 3,000 over 100 |\n|---|--:|--:|--:|--:|")
    for name, (ours, theirs) in PAIRS.items():
        for backward in (False, True):
            with torch.set_grad_enabled(backward):
                steps = {"theirs": (100, theirs), "few": (100, ours), "many": (LONGEST, ours)}
                seconds = interleaved({key: through(*each, backward) for key, each in steps.items()}, rounds=15)
            cells = [f"{1e6 * each:.1f}" for each in seconds.values()]
            label = name + " with backward" * backward
            print(f"| {label} | {' | '.join(cells)} | {seconds['many'] / seconds['few']:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
