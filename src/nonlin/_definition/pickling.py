"""How an activation is pickled: by name if another process can import it, and otherwise by value.

One from a notebook, a script or a closure travels as its traces, which need nothing but nonlin to load. Its Python
function goes along in a sealed parcel, opened only for a choice of strings, booleans and Nones that has no trace yet.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import pkgutil
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any
from weakref import WeakValueDictionary

from nonlin._definition.formula import Formula, Variant
from nonlin._definition.parcel import Parcel, is_importable
from nonlin._locks import ForkSafeLock

_lock = ForkSafeLock()
_known: WeakValueDictionary[bytes, Any] = WeakValueDictionary()  # by token, so that a copy compiles nothing anew
_recent: deque[Any] = deque(maxlen=32)  # a worker drops its activation between tasks, but should keep the kernels


class _Sealed:
    """Stands in for the function of a formula that was pickled by value."""

    def __init__(self, activation: Any) -> None:
        formula: Formula = activation._formula
        self.__name__ = self.__qualname__ = formula.name
        self.__doc__ = activation.__doc__
        bare = [each.replace(annotation=each.empty) for each in formula.signature.parameters.values()]
        self.__signature__ = inspect.Signature(bare)
        self._parcel = Parcel(formula.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] = self._parcel.open(self.__name__)
        return function(*args, **kwargs)


def reduced(activation: Any) -> str | tuple[Any, ...]:
    if activation is vars(sys.modules["nonlin"]).get(name := activation.__name__):
        return pkgutil.resolve_name, (f"nonlin:{name}",)  # its private module may move
    if is_importable(activation):
        return str(activation.__qualname__)
    formula: Formula = activation._formula
    with contextlib.suppress(TypeError, ValueError):  # a faulty formula fails when it is called, here or there
        formula.variant(formula.usual_selectors())
    with _lock:
        token = vars(activation).setdefault("_token", os.urandom(16))
        _known[token] = activation
    options = {each.name: getattr(formula, each.name) for each in fields(formula) if each.init}
    if not isinstance(formula.function, _Sealed):
        options["function"] = _Sealed(activation)
    traces = {key: each._replace(op=replace(each.op)) for key, each in list(formula.variants.items())}  # no kernels
    return _restored, (type(activation), token, options, traces)


def _restored(kind: type, token: bytes, options: dict[str, Any], traces: dict[tuple[Any, ...], Variant]) -> Any:
    fresh = kind(Formula(**options))
    fresh._token = token
    with _lock:
        activation = _known.setdefault(token, fresh)
        if activation is fresh:
            _recent.append(fresh)
    for key, variant in traces.items():
        activation._formula.variants.setdefault(key, variant)
    return activation
