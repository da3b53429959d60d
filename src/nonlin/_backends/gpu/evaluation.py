"""A lowered program on one tile. A tile without a rare value takes the usual form, which has the same bits."""

from collections.abc import Callable, Sequence

from nonlin._backends.gpu.operations import Operations
from nonlin._ir.expr import FALSE, ZERO, Expr, real
from nonlin._ir.walk import evaluated_arguments, topological
from nonlin._kernels.program import Program

Values = dict[Expr, str]  # the variable that holds each

# Voting on a tile costs about three instructions an element, so the usual form has to save more.
_WORTH_A_VOTE = 6


def evaluate(ops: Operations, roots: Sequence[Expr], values: Values) -> list[str]:
    def needs(expr: Expr) -> Sequence[Expr]:
        """A select's condition comes last. Held across a division, it would be moved out of its register."""
        return () if expr in values else expr.args[::-1] if expr.op == "select" else evaluated_arguments(expr)

    for expr in topological(roots, needs):
        if expr not in values:
            values[expr] = ops.operation(expr, [values[arg] for arg in expr.args])
    return [values[root] for root in roots]


def is_worth_a_vote(program: Program, known: Values) -> bool:
    def cost(roots: Sequence[Expr]) -> int:
        order = topological(roots, lambda expr: () if expr in known else evaluated_arguments(expr))
        return sum(bool(expr.args) and expr not in known for expr in order)

    return program.rare is not FALSE and cost(program.general) - cost([*program.usual, program.rare]) >= _WORTH_A_VOTE


def by_vote(ops: Operations, program: Program, values: Values, take: Callable[[list[str]], None]) -> None:
    """`take` gets the results, once in each branch."""
    found = " | ".join(_in_any_lane(ops, term, values) for term in program.rare_conditions)
    found = ops.let(f"({found}).to(tl.int32)")
    for axis in reversed(range(len(ops.shape) - 1)):
        found = ops.let(f"tl.reduce({found}, {axis}, larger)")
    for header, roots in ((f"if {found} == 0", program.usual), ("else", program.general)):
        with ops.body.under(header):
            take(evaluate(ops, roots, dict(values)))


def _in_any_lane(ops: Operations, condition: Expr, values: Values) -> str:
    """For a bound, the lanes' maximum takes one instruction an element. A NaN may count, which is harmless."""
    is_bound = condition.op == "lt" and condition.args[0].op == "const"
    bound, value = condition.args if is_bound else (ZERO, real(condition))
    largest = f"tl.reduce({evaluate(ops, [value], values)[0]}, {len(ops.shape) - 1}, larger)"
    return ops.let(f"~({largest} <= {ops.constant(bound.attr, ops.shape[:-1])})")
