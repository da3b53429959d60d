"""Rewrite nonlin's primitives in terms of the functions that every array library has."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from nonlin._ir.expr import ONE, ZERO, Expr, apply, const, real, select
from nonlin._ir.primitives import SCALED, SQRT2
from nonlin._ir.walk import evaluated_arguments, rebuild, topological, values_only
from nonlin._numerics import coefficients
from nonlin._numerics.exponential import far_limit, near_limit
from nonlin._numerics.precision import Precision


def _native(name: str, *args: Expr) -> Expr:
    return apply("native", *args, attr=name)


class _Split(NamedTuple):
    """hi + lo, where hi has half the significand, so that a product of two is exact whether or not it is fused."""

    hi: Expr
    lo: Expr

    @staticmethod
    def of(value: Expr, lo: Expr = ZERO) -> "_Split":
        hi = apply("truncate", value)
        return _Split(hi, value - hi if lo is ZERO else (value - hi) + lo)

    def negated(self) -> "_Split":
        return _Split(-self.hi, -self.lo)

    def times(self, other: "_Split") -> "_Split":
        return _Split.of(self.hi * other.hi, self.hi * other.lo + self.lo * (other.hi + other.lo))

    def plus(self, other: "_Split") -> "_Split":
        hi, first = apply("truncate", self.hi + other.hi), abs(self.hi) > abs(other.hi)
        large, small = select(first, self.hi, other.hi), select(first, other.hi, self.hi)
        return _Split(hi, ((large - hi) + small) + (self.lo + other.lo))


class _Argument(NamedTuple):
    """A rounded value, and what its rounding lost."""

    value: Expr
    lost: Expr = ZERO

    def negated(self) -> "_Argument":
        return _Argument(-self.value, ZERO if self.lost is ZERO else -self.lost)

    def minus_magnitude(self) -> "_Argument":
        if self.value.op == "neg":
            return self.negated().minus_magnitude()
        return _Argument(-abs(self.value), ZERO if self.lost is ZERO else select(self.value < 0, self.lost, -self.lost))


def _polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    value = real(terms[-1])
    for term in reversed(terms[:-1]):
        value = value * x + term
    return value


class _Expansion:
    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.expanded: dict[Expr, Expr] = {}

    def visit(self, expr: Expr) -> Expr:
        args = [self.expanded[arg] for arg in evaluated_arguments(expr)]
        if expr.op in SCALED:
            return real(getattr(self, expr.op)(args[0], self.argument(expr.args[1])))
        if expr.op in ("erf", "erfc", "expm1_excess", "tanhshrink", "root", "times", "sin", "cos", "sin_squared"):
            return real(getattr(self, expr.op)(*args))
        if expr.op in ("log", "log1p", "tanh", "atan", "pow", "sqrt", "floor", "round"):
            return _native(expr.op, *args)
        if expr.op == "fma":
            return args[0] * args[1] + args[2]
        if expr.op == "times_plus":
            return self.times(args[0], args[1]) + args[2]
        if expr.op == "wide":
            return self.argument(expr).value
        return rebuild(expr, args) if args else expr

    def argument(self, u: Expr) -> _Argument:
        if u.op == "neg":
            return self.argument(u.args[0]).negated()
        if u.op != "wide":
            return _Argument(self.expanded[u])
        return self.refined(self.expanded[u.args[0]], lambda: self.split(u.args[0]))

    def refined(self, plain: Expr, exact: Callable[[], _Split]) -> _Argument:
        if self.precision.has_spare_bits:
            return _Argument(plain)
        hi, lo = exact()
        value, usable = hi + lo, abs(lo) < far_limit(self.precision)
        return _Argument(select(usable, value, plain), select(usable, (hi - value) + lo, 0))

    def split(self, u: Expr) -> _Split:
        if u.op == "const":
            quantum = Fraction(2) ** (
                int(abs(u.attr) * 2**64).bit_length() - 64 - (self.precision.fraction_bits + 1) // 2
            )
            hi = round(Fraction(u.attr) / quantum) * quantum
            return _Split(const(hi), const(Fraction(u.attr) - hi))
        if u.op not in ("add", "sub", "mul", "neg"):
            return _Split.of(self.expanded[u])
        a, b = self.split(u.args[0]), self.split(u.args[-1])
        if u.op in ("neg", "mul"):
            return a.negated() if u.op == "neg" else a.times(b)
        return a.plus(b if u.op == "add" else b.negated())

    def exponential(self, u: _Argument) -> tuple[Expr, Callable[[Expr], Expr]]:
        """(head, absorb) with a·eᵘ = absorb(a)·head. Far from 0 each of the two carries e^(u/2)."""
        far = abs(u.value) > near_limit(self.precision)
        root = _native("exp", select(far, u.value / 2, u.value))
        head = root if u.lost is ZERO else root * (1 + select(abs(u.lost) < 0.5, u.lost, 0))
        return head, lambda a: select(far, select(root == 0, 0, self.times(a, root)), a)

    def exp(self, a: Expr, u: _Argument) -> Expr:
        head, absorb = self.exponential(u)
        return self.times(absorb(a), head)

    def expm1(self, a: Expr, u: _Argument) -> Expr:
        return self.times(a, _native("expm1", u.value))

    def gate(self, a: Expr, u: _Argument) -> Expr:
        e, absorb = self.exponential(u.minus_magnitude())
        return select(u.value < 0, absorb(a) * e, a) / (1 + e)

    def bell(self, a: Expr, u: _Argument) -> Expr:
        e, absorb = self.exponential(u.minus_magnitude())
        return absorb(a) * e / (e * (e + 2) + 1)

    def softplus_excess(self, a: Expr, u: _Argument) -> Expr:
        e, absorb = self.exponential(u.minus_magnitude())
        return absorb(a) * _native("log1p", e)

    def _tail(self, a: Expr, x: Expr, rate: float) -> Expr:
        """a·Φ(−|x|·√(2·rate))"""
        limit = (far_limit(self.precision) * 2) ** 0.5
        t = select(abs(x) > limit, limit, abs(x)) * (SQRT2 if rate == 1 else 1)
        name = self.precision.name
        ratio = _polynomial(t, coefficients.NORMAL_TAIL[name]) / _polynomial(t, coefficients.NORMAL_TAIL_DIVISOR[name])
        return self._gaussian(a * ratio, x, rate)

    def _gaussian(self, a: Expr, x: Expr, rate: float) -> Expr:
        square = self.refined(x * x, lambda: _Split.of(x).times(_Split.of(x)))
        head, absorb = self.exponential(
            _Argument(-rate * square.value, ZERO if square.lost is ZERO else -rate * square.lost)
        )
        return absorb(a) * head

    def gaussian(self, a: Expr, u: _Argument) -> Expr:
        return self._gaussian(a, u.value, 0.5)

    def normal_cdf(self, a: Expr, u: _Argument) -> Expr:
        tail = self._tail(a, u.value, 0.5)
        return select(u.value < 0, tail, a - tail)

    def erfc(self, x: Expr) -> Expr:
        tail = self._tail(const(2), x, 1)
        return select(x < 0, 2 - tail, tail)

    def erf(self, x: Expr) -> Expr:
        tail, near = self._tail(const(2), x, 1), x + x * _polynomial(x * x, coefficients.ERF[self.precision.name])
        return select(abs(x) < 1, near, select(x < 0, tail - 1, 1 - tail))

    def expm1_excess(self, x: Expr) -> Expr:
        near = x * _polynomial(x, coefficients.EXPM1_EXCESS[self.precision.name]) * x
        return select(abs(x) < 1, near, _native("exp", x) - (select(x > self.precision.largest, 0, x) + 1))

    def tanhshrink(self, x: Expr) -> Expr:
        a, z = abs(x), x * x
        beyond = (a - 1) + 2 * self.gate(ONE, _Argument(-abs(2 * x)))
        near = x * z * _polynomial(z, coefficients.TANHSHRINK[self.precision.name])
        return select(a < 1, near, select(x < 0, -beyond, beyond))

    def root(self, x: Expr, b: Expr) -> Expr:
        plain, step = x * x + b, 2.0 ** (self.precision.max_exponent * 3 // 4)
        k = select(plain > self.precision.largest, 1 / step, select(plain < self.precision.smallest_normal, step, 1))
        return _native("sqrt", (k * x) * (k * x) + k * (k * b)) / k

    def times(self, k: Expr, x: Expr) -> Expr:
        if k.op == "const" and k.attr != 0:
            return k * x
        return k * select((k == 0) & (abs(x) > self.precision.largest), 0, x)

    def _angle(self, x: Expr) -> Expr:
        return select(abs(x) > self.precision.largest, 0, x)

    def sin(self, x: Expr) -> Expr:
        return _native("sin", self._angle(x))

    def cos(self, x: Expr) -> Expr:
        return _native("cos", self._angle(x))

    def sin_squared(self, x: Expr) -> Expr:
        return self.sin(x) ** 2


def expand(roots: Sequence[Expr], precision: Precision) -> list[Expr]:
    roots = values_only(roots)
    expansion = _Expansion(precision)
    for expr in topological(roots, evaluated_arguments):
        expansion.expanded[expr] = expansion.visit(expr)
    return [expansion.expanded[root] for root in roots]
