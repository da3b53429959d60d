"""How an activation is pickled: by name if another process can import it, and otherwise by value.

One from a notebook, a script or a closure travels as its traces, which need nothing but nonlin to load. Its Python
function goes along in a sealed parcel, opened only for a choice of options or a vector's length that has no trace yet.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from nonlin._definition import format1, parcel, records
from nonlin._definition.formula import Formula
from nonlin._definition.records import VERSION, Record
from nonlin._locks import ForkSafeLock

_lock = ForkSafeLock()
_known: WeakValueDictionary[bytes, Any] = WeakValueDictionary()  # by token, so that a copy compiles nothing anew
_recent: deque[Any] = deque(maxlen=32)  # a worker drops its activation between tasks, but should keep the kernels


def reduced(activation: Any, unpickle: parcel.Unpickle) -> str | tuple[Any, ...]:
    if by_name := parcel.by_public_name(activation):
        return by_name
    if parcel.is_importable(activation):
        return str(activation.__qualname__)
    formula: Formula = activation._formula
    with contextlib.suppress(TypeError, ValueError):  # a faulty formula fails when it is called, here or there
        formula.variant(formula.usual_selectors())
    with _lock:
        token = vars(activation).setdefault("_token", os.urandom(16))
        _known[token] = activation
    function = parcel.sealed(formula.function, formula.name, activation.__doc__, formula.signature, unpickle)
    return unpickle, (VERSION, "activation", {"token": token, "function": function} | records.plain_formula(formula))


def restored(activation_class: type, version: int, kind: str, data: Sequence[Any]) -> Any:
    if version > VERSION:
        raise records.from_later_release(f"in format {version}, and this one reads those up to {VERSION}")
    match kind:
        case "activation":
            return _activation(activation_class, *data)
        case "value":
            return records.value_of(*data)
        case "sealed":
            return parcel.Sealed(*data)
        case "code":
            return parcel.empty_function(*data)
        case "scope":
            return parcel.fill_function(*data)
    raise records.from_later_release(f"with a record of the kind {kind!r}")


def _activation(activation_class: type, record: Record) -> Any:
    formula = records.formula_of(record, parcel.Sealed(record["function"]))
    fresh = activation_class(formula)
    fresh._token = record["token"]
    with _lock:
        activation = _known.setdefault(fresh._token, fresh)
        if activation is fresh:
            _recent.append(fresh)
            return fresh
    for key, variant in formula.variants.items():
        activation._formula.variants.setdefault(key, variant)
    return activation


class _Sealed:
    """Format 1 names this."""


def _restored(activation_class: type, *data: Any) -> Any:
    """Format 1 names this."""
    return _activation(activation_class, format1.upgraded(*data))
