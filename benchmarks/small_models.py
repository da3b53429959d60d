"""Where fusing begins to pay: four linear layers with silu, as the speed over eager PyTorch.

python benchmarks/small_models.py
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import nonlin.torch
from nonlin._cli.bench.timing import interleaved, steady_the_allocator

WIDTH = 256
WAYS: dict[str, Callable[[nn.Module], object]] = {
    "Eager": lambda model: None,
    "Backend": lambda model: model.compile(backend="nonlin", dynamic=False),
    "without recompute": lambda model: model.compile(backend="nonlin", dynamic=False, options={"recompute": False}),
    "`patch`": nonlin.torch.patch,
    "with recompute": partial(nonlin.torch.patch, recompute=True),
}


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.SiLU())))[:-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def step(model: nn.Module, x: Tensor) -> object:
    y = model(x)
    return torch.autograd.grad(y, [*model.parameters()], x) if y.requires_grad else y


def main() -> None:
    steady_the_allocator()
    print(f"| Tensors | {' | '.join(WAYS)} |\n|---|" + "--:|" * len(WAYS))
    for is_training in (True, False):
        for rows in (16, 256, 4096):
            torch.compiler.reset()
            original, x = MLP(), torch.randn(rows, WIDTH)
            steps = {}
            with torch.set_grad_enabled(is_training):
                for name, way in WAYS.items():
                    way(model := copy.deepcopy(original))
                    torch.testing.assert_close(step(model, x), step(original, x), rtol=1e-4, atol=1e-3)
                    steps[name] = partial(step, model, x)
                eager, *others = interleaved(steps, rounds=21).values()
            ratios = " | ".join(f"{eager / each:.2f}×" for each in others)
            print(f"| {rows}×{WIDTH}, {'training' if is_training else 'inference'} | {1e3 * eager:.2f} ms | {ratios} |")


if __name__ == "__main__":
    main()
