"""Tensors that a formula makes from numbers, as torch.tensor(2.0).sqrt(), and that therefore count as numbers.

A tensor from outside may change or need a gradient after the trace, and looks just the same. Only watching the calls
that make them tells the two apart.
"""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nonlin._ir.expr import Expr
from nonlin._operations import calls, casts, pytorch

_FACTORIES = {getattr(torch, name) for name in pytorch.FACTORIES}
_PLAIN = (numbers.Real, str, type, type(None), torch.dtype, torch.device)


def _apart(function: Callable[[], Any]) -> Any:
    """The caller may be under a fake mode, a transform, autocast or a default device, and none may touch a number."""
    from nonlin._frontends.torch.private import on_a_new_thread  # few formulas come here

    return on_a_new_thread(function)


def _leaves(values: Iterable[Any]) -> list[Any]:
    return [leaf for value in values for leaf in (_leaves(value) if isinstance(value, tuple | list) else [value])]


def _number(tensor: torch.Tensor) -> float | None:
    return float(tensor) if tensor.shape in ((), (1,)) and not tensor.requires_grad else None


class Constants(TorchFunctionMode):
    """In force while a formula is traced."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, torch.Tensor] = {}
        self._sure: set[int] = set()  # those of them that numbers alone determine

    def number(self, value: Any) -> float | None:
        number: float | None = _apart(lambda: _number(value)) if id(value) in self._sure else None
        return number

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        others = [value for value in _leaves([*args, *kwargs.values()]) if not isinstance(value, _PLAIN)]
        if any(isinstance(value, Expr | casts.StandIn) for value in others):
            return calls.torch_call(func, args, kwargs)
        if all(id(value) in self._made for value in others) and (others or func in _FACTORIES):
            result = _apart(lambda: func(*args, **kwargs))
            if isinstance(result, torch.Tensor):
                self._made[id(result)] = result
                if calls.is_determined(func) and self._sure.issuperset(map(id, others)):
                    self._sure.add(id(result))
                    return result
        else:
            result = func(*args, **kwargs)
        if any(id(value) in self._made for value in others) and not isinstance(result, numbers.Real):
            self._sure.clear()  # it may have written a foreign or a random value into one, or into a view of one
        return result
