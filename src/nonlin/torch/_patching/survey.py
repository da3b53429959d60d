"""What a module's code would fuse, found without a call. It decides what is patched, and never a result."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nonlin._catalog import catalog
from nonlin._frontends.torch import private
from nonlin.torch._compiling.nodes import CASTS
from nonlin.torch._patching import bytecode, understood
from nonlin.torch._patching.interpreting import Interpreter, Keywords
from nonlin.torch._patching.probing import is_in_table

_MOST_ROUTES, _MOST_TURNS, _DEEPEST = 32, 5000, 8
_BACKEND = 'torch.compile(model, backend="nonlin")'
_ACTIVATIONS = {*catalog()}
_LAYOUTS = re.compile(r"chunk|unbind|unsqueeze|expand_as|contiguous|clone|detach")
_LINEAR = re.compile(r"add|sub|mul|div|truediv|neg|sum|mean|eq|ne|lt|le|gt|ge|and|or|invert|where|masked_fill|.*_like")
_ON_CONTAINERS: tuple[Any, ...] = (tuple, operator.getitem, *bytecode.HELPERS)
_UNKNOWN = object()  # anything but a tensor


class _Call(NamedTuple):
    place: tuple[int, ...]  # of the step, in each frame
    name: str
    module: nn.Module


class _Tensor(NamedTuple):
    calls: frozenset[_Call] = frozenset()  # of the table, that lead up to it
    is_weight: bool = False  # it does not depend on the input


class _Raised(BaseException):
    """The route ends in an error of the module's."""


class Verdict(NamedTuple):
    fused: str | None  # the calls of each kernel
    missed: str | None  # why an activation is out of reach
    has_dropout: bool


class _Survey(Interpreter):
    def __init__(self, module: nn.Module, is_fused: Callable[[nn.Module], bool]) -> None:
        super().__init__()
        self._path, self._is_fused = [module], is_fused
        self.chains: list[frozenset[_Call]] = []
        self.missed: list[str] = []
        self.foreign: list[str] = []  # what PyTorch is asked for beside the table
        self.choices: list[bool] = []
        self.taken, self.has_dropout = 0, False

    def truth(self, value: Any) -> bool:
        self._turn()
        if value is not _UNKNOWN and type(value) is not _Tensor:
            return bool(value) if understood.is_inert(value) or not hasattr(value, "__bool__") else True
        self.taken += 1
        self.choices += [False] * (self.taken > len(self.choices))
        return self.choices[self.taken - 1]

    def is_none(self, value: Any) -> bool:
        return self.truth(value) if value is _UNKNOWN else value is None

    def following(self, iterator: Any) -> Any:
        """A loop over what is not known runs once."""
        self._turn()
        if iterator is _UNKNOWN or type(iterator) is _Tensor:
            place = tuple(frame.position for frame in self.frames)
            self._loops ^= {place}
            return _Tensor() if place in self._loops else bytecode.NULL
        return next(iterator, bytecode.NULL)

    def _turn(self) -> None:
        self._turns += 1
        if self._turns > _MOST_TURNS:  # a loop that only a call's values would end
            raise _Raised

    def follow(self, method: Any, args: Sequence[Any]) -> None:
        self.taken, self._turns, self._loops = 0, 0, set[Any]()
        with suppress(_Raised, NameError):
            self.call(method, args, {})

    def attribute(self, owner: Any, name: str) -> Any:
        """Nothing is read that would run code, as a parametrized weight does."""
        if type(owner) is _Tensor:
            return _Tensor(is_weight=owner.is_weight) if name in ("T", "mT", "data") else _UNKNOWN
        if owner is _UNKNOWN or (name == "training" and len(self._path) == 1):
            return _UNKNOWN
        if not understood.is_stored(owner, name):
            found = inspect.getattr_static(owner, name, _UNKNOWN)
            return found if understood.is_inert(found) else _Tensor(is_weight=True) if name == "weight" else _UNKNOWN
        found = getattr(owner, name, _UNKNOWN)
        return _Tensor(is_weight=True) if isinstance(found, Tensor) else found

    def method(self, owner: Any, name: str) -> tuple[Any, Any]:
        if type(owner) is _Tensor:
            return understood.tensor_method(owner, name) or _UNKNOWN, owner
        if name == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            self.foreign.append(f"it has a backward pass of its own, in {owner.__name__}")
        return self.attribute(owner, name), bytecode.NULL

    def call(self, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
        function, args, kwargs = understood.unbound(function, args, kwargs)
        given = [*args, *kwargs.values()]
        tensors = [each for each in given if type(each) is _Tensor]
        if function is bytecode.throw:
            raise _Raised
        if function in (bytecode.packed, bytecode.listed, bytecode.mapping) or (function is super and len(args) == 2):
            return function(*args)
        if function in _ON_CONTAINERS and args and type(args[0]) in (tuple, list, dict):
            is_known = all(type(each) in (tuple, list, dict, int, str) for each in args)
            return _attempted(function, args, {}) if is_known else _UNKNOWN if function is operator.getitem else args[0]
        if function is iter:
            return iter(args[0]) if type(args[0]) in (tuple, list, range, nn.Sequential, nn.ModuleList) else _UNKNOWN
        if function is operator.is_ and not any(each is _UNKNOWN or type(each) is _Tensor for each in args):
            return args[0] is args[1]
        if isinstance(function, nn.Module):
            return self._child(function, args, kwargs)
        if tensors and is_in_table(function):
            return self._table(function, tensors)
        if type(code := understood.code_of(function)) is bytecode.Code and len(self.frames) < _DEEPEST:
            if frame := self.frame(function, code, args, kwargs):
                return self.run(frame)
        elif isinstance(code, str) and (names := sorted({*mentions(function, self._path[-1])})):
            self.missed.append(f"{names[0]} is in {function.__name__}, which has {code}; {_BACKEND} reaches it")
        if (
            tensors
            and str(getattr(function, "__module__", "torch")).startswith("torch")
            and hasattr(function, "__name__")
        ):
            self.foreign.append(f"nonlin has no kernel for {function.__name__}; `register` takes a formula for it")
        if not tensors and _is_known(given) and understood.is_pure(function, args, kwargs):
            return _attempted(function, args, kwargs)
        is_test = any(function is each for each in (operator.is_, isinstance, len, bool, hasattr))
        return _Tensor(is_weight=all(each.is_weight for each in tensors)) if tensors and not is_test else _UNKNOWN

    def _table(self, function: Any, tensors: Sequence[_Tensor]) -> Any:
        name, is_weight = function.__name__.strip("_").removeprefix("special_"), all(x.is_weight for x in tensors)
        self.has_dropout |= function is functional.dropout and len(self._path) == 1
        if name in ("size", "numel"):
            return _UNKNOWN
        if is_weight or _LAYOUTS.fullmatch(name) or function is functional.dropout:
            return _Tensor(is_weight=is_weight)
        own = _Call((self._turns, *(frame.position for frame in self.frames)), name, self._path[-1])
        self.chains.append(calls := frozenset({own}).union(*(each.calls for each in tensors if name != "glu")))
        return _Tensor() if name == "glu" else _Tensor(calls)

    def _child(self, module: nn.Module, args: Sequence[Any], kwargs: Keywords) -> Any:
        if len(self._path) > 1 or next(module.children(), None) is not None or not self._is_fused(module):
            return _Tensor()
        self._path.append(module)
        try:
            y = self.call(type(module).forward, [module, *args], kwargs)
        finally:
            self._path.pop()
        is_updating = type(y) is _Tensor and any(re.match("batch|instance", each.name) for each in y.calls)
        return y if type(y) is _Tensor and (understood.is_batch_norm(module) or not is_updating) else _Tensor()


def _is_known(value: Any) -> bool:
    return understood.is_inert(value) and not isinstance(value, Tensor)


def _attempted(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Only Python's own functions run. One of PyTorch's might draw, or allocate much."""
    if str(getattr(function, "__module__", "")).startswith("torch"):
        return _Tensor(is_weight=True)
    try:
        return function(*args, **kwargs)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise _Raised from None


def mentions(function: Any, module: nn.Module, seen: set[Any] | None = None) -> Iterator[str]:
    """The activations that a function names, or the module's methods that it names do."""
    seen, function = seen or set(), inspect.unwrap(function)
    codes = [function.__code__] if type(function) is FunctionType and function not in seen else []
    seen.add(function)
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for name in code.co_names:
            found = vars(module).get(name, inspect.getattr_static(type(module), name, function.__globals__.get(name)))
            found = understood.unbound(found, [], {})[0]
            if is_in_table(found) or (found is None and name not in private.children(module)):
                yield from {getattr(found, "__name__", name).rstrip("_")} & _ACTIVATIONS
            elif understood.code_of(found) is not None:
                yield from mentions(found, module, seen)


def _kernels(chains: Sequence[frozenset[_Call]], module: nn.Module) -> Iterator[str]:
    """Those that are not linear, and are more than one child's."""
    for chain in dict.fromkeys(chain for chain in chains if not any(chain < other for other in chains)):
        working = [each for each in sorted(chain, key=operator.itemgetter(0)) if each.name not in CASTS]
        owners = {each.module for each in working}
        if not all(_LINEAR.fullmatch(each.name) for each in working) and (module in owners or len(owners) > 1):
            yield ", ".join(dict.fromkeys(each.name for each in working))


def surveyed(module: nn.Module, name: str, is_fused: Callable[[nn.Module], bool]) -> Verdict:
    """Each branch that a call would decide is followed both ways. `is_fused` says which children are patched."""
    survey, method = _Survey(module, is_fused), MethodType(getattr(type(module), name), module)
    required = [each for each in inspect.signature(method).parameters.values() if each.default is each.empty]
    args = [_Tensor() for each in required if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    for _ in range(_MOST_ROUTES):
        survey.follow(method, args or [_Tensor()])
        choices = survey.choices[: survey.taken]
        if False not in choices:
            break
        survey.choices = [*choices[: len(choices) - choices[::-1].index(False) - 1], True]
    fused = "; ".join(dict.fromkeys(_kernels(survey.chains, module))) or None
    reasons = survey.missed or (survey.foreign if not fused and _is_named_an_activation(module) else [])
    return Verdict(fused, next(iter(reasons), None), survey.has_dropout)


def _is_named_an_activation(module: nn.Module) -> bool:
    named = re.compile(r"Activation$|[EG]LU|Gelu|Swish|Mish|Snake|^Soft")
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(
        named.search(each.__name__) or "activation" in each.__module__ for each in type(module).__mro__
    )
