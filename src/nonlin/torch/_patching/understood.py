"""The Python that is known to have no effects, so that a call may go on waiting while it runs."""

from __future__ import annotations

import math
import operator
import re
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import PLAIN_TYPES
from nonlin.torch._compiling import nodes
from nonlin.torch._patching import bytecode
from nonlin.torch._patching.interpreting import Keywords
from nonlin.torch._patching.probing import FUNCTIONS, is_genuine

CONSTANTS = frozenset({type(None), bool, int, str, torch.dtype, torch.device})
_INERT = CONSTANTS | PLAIN_TYPES | {float, np.float64, torch.Size, type(...), type}
_CONTAINERS = {tuple: iter, list: iter, dict: dict.values, slice: operator.attrgetter("start", "stop", "step")}
_TAKING_ANYTHING = frozenset({bytecode.packed, bytecode.listed, slice, super, type, operator.is_})
_PURE = frozenset({
    *bytecode.HELPERS, *filter(callable, vars(math).values()), np.sqrt, np.exp, np.log, abs, bool, float, format, int,
    isinstance, len, max, min, pow, tuple, list, range, operator.not_, operator.contains,
})  # fmt: skip
_LOOKING = Tensor.size, Tensor.dim, Tensor.numel, isinstance, len, *_TAKING_ANYTHING, *bytecode.HELPERS
_ITERATED = frozenset({tuple, list, range, type({}.values())})
ITERATORS = frozenset({type(iter(())), type(iter([])), type(iter(range(0))), type(iter({}.values()))})
_WRITING = re.compile(r"(batch|instance)_norm|embedding")  # to running statistics, or under max_norm
_CALL, _GETATTR = nn.Module.__call__, nn.Module.__getattr__
_LINEAR, _BATCH_NORM = nn.Linear.forward, nn.BatchNorm1d.forward


def is_inert(value: Any) -> bool:
    """Whether it has no methods of a user's."""
    items: Any = _CONTAINERS.get(type(value))
    return type(value) in _INERT or (items is not None and all(map(is_inert, items(value))))


def is_pure(function: Any, args: Any, kwargs: Keywords) -> bool:
    if type(function) not in (*FUNCTIONS, type, np.ufunc):
        return False
    if type(function) is BuiltinFunctionType and function.__qualname__ == "dict.values":
        return True
    if function is iter:
        return type(args[0]) in _ITERATED
    if function in _TAKING_ANYTHING or not all(map(is_inert, (*args, *kwargs.values()))):
        return function in _TAKING_ANYTHING
    if function in _PURE or not (is_genuine(function) and nodes.only_computes(function)):
        return function in _PURE
    at = nodes.inplace_at(function)
    is_in_place = kwargs.get("inplace") or (at is not None and len(args) > at and args[at])
    draws = nodes.may_draw(function) and not (function is nn.functional.dropout and _is_idle(*args, **kwargs))
    return not (is_in_place or draws or "out" in kwargs or _WRITING.search(function.__name__))


def _is_idle(input: Any = None, p: Any = 0.5, training: Any = True, *_: Any, **__: Any) -> bool:
    return training is False or (type(p) in (int, float) and p == 0)


def only_looks(function: Any) -> bool:
    """Whether it reads no element of a tensor, and makes no tensor."""
    return any(function is each for each in _LOOKING)


def is_stored(owner: Any, name: str) -> bool:
    """Whether reading this attribute runs no code of a user's."""
    kind: Any = type(owner)
    if isinstance(owner, nn.Module):
        is_usual = kind.__getattribute__ is object.__getattribute__ and kind.__getattr__ is _GETATTR
        return is_usual and _is_inert_member(getattr(kind, name, None))
    if isinstance(owner, ModuleType):
        return name in vars(owner)
    if kind is super:
        return all(_is_inert_member(vars(each).get(name)) for each in getattr(owner.__self_class__, "__mro__", ()))
    return kind in _INERT


def _is_inert_member(found: Any) -> bool:
    return type(found) is FunctionType or not hasattr(type(found), "__get__")


def unbound(function: Any, args: Any, kwargs: Keywords) -> tuple[Any, Any, Keywords]:
    while type(function) in (MethodType, partial):
        if type(function) is MethodType:
            function, args = function.__func__, [function.__self__, *args]
        else:
            function, args, kwargs = function.func, [*function.args, *args], function.keywords | kwargs
    return function, args, kwargs


def code_of(function: Any) -> bytecode.Code | str | None:
    """None for what has no bytecode, or is a function of PyTorch's that is no module's."""
    if type(function) is not FunctionType:
        return None
    is_opaque = function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "nonlin")
    return None if is_opaque and ".modules." not in function.__globals__["__name__"] else bytecode.decoded(function)


def only_runs_forward(module: nn.Module) -> bool:
    """Hooks aside."""
    return type(module).__call__ is _CALL and vars(module).keys().isdisjoint(private.CALLS)


def writes_nothing(module: nn.Module) -> bool:
    """Hooks aside."""
    is_linear = type(module) is nn.Linear and nn.Linear.forward is _LINEAR and is_genuine(nn.functional.linear)
    return is_linear and "forward" not in vars(module) and only_runs_forward(module)


def is_batch_norm(module: nn.Module) -> bool:
    """One whose count of batches decides nothing."""
    return type(module).forward is _BATCH_NORM and module.momentum is not None


def tensor_method(owner: Any, name: str) -> Any:
    """The function behind a method of a plain tensor, or None."""
    found = getattr(Tensor, name, None)
    is_own = type(owner) in PLAIN_TYPES and (name in vars(owner) or getattr(type(owner), name, None) is not found)
    return found if type(found) in (FunctionType, type(Tensor.add)) and not is_own else None
