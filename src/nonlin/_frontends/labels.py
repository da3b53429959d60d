"""The labels of an axis, for pandas and for xarray, which both keep them in a pandas Index."""

from collections import Counter
from dataclasses import replace
from typing import Any

from nonlin._kernels.layout import Shape, broadcast_shape
from nonlin._kernels.op import Op


def half_shape(op: Op, packed: Shape) -> Shape:
    """The shape of one half of the op's first input. The first half lends its labels to the result."""
    return broadcast_shape(replace(op, unbroadcast=()), [packed])


def order_of(own: Any, wanted: Any, label: str, axis: str) -> Any:
    """The positions in `own` of the labels `wanted`, or None if the two agree already.

    Labels may come in another order. Missing ones are refused, where arithmetic would drop them or make up NaNs.
    """
    if own.nlevels > 1 and own.names != wanted.names and Counter(own.names) == Counter({*wanted.names} - {None}):
        own = own.reorder_levels(wanted.names)  # pandas too matches levels by name
    if own.equals(wanted):
        return None
    if len(own) == len(wanted) and own.is_unique and wanted.is_unique:
        positions = own.get_indexer(wanted)
        if (positions >= 0).all():
            return positions
    raise ValueError(f"{label} must have the input's labels along {axis}, {_brief(wanted)}, got {_brief(own)}")


def _brief(index: Any) -> str:
    return repr(index[:4].tolist()) if len(index) <= 4 else f"{index[:3].tolist()} and {len(index) - 3} more"
