"""Replacements that users supply for their own classes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from nonlin._definition import Activation
from nonlin._frontends.torch import private
from nonlin.torch._patching.state import REGISTERED, features_of, precision_in

F = TypeVar("F", bound=Callable[..., Any])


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
    REGISTERED[cls] = _from_attributes(cls, replacement) if isinstance(replacement, Activation) else replacement
    return replacement


def _from_attributes(cls: type[nn.Module], function: Activation) -> Callable[..., Any]:
    names = function._formula.names[function._formula.data_count :]

    def forward(module: nn.Module, /, *data: Any, **named: Any) -> Any:
        parameters = {name: getattr(module, name) for name in names if hasattr(module, name)}
        if named:  # in the order of the forward's parameters, whatever the caller's
            bound = inspect.signature(cls.forward).bind(module, *data, **named)
            data = (*bound.args[1:], *bound.kwargs.values())
        return function(*data, **parameters, precision=precision_in(features_of(module)))

    return forward


def _probe(shape: tuple[int, ...]) -> Tensor:
    """Magnitudes from 0.01 to 10,000 with alternating signs, to reach any clamp that a model would."""
    x = torch.logspace(-2, 4, torch.Size(shape).numel(), dtype=torch.float64, device="cpu")
    x[1::2] *= -1
    return x.reshape(shape)


def _outcome(forward: Callable[..., Any], module: nn.Module, data: list[Tensor]) -> list[Any]:
    """Its result, then the gradients of the data and of the parameters."""
    leaves = [each.clone().requires_grad_() for each in data]
    with torch.enable_grad(), torch.random.fork_rng(devices=()):
        y = forward(module, *[each.clone() for each in leaves])
    leaves += [each for each in module.parameters() if each.requires_grad]
    if not (isinstance(y, Tensor) and y.requires_grad):
        return [y, *map(torch.zeros_like, leaves)]
    weights = torch.linspace(1, 2, y.numel(), dtype=y.dtype, device="cpu").view(y.shape)
    return [y, *torch.autograd.grad(y, leaves, weights, materialize_grads=True)]


def _difference(got: list[Any], expected: list[Any], count: int) -> str | None:
    """A naive forward may have no finite gradient far out. A parameter's is a sum, in which terms cancel."""
    (y, *found), (true, *wanted) = got, expected
    if not isinstance(y, Tensor) or (y.shape, y.dtype) != (true.shape, true.dtype):
        return "another shape or dtype"
    if not torch.allclose(y, true, rtol=1e-5, atol=1e-6, equal_nan=True):
        return "other values"
    for k, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        ours, theirs = ours[theirs.isfinite()], theirs[theirs.isfinite()]
        slack = 1e-5 * (1 + (theirs.norm().item() if k >= count else 0))
        if not torch.allclose(ours, theirs, rtol=1e-4, atol=slack):
            return "other gradients"
    return None


def disagreement(module: nn.Module) -> str | None:
    """How a registered replacement differs from the module's forward. One that cannot be tried is taken on trust."""
    cls, tensors = type(module), [*module.parameters(), *module.buffers()]
    if private.children(module) or any(each.is_meta for each in tensors):
        return None
    parameters = [*inspect.signature(cls.forward).parameters.values()][1:]
    count = max(sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters), 1)
    channels = max([2, *(max(each.shape, default=1) for each in tensors)])
    with torch.inference_mode(False):
        for shape in ((64, channels), (2, channels, 32), (2, channels, 4, 8)):
            data = [_probe(shape).roll(3 * k) for k in range(count)]
            try:
                trial = copy.deepcopy(module).to("cpu", torch.float64).eval()
                expected = _outcome(cls.forward, trial, data)
            except Exception:  # it takes another shape, or other arguments
                continue
            if not isinstance(expected[0], Tensor):
                return None
            try:
                difference = _difference(_outcome(REGISTERED[cls], trial, data), expected, count)
            except Exception as error:
                return f"the registered replacement raises {error!r}"
            return difference and f"the registered replacement gives {difference} than its forward"
    return None
