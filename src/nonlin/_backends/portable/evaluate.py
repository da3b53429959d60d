"""Evaluate an op node by node."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nonlin._backends.portable.expand import expand
from nonlin._backends.portable.library import Library, shape_of
from nonlin._ir.expr import Expr
from nonlin._ir.walk import INPUTS, evaluated_arguments, topological, values_only
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Operand, output_type, result_type
from nonlin._kernels.op import Op, derived, parts
from nonlin._numerics import precision

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "neg": operator.neg,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "not": operator.invert,
}  # fmt: skip


def _precision(compute: DType, result: DType) -> precision.Precision:
    if compute is dtypes.FLOAT64:
        return precision.FLOAT64 if result is compute else precision.HIGH
    return precision.FLOAT32


def _expanded(roots: Sequence[Expr], compute: DType, result: DType) -> list[Expr]:
    return expand(roots, _precision(compute, result)) if compute.kind == "float" else values_only(roots)


@derived
def _expanded_outputs(op: Op, compute: DType, result: DType) -> list[Expr]:
    return _expanded([part for output in op.outputs for part in parts(output)], compute, result)


def _interpret(
    roots: Sequence[Expr], inputs: Mapping[Expr, Any], library: Library, compute: DType, result: DType
) -> list[Any]:
    order = topological(roots, evaluated_arguments)
    uses = Counter([*roots, *(arg for expr in order for arg in evaluated_arguments(expr))])
    values: dict[Expr, Any] = {}
    for expr in order:
        args = [values[arg] for arg in evaluated_arguments(expr)]
        if expr.op in INPUTS:
            values[expr] = inputs[expr]
        elif expr.op in _OPERATORS:
            values[expr] = _OPERATORS[expr.op](*args)
        elif expr.op == "const":
            rounded = _precision(compute, result).round(expr.attr) if compute.kind == "float" else expr.attr
            values[expr] = library.cast(rounded, compute)
        elif expr.op == "truth":
            values[expr] = library.cast(expr.attr, compute) != 0
        elif expr.op == "stored":
            values[expr] = library.cast(library.cast(args[0], result), compute)
        elif expr.op == "truncate":
            values[expr] = library.truncate(*args)
        else:
            values[expr] = library.function({"select": "where", "native": expr.attr}.get(expr.op, expr.op))(*args)
        for arg in evaluated_arguments(expr):
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]  # an eager library can then free it
    return [values[root] for root in roots]


def evaluate_expressions(
    roots: Sequence[Expr], inputs: Mapping[Expr, Any], library: Library, dtype: DType
) -> list[Any]:
    """The values of `roots` in `dtype`, float32 or float64, for inputs that are arrays or Python numbers."""
    cast = {leaf: library.cast(value, dtype) for leaf, value in inputs.items()}
    return _interpret(_expanded(roots, dtype, dtype), cast, library, dtype, dtype)


def _bound(value: Any, dtype: DType) -> Any:
    """A Python number as a bound for integer data: truncated, and limited to the data's range."""
    span = 1 << 8 * dtype.size
    least = -span // 2 if dtype.kind == "int" else 0
    return int(min(max(value, least), least + span - 1))


def evaluate(op: Op, args: Sequence[Any], library: Library) -> list[Any]:
    """The op's results. An argument is an array, a Python number, or an `Operand` if its values are not read.

    A mask, as an argument or a result, is a boolean array of the broadcast shape.
    """
    numbers = [isinstance(arg, int | float) for arg in args]

    def dtype_at(position: int) -> DType:
        arg = args[position]
        return dtypes.NUMBER if numbers[position] else arg.dtype if isinstance(arg, Operand) else library.dtype_of(arg)

    shape, result = library.broadcast_shape(op, args), result_type(op, dtype_at(0))
    compute = dtypes.compute_type(result, high=op.high)
    inputs: dict[Expr, Any] = {}
    for position in sorted(op.used):
        value, axis = args[position], op.axes[position]
        if numbers[position] and compute.kind != "float":
            value = _bound(value, compute)
        if not op.inputs[position].is_condition:
            value = library.cast(value, compute)
        inputs.update(zip(op.pieces(position), [value] if axis is None else library.halves(value, axis), strict=True))

    values = iter(_interpret(_expanded_outputs(op, compute, result), inputs, library, compute, result))
    results = []
    for index, (output, like) in enumerate(zip(op.outputs, op.like, strict=True)):
        pieces = [library.broadcast(next(values), shape) for _ in parts(output)]
        axis, rank = op.output_axis(index), len(shape_of(args[0]))
        value = pieces[0] if axis is None else library.join(pieces, axis % rank - rank)
        if like is not None:
            value = library.sum_like(value, args[like])
        dtype = result if like is None else output_type(op, result, dtype_at(like))
        results.append(value if output.is_condition else library.cast(value, dtype))
    return results
