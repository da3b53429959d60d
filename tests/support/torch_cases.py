"""Calls on tensors, each beside PyTorch's own op or a composition of its ops."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import nonlin
from nonlin import math as m


@nonlin.activation
def serf(x, beta=1.0):
    return x * m.erf(m.softplus(beta * x))


@nonlin.activation
def straight_through(x):
    return m.with_derivative(m.round(x), {x: 1})


@dataclass(frozen=True)
class Pair:
    """Both functions take x of shape (rows, 6) and a positive parameter p of shape (6,), which some ignore."""

    name: str
    ours: Callable
    theirs: Callable

    def __str__(self):
        return self.name


PAIRS = [
    Pair("silu", lambda x, p: nonlin.silu(x) * p, lambda x, p: F.silu(x) * p),
    Pair("relu", lambda x, p: nonlin.relu(x * p) ** 3, lambda x, p: F.relu(x * p) ** 3),
    Pair("leaky", lambda x, p: nonlin.leaky_relu(x * p, 0.2) ** 3, lambda x, p: F.leaky_relu(x * p, 0.2) ** 3),
    Pair("inplace", lambda x, p: nonlin.silu(x * p, inplace=True), lambda x, p: F.silu(x * p)),
    Pair("prelu", lambda x, p: nonlin.prelu(x, p) ** 3, lambda x, p: torch.where(x > 0, x, p * x) ** 3),
    Pair("glu", lambda x, p: nonlin.glu(x * p, 1), lambda x, p: (x * p)[:, :3] * (x * p)[:, 3:].sigmoid()),
    Pair("swiglu", lambda x, p: nonlin.swiglu(x * p), lambda x, p: F.silu((x * p)[:, :3]) * (x * p)[:, 3:]),
    Pair("snake", nonlin.snake, lambda x, p: x + (p * x).sin() ** 2 / p),
    Pair("serf", serf, lambda x, p: x * torch.erf(torch.log1p((p * x).exp()))),
]


def inputs(rows=4, dtype=torch.float64, requires_grad=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, p = torch.randn(rows, 6, generator=generator), torch.rand(6, generator=generator) + 0.5
    return x.to(dtype).requires_grad_(requires_grad), p.to(dtype).requires_grad_(requires_grad)


def value_and_gradients(f, *args):
    """The output, then the gradient of each argument for a fixed gradient of the output."""
    args = [arg.detach().requires_grad_() for arg in args]
    y = f(*args)
    g = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return y.detach(), *torch.autograd.grad(y, args, g)


def saved_by(f, *args):
    """The output, and the tensors with any elements that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = f(*args)
    return y, [tensor for tensor in saved if tensor.numel()]
