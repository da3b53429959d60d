"""What it costs to keep each value of an op for the backward pass, in bytes for an element of the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin._ir import primitives
from nonlin._ir.expr import ZERO, Expr
from nonlin._ir.walk import ANNOTATIONS, evaluated_arguments, topological
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.op import Op
from nonlin._kernels.slopes import Slopes, is_intermediate

# A mask counts as more than its bit, so that dozens of them, each a stream through the cache, do not replace one
# float. It is still half of the byte that PyTorch keeps for a condition.
_MASK = 0.5
_FEW = 1 / 8  # of the elements; more sums than this are taken again instead of being kept
_WRITTEN = 1.25  # so that x − mean is not written out merely to save a running mean
# No pole, period or jump: an argument that is rounded to 16 bits moves these by little. So it does a dividend.
_GENTLE = ANNOTATIONS | primitives.SCALED | {
    "add", "sub", "mul", "neg", "abs", "fma", "times", "times_plus", "select", "wide", "stored", "half", "tanh",
    "half_tanh", "tanhshrink", "erf", "erfc", "ramp", "mish", "mish_slope",
}  # fmt: skip


class Weight(NamedTuple):
    """What it costs to keep an input."""

    dtype: DType  # NUMBER for one that would not widen the type of a sum with it
    size: float  # its bytes, over the elements of the result


class Prices:
    """`shares` has about 1 / size for each loop of a frame."""

    def __init__(
        self, op: Op, slopes: Slopes, weights: Sequence[Weight], result: DType, shares: Sequence[float]
    ) -> None:
        self._op, self._slopes, self._result, self._shares = op, slopes, result, shares
        self._compute = dtypes.compute_type(result)
        self._sizes = {each: weight.size for each, weight in zip(op.inputs, weights, strict=True)}
        self.arrays = {
            each for each, weight in zip(op.inputs, weights, strict=True) if weight.dtype is not dtypes.NUMBER
        }
        types = self._types(weights)
        self.types = {expr: dtype for expr, dtype in types.items() if op.precision != "high" or self._cast(expr)}
        self.sums = {expr for expr in slopes.sums if self.share(expr) <= _FEW}
        if op.frame is not None:
            self.types |= {expr: dtypes.FLOAT64 for expr in (*self.types, *self.sums) if self._is_small(expr)}
            self.sums &= self.types.keys()

    def share(self, expr: Expr) -> float:
        return math.prod(each for loop, each in enumerate(self._shares) if loop not in self._op.spans[expr])

    def cost(self, expr: Expr) -> float:
        """Its size, or more where writing it out is to be avoided."""
        if self._slopes.sums and expr.args and not (self._is_small(expr) or self._cast(expr)):
            return math.inf
        return self.size(expr) * (_WRITTEN if self._op.frame and expr in self.types else 1)

    def size(self, expr: Expr) -> float:
        frame = self._op.frame
        if expr.is_condition:
            return _MASK if frame is None else self.share(expr)
        if expr not in self.types:
            return self._sizes.get(expr, math.inf)
        return 0 if expr in self.sums else self.types[expr].size * (1 if frame is None else self.share(expr))

    def with_masks(self, cut: Sequence[Expr]) -> tuple[Expr, ...]:
        """With the comparisons that need masks, so that the backward pass takes the forward pass's branch though it
        reads rounded values. A sign survives."""
        kept = (expr for expr in cut if expr in self.types and not self._cast(expr))
        rounded = {expr for expr in kept if self.types[expr].size < self._compute.size}
        shaken, tests = set(rounded), []
        for expr in self._slopes.under(cut):
            if shaken.isdisjoint(expr.args):
                continue
            if not expr.is_condition:
                shaken.add(expr)
            elif {*expr.args} - rounded != {ZERO}:
                tests.append(expr)
        return *cut, *tests

    def _is_small(self, expr: Expr) -> bool:
        return self._op.frame is not None and self._op.frame.is_small(self._op.spans[expr])

    def _cast(self, expr: Expr) -> DType | None:
        """The type to which the formula itself rounds the value, so that keeping it in that loses nothing."""
        return dtypes.rounding_type(expr.attr, self._result, self._compute) if expr.op == "stored" else None

    def _types(self, weights: Sequence[Weight]) -> dict[Expr, DType]:
        """The type in which each intermediate value would be kept. That is the result's, as in eager code, unless a
        wider one went into it, or a slope would magnify its rounding."""
        slopes, result = self._slopes, self._result
        pairs = zip(self._op.inputs, weights, strict=True)
        wide = {each for each, (dtype, _) in pairs if dtype.kind == "float" and dtype != result}
        for expr in topological(slopes.outputs):
            is_widened = not (expr.is_condition or wide.isdisjoint(expr.args))
            if expr.attr not in (None, result.name) if expr.op == "stored" else is_widened:
                wide.add(expr)
        magnified = [
            arg
            for expr in topological([slope for y in slopes.outputs for slope in slopes.of(y)], evaluated_arguments)
            if not (expr.op in _GENTLE or expr.is_condition)
            for arg in expr.args[expr.op == "div" :]
        ]
        wide.update(topological(magnified, lambda expr: () if expr.is_condition else evaluated_arguments(expr)))
        values = filter(is_intermediate, topological(slopes.outputs))
        return {expr: self._cast(expr) or (self._compute if expr in wide else result) for expr in values}
