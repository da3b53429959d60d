"""Nodes that know of shapes: reductions, and marks that say what shape a value has or must have.

A formula is traced without its arguments' shapes, so these name axes as its author did. `_kernels/framing.py` then
replaces them, for one call's shapes, with the `loop_` nodes below, which name the loops of a frame.
"""

import operator
from collections.abc import Iterable
from types import EllipsisType
from typing import Any, TypeAlias

from nonlin._ir.expr import Expr, FormulaError, Real, node, real
from nonlin._ir.walk import MARKS, topological

Dims: TypeAlias = int | tuple[int | EllipsisType, ...] | list[int]

ONWARD = "..."  # among axes, all that follow the one before; in a shape, any number of axes
ANY_SIZE = "any size"  # in a normalized_shape
FOLDS = frozenset({"loop_sum", "loop_max"})
SHAPE_AWARE = MARKS | {"sum", "amax", "count"}  # of a traced formula


def knows_shapes(roots: Iterable[Expr]) -> bool:
    """Whether there is a reduction or a mark among these, or under them."""
    return any(expr.op in SHAPE_AWARE for expr in topological(roots))


def integer(value: Any, wanted: str, given: Any) -> int:
    if isinstance(value, Expr):
        raise FormulaError(f"{wanted}, got an argument of the formula: name that dim, or list it in static=")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise FormulaError(f"{wanted}, got {given!r}")
    return operator.index(value)


def axes(dim: Any) -> tuple[int | str, ...]:
    """As a node holds them."""
    given = [*dim] if isinstance(dim, tuple | list) else [dim]
    onward = len(given) > 1 and given[-1] is ...
    wanted = "dim must be an integer or a tuple of them"
    return *(integer(each, wanted, dim) for each in given[: len(given) - onward] or [dim]), *[ONWARD] * onward


def sizes(shape: Any, name: str) -> tuple[int | None, ...]:
    given = shape if isinstance(shape, tuple | list) else [shape]
    wanted = f"{name} must be an integer or a tuple of them"
    return tuple(None if each is ANY_SIZE else integer(each, wanted, shape) for each in given or [shape])


def reduced(op: str, x: Real, dim: Dims, groups: Any = None) -> Expr:
    """The "sum", the "amax" or the "count" of the elements along some axes, the first of which may be in groups."""
    if (x := real(x)).op == "const":
        raise FormulaError(f"a constant has no axes to reduce, got {x.attr}")
    count = None if groups is None else integer(groups, "the number of groups must be an integer", groups)
    return node(op, (x,), (axes(dim), count))


def squeezed(x: Real, dim: Dims) -> Expr:
    """Without these axes, which have size 1."""
    return node("squeezed", (real(x),), axes(dim))


def unsqueezed(x: Real, dim: int) -> Expr:
    """With a new axis of size 1, which is this one of the result's."""
    return node("unsqueezed", (real(x),), (integer(dim, "dim must be an integer", dim),))


def broadcast(x: Expr, *models: Expr) -> Expr:
    """x, in the shape to which it and these broadcast."""
    result = node("broadcast", tuple(map(real, (x, *models))))
    return result != 0 if x.is_condition else result


def shaped(x: Real, name: str, shape: Iterable[int | str | None], *, or_number: bool = False) -> Expr:
    """x, which must have this shape. None is any size."""
    return x if (x := real(x)).op == "const" and or_number else node("shaped", (x,), (name, tuple(shape), or_number))


def per_channel(values: Real, name: str, x: Expr) -> Expr:
    """`values`, which is a number or has one for each channel, along axis 1 of x."""
    return values if (values := real(values)).op == "const" else node("per_channel", (values, x), name)


def drawn_like(draw: Expr, x: Real) -> Expr:
    """A draw for each element of x."""
    return node("drawn_like", (draw, real(x)))


def plural(x: Expr, count: Expr, message: str) -> Expr:
    """x, where a count must not be 1."""
    return node("plural", (x, count), message)


def loop_sum(term: Expr, loops: Iterable[int]) -> Expr:
    """Over the whole of each loop, whether or not the term varies along it."""
    return node("loop_sum", (term,), attr) if (attr := tuple(sorted(loops))) else term


def loop_max(term: Expr, loops: Iterable[int]) -> Expr:
    """NaN if any term is, and −inf if there are none."""
    return node("loop_max", (term,), attr) if (attr := tuple(sorted(loops))) else term


def loop_count(loops: Iterable[int]) -> Expr:
    """The product of their sizes."""
    return node("loop_count", attr=attr) if (attr := tuple(sorted(loops))) else real(1)


def loop_random(seed: Expr, stream: int, loops: Iterable[int]) -> Expr:
    """Multiples of 2⁻²⁴ in [0, 1), numbered along these loops, of which the last is the fastest."""
    return node("loop_random", (seed,), (stream, tuple(loops)))
