"""Replacements that users supply for their own classes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from nonlin._definition import Activation
from nonlin._frontends.torch import private
from nonlin.torch._patching.guards import original_class

F = TypeVar("F", bound=Callable[..., Any])

REGISTERED: dict[type, Callable[..., Any]] = {}


@overload
def register(cls: type[nn.Module], /) -> Callable[[F], F]: ...
@overload
def register(cls: type[nn.Module], replacement: F, /) -> F: ...
def register(cls: type[nn.Module], replacement: Any = None, /) -> Any:
    """Tell `patch` what to run in place of the forward of exactly this class. Also a decorator.

    `replacement` takes the module and then the forward's arguments. Or it is an activation, which gets the forward's
    arguments as data, and the module's attributes as the parameters of the same names.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register: cls must be a subclass of nn.Module, got {cls!r}")
    if replacement is None:
        return lambda function: register(cls, function)
    if not callable(replacement):
        raise TypeError(f"register: replacement must be an activation or a function, got {replacement!r}")
    REGISTERED[original_class(cls)] = (
        _from_attributes(replacement) if isinstance(replacement, Activation) else replacement
    )
    return replacement


def _from_attributes(function: Activation) -> Callable[..., Any]:
    names = function._formula.names[function._formula.data_count :]

    def forward(module: nn.Module, /, *data: Any, **named: Any) -> Any:
        parameters = {name: getattr(module, name) for name in names if hasattr(module, name)}
        return function(*data, *named.values(), **parameters)

    return forward


def _probe(shape: tuple[int, ...]) -> Tensor:
    """Magnitudes from 0.01 to 10,000 with alternating signs, to reach any clamp that a model would."""
    x = torch.logspace(-2, 4, torch.Size(shape).numel(), dtype=torch.float64, device="cpu")
    x[1::2] *= -1
    return x.reshape(shape)


def disagreement(module: nn.Module, cls: type[nn.Module]) -> str | None:
    """How a registered replacement differs from the module's forward. One that cannot be tried is taken on trust."""
    tensors = [*module.parameters(), *module.buffers()]
    if private.children(module) or any(each.is_meta for each in tensors):
        return None
    channels = max([2, *(max(each.shape, default=1) for each in tensors)])
    for shape in ((64, channels), (2, channels, 32), (2, channels, 4, 8)):
        x = _probe(shape)
        try:
            trial = copy.deepcopy(module).to("cpu", torch.float64).eval()
            with torch.no_grad(), torch.random.fork_rng(devices=()):
                expected = cls.forward(trial, x.clone())
        except Exception:  # it takes another shape, or other arguments
            continue
        with torch.no_grad():
            got = REGISTERED[cls](trial, x.clone())
        if not isinstance(expected, Tensor):
            return None
        if got.shape != expected.shape or not torch.allclose(got, expected, rtol=1e-5, atol=1e-6, equal_nan=True):
            return "the registered replacement gives other values than its forward"
        return None
    return None
