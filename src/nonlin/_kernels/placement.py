"""Where the arrays of an op's stages lie, for operands of particular layouts. Compiled backends start here."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from math import prod

from nonlin._kernels import stages
from nonlin._kernels.dtypes import FLOAT32, FLOAT64, NUMBER, DType
from nonlin._kernels.frames import Span
from nonlin._kernels.layout import (
    Access,
    Loops,
    Operand,
    Shape,
    axis_order,
    broadcast_shape,
    check_out,
    dense,
    loop_strides,
    nest,
    result_type,
    results_of,
)
from nonlin._kernels.op import Op
from nonlin._kernels.philox import STREAM
from nonlin._kernels.stages import Array, Options, Stage


class Placement:
    """A call's values are its inputs, then its results. `zero` is the source of one more, which is 0: a count or a
    draw is an offset from that."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand], zero: int) -> None:
        assert op.frame is not None
        self.op, self.frame, self._operands, self._zero = op, op.frame, operands, zero
        self.sizes = broadcast_shape(op, [operand.shape for operand in operands])
        results = results_of(op, operands)
        check_out(op, out, results)
        self.results = (*out, *results[len(out) :])
        self.result = result_type(op, operands[0].dtype)
        bulk, view = operands[self.frame.bulk], self.frame.inputs[self.frame.bulk]
        axes = [axis for axis in axis_order(bulk.shape, bulk.strides) if view[axis]]
        self.order = self.frame.loop_order(axes)
        # The loops of the fastest axis, if it is cut into groups.
        self.together: Span = frozenset(view[axes[-1]] if axes and len(view[axes[-1]]) > 1 else ())

    def stages(self, *, apart: bool = False, carry: bool = False) -> Sequence[Stage]:
        wide = tuple(position for position, each in enumerate(self._operands) if each.dtype is FLOAT64)
        return stages.stages(self.op, self.result, wide, Options(self.together, apart, carry))

    def accuracy(self, all_stages: Sequence[Stage], stage: Stage) -> DType:
        """The dtype whose polynomials a stage uses. All large stages use the same, so that they agree on each value."""
        if stage.op.precision == "high" or self.result is FLOAT64:
            return FLOAT64
        gradients = [result.dtype for result, like in zip(self.results, self.op.like, strict=True) if like is not None]
        # A 16-bit type's tanh is for results alone, and a stage's output may be read by the next.
        has_rough_tanh = any(y.op == "tanh" for each in all_stages for y in each.op.outputs)
        return FLOAT32 if has_rough_tanh or any(each.size > 2 for each in gradients) else self.result

    def elements(self, span: Span, sizes: Shape | None = None) -> int:
        return prod((sizes or self.sizes)[loop] for loop in span)

    def dense_strides(self, span: Sequence[int] | Span, dtype: DType, sizes: Shape | None = None) -> Shape:
        """Those of a temporary. Its loops lie in memory as the data's do, unless they come as a sequence."""
        order = [loop for loop in self.order if loop in span] if isinstance(span, frozenset) else span
        return dense(dtype, sizes or self.sizes, order).strides

    def access(self, array: Array) -> Access:
        """For anything but a temporary. Its strides are along all the frame's loops."""
        if array.role == "count":
            (bits,) = struct.unpack("q", struct.pack("d", self.elements(array.key)))
            return Access(self._zero, NUMBER, bits, (0,) * len(self.sizes))
        if array.role == "draw":
            seed, stream, loops = array.key
            offset = stream * STREAM * FLOAT32.size
            return Access(self._zero, FLOAT32, offset, self.dense_strides(loops, FLOAT32), is_own=True, seed=seed)
        index, half = array.key
        if array.role == "input":
            source, operand, view, packed = index, self._operands[index], self.frame.inputs[index], self.op.axes[index]
        else:
            source, operand = len(self._operands) + index, self.results[index]
            view, packed = self.frame.outputs[index], self.op.output_axis(index)
        offset = 0 if packed is None else half * operand.shape[packed] // 2 * operand.strides[packed]
        return Access(source, operand.dtype, offset, loop_strides(operand, view, self.sizes))

    def loops(
        self,
        stage: Stage,
        accuracy: DType,
        access: Callable[[Array], Access],
        sizes: Shape | None = None,
        ahead: Sequence[Access] = (),
    ) -> Loops:
        """Those of a stage, or of its part in a block of these sizes."""
        writes = [
            access(array)._replace(summed=array.fold is not None, largest=array.fold == "loop_max", rough=array.rough)
            for array in stage.writes
        ]
        order = [loop for loop in self.order if loop in stage.span]
        return nest(
            sizes or self.sizes, order, [*map(access, stage.reads), *ahead], writes, [Operand(accuracy)] * len(writes)
        )
