"""Shapes and strides: what an op's results look like, and where each element of each operand is."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import Frame, View, shape_in
from nonlin._kernels.op import Op, parts

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """An array without its data. Front ends accept one in place of an input whose values the op does not read."""

    dtype: DType
    shape: Shape = ()
    strides: Shape = ()  # bytes

    @property
    def size(self) -> int:
        return prod(self.shape)

    def dense(self, dtype: DType) -> Operand:
        """The same shape and stride order, without gaps."""
        return dense(dtype, self.shape, axis_order(self.shape, self.strides))


NUMBER = Operand(dtypes.NUMBER)


class Access(NamedTuple):
    """Where a kernel reads or writes one value, as the loops run over the broadcast shape."""

    source: int  # position among the op's inputs followed by its results
    dtype: DType
    offset: int  # bytes
    strides: Shape  # bytes
    summed: bool = False  # the address is that of a float64 accumulator, laid out as the result is
    largest: bool = False  # and that keeps a maximum instead
    rough: bool = False  # or a few terms may be added in the compute type first
    is_own: bool = False  # another stage wrote it, so a NaN in it has no payload
    ahead: bool = False  # it is not read, but fetched into the cache
    seed: int | None = None  # for a draw, the source of its seed; its address is its place in the stream

    @property
    def place(self) -> tuple[int, int]:
        return self.source, self.offset


class Loops(NamedTuple):
    """A loop nest, outermost first, that runs through the result in memory order."""

    sizes: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    results: tuple[Operand, ...]


def axis_order(shape: Shape, strides: Shape) -> list[int]:
    """Axes from the slowest in memory to the fastest. Those that say nothing about it keep their place."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -abs(strides[axis])), strict=True))
    return [ranked.get(axis, axis) for axis in range(len(shape))]


def dense(dtype: DType, shape: Shape, order: Sequence[int]) -> Operand:
    """Along an axis that `order` leaves out, it is broadcast."""
    strides, step = [0] * len(shape), dtype.size
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Operand(dtype, shape, tuple(strides))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if k == axis % len(shape) else each for k, each in enumerate(shape))


def _piece_shape(op: Op, position: int, shape: Shape) -> Shape:
    """The shape of one half of a packed input, or of the whole of any other."""
    axis = op.axes[position]
    if axis is None:
        return shape
    if not -len(shape) <= axis < len(shape) or shape[axis] % 2:
        raise ValueError(f"{op.name}: {op.names[position]} must have an even size along axis {axis}, got shape {shape}")
    return resized(shape, axis, shape[axis] // 2)


def broadcast_shape(op: Op, shapes: Sequence[Shape]) -> Shape:
    """The shape that the op iterates over. Raises ValueError for shapes that do not go together."""
    pieces = {
        position: _piece_shape(op, position, tuple(shape))
        for position, shape in enumerate(shapes)
        if not op.inputs[position].is_condition
    }
    if op.frame is not None:
        return _loop_sizes(op, op.frame, [*pieces.values()])
    whole: Shape = ()
    for position, shape in pieces.items():
        if position in op.unbroadcast:
            continue
        rank = max(len(whole), len(shape))
        pairs = list(zip((1,) * (rank - len(whole)) + whole, (1,) * (rank - len(shape)) + shape, strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ValueError(f"{op.name}: {op.names[position]} must broadcast with shape {whole}, got shape {shape}")
        whole = tuple(b if a == 1 else a for a, b in pairs)
    for position in op.unbroadcast:
        if pieces[position] != whole:
            raise ValueError(
                f"{op.name}: {op.names[position]} must have the output's shape {whole}, got shape {pieces[position]}"
            )
    return whole


def _loop_sizes(op: Op, frame: Frame, shapes: Sequence[Shape]) -> Shape:
    sizes = frame.sizes(shapes)
    for name, view, shape in zip(op.names, frame.inputs, shapes, strict=True):
        if shape != shape_in(view, sizes):
            raise ValueError(f"{op.name}: {name} must have shape {shape_in(view, sizes)}, got shape {shape}")
    return sizes


def loop_strides(operand: Operand, view: View, sizes: Shape) -> Shape:
    """An array's strides along each loop of a frame."""
    strides = [0] * len(sizes)
    for axis, stride in zip(view, operand.strides, strict=True):
        for loop in reversed(axis):
            strides[loop], stride = stride, stride * max(sizes[loop], 1)
    return tuple(strides)


def model_for(op: Op, index: int, operands: Sequence[Operand]) -> Operand:
    """What gives an output its memory order: its like, or the first input. In a frame that is the largest input, with
    its axes where the output has them."""
    if (frame := op.frame) is None:
        return operands[op.like[index] or 0]
    view, like = frame.outputs[index], op.like[index]
    position = frame.bulk if like is None else like
    if view == frame.inputs[position]:
        return operands[position]
    own = dict(zip(frame.inputs[position], zip(*operands[position][1:], strict=True), strict=True))
    pairs = [own.get(axis, (1, 0)) if axis else (1, 0) for axis in view]
    return Operand(operands[position].dtype, tuple(size for size, _ in pairs), tuple(stride for _, stride in pairs))


def _spread(operand: Operand, rank: int) -> Shape:
    """Strides over a shape of `rank` axes to which the operand is broadcast."""
    own = tuple(stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True))
    return (0,) * (rank - len(own)) + own


def _accesses(source: int, operand: Operand, axis: int | None, shape: Shape) -> list[Access]:
    if axis is None:
        return [Access(source, operand.dtype, 0, _spread(operand, len(shape)))]
    half = operand._replace(shape=resized(operand.shape, axis, operand.shape[axis] // 2))
    offsets = (0, half.shape[axis] * half.strides[axis])
    return [Access(source, operand.dtype, offset, _spread(half, len(shape))) for offset in offsets]


def result_type(op: Op, lead: DType) -> DType:
    """The dtype of the activation's result, given that of its first input."""
    if lead is dtypes.BOOL and not op.reals and 0 in op.booleans:
        return dtypes.FLOAT32
    return lead if lead.kind == "float" or (op.integers and lead in dtypes.INTEGERS) else dtypes.FLOAT64


def check_boolean(op: Op, position: int, dtype: DType) -> None:
    """~ and & would mean something else for integers, and for floats they come of a missing parenthesis."""
    if position in op.booleans and dtype not in (dtypes.BOOL, dtypes.NUMBER):
        raise TypeError(
            f"{op.name}: {op.names[position]} serves as a condition, so it must be boolean, got {dtype.name}; "
            "& and | bind tighter than >, so write (x > 0) & (y < 1)"
        )


def output_type(op: Op, result: DType, like: DType) -> DType:
    """The dtype of the gradient of an input of dtype `like`. That of a number or an integer is the compute type."""
    return like if like.kind == "float" else dtypes.compute_type(result, op.precision)


def results_of(op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """The layouts in which the op's results are allocated."""
    shape, lead = broadcast_shape(op, [operand.shape for operand in operands]), operands[0]
    dtype = result_type(op, lead.dtype)
    results = []
    for index, like in enumerate(op.like):
        if op.outputs[index].is_condition:
            results.append(Operand(dtypes.MASK, (-(-prod(shape) // 8),), (1,)))
            continue
        axis, model = op.output_axis(index), model_for(op, index, operands)
        full = shape_in(op.frame.outputs[index], shape) if op.frame else shape
        if like is not None and op.frame is None:
            full = model.shape
        elif axis is not None:
            axis = axis if axis < 0 else axis - len(lead.shape)
            full = resized(full, axis, 2 * full[axis])
        own = (op.own_type(index) or dtype) if like is None else output_type(op, dtype, operands[like].dtype)
        results.append(_like(model, own, full))
    return results


def _like(model: Operand, dtype: DType, shape: Shape) -> Operand:
    result = dense(dtype, shape, axis_order(shape, _spread(model, len(shape))))
    # An axis of size 1 may have any stride, but PyTorch reads channels_last from it.
    same = model[:2] == result[:2] and _spread(model, len(shape)) == _spread(result, len(shape))
    return model if same and model.size and min(model.strides, default=1) > 0 else result


def _describe(operand: Operand) -> str:
    return f"shape {operand.shape} and dtype {operand.dtype.name}"


def check_out(op: Op, out: Sequence[Operand], results: Sequence[Operand]) -> None:
    """`out` stands for the first results."""
    for given, expected in zip(out, results, strict=False):
        if given[:2] != expected[:2]:
            raise ValueError(f"{op.name}: out must have {_describe(expected)}, got {_describe(given)}")


def plan_loops(op: Op, operands: Sequence[Operand], out: Sequence[Operand]) -> Loops:
    """The reads are those of the pieces of `op.used` in order, the writes those of the parts of the outputs."""
    shape, results = broadcast_shape(op, [operand.shape for operand in operands]), results_of(op, operands)
    check_out(op, out, results)
    results[: len(out)] = out

    order = axis_order(shape, _spread(operands[0], len(shape)))
    bit_strides = dense(dtypes.MASK, shape, order).strides

    def accesses(source: int, operand: Operand, axis: int | None) -> list[Access]:
        if operand.dtype is dtypes.MASK:
            return [Access(source, dtypes.MASK, 0, bit_strides)]
        return _accesses(source, operand, axis, shape)

    reads = [each for k in sorted(op.used) for each in accesses(k, operands[k], op.axes[k])]
    writes: list[Access] = []
    for index, result in enumerate(results):
        summed = result.dtype is not dtypes.MASK and result.size != prod(shape) * len(parts(op.outputs[index]))
        target = result.dense(dtypes.FLOAT64) if summed else result
        found = accesses(len(operands) + index, target, op.output_axis(index))
        writes += [each._replace(dtype=result.dtype, summed=summed) for each in found]

    return nest(shape, order, reads, writes, results)


def nest(
    shape: Shape, order: Sequence[int], reads: Sequence[Access], writes: Sequence[Access], results: Sequence[Operand]
) -> Loops:
    """The fewest loops that run over these axes of `shape`, in this order."""
    sizes, axes = _coalesce(shape, order, [each.strides for each in (*reads, *writes)])

    def nested(each: Access) -> Access:
        return each._replace(strides=tuple(each.strides[axis] for axis in axes) or (0,))

    return Loops(sizes or (1,), tuple(map(nested, reads)), tuple(map(nested, writes)), tuple(results))


def _coalesce(shape: Shape, order: Sequence[int], strides: Sequence[Shape]) -> tuple[Shape, list[int]]:
    """Merge neighbouring axes that every operand steps through evenly. Returns each loop's size and fastest axis."""
    sizes: list[int] = []
    axes: list[int] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        if axes and all(each[axes[-1]] == each[axis] * shape[axis] for each in strides):
            sizes[-1] *= shape[axis]
            axes[-1] = axis
        else:
            sizes.append(shape[axis])
            axes.append(axis)
    return tuple(sizes), axes
