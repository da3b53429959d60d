"""Arguments that a formula indexes. Each entry along the first axis becomes an input of its own."""

import numbers
from collections.abc import Sequence
from typing import Any

from nonlin._frontends import registry
from nonlin._ir.expr import Expr

MAX_ENTRIES = 64  # each is an operand of the kernel, and so is its gradient


def as_number(value: Any) -> float:
    """An integer stays one, since it may be a bound that no float holds."""
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def length_of(vector: Any, label: str) -> int:
    found: int | None = None
    if isinstance(vector, Expr | Sequence):
        found = len(vector)
    elif registry.rank_of(type(vector)) is not None:
        found = registry.frontend_of(vector, label).length(vector)
    if found is None:
        given = "nothing" if vector is None else type(vector).__name__
        given += f" of shape {tuple(vector.shape)}" if hasattr(vector, "shape") else ""
        raise TypeError(f"{label} is indexed, so it must be a list or have a first axis of known size, got {given}")
    if not 0 < found <= MAX_ENTRIES:
        raise ValueError(f"{label} is indexed, so it must have 1 to {MAX_ENTRIES} entries, got {found}")
    return found


def entries_of(vector: Any, label: str) -> Sequence[Any]:
    if isinstance(vector, Expr | Sequence):
        return [as_number(each) if isinstance(each, numbers.Real) else each for each in vector]
    return registry.frontend_of(vector, label).unstack(vector)


def stacked(entries: Sequence[Any], vector: Any, label: str) -> Any:
    """One gradient for a vector, from those of its entries."""
    return registry.frontend_of(entries[0], label, vector).stack(entries, vector)
