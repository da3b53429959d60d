"""Rewrite an expression into operations that IEEE 754 defines exactly.

How a node is lowered depends on that node and the precision alone, never on what else the kernel computes, so a
quantity has the same bits in every kernel that contains it. Only tanh is cheaper as an output than inside a formula,
where it has to survive being subtracted from 1.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

from nonlin._ir.expr import ONE, Expr, apply, const, select
from nonlin._ir.folding import rounding_by
from nonlin._ir.primitives import LN2, LN10, SCALED, fma
from nonlin._ir.walk import evaluated_arguments, rebuild, topological, values_only
from nonlin._numerics import exponential, fast, logarithm, logistic, normal, remainder, trigonometric
from nonlin._numerics.composite import Composites
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.machine import at_least, at_most, flip_sign, horner, shortcut
from nonlin._numerics.precision import Precision


def _finite_beside_zero(k: Expr, x: Expr, precision: Precision) -> Expr:
    """x, made finite where k is 0."""
    if (k.op == "const" and k.attr != 0) or (x.op == "const" and abs(x.attr) <= precision.largest):
        return x
    finite = at_most(at_least(x, -precision.largest), precision.largest)
    return shortcut(k == 0, select(k == 0, finite, x), x)


_ROUTINES: dict[str, Callable[..., Expr]] = {
    "times": lambda k, x, precision: k * _finite_beside_zero(k, x, precision),
    "times_plus": lambda k, x, c, precision: fma(k, _finite_beside_zero(k, x, precision), c),
    "exp": exponential.exp,
    "exp2": lambda x, precision: exponential.exp(ONE, Pair(x, rate=LN2), precision),
    "expm1": exponential.expm1,
    "gate": logistic.gate,
    "bell": logistic.bell,
    "softplus_excess": logistic.softplus_excess,
    "tanh": logistic.tanh,
    "half_tanh": logistic.half_tanh,
    "gaussian": normal.gaussian,
    "normal_cdf": normal.normal_cdf,
    "erf": normal.erf,
    "erfc": normal.erfc,
    "log": logarithm.log,
    "log2": partial(logarithm.log_to_base, LN2),
    "log10": partial(logarithm.log_to_base, LN10),
    "log1p": logarithm.log1p,
    "pow": partial(logarithm.power, ONE),
    "scaled_pow": logarithm.power,
    "mod": remainder.mod,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "sin_squared": trigonometric.sin_squared,
    "atan": trigonometric.atan,
}
_FAST_ROUTINES: dict[str, Callable[..., Expr]] = {
    **_ROUTINES, "gate": fast.gate, "bell": fast.bell, "tanh": fast.tanh, "half_tanh": fast.half_tanh,
}  # fmt: skip
_BOUNDED = frozenset({"gate", "bell", "half_tanh", "softplus_excess"})  # too flat to magnify an argument's error
_TAKE_A_PAIR = SCALED - {"gaussian", "normal_cdf"} | {"half_tanh", "sin", "cos", "sin_squared"}
_RATES = 2.0**-4, 2.0**4  # their powers have to be ordinary coefficients
_WIDENED = frozenset({"add", "sub", "mul", "times", "neg", "wide"})


def _is_larger_constant_plus_square(a: Expr, b: Expr) -> bool:
    """Whether a + b is c + x·x with c ≥ 1: no cancellation, and x·x < 2⁸·c wherever x·(a + b) is an exponent."""
    return bool(a.op == "const" and 1 <= a.attr < 2**20 and b.op == "mul" and b.args[0] is b.args[1])


def _root_of_minus_square(u: Expr) -> Expr | None:
    """x, if u is −wide(x·x)."""
    if u.op != "neg" or u.args[0].op != "wide":
        return None
    square = u.args[0].args[0]
    return square.args[0] if square.op == "mul" and square.args[0] is square.args[1] else None


class _Lowering:
    def __init__(self, precision: Precision) -> None:
        self.precision, self.routines = precision, _FAST_ROUTINES if precision.is_fast else _ROUTINES
        self.lowered: dict[Expr, Expr] = {}

    def visit(self, expr: Expr) -> Expr:
        args: list[Expr | Pair] = [self.lowered[arg] for arg in evaluated_arguments(expr)]
        if expr.op == "exp" and (x := _root_of_minus_square(expr.args[1])) is not None:
            return normal.exp_of_minus_square(self.lowered[expr.args[0]], self.lowered[x], self.precision)
        if expr.op in self.routines:
            if expr.op in _TAKE_A_PAIR:
                args[-1] = self.argument(expr.args[-1], self.precision.is_fast and expr.op in _BOUNDED)
            return self.routines[expr.op](*args, self.precision)
        if expr.op == "const":
            return const(self.precision.round(expr.attr))
        if expr.op == "wide":
            return self.widened(expr.args[0]).rounded()
        if expr.op == "add":
            return self.sum(*expr.args)
        return rebuild(expr, [self.lowered[arg] for arg in expr.args]) if args else expr

    def output(self, root: Expr) -> Expr:
        if root.op == "tanh" and self.precision.name in logistic.TANH_REACH:
            return logistic.rounded_tanh(self.lowered[root.args[0]], self.precision)
        return self.lowered[root]

    def sum(self, a: Expr, b: Expr) -> Expr:
        """A scaled primitive ends in a product, which is not rounded before it is added to. Nothing else is fused."""
        for term, other in ((b, a), (a, b)):
            if term.op in SCALED and self.lowered[term].op == "mul":
                return apply("fma", *self.lowered[term].args, self.lowered[other])
        return self.lowered[a] + self.lowered[b]

    def argument(self, u: Expr, is_rough: bool) -> Pair:
        """Negations and constant factors are taken off, inside and outside `wide`."""
        rate, wide = Fraction(1), False
        while True:
            factor = u.args[0].attr if u.op == "mul" and u.args[0].op == "const" else -1 if u.op == "neg" else None
            if factor is not None and _RATES[0] <= abs(factor * rate) <= _RATES[1]:
                rate *= Fraction(factor)
            elif u.op == "wide":
                wide = True
            else:
                break
            u = u.args[-1]
        pair = (self.widened(u) if wide and not is_rough else Pair(self.lowered[u]))._replace(rate=abs(rate))
        return pair if rate > 0 else pair.negated()

    def widened(self, root: Expr) -> Pair:
        if self.precision.is_narrow:
            return Pair(self.lowered[root])
        pairs: dict[Expr, Pair] = {}
        for expr in topological([root], lambda expr: expr.args if expr.op in _WIDENED else ()):
            pairs[expr] = self.pair(expr, pairs)
        return pairs[root]

    def pair(self, expr: Expr, pairs: dict[Expr, Pair]) -> Pair:
        args = [pairs[arg] for arg in expr.args if expr.op in _WIDENED]
        match expr.op:
            case "add" if _is_larger_constant_plus_square(*expr.args):
                root = pairs[expr.args[1].args[0]]
                return root.times_plus(root, expr.args[0].attr, self.precision)
            case "const":
                return Pair.of_constant(expr.attr, self.precision)
            case "wide":
                return args[0]
            case "neg":
                return args[0].negated()
            case "add" | "sub":
                return args[0].plus(args[1] if expr.op == "add" else args[1].negated())
            case "mul":
                return args[0].times(args[1])
            case "times":
                k, x = args
                return k.times(Pair(_finite_beside_zero(k.hi, x.hi, self.precision), x.lo))
        return Pair(self.lowered[expr])


def lower(roots: Sequence[Expr], precision: Precision) -> list[Expr]:
    composites = Composites(precision, horner, partial(flip_sign, precision=precision))
    roots = composites.decompose(values_only(roots, narrow=precision.is_narrow))
    lowering = _Lowering(precision)
    with rounding_by(precision.round):
        for expr in topological(roots, evaluated_arguments):
            lowering.lowered[expr] = lowering.visit(expr)
        return [*map(lowering.output, roots)]
