"""A small model with every kind of stretch, and the comparison of a compiled model with its eager twin."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from support.compiling import Spy, kernels_run

WIDTH = 16


class Gated(nn.Module):
    """Its products keep recipes for both stretches' outputs."""

    def __init__(self, width=WIDTH, p=0.0):
        super().__init__()
        self.first, self.norm, self.p = nn.Linear(width, width), nn.LayerNorm(width), p
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.norm(x + self.first(x))
        return self.down(F.dropout(F.silu(self.gate(h)) * self.up(h), self.p, self.training))


class Calling(nn.Module):
    """Its forward is `function(*parts, x)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def rows(count=12, width=WIDTH, **options):
    return torch.randn(count, width, **options).requires_grad_()


def loss_of(y):
    """Its gradient differs from element to element."""
    return (y * torch.arange(y.numel(), device=y.device).sin().view(y.shape)).sum()


def step(model, x):
    loss_of(y := model(x)).backward()
    return y


def outcome(run, model, x, compiled=None):
    """What `run(model, x)` gives, then all gradients and buffers, and the generator's next number."""
    torch.manual_seed(1)
    model.zero_grad()
    result = run(model if compiled is None else compiled, x := x.detach().clone().requires_grad_(x.requires_grad))
    return result, x.grad, [each.grad for each in model.parameters()], [*model.buffers()], torch.rand(())


def compare(model, x, run=step, *, tolerance=1e-4, fullgraph=True, runs_kernels=True, **options):
    """A first call and a prepared one must both agree with eager. Returns the backend and the kernels that ran."""
    twin, spy = copy.deepcopy(model), Spy(**options)
    compiled = torch.compile(twin, backend=spy, fullgraph=fullgraph)
    assert_close(outcome(run, twin, x, compiled), outcome(run, model, x), rtol=tolerance, atol=tolerance)
    found, kernels = kernels_run(outcome, run, twin, x, compiled)
    assert_close(found, outcome(run, model, x), rtol=tolerance, atol=tolerance)
    assert bool(kernels) is runs_kernels
    return spy, kernels
