"""A formula that knows of shapes, with shapes for its arguments that suit it."""

from collections.abc import Mapping
from math import lcm, prod
from typing import Any

import numpy as np

from nonlin._definition.effects import with_updates
from nonlin._definition.formula import MISSING, RUNTIME, Formula, Variant
from nonlin._definition.inlining import marked_for_channels
from nonlin._ir.expr import Expr, label
from nonlin._ir.primitives import is_along_channels
from nonlin._ir.reductions import ONWARD
from nonlin._ir.walk import inputs_of, topological
from nonlin._kernels.framing import Seeding, framed, is_shape_aware
from nonlin._kernels.layout import Shape
from nonlin._kernels.op import Op

_LEADING, _LAST = (3, 4, 2), 18  # a row of two vectors and a tail
_ENOUGH = 400  # elements


def traced(formula: Formula, parameters: Mapping[str, Any]) -> tuple[Variant, dict[str, Any]]:
    """Its trace and each argument's value, with the defaults and examples for what is not among `parameters`."""
    values = formula.bind((), {**formula.examples, **parameters})
    given = dict(zip(formula.names, values, strict=True))
    for name in ("dim", *formula.static):
        if given.get(name) is MISSING:
            raise TypeError(f"{formula.name}: needs a value for {name}; give one, or declare it in examples=")
    selectors = [tuple(each) if type(each) is list else each for each in formula.usual_selectors(parameters)]
    return formula.variant(tuple(selectors), values=values), given


def options(formula: Formula, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that choose the trace, as a report names them."""
    selectors = zip(formula.names, formula.usual_selectors(parameters), strict=True)
    return {name: each for name, each in selectors if each is not RUNTIME and name != "inplace"}


def needs_shapes(formula: Formula, parameters: Mapping[str, Any]) -> bool:
    return is_shape_aware(traced(formula, parameters)[0].op)


def _bulk(op: Op) -> Shape:
    """A small shape with every axis that the formula names, and every size that it asks for."""
    rank, sizes, multiples = 2, dict[int, int](), dict[int, int]()
    for expr in topological(op.outputs):
        if expr.op in ("sum", "amax", "count"):
            dims, groups = expr.attr
            rank = max(rank, *(3 if dim == ONWARD else max(dim + 1, -dim) for dim in dims))
            multiples[dims[0]] = lcm(multiples.get(dims[0], 1), max(groups or 1, 1))
        elif expr.op == "shaped" and not expr.attr[2] and (wanted := expr.attr[1]):
            start = -len(wanted) if wanted[0] == ONWARD else 0
            rank = max(rank, len(wanted))
            sizes |= {k: size for k, size in enumerate(wanted, start) if isinstance(size, int)}
    shape = [*(_LEADING[min(k, 2)] for k in range(rank - 1)), _LAST]
    fixed = {axis % rank: 2 * each for axis, each in multiples.items() if each > 1}
    fixed |= {axis % rank: size for axis, size in sizes.items()}
    shape = [fixed.get(axis, size) for axis, size in enumerate(shape)]
    for axis in range(rank):
        if axis not in fixed and prod(shape) > _ENOUGH:
            shape[axis] = 2
    return tuple(shape)


def _demanded(op: Op, bulk: Shape) -> dict[Expr, Shape]:
    """The shapes of the weights."""
    found: dict[Expr, Shape] = {}
    for expr in topological(op.outputs):
        if expr.op == "shaped" and expr.attr[2]:
            shape = tuple(size or bulk[k] for k, size in enumerate(expr.attr[1], -len(expr.attr[1])))
            found |= dict.fromkeys(inputs_of(expr.args[:1]), shape)
        elif expr.op == "per_channel" or is_along_channels(expr):
            found |= dict.fromkeys(inputs_of(expr.args[:1]), bulk[1:2])
    return found


class Shaped:
    """An array that is given keeps its shape. A weight gets the shape that the formula asks of it. Any other parameter
    is a number if it has a value, and like x if it has none.

    `op` is the traced one, with running statistics as further results, and `values` has its inputs' known values.
    """

    def __init__(self, formula: Formula, parameters: Mapping[str, Any]) -> None:
        self.variant, given = traced(formula, parameters)
        op = with_updates(self.variant.op, self.variant.updates)
        self.leaves = op.inputs[: len(op.inputs) - len(self.variant.draws)]
        for name in (formula.names[position] for position, _ in self.variant.vectors):
            given |= {f"{name}[{index}]": each for index, each in enumerate(given[name])}
        known = {leaf: value for leaf in self.leaves if (value := given[label(leaf)]) is not MISSING}
        self.values = {leaf: _as_array(value) for leaf, value in known.items() if value is not None}
        channelwise = [k for k, leaf in enumerate(self.leaves) if label(leaf).partition("[")[0] in formula.channelwise]
        self.op = marked_for_channels(op, tuple(channelwise))

        first = self.leaves[0]
        whole = list(self.values[first].shape if first in self.values else _bulk(self.op))
        bulk, packed = whole.copy(), op.axes[0]
        if packed is not None and first in self.values:
            bulk[packed] //= 2
        elif packed is not None:
            whole[packed] *= 2
        demanded = _demanded(self.op, tuple(bulk))
        self.shapes = {leaf: demanded.get(leaf, () if leaf in self.values else tuple(bulk)) for leaf in self.leaves}
        self.shapes |= {first: tuple(whole)} | {leaf: value.shape for leaf, value in self.values.items() if value.ndim}
        self.data = {self.leaves[position] for position in self.variant.data}
        self.settings = {label(leaf): float(value) for leaf, value in self.values.items() if not self.shapes[leaf]}
        self.settings |= options(formula, parameters)

    def halved(self) -> list[Shape]:
        """The inputs' shapes as a frame takes them, which for a packed one is that of a half."""
        return [
            tuple(size // 2 if axis is not None and k == axis % len(shape) else size for k, size in enumerate(shape))
            for shape, axis in zip(self.shapes.values(), self.op.axes, strict=False)
        ]

    def framed(self, *, seeded: bool = False) -> Op:
        """Unless it is `seeded`, the draws are its last inputs."""
        shapes = [self.shapes[leaf] for leaf in self.leaves]
        seeding = Seeding(self.variant.draws, lambda position: range(len(shapes[position])))
        return framed(self.op, shapes, lambda size: size == 1, seeding if seeded and self.variant.draws else None)

    def __str__(self) -> str:
        return ", ".join(f"{label(leaf)} of shape {shape}" for leaf, shape in self.shapes.items() if shape)


def _as_array(value: Any) -> Any:
    return np.array(value.detach().cpu().double().tolist() if hasattr(value, "detach") else value, np.float64)
