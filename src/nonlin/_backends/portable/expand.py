"""Rewrite an expression into arithmetic, comparisons, selects and calls of an array library's own functions."""

import math
from collections.abc import Sequence

from nonlin._backends.portable.exponential import native, polynomial
from nonlin._backends.portable.functions import FastFunctions, Functions, flip_sign
from nonlin._backends.portable.split import Rounded, Split
from nonlin._ir.expr import MINUS_ONE, ONE, Expr, select
from nonlin._ir.primitives import SCALED
from nonlin._ir.walk import evaluated_arguments, rebuild, topological, values_only
from nonlin._numerics.composite import Composites
from nonlin._numerics.exponential import far_limit
from nonlin._numerics.precision import Precision

_NATIVE = frozenset({"atan", "floor", "log", "pow", "round", "sqrt"})
_EXPONENTIALS = SCALED - {"gaussian", "normal_cdf"}  # those two take a plain argument
_WIDENED = frozenset({"add", "sub", "mul", "neg"})


class _Expansion:
    def __init__(self, functions: Functions) -> None:
        self.functions, self.precision = functions, functions.precision
        self.expanded: dict[Expr, Expr] = {}

    def visit(self, expr: Expr) -> Expr:
        args = [self.expanded[arg] for arg in evaluated_arguments(expr)]
        if expr.op == "add":
            return self.sum(*expr.args)
        if expr.op in _EXPONENTIALS:
            return self.call(expr.op, args[0], self.argument(expr.args[1]))
        if hasattr(self.functions, expr.op):
            return self.call(expr.op, *args)
        if expr.op in _NATIVE:
            return native(expr.op, *args)
        if expr.op == "mod":
            return native("remainder", *args)
        if expr.op == "wide":
            return self.widened(expr.args[0])
        return rebuild(expr, args) if args else expr

    def call(self, name: str, *args: Expr | Rounded) -> Expr:
        result: Expr = getattr(self.functions, name)(*args)
        return result

    def sum(self, a: Expr, b: Expr) -> Expr:
        """Every derivative of a·Φ(u) is such a term plus a Gaussian, and the two share one exponential."""
        for cdf, bump in ((a, b), (b, a)):
            if cdf.op == "normal_cdf" and bump.op == "gaussian" and cdf.args[1] is bump.args[1]:
                return self.functions.normal_cdf(*(self.expanded[each] for each in (*cdf.args, bump.args[0])))
        return self.functions.add(self.expanded[a], self.expanded[b])

    def argument(self, u: Expr) -> Rounded:
        if u.op == "neg":
            return self.argument(u.args[0]).negated()
        if u.op != "wide":
            return Rounded(self.expanded[u])
        plain = self.expanded[u.args[0]]
        if self.precision.has_spare_bits:
            return Rounded(plain)
        # The exponential starts from the plain value, so it need not wait for the split. The select keeps a compiler
        # from fusing the last product of that value into the difference, which would then miss its rounding.
        exact, limit = self.split(u.args[0]), far_limit(self.precision)
        lost = (exact.hi - select(abs(plain) < limit, plain, limit)) + exact.lo
        return Rounded(plain, select(abs(lost) < 0.5, lost, 0))

    def widened(self, u: Expr) -> Expr:
        if self.precision.is_narrow:
            return self.expanded[u]
        exact = self.split(u)
        return select(abs(exact.lo) < math.inf, exact.hi + exact.lo, self.expanded[u])

    def split(self, root: Expr) -> Split:
        splits: dict[Expr, Split] = {}
        for expr in topological([root], lambda expr: expr.args if expr.op in _WIDENED else ()):
            if expr.op == "const":
                splits[expr] = Split.of_constant(expr.attr, self.precision)
            elif expr.op not in _WIDENED:
                splits[expr] = Split(self.expanded[expr])
            else:
                a, b = splits[expr.args[0]], splits[expr.args[-1]]
                b = b.negated() if expr.op in ("neg", "sub") else b
                splits[expr] = b if expr.op == "neg" else a.times(b) if expr.op == "mul" else a.plus(b)
        return splits[root]


def expand(roots: Sequence[Expr], precision: Precision, lacks: frozenset[str]) -> list[Expr]:
    composites = Composites(precision, polynomial, flip_sign)
    roots = composites.decompose(values_only(roots))
    order = topological(roots, evaluated_arguments)
    factors = {expr.args[0] for expr in order if expr.op in SCALED}
    functions = FastFunctions if precision.is_fast else Functions
    expansion = _Expansion(functions(composites, lacks, has_factors=not factors <= {ONE, MINUS_ONE}))
    for expr in order:
        expansion.expanded[expr] = expansion.visit(expr)
    return [expansion.expanded[root] for root in roots]
