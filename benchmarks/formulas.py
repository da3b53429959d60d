"""Published functions that are not in the catalog, in plain PyTorch calls, with arguments to run them on.

The same function runs eagerly, under torch.compile and under nonlin.activation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The gate of gpt-oss."""
    gate = gate.clamp(max=7.0)
    return (up.clamp(-7.0, 7.0) + 1) * (gate * torch.sigmoid(1.702 * gate))


def dyt(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Dynamic tanh, which stands in for a norm."""
    return weight * torch.tanh(alpha * x) + bias


def rational(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The Padé activation unit, of degree 5 over 4."""
    above = a[0] + x * (a[1] + x * (a[2] + x * (a[3] + x * (a[4] + x * a[5]))))
    return above / (1 + torch.abs(x * (b[0] + x * (b[1] + x * (b[2] + x * b[3])))))


def lstm_gates(i: Tensor, f: Tensor, g: Tensor, o: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM cell after its matrix products."""
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def spiking_neuron(v: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
    """Leaky integrate-and-fire, with a sigmoid's gradient for the spike."""
    v = 0.9 * v + current
    soft = torch.sigmoid(4 * (v - 1))
    spike = (v > 1).to(v.dtype) + (soft - soft.detach())
    return spike, v * (1 - spike)


def acon_c(x: Tensor, p1: Tensor, p2: Tensor, beta: Tensor) -> Tensor:
    gap = (p1 - p2) * x
    return gap * torch.sigmoid(beta * gap) + p2 * x


class Case(NamedTuple):
    function: Callable[..., Any]
    inputs: int = 1  # tensors of the full shape
    per_channel: Sequence[float] = (1,)  # the rough value of each parameter that has one for each channel
    shared: Sequence[Sequence[float]] = ()  # the parameters that all elements share, which come first
    channels_last: bool = False

    def arguments(self, shape: Sequence[int], **options: Any) -> list[Tensor]:
        """`shape` has the channels on axis 1."""
        channels = (shape[1],) if self.channels_last else (shape[1], *[1] * (len(shape) - 2))
        shape = (shape[0], *shape[2:], shape[1]) if self.channels_last else shape
        tensors = [torch.randn(shape) for _ in range(self.inputs)] + [torch.tensor(each) for each in self.shared]
        tensors += [value * (0.9 + 0.2 * torch.rand(channels)) for value in self.per_channel]
        return [each.to(**options).requires_grad_() for each in tensors]


# Where the original has no parameter, it gets a factor beta on x.
CASES = {
    "clamped SwiGLU": Case(clamped_swiglu, 2, ()),
    "DyT": Case(dyt, 1, (1, 0.1), [[0.5]], channels_last=True),
    "rational 5/4": Case(rational, 1, (), [[0.03, 0.6, 2.3, 3.1, 1.5, 0.25], [1.1, 4.4, 0.9, 0.35]]),
    "LSTM gates": Case(lstm_gates, 5, ()),
    "spiking neuron": Case(spiking_neuron, 2, ()),
    "ACON-C": Case(acon_c, 1, (1, 0.25, 1)),
    "GCU": Case(lambda x, beta: x * torch.cos(beta * x)),
    "GoLU": Case(lambda x, beta: x * torch.exp(-torch.exp(-beta * x)), 1, (0.5,)),
    "ISRLU": Case(lambda x, alpha: torch.where(x >= 0, x, x * torch.rsqrt(1 + alpha * x * x))),
    "Logish": Case(lambda x, beta: x * torch.log1p(torch.sigmoid(beta * x))),
    "PELU": Case(lambda x, a, b: a * torch.where(x >= 0, (z := x / b), torch.expm1(z)), 1, (1, 1)),
    "Serf": Case(lambda x, beta: x * torch.erf(softplus(beta * x))),
    "SMU": Case(lambda x, mu: x * (0.625 + 0.375 * torch.erf(0.75 * mu * x))),
    "TanhExp": Case(lambda x, beta: x * torch.tanh(torch.exp(beta * x))),
    "xATLU": Case(lambda x, alpha: x * (0.5 + (1 + 2 * alpha) / math.pi * torch.atan(x)), 1, (0.25,)),
}


def results(f: Callable[..., Any], args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return found if isinstance(found := f(*args), tuple) else (found,)


def step(f: Callable[..., Any], args: Sequence[Tensor], g: Tensor) -> list[Tensor]:
    """The results, then the gradient of each argument."""
    found = results(f, args)
    return [*(each.detach() for each in found), *torch.autograd.grad(found, args, [g] * len(found))]


def saved_bytes(f: Callable[..., Any], args: Sequence[Tensor]) -> int:
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        f(*args)
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}.values())
