"""The ops that nodes hold, other than those of activations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nonlin._ir.expr import FALSE, ONE, ZERO, Expr, node, select, variable
from nonlin._ir.primitives import surrogate
from nonlin._kernels.op import Op, derived, parts, vjp


def plain_op(name: str, inputs: Sequence[Expr], output: Expr, like: int | None = None) -> Op:
    return Op(name, tuple(inputs), (output,), like=(like,), axes=(None,) * len(inputs))


_VALUE, _MODEL = variable("value"), variable("model")
ONES, ZEROS = plain_op("ones_like", [_MODEL], ONE), plain_op("zeros_like", [_MODEL], ZERO)
SUM = plain_op("sum_like", [_VALUE, _MODEL], _VALUE, like=1)


@derived
def gradient_op(op: Op, position: int, factors: tuple[int, ...]) -> Op:
    """A gradient that arrives as 0 leaves as 0. Otherwise the NaN of a branch that `where` did not take would leak."""
    backward = vjp(op, (position,))
    if len(factors) == 1 and backward.used.issubset(factors):
        return backward
    zero = [reduce(Expr.__and__, (piece == 0 for piece in backward.pieces(each))) for each in factors]
    dead, output = reduce(Expr.__or__, zero, FALSE), backward.outputs[0]
    guarded = tuple(surrogate(select(dead, 0, part), part) for part in parts(output))
    return replace(backward, outputs=(node("join", guarded, output.attr) if output.op == "join" else guarded[0],))
