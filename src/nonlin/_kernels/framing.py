"""Fit a traced formula to the shapes of a call: check them, and give the op a frame.

Every value gets the shape that it would have as an array. Axes that broadcast against each other become one loop.
The result depends only on ranks and on which sizes are 1, so calls that differ in other sizes get the same op.
The memory order in which elements take their draws is part of the op, so the backward pass draws the same numbers
whatever becomes of its tensors' layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nonlin._ir import reductions
from nonlin._ir.expr import Expr, node, variable
from nonlin._ir.primitives import is_along_channels
from nonlin._ir.reductions import ONWARD, SHAPE_AWARE
from nonlin._ir.walk import MARKS, rebuild, topological, transform
from nonlin._kernels import dtypes
from nonlin._kernels.frames import Frame, View, span_of
from nonlin._kernels.op import Op, derived

SEED = variable("seed[0]")


class AxisError(ValueError, IndexError):
    """NumPy and PyTorch raise the second."""


class Seeding(NamedTuple):
    """For draws that are made inside the kernel, from a seed that is the op's last input."""

    bounds: Sequence[tuple[Expr, Expr]]
    order: Callable[[int], Sequence[int]]  # an input's axes from the slowest in memory to the fastest


@dataclass(eq=False)
class _Axis:
    """One whose size is not 1. That may be a symbol, or None if it is not known."""

    size: Any
    owner: str
    groups: int = 1
    same_as: _Axis | None = None

    @property
    def root(self) -> _Axis:
        axis = self
        while axis.same_as is not None:
            axis = axis.same_as
        return axis


_Shape = tuple[_Axis | None, ...]


def _sizes(shape: _Shape) -> tuple[Any, ...]:
    return tuple(1 if axis is None else axis.root.size for axis in shape)


def _is_void(shape: _Shape) -> bool:
    """PyTorch's batch_norm takes the shape (0,) for no samples of no channels."""
    return len(shape) == 1 and bool(_sizes(shape)[0] == 0)


def _differ(a: Any, b: Any) -> bool:
    return a is not None and b is not None and bool(a != b)


@derived
def is_shape_aware(op: Op) -> bool:
    return reductions.knows_shapes(op.outputs)


@derived
def has_own_shapes(op: Op) -> bool:
    """Otherwise it is element-wise, dropout aside, and each result has the shape of all its arguments."""
    return any(
        expr.op in SHAPE_AWARE and expr.op not in ("drawn_like", "broadcast") for expr in topological(op.outputs)
    )


class _Inference:
    def __init__(self, op: Op, shapes: Sequence[Sequence[Any]], is_one: Callable[[Any], bool]) -> None:
        self.op, self.draws = op, op.inputs[len(shapes) :]
        self.shapes: dict[Expr, _Shape] = {}
        for leaf, name, packed, given in zip(op.inputs, op.names, op.axes, shapes, strict=False):
            sizes = list(given)
            if packed is not None:
                if not -len(sizes) <= packed < len(sizes) or _differ(sizes[packed] and sizes[packed] % 2, 0):
                    raise self.error(f"{name} must have an even size along axis {packed}, got shape {tuple(given)}")
                sizes[packed] = sizes[packed] and sizes[packed] // 2
            self.shapes[leaf] = tuple(None if is_one(size) else _Axis(size, name) for size in sizes)
        self.results: list[_Shape] = []
        self.folded: dict[Expr, tuple[list[_Axis], _Axis | None]] = {}  # whole axes, and one that is in groups

    def error(self, message: str, kind: type[ValueError] = ValueError) -> ValueError:
        return kind(f"{self.op.name}: {message}")

    def run(self) -> None:
        order = topological(self.op.outputs)
        models = {expr.args[0]: expr.args[1] for expr in order if expr.op == "drawn_like"}
        models = {draw: models.get(draw, self.op.inputs[0]) for draw in self.draws}
        for expr in topological(
            [*self.op.outputs, *models], lambda expr: [models[expr]] if expr in models else expr.args
        ):
            if expr in models:
                self.shapes[expr] = self.shapes[models[expr]]
            elif expr not in self.shapes:
                self.shapes[expr] = self.shape(expr, [self.shapes[arg] for arg in expr.args])
        self.results = [self.shapes[output] for output in self.op.outputs]
        if not has_own_shapes(self.op):  # what is read may run along the channels, so it counts through the results
            unread = [self.shapes[leaf] for leaf in self.op.inputs if leaf not in {*order}]
            self.results = [self.broadcast([*self.results, *unread])] * len(self.results)
        for result, position in zip(self.results, self.op.like, strict=True):
            if position is not None and sum(map(bool, result)) > sum(
                map(bool, own := self.shapes[self.op.inputs[position]])
            ):
                wanted = tuple(size for size in _sizes(result) if _differ(size, 1))
                raise self.error(
                    f"{self.op.names[position]} is updated in place, so it must have shape {wanted}, got {_sizes(own)}"
                )
        for shape in self.shapes.values():
            if len({axis.root for axis in shape if axis}) < sum(map(bool, shape)):
                raise self.error(
                    "an axis would have to run along two axes of one value. Keep a reduced axis with keepdim=True, "
                    "and give a 1-D argument that is used in two ways the shape in which it is to broadcast"
                )

    def shape(self, expr: Expr, args: list[_Shape]) -> _Shape:
        match expr.op:
            case "sum" | "amax":
                return self.reduced(expr, args[0])
            case "count":
                self.reduced(expr, args[0])
                return ()
            case "squeezed":
                dropped = self.positions(expr.attr, args[0])
                return tuple(axis for k, axis in enumerate(args[0]) if k not in dropped)
            case "unsqueezed":
                (k,) = self.positions(expr.attr, (*args[0], None))
                return (*args[0][:k], None, *args[0][k:])
            case "shaped":
                self.check_shape(args[0], *expr.attr)
            case "plural" if self.is_single(expr.args[1]):
                raise self.error(f"{expr.attr}, got shape {_sizes(args[0])}")
            case "per_channel":
                return self.along_channels(args[0], args[1], expr.attr)
            case "surrogate" if is_along_channels(expr):
                return self.along_channels(args[0], args[2]) if len(args[0]) == 1 else args[0]
        return self.broadcast(args)

    def is_single(self, count: Expr) -> bool:
        """An axis with labels has a loop even if its size is 1."""
        whole, grouped = self.folded[count]
        return not grouped and all(isinstance(axis.size, int) and axis.size == 1 for axis in whole)

    def broadcast(self, shapes: Sequence[_Shape]) -> _Shape:
        whole: _Shape = ()
        for shape in shapes:
            rank = max(len(whole), len(shape))
            pairs = [*zip((None,) * (rank - len(whole)) + whole, (None,) * (rank - len(shape)) + shape, strict=True)]
            for a, b in pairs:
                if a and b and a.root is not b.root:
                    if _differ(a.root.size, b.root.size):
                        raise self.error(
                            f"{b.owner} must broadcast with shape {_sizes(whole)}, got shape {_sizes(shape)}"
                        )
                    self.cut(a.root, b.root.groups)
                    a.root.size = b.root.size if a.root.size is None else a.root.size
                    b.root.same_as = a.root
            whole = tuple(a or b for a, b in pairs)
        return whole

    def cut(self, axis: _Axis, groups: int) -> None:
        if groups > 1 and axis.groups not in (1, groups):
            raise self.error(f"one formula cuts an axis into one number of groups, got {axis.groups} and {groups}")
        axis.groups = max(axis.groups, groups)

    def positions(self, dims: Sequence[Any], shape: _Shape) -> list[int]:
        """As in PyTorch, a single value has an axis 0. Axes from one past the last onward are none."""
        rank, onward = len(shape), dims[-1] == ONWARD
        named, reach = dims[: len(dims) - onward], max(rank, 1)
        for k, dim in enumerate(named):
            if not -reach <= dim < reach and not (onward and k == len(named) - 1 and (dim == rank or _is_void(shape))):
                raise self.error(
                    f"dim must be from {-reach} to {reach - 1} for shape {_sizes(shape)}, got {dim}", AxisError
                )
        found = [dim + reach * (dim < 0) for dim in named]
        found += range(found[-1] + 1, rank) if onward else ()
        if len(set(found)) < len(found):
            raise self.error(f"dim must name each axis once, got {tuple(named)} for shape {_sizes(shape)}")
        return [k for k in found if k < rank]

    def reduced(self, expr: Expr, shape: _Shape) -> _Shape:
        dims, groups = expr.attr
        positions, grouped = self.positions(dims, shape), None
        if groups is not None:
            size = _sizes(shape)[positions[0]] if positions else 1
            if groups < 1 or _differ(size and size % groups, 0):
                raise self.error(
                    f"the number of groups must divide axis {dims[0]}, got {groups} for shape {_sizes(shape)}"
                )
            if grouped := shape[positions.pop(0)] if positions else None:
                self.cut(grouped.root, groups)
        self.folded[expr] = [axis for k in positions if (axis := shape[k])], grouped
        return tuple(None if k in positions else axis for k, axis in enumerate(shape))

    def check_shape(self, shape: _Shape, name: str, wanted: Sequence[Any], or_number: bool) -> None:
        sizes, pattern = _sizes(shape), list(wanted)
        if ONWARD in pattern and len(sizes) >= len(pattern) - 1:
            at = pattern.index(ONWARD)
            pattern[at : at + 1] = [None] * (len(sizes) - len(pattern) + 1)
        fits = ONWARD not in pattern and len(pattern) == len(sizes) and not any(map(_differ, pattern, sizes))
        if not (fits or (or_number and not sizes) or (wanted == (None, None, ONWARD) and _is_void(shape))):
            spelled = str(tuple(wanted)).replace("None", "any").replace("'", "")
            raise self.error(f"{name} must have shape {spelled}, got shape {sizes}")

    def along_channels(self, values: _Shape, x: _Shape, name: str | None = None) -> _Shape:
        """Without a name this is prelu's rule, by which one value serves all channels."""
        if name is not None and _is_void(x):
            return self.broadcast([x, values])
        channels = x[1:2] or (None,)
        if name is not None or values[0]:
            self.check_shape(values, name or values[0].owner, _sizes(channels), True)  # type: ignore[union-attr]
        return (*self.broadcast([channels, values]), *[None] * (len(x) - 2)) if values and len(x) > 1 else ()


class _Numbering:
    """Loops are numbered as the inputs' axes come."""

    def __init__(self, inference: _Inference) -> None:
        self.inference, self.loops = inference, dict[_Axis, tuple[int, ...]]()
        for leaf in inference.op.inputs:
            for axis in filter(None, inference.shapes[leaf]):
                first = sum(map(len, self.loops.values()))
                self.loops.setdefault(axis.root, tuple(range(first, first + 1 + (axis.root.groups > 1))))
        self.groups = tuple((loops[0], axis.groups) for axis, loops in self.loops.items() if axis.groups > 1)

    def view(self, shape: _Shape) -> View:
        return tuple(self.loops[axis.root] if axis else () for axis in shape)

    def visit(self, expr: Expr, args: list[Expr]) -> Expr:
        if expr in self.inference.folded:
            whole, grouped = self.inference.folded[expr]
            loops = [loop for axis in whole for loop in self.loops[axis.root]]
            loops += self.loops[grouped.root][expr.attr[1] > 1 :] if grouped else ()
            if expr.op == "count":
                return reductions.loop_count(loops)
            return (reductions.loop_sum if expr.op == "sum" else reductions.loop_max)(args[0], loops)
        if expr.op in MARKS or is_along_channels(expr):
            return args[0]
        if expr.op == "half":
            return node("half", expr.args, (expr.attr[0], self.from_end(expr.attr[1])))
        return rebuild(expr, args)

    def from_end(self, packed: int) -> int:
        """So that a batch axis in front does not move it."""
        return packed if packed < 0 else packed - len(self.inference.shapes[self.inference.op.inputs[0]])


def _drawn(numbering: _Numbering, frame: Frame, seeding: Seeding) -> Mapping[Expr, Expr]:
    """Elements are numbered in the memory order of the largest input, in which a kernel walks them. The bounds are
    halved, since their distance may overflow."""
    order = frame.loop_order(seeding.order(frame.bulk))
    drawn = {}
    for stream, (draw, (low, high)) in enumerate(zip(numbering.inference.draws, seeding.bounds, strict=True)):
        span = span_of(numbering.view(numbering.inference.shapes[draw]))
        unit = reductions.loop_random(SEED, stream, filter(span.__contains__, order))
        drawn[draw] = unit if (low.attr, high.attr) == (0, 1) else 2 * (low / 2 + (high / 2 - low / 2) * unit)
    return drawn


def framed(
    op: Op, shapes: Sequence[Sequence[Any]], is_one: Callable[[Any], bool], seeding: Seeding | None = None
) -> Op:
    """`shapes` has one for each input but the draws, which come last. Without `seeding` those stay inputs."""
    inference = _Inference(op, shapes, is_one)
    inference.run()
    numbering, inputs = _Numbering(inference), op.inputs[: len(shapes)] if seeding else op.inputs
    views = tuple(numbering.view(inference.shapes[leaf]) for leaf in inputs)
    results = [
        numbering.view(own) if k is None else views[k] for own, k in zip(inference.results, op.like, strict=True)
    ]
    frame = Frame(views, tuple(results), numbering.groups)
    drawn = _drawn(numbering, frame, seeding) if seeding else {}
    outputs = transform(op.outputs, lambda expr, args: drawn[expr] if expr in drawn else numbering.visit(expr, args))
    if seeding:
        inputs, frame = (*inputs, SEED), frame._replace(inputs=(*frame.inputs, ()))
    packed = None if op.axes[0] is None else numbering.from_end(op.axes[0])
    return _interned(op, inputs, tuple(outputs), packed, frame)


@derived
def _interned(op: Op, inputs: tuple[Expr, ...], outputs: tuple[Expr, ...], packed: int | None, frame: Frame) -> Op:
    is_wide = any(op.own_type(index) is dtypes.FLOAT64 for index in range(len(outputs)))
    return replace(
        op,
        inputs=inputs,
        outputs=outputs,
        axes=(packed, *[None] * (len(inputs) - 1)),
        parameters=tuple(range(min(op.parameters, default=len(inputs)), len(inputs))),
        precision="high" if is_wide else op.precision,
        integers=False,
        frame=frame,
    )
