"""The rules of `_kernels.layout` for sizes that may be symbols. None of this fixes a size that could stay free."""

from collections.abc import Sequence
from functools import cmp_to_key
from math import prod
from typing import Any

import torch

from nonlin._frontends.torch import private
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of, shape_of
from nonlin._kernels import dtypes, layout
from nonlin._kernels.frames import shape_in
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor
Shape = tuple[Any, ...]


def surely(condition: Any) -> bool:
    """False also for a condition on sizes that depend on data, which cannot be decided."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports SymPy, which eager calls do without

    return guard_or_false(condition)


def same(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(surely(m == n) for m, n in zip(a, b, strict=True))


def _is_concrete(shapes: Sequence[Shape]) -> bool:
    return all(type(size) is int for shape in shapes for size in shape)


def _piece(op: Op, position: int, shape: Shape) -> Shape:
    axis = op.axes[position]
    if axis is None:
        return shape
    message = f"{op.name}: {op.names[position]} must have an even size along axis {axis}"
    private.require_of_sizes()(-len(shape) <= axis < len(shape) and shape[axis] % 2 == 0, lambda: message)
    return layout.resized(shape, axis, shape[axis] // 2)


def broadcast_shape(op: Op, args: Sequence[Any]) -> Shape:
    """The shape that the op iterates over. Raises for shapes that do not go together."""
    shapes = [*map(shape_of, args)]
    if _is_concrete(shapes):
        return layout.broadcast_shape(op, shapes)
    pieces = {k: _piece(op, k, shape) for k, shape in enumerate(shapes) if not op.inputs[k].is_condition}
    if op.frame is not None:
        sizes = op.frame.sizes([*pieces.values()])
        for k, view in enumerate(op.frame.inputs):
            _require_shape(pieces[k], shape_in(view, sizes), f"{op.name}: {op.names[k]} must have shape")
        return sizes
    whole = tuple(torch.broadcast_shapes(*(shape for k, shape in pieces.items() if k not in op.unbroadcast)))
    for k in op.unbroadcast:
        _require_shape(pieces[k], whole, f"{op.name}: {op.names[k]} must have the output's shape")
    return whole


def _require_shape(given: Shape, expected: Shape, message: str) -> None:
    for holds in (len(given) == len(expected), *(m == n for m, n in zip(given, expected, strict=False))):
        if holds is not True:
            private.require_of_sizes()(holds, lambda: f"{message} {expected}, got shape {given}")


def check_out(op: Op, out: Tensor, result: Tensor) -> None:
    if out.dtype != result.dtype:
        raise ValueError(f"{op.name}: out must have dtype {result.dtype}, got {out.dtype}")
    _require_shape(shape_of(out), shape_of(result), f"{op.name}: out must have shape")


def result_shape(op: Op, index: int, args: Sequence[Any], whole: Shape) -> Shape:
    like, axis = op.like[index], op.output_axis(index)
    if op.frame is not None:
        whole = shape_in(op.frame.outputs[index], whole)
    elif like is not None:
        return shape_of(args[like])
    if axis is None:
        return whole
    axis = axis if axis < 0 else axis - len(shape_of(args[0]))
    return layout.resized(whole, axis, 2 * whole[axis])


def axis_order(model: Operand, rank: int) -> list[int]:
    """The axes of a result of this rank, from the slowest in memory to the fastest, in the order of `model`'s."""
    strides = {
        axis: stride
        for axis, (size, stride) in enumerate(zip(model.shape, model.strides, strict=True), rank - len(model.shape))
        if not (surely(size <= 1) or surely(stride == 0))
    }

    def compare(a: int, b: int) -> int:
        # A stride of n is the smaller beside one of n·rows, though the number of rows may be unknown.
        m, n = strides[a], strides[b]
        return -1 if surely(m > n) or (not surely(m <= n) and surely(m % n == 0)) else 0

    ranked = dict(zip(strides, sorted(strides, key=cmp_to_key(compare)), strict=True))
    return [ranked.get(axis, axis) for axis in range(rank)]


def empty_results(op: Op, args: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Tensors with the shapes, dtypes and strides of a kernel's results."""
    operands = [operand_of(op, position, arg) for position, arg in enumerate(args)]
    whole, dtype = broadcast_shape(op, args), layout.result_type(op, operands[0].dtype)
    results = []
    for index, like in enumerate(op.like):
        if op.outputs[index].is_condition:
            results.append(torch.empty((prod(whole) + 7) // 8, dtype=TORCH_DTYPES[dtypes.MASK], device=device))
            continue
        model, shape = layout.model_for(op, index, operands), result_shape(op, index, args, whole)
        own = TORCH_DTYPES[op.own_type(index) or dtype if like is None else layout.output_type(op, dtype, model.dtype)]
        results.append(torch.empty_permuted(shape, axis_order(model, len(shape)), dtype=own, device=device))
    return results
