"""A frame says along which loops each axis of each array runs, as the letters of an einsum do.

An op with reductions or draws has one. Broadcasting, channels, groups and dropped axes are then all the same thing: an
array or a value runs along some of the loops, its span, and is constant along the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from nonlin._ir.expr import Expr
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import topological

Span = frozenset[int]
# The loops of each of an array's axes: none for one of size 1, and two for one that is cut into groups.
View = tuple[tuple[int, ...], ...]


def span_of(view: View) -> Span:
    return frozenset(loop for axis in view for loop in axis)


class Frame(NamedTuple):
    """A packed array is described by one of its halves."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    groups: tuple[tuple[int, int], ...] = ()  # (loop, its size) for each that counts groups

    @property
    def rank(self) -> int:
        return 1 + max((loop for view in self.inputs for loop in span_of(view)), default=-1)

    @property
    def bulk(self) -> int:
        """The position of the input that runs along most loops. A value that lacks any of those is a statistic."""
        return max(range(len(self.inputs)), key=lambda position: len(span_of(self.inputs[position])))

    def is_small(self, span: Span) -> bool:
        return not span >= span_of(self.inputs[self.bulk])

    def loop_order(self, axes: Iterable[int]) -> list[int]:
        """The loops from the slowest to the fastest, given that order of the bulk's axes. Those it lacks come first."""
        bulk = self.inputs[self.bulk]
        return [*sorted(set(range(self.rank)) - span_of(bulk)), *(loop for axis in axes for loop in bulk[axis])]

    def view_for(self, span: Span) -> View:
        """For a new array."""
        return next((view for view in self.inputs if span_of(view) == span), tuple((loop,) for loop in sorted(span)))

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        """Those of the loops, each from the first input that runs along it. They may be symbols."""
        sizes: dict[int, Any] = dict(self.groups)
        for view, shape in zip(self.inputs, shapes, strict=True):
            for axis, size in zip(view, shape, strict=False):
                if axis and axis[-1] not in sizes:
                    sizes[axis[-1]] = size // sizes[axis[0]] if len(axis) > 1 else size
        return tuple(sizes.get(loop, 1) for loop in range(self.rank))


def shape_in(view: View, sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(prod(sizes[loop] for loop in axis) for axis in view)


class Spans(dict[Expr, Span]):
    """That of any expression of these inputs. What is declared about a value counts, since its tangent may need it."""

    def __init__(self, inputs: Iterable[Expr], frame: Frame) -> None:
        super().__init__(zip(inputs, map(span_of, frame.inputs), strict=True))

    def __missing__(self, root: Expr) -> Span:
        for expr in topological([root], lambda expr: () if expr in self else expr.args):
            if expr not in self:
                own = frozenset(expr.attr[1] if expr.op == "loop_random" else ()).union(*map(self.get, expr.args))  # type: ignore[arg-type]
                self[expr] = own.difference(expr.attr) if expr.op in FOLDS else own
        return self[root]
