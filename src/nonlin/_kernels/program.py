"""An op lowered for particular dtypes: what a compiled backend emits inside its loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from nonlin._ir.expr import CONDITIONS, FALSE, ONE, ZERO, Expr, node
from nonlin._ir.walk import INPUTS, alternatives, evaluated_arguments, length, rebuild, topological, transform
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.integers import for_integers
from nonlin._kernels.op import Op, derived, parts
from nonlin._numerics import precision
from nonlin._numerics.lower import lower

_FOR_INTEGERS = CONDITIONS | INPUTS | {"const", "select"}
LONG = 10_000  # lowered operations; above this a usual form would add seconds to the compilation


class Program(NamedTuple):
    """Inputs are converted to the compute type on loading, and outputs from it on storing."""

    compute: DType
    result: DType  # what a `stored` node rounds to, unless it names a type
    inputs: tuple[Expr, ...]  # one leaf for each of `Loops.reads`
    general: tuple[Expr, ...]  # one value for each of `Loops.writes`
    usual: tuple[Expr, ...]  # the same bits at less cost, wherever `rare` is false
    rare: Expr

    @property
    def rare_conditions(self) -> list[Expr]:
        """`rare` holds if any of these does."""
        return alternatives(self.rare)

    def with_rare_zeros(self, inputs: Collection[Expr]) -> Program:
        """Also count it as rare that one of these is 0, as a slope is when it makes a piece flat."""
        tests = (expr for expr in topological(self.usual) if expr.op == "eq")
        zeros = dict.fromkeys(test for test in tests if test.args[0] in inputs and test.args[1] is ZERO)

        def visit(expr: Expr, args: list[Expr]) -> Expr:
            if expr.op in ("select", "and", "or", "not"):
                return rebuild(expr, args)
            return FALSE if expr in zeros else node(expr.op, tuple(args), expr.attr) if args else expr

        usual = tuple(transform(self.usual, visit, evaluated_arguments))
        return self._replace(usual=usual, rare=reduce(or_, zeros, self.rare))


def _shortened(rare: Expr) -> Expr:
    """Of several constant upper limits on one quantity, only the lowest has to be tested."""
    terms = alternatives(rare)
    limits = [term for term in terms if term.op == "lt" and term.args[0].op == "const"]
    implied = {a for a in limits for b in limits if a.args[1] is b.args[1] and a.args[0].attr > b.args[0].attr}
    return reduce(or_, [term for term in terms if term not in implied], FALSE)


def _precision(op: Op, compute: DType, result: DType, output: DType) -> precision.Precision:
    """A gradient that is wider than the result, as in mixed precision, gets the accuracy of its own type."""
    if compute is dtypes.FLOAT64:
        return precision.FLOAT64 if dtypes.FLOAT64 in (result, output) else precision.HIGH
    if op.precision == "fast":
        return precision.FAST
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
    compute = dtypes.compute_type(result, op.precision)
    if compute.kind == "float":
        precisions = [_precision(op, compute, result, dtype if dtype.kind == "float" else result) for dtype in outputs]
        roots = [(part, each) for output, each in zip(op.outputs, precisions, strict=True) for part in parts(output)]
        together = {each: iter(lower([root for root, own in roots if own is each], each)) for each in set(precisions)}
        lowered = [next(together[each]) for _, each in roots]
    else:
        lowered = for_integers([part for output in op.outputs for part in parts(output)], compute)
        if strangers := [expr.op for expr in topological(lowered) if expr.op not in _FOR_INTEGERS]:
            raise TypeError(
                f"{op.name}: integers=True is for a formula that only compares and selects, got one that uses "
                f"{strangers[0]}; convert the {result.name} array to floats"
            )
    inputs = tuple(piece for position in sorted(op.used) for piece in op.pieces(position))
    general = tuple(_without_shortcuts(lowered, 1))
    if length(general) > LONG:
        return Program(compute, result, inputs, general, general, FALSE)
    rare = FALSE
    for condition in dict.fromkeys(expr.args[0] for expr in topological(lowered) if expr.op == "shortcut"):
        rare |= condition
    *usual, rare = _without_shortcuts([*lowered, rare], 2)
    return Program(compute, result, inputs, general, tuple(usual), _shortened(rare))
