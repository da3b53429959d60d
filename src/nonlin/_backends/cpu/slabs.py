"""Sums so large that their float64 accumulators would rival the input in size are taken a slab at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nonlin._kernels.layout import Operand, broadcast_shape
from nonlin._kernels.op import Op, derived

SLAB = 1 << 16  # accumulators


class Slab(NamedTuple):
    """A smaller call, with the same inputs and some of the results."""

    op: Op
    operands: tuple[Operand, ...]
    out: tuple[Operand, ...]
    sources: tuple[int, ...]  # the position of each of these in the whole call
    offsets: tuple[int, ...]  # bytes


@derived
def _only(op: Op, index: int) -> Op:
    return replace(op, outputs=op.outputs[index : index + 1], like=op.like[index : index + 1])


def _cut(operand: Operand, axis: int, start: int, stop: int) -> tuple[Operand, int]:
    """A slice along an axis counted from the last, and its offset. What is broadcast along it stays whole."""
    if -axis > len(operand.shape) or operand.shape[axis] == 1 or operand.dtype.kind == "mask":
        return operand, 0
    shape = list(operand.shape)
    shape[axis] = stop - start
    return operand._replace(shape=tuple(shape)), start * operand.strides[axis]


def slabs(op: Op, operands: Sequence[Operand], results: Sequence[Operand]) -> Iterator[Slab]:
    """Each result on its own, a large one in slices along its outermost axis."""
    elements = Operand(results[0].dtype, broadcast_shape(op, [each.shape for each in operands])).size
    for index, result in enumerate(results):
        sources, arrays = (*range(len(operands)), len(operands) + index), (*operands, result)
        if not SLAB < result.size < elements:
            yield Slab(_only(op, index), tuple(operands), (result,), sources, (0,) * len(arrays))
            continue
        axis = max((k for k in range(-len(result.shape), 0) if result.shape[k] > 1), key=lambda k: result.strides[k])
        size = result.shape[axis]
        step = max(SLAB * size // result.size, 1)
        for start in range(0, size, step):
            cuts, offsets = zip(*(_cut(each, axis, start, min(start + step, size)) for each in arrays), strict=True)
            yield Slab(_only(op, index), cuts[:-1], cuts[-1:], sources, offsets)
