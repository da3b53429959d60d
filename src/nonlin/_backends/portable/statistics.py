"""Statistics that need no float64, which JAX, most exported programs and some devices lack."""

import math
from collections.abc import Sequence

from nonlin._ir.expr import Expr, select
from nonlin._ir.reductions import loop_count, loop_sum
from nonlin._ir.walk import INPUTS, rebuild, topological, transform, values_only


def _is_mean_of(mean: Expr, term: Expr) -> bool:
    total = mean.args[0] if mean.op == "div" else mean
    return total.op == "loop_sum" and total.args[0] is term and mean.args[-1] is loop_count(total.attr)


def steadied(roots: Sequence[Expr], *, refine: bool, max_skips_nan: bool) -> list[Expr]:
    """The same values. With `refine`, the deviations from a mean lose their own mean, which is that one's error.

    The term of a maximum goes through a select. Otherwise a compiler may fuse its last product into the difference
    from the maximum, which then is not 0 for any term.
    """
    roots = values_only(roots)
    terms = {expr.args[0] for expr in topological(roots) if expr.op == "loop_max"}

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        value = rebuild(expr, args)
        if refine and expr.op == "sub" and _is_mean_of(expr.args[1], expr.args[0]):
            total, count = expr.args[1].args
            error = loop_sum(value, total.attr) / count
            value = value - select(abs(error) < math.inf, error, 0)
        if max_skips_nan and expr.op == "loop_max":
            value = value + loop_sum(select(args[0] != args[0], math.nan, 0), expr.attr)
        return select(value != value, math.nan, value) if expr in terms and expr.op not in INPUTS else value

    return transform(roots, visit)
