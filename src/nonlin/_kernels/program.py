"""An op lowered for particular dtypes: what a compiled backend emits inside its loop."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin._ir.expr import FALSE, ONE, Expr, node
from nonlin._ir.walk import evaluated_arguments, topological, transform, values_only
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.op import Op, derived, parts
from nonlin._numerics import precision
from nonlin._numerics.lower import lower


class Program(NamedTuple):
    """Inputs are converted to the compute type on loading, and outputs from it on storing."""

    compute: DType
    result: DType  # what a `stored` node rounds to
    inputs: tuple[Expr, ...]  # one leaf for each of `Loops.reads`
    general: tuple[Expr, ...]  # one value for each of `Loops.writes`
    usual: tuple[Expr, ...]  # the same bits at less cost, wherever `rare` is false
    rare: Expr

    @property
    def rare_conditions(self) -> list[Expr]:
        """`rare` holds if any of these does."""
        terms = topological([self.rare], lambda expr: expr.args if expr.op == "or" else ())
        return [term for term in terms if term.op != "or" and term is not FALSE]


def _precision(compute: DType, result: DType, output: DType) -> precision.Precision:
    """A gradient that is wider than the result, as in mixed precision, gets the accuracy of its own type."""
    if compute is dtypes.FLOAT64:
        return precision.FLOAT64 if dtypes.FLOAT64 in (result, output) else precision.HIGH
    if result is output is dtypes.BFLOAT16:
        return precision.BFLOAT16
    return precision.FLOAT16 if result.size == output.size == 2 else precision.FLOAT32


def _without_shortcuts(roots: Sequence[Expr], arm: int) -> list[Expr]:
    """Take one arm of every shortcut. Only a factor of 1 is simplified away, so both variants round alike."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "shortcut":
            return args[0]
        if expr.op == "mul" and args[0] is ONE:
            return args[1]
        if expr.op == "fma" and args[0] is ONE:
            return node("add", tuple(args[1:]))
        return node(expr.op, tuple(args), expr.attr) if args else expr

    return transform(
        roots, visit, lambda expr: [expr.args[arm]] if expr.op == "shortcut" else evaluated_arguments(expr)
    )


@derived
def program_for(op: Op, result: DType, outputs: tuple[DType, ...]) -> Program:
    """`result` is the dtype of the activation's result, and `outputs` has one for each of the op's outputs."""
    compute = dtypes.compute_type(result, high=op.high)
    lowered: list[Expr] = []
    for output, dtype in zip(op.outputs, outputs, strict=True):
        if compute.kind == "float":
            lowered += lower(parts(output), _precision(compute, result, result if output.is_condition else dtype))
        else:
            lowered += values_only(parts(output))
    rare = FALSE
    for condition in dict.fromkeys(expr.args[0] for expr in topological(lowered) if expr.op == "shortcut"):
        rare |= condition
    *usual, rare = _without_shortcuts([*lowered, rare], 2)
    inputs = tuple(piece for position in sorted(op.used) for piece in op.pieces(position))
    return Program(compute, result, inputs, tuple(_without_shortcuts(lowered, 1)), tuple(usual), rare)
