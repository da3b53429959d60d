"""nonlin's primitives, written with the functions that every array library has.

Each method is named after the primitive that it computes. Some libraries flush subnormal numbers to zero, so no
intermediate value may underflow where the result does not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from nonlin._backends.portable.exponential import (
    Exponential,
    expm1_from_polynomial,
    from_native,
    from_polynomial,
    native,
    polynomial,
)
from nonlin._backends.portable.split import Rounded, Split
from nonlin._ir.expr import ONE, ZERO, Expr, Real, const, select
from nonlin._ir.primitives import LN2, LN10, SQRT2
from nonlin._ir.walk import variables
from nonlin._numerics import coefficients
from nonlin._numerics.composite import Composites
from nonlin._numerics.machine import at_most
from nonlin._numerics.normal import ERF_REACH, erf_name
from nonlin._numerics.precision import Precision


def flip_sign(x: Expr, by: Expr) -> Expr:
    return select(by < 0, -x, x)


def _underflow(precision: Precision) -> float:
    return (precision.max_exponent - 1) * float(LN2)


def _corrected(expm1: Expr, lost: Expr) -> Expr:
    return expm1 if lost is ZERO else expm1 * (1 + lost) + lost


@dataclass(frozen=True)
class Functions:
    composites: Composites
    lacks: frozenset[str]  # see Library.lacks
    has_factors: bool  # some exponential is multiplied by more than a sign, so all are split, and stay shared

    @property
    def precision(self) -> Precision:
        return self.composites.precision

    def _polynomial(self, x: Expr, table: Mapping[str, Sequence[float]]) -> Expr:
        return polynomial(x, table[self.precision.name])

    def _exponential(self, u: Rounded, *, decaying: bool) -> Exponential:
        make = from_polynomial if "exp" in self.lacks else from_native
        head, rest = make(u.value, self.precision, decaying=decaying, split=self.has_factors)
        return Exponential(head if u.lost is ZERO else head * (1 + u.lost), rest)

    def _decay(self, u: Rounded) -> Exponential:
        return self._exponential(u.minus_magnitude(), decaying=True)

    # Exponentials and logarithms

    def exp(self, a: Expr, u: Rounded) -> Expr:
        return self._exponential(u, decaying=False).times(a)

    def exp2(self, x: Expr) -> Expr:
        return native("pow", const(2), x)

    def expm1(self, a: Expr, u: Rounded) -> Expr:
        x = u.value
        if "exp" in self.lacks:
            value, rest = expm1_from_polynomial(x, self.precision)
            return a * rest * _corrected(value, u.lost)
        if "expm1" in self.lacks:
            value = select(abs(x) < 1, x + self.composites.small_expm1_excess(x), native("exp", x) - 1)
        else:
            value = native("expm1", x)
        return self.times(a, _corrected(value, u.lost))

    def _log_to_base(self, x: Expr, base: int, ln_base: Fraction) -> Expr:
        """A subnormal x can equal the rounded power and yet be far from it, so the logarithm has to be near as well."""
        y = native("log", x) * (1 / ln_base)
        n = native("round", y)
        near = abs(y - n) < abs(n) * 2.0 ** (2 - self.precision.fraction_bits)
        return select(near & (native("pow", const(base), n) == x), n, y)

    def log2(self, x: Expr) -> Expr:
        return self._log_to_base(x, 2, LN2)

    def log10(self, x: Expr) -> Expr:
        return self._log_to_base(x, 10, LN10)

    def log1p(self, x: Expr) -> Expr:
        """2·atanh(x/(2 + x)) while 1 + x is between √½ and √2. Beyond that the rounding of 1 + x costs 2 ULP."""
        if "log1p" not in self.lacks:
            return native("log1p", x)
        s = x / (2 + x)
        near = x + s * (2 * (s * s) * self._polynomial(s * s, coefficients.ATANH) - x)
        return select(abs(s) < 3 - 2 * SQRT2, near, native("log", 1 + x))

    # The sigmoid and its relatives

    def gate(self, a: Expr, u: Rounded) -> Expr:
        e = self._decay(u)
        return select(u.value < 0, e.times(a), a) / (1 + e.head)

    def bell(self, a: Expr, u: Rounded) -> Expr:
        e = self._decay(u)
        return e.times(a) / (e.head * (e.head + 2) + 1)

    def softplus_excess(self, a: Expr, u: Rounded) -> Expr:
        e = self._decay(u)
        if "log1p" in self.lacks:
            return e.times(a, e.head * (1 + e.head * self._polynomial(e.head, coefficients.LOG1P)))
        return e.times(a, native("log1p", e.head))

    def tanh(self, x: Expr) -> Expr:
        if "tanh" not in self.lacks:
            return native("tanh", x)
        e = self._decay(Rounded(2 * x))
        beyond = 1 - 2 * e.head * e.rest / (1 + e.head)
        return select(abs(x) < 1, x - self.composites.small_tanhshrink(x), flip_sign(beyond, x))

    def half_tanh(self, u: Expr) -> Expr:
        return self.tanh(u / 2)

    # The normal distribution

    def _gaussian(self, x: Expr, rate: float) -> tuple[Exponential, Expr]:
        """exp(−rate·x²), and Φ(−|x|·√(2·rate)) divided by that, for a rate of 1/2 or 1."""
        t = at_most(abs(x), math.sqrt(2.5 * _underflow(self.precision) / rate))  # where even e^(u/2) is exactly 0
        square = Rounded(t * t) if self.precision.has_spare_bits else Split(t).times(Split(t)).rounded()
        z = t * SQRT2 if rate == 1 else t
        ratio = self._polynomial(z, coefficients.NORMAL_TAIL) / self._polynomial(z, coefficients.NORMAL_TAIL_DIVISOR)
        return self._exponential(square.scaled(-rate), decaying=True), ratio

    def gaussian(self, a: Expr, u: Expr) -> Expr:
        return self._gaussian(u, 0.5)[0].times(a)

    def normal_cdf(self, a: Expr, u: Expr, b: Expr = ZERO) -> Expr:
        """a·Φ(u) + b·exp(−u²/2). The factors are added first, since one term may underflow where the sum does not."""
        e, ratio = self._gaussian(u, 0.5)
        factor = select(u < 0, a, -a) * ratio
        tail = e.times(factor if b is ZERO else factor + b)
        return select(u < 0, tail, a + tail)

    def erfc(self, x: Expr) -> Expr:
        e, ratio = self._gaussian(x, 1)
        tail = e.times(const(2), e.head * ratio)
        return select(x < 0, 2 - tail, tail)

    def erf(self, x: Expr) -> Expr:
        name = erf_name(self.precision)
        a = at_most(abs(x), ERF_REACH[name])
        below = self.expm1(ONE, Rounded(-a * polynomial(a, coefficients.ERF[name])))
        return select(x < 0, below, -below)

    # Arithmetic

    def add(self, a: Expr, b: Expr) -> Expr:
        """XLA would turn a/2 + b/2 into (a + b)/2, which overflows. It leaves a difference alone."""
        if a.op == b.op == "mul" and a.args[0].op == "const" and a.args[0] is b.args[0]:
            return a - -b.args[0] * b.args[1]
        return a + b

    def signbit(self, x: Expr) -> Expr:
        return (x < 0) | (1 / x < 0)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self.add(a * b, c)

    def times(self, k: Expr, x: Expr) -> Expr:
        if (k.op == "const" and k.attr != 0) or (x.op == "const" and abs(x.attr) <= self.precision.largest):
            return k * x
        return k * select((k == 0) & (abs(x) > self.precision.largest), select(x < 0, -0.0, 0), x)

    def times_plus(self, k: Expr, x: Expr, c: Expr) -> Expr:
        return self.times(k, x) + c

    def scaled_pow(self, a: Expr, x: Expr, n: Expr) -> Expr:
        power = native("pow", x, n)
        return select((a == 0) | (power == 0), 0, a * power)

    def shortcut(self, rare: Expr, general: Expr, usual: Expr) -> Expr:
        return general

    # Angles, which stay bounded at ±inf

    def _angle(self, x: Expr) -> Expr:
        return select(abs(x) > self.precision.largest, 0, x)

    def sin(self, x: Expr) -> Expr:
        return native("sin", self._angle(x))

    def cos(self, x: Expr) -> Expr:
        return native("cos", self._angle(x))

    def sin_squared(self, x: Expr) -> Expr:
        return self.sin(x) ** 2


def _floor(e: Expr) -> Real:
    """A number that `e` is never below, as far as its form shows."""
    if e.op == "const":
        least: Real = e.attr
        return least
    if e.op == "add":
        return _floor(e.args[0]) + _floor(e.args[1])
    return 0 if e.op == "mul" and e.args[0] is e.args[1] else -math.inf


def _growth(e: Expr, x: Expr) -> Real:
    """Likewise for |e/x|."""
    if e is x:
        return 1
    orders = (e.args, e.args[::-1]) if e.op == "mul" else ()
    return max((_growth(a, x) * _floor(b) for a, b in orders if _floor(b) > 0), default=0)


class FastFunctions(Functions):
    """What decays may underflow before its factor lifts it.

    Where the library's tanh is quicker than an exponential, a sigmoid and its slope come from that. Their tails are
    then off by some 10⁻⁷ until tanh has rounded to 1, so this is only for a factor that is still small by then: a
    constant, or a function of an x which the argument outgrows.
    """

    def _decay(self, u: Rounded) -> Exponential:
        make = from_polynomial if "exp" in self.lacks else from_native
        return make(u.minus_magnitude().value, self.precision, decaying=True, split=False)

    def _times(self, a: Expr, bounded: Expr) -> Expr:
        return a * bounded if a.op == "const" else select(bounded == 0, 0, a * bounded)

    def gate(self, a: Expr, u: Rounded) -> Expr:
        v, half = (u.value.args[0], -0.5) if u.value.op == "neg" else (u.value, 0.5)
        read = variables([a, v])
        is_small = a.op != "const" and len(read) == 1 and _growth(v, read[0]) >= 1
        if "exp" in self.lacks and "tanh" not in self.lacks and is_small:
            return self._times(a, half * self.tanh(v / 2) + 0.5)
        return self._times(a, super().gate(ONE, u))

    def bell(self, a: Expr, u: Rounded) -> Expr:
        is_doubled, is_small = u.value.op == "mul" and u.value.args[0] is const(2), a.op == "const" and abs(a.attr) <= 4
        if "tanh" not in self.lacks and is_doubled and is_small:
            return a / 4 * (1 - self.tanh(u.value.args[1]) ** 2)
        return self._times(a, super().bell(ONE, u))

    def softplus_excess(self, a: Expr, u: Rounded) -> Expr:
        return self._times(a, super().softplus_excess(ONE, u))
