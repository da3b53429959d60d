"""Other ways to take the same sums, for a kernel's sake. They work on values, after all differentiating is done."""

from collections import defaultdict
from collections.abc import Sequence

from nonlin._ir import primitives
from nonlin._ir.derivative import cleared, split_flat
from nonlin._ir.expr import Expr, node, select
from nonlin._ir.reductions import FOLDS, loop_sum
from nonlin._ir.walk import rebuild, substitute, topological, transform, values_only
from nonlin._kernels.dtypes import BFLOAT16
from nonlin._kernels.frames import Span, Spans


def with_nested_sums(roots: Sequence[Expr], together: Span) -> list[Expr]:
    """A sum goes on from a shorter one of the same terms, and leaves the loops that run `together` for last."""
    known = defaultdict[Expr, list[set[int]]](list)
    for expr in topological(roots):
        if expr.op == "loop_sum":
            known[expr.args[0]].append(set(expr.attr))

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op not in FOLDS:
            return rebuild(expr, args)
        loops = set(expr.attr)
        first = (
            min((each for each in known[expr.args[0]] if each <= loops), key=len) if expr.op == "loop_sum" else loops
        )
        first = first if together <= first else first - together or first
        inner = node(expr.op, tuple(args), tuple(sorted(first)))
        return inner if first == loops else node(expr.op, (inner,), tuple(sorted(loops - first)))

    return transform(roots, visit)


def with_coarse_centres(roots: Sequence[Expr], spans: Spans) -> list[Expr]:
    """Σ (x − m)·g as Σ (x − c)·g − (m − c)·Σ g, where Σ g is taken anyway and c is m in 8 bits. All of x − m would be
    rounded the same way, which adds up over a long row if g is not centred. x − c is exact."""
    sums = {(*split_flat(expr.args[0]), expr.attr): expr for expr in topological(roots) if expr.op == "loop_sum"}
    replacements = {}
    for (flat, term, loops), total in sums.items():
        for deviation, g in (term.args, term.args[::-1]) if term.op == "mul" and len({*term.args}) > 1 else ():
            if deviation.op == "sub" and (flat, g, loops) in sums and spans[m := deviation.args[1]].isdisjoint(loops):
                coarse = primitives.rounded(m, BFLOAT16.name)
                shifted = loop_sum(select(flat, 0, (deviation.args[0] - coarse) * g), loops)
                replacements[total] = shifted - cleared((m - coarse) * sums[flat, g, loops], sums[flat, g, loops] == 0)
    return values_only(substitute(roots, replacements))
