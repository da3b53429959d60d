"""The labels of an axis, for pandas and for xarray, which both keep them in a pandas Index."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nonlin._kernels.frames import Frame
from nonlin._kernels.layout import Shape, broadcast_shape
from nonlin._kernels.op import Op


def half_shape(op: Op, packed: Shape) -> Shape:
    """The shape of one half of the op's first input. The first half lends its labels to the result."""
    return broadcast_shape(replace(op, unbroadcast=(), frame=None), [packed])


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


class Named(int):
    """The size of an axis with labels. It never broadcasts, so it gets a loop even if it is 1."""


class Axis(NamedTuple):
    """One of an argument's."""

    position: int
    number: int


class Owners(dict[Hashable, Axis]):
    """For the loops of each axis of a frame, the first of the `labelled` arguments that runs along them."""

    def __init__(self, frame: Frame, labelled: Sequence[int]) -> None:
        self.frame = frame
        for position in labelled:
            for number, loops in enumerate(frame.inputs[position]):
                self.setdefault(loops, Axis(position, number))

    def of_result(self, op: Op, index: int) -> list[Axis | None]:
        """Whose labels each axis of a result takes. One that is reduced, or that only plain arrays have, has none."""
        like, view = op.like[index], self.frame.outputs[index]
        return [self.get(loops) for loops in view] if like is None else [Axis(like, k) for k in range(len(view))]


def _brief(index: Any) -> str:
    return repr(index[:4].tolist()) if len(index) <= 4 else f"{index[:3].tolist()} and {len(index) - 3} more"
