"""Primitives that every backend computes from simpler ones, in the same way."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nonlin._ir import primitives as p
from nonlin._ir.expr import ONE, ZERO, Expr, Real, apply, select
from nonlin._ir.primitives import fma
from nonlin._ir.walk import evaluated_arguments, rebuild, transform
from nonlin._numerics import coefficients
from nonlin._numerics.exponential import near_limit
from nonlin._numerics.machine import at_least, at_most, shortcut
from nonlin._numerics.precision import Precision

ERFINV_REACH = {"float32": 16, "float64": 36.125}  # −ln(1 − x²) at the float below 1, rounded up
CDF_REACH = 6.125  # from here on the fast tier takes Φ for 1
_MISH_REACH = 21.5  # here mish's gate and its slope round to 1, and e⁴ˣ is still a float32


@dataclass(frozen=True)
class Composites:
    """`decompose` finds the method that is named after a node's primitive. Backends differ in the last two fields."""

    precision: Precision
    polynomial: Callable[[Expr, Sequence[float]], Expr]
    flip_sign: Callable[[Expr, Expr], Expr]  # the first, negated where the second is negative

    def decompose(self, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` without these primitives. They must come without declarations, as `values_only` leaves them."""

        def visit(expr: Expr, args: list[Expr]) -> Expr:
            routine: Callable[..., Expr] | None = getattr(type(self), expr.op, None)
            return routine(self, *args) if routine else rebuild(expr, args) if args else expr

        return transform(roots, visit, evaluated_arguments)

    def _series(self, x: Expr, table: Mapping[str, Sequence[float]]) -> Expr:
        return self.polynomial(x, table[self.precision.name])

    def root(self, x: Expr, b: Expr) -> Expr:
        """√(x² + b), rescaled by a power of two where the sum overflows or nears the subnormal range."""
        plain, step = fma(x, x, b), 2.0 ** (self.precision.max_exponent * 3 // 4)
        large, small = plain > self.precision.largest, plain < self.precision.smallest_normal
        k, undo = (shortcut(large | small, select(large, 1 / s, select(small, s, 1)), ONE) for s in (step, 1 / step))
        return undo * apply("sqrt", fma(k * x, k * x, k * (k * b)))

    # Differences that cancel near 0. The small forms are for |x| ≤ 1.

    def small_expm1_excess(self, x: Expr) -> Expr:
        return x * self._series(x, coefficients.EXPM1_EXCESS) * x

    def expm1_excess(self, x: Expr) -> Expr:
        """expm1(x) − x. Below −1 both terms of eˣ + (−1 − x) are positive; above 1 they cancel two bits at most."""
        return select(abs(x) < 1, self.small_expm1_excess(x), p.exp(1, x) - (at_most(x, self.precision.largest) + 1))

    def small_tanhshrink(self, x: Expr) -> Expr:
        return x * (x * x) * self._series(x * x, coefficients.TANHSHRINK)

    def tanhshrink(self, x: Expr) -> Expr:
        """x − tanh(x). From 1 up it is (x − 1) + 2σ(−2x), a sum of positive terms."""
        a = abs(x)
        return select(a < 1, self.small_tanhshrink(x), self.flip_sign((a - 1) + 2 * p.gate(1, -(2 * a)), x))

    # Ramps

    def ramp(self, x: Expr, z: Expr, width: Expr) -> Expr:
        """The linear part comes from x, since z may overflow where x does not. Only a linear part of −0 keeps the sign
        of a negative tail that has vanished, but selecting +0 is the cheaper instruction."""

        def with_zero(zero: Real) -> Expr:
            return select(z <= 0, zero, x) + p.softplus_excess(width, z)

        if width.op == "const":
            return with_zero(math.copysign(0, width.attr))
        return shortcut(abs(z) > near_limit(self.precision), with_zero(-0.0), with_zero(ZERO))

    def _mish_terms(self, x: Expr) -> tuple[Expr, Expr, Expr]:
        """(t, e, d) with t = x limited, e = eᵗ and d = e² + 2e + 2."""
        t = at_most(x, _MISH_REACH)
        e = p.exp(1, t)
        return t, e, fma(e, e + 2, 2)

    def mish(self, x: Expr) -> Expr:
        """The gate is e·(e + 2)/d. With fewer roundings it is 1 − 2/d, or below 0 e·(1 − (e² + e)/d)."""
        t, e, d = self._mish_terms(x)
        if self.precision.has_spare_bits:
            return p.exp(x * ((e + 2) / d), t)
        return select(x < 0, p.exp(x, t), x) * (1 - select(x < 0, fma(e, e, e), 2) / d)

    def mish_slope(self, x: Expr) -> Expr:
        """e·(e³ + 4e² + (4x + 6)·e + 4x + 4)/d². Expanding the square keeps it from doubling the rounding of d."""
        t, e, d = self._mish_terms(x)
        numerator = fma(e, fma(e, e + 4, fma(4, t, 6)), fma(4, t, 4))
        square = d * d if self.precision.is_narrow else fma(e, fma(e, fma(e, e + 4, 8), 8), 4)
        return p.exp(numerator, t) / square

    # The normal distribution

    def normal_cdf(self, a: Expr, x: Expr) -> Expr:
        """Only the fast tier's is a composite. Its Φ(−t) is the eighth power of a polynomial with a root at the reach,
        which needs no exponential and no division, is never negative, and ends in an exact 0."""
        if not self.precision.is_fast:
            return p.normal_cdf(a, x)
        t = at_most(abs(x), CDF_REACH)
        tail = (CDF_REACH - t) * self._series(t, coefficients.NORMAL_ROOT)
        for _ in range(3):
            tail = tail * tail
        if a is x:
            return fma(-t, tail, at_least(x, -0.0))
        cdf = select(x < 0, tail, 1 - tail)
        return a * cdf if a.op == "const" else apply("times", cdf, a)

    # The inverse error function

    def _finite_erfinv(self, x: Expr) -> Expr:
        name = f"float{self.precision.width}"
        w = at_most(-apply("log", (1 - x) * (1 + x)), ERFINV_REACH[name])
        ratio = self.polynomial(w, coefficients.ERFINV[name]) / self.polynomial(w, coefficients.ERFINV_DIVISOR[name])
        return x * fma(p.SQRT_PI * p.PI / 24 * w, ratio, p.SQRT_PI / 2)

    def erfinv(self, x: Expr) -> Expr:
        return select(abs(x) == 1, math.inf * x, self._finite_erfinv(x))

    def erfinv_slope(self, x: Expr) -> Expr:
        """√π/2·exp(y²) would magnify the error of y. So it is taken as √π/2·exp(y²)·erfc|y|, over 1 − |x|."""
        z = p.SQRT2 * abs(self._finite_erfinv(x))
        ratio = self._series(z, coefficients.NORMAL_TAIL) / self._series(z, coefficients.NORMAL_TAIL_DIVISOR)
        return p.SQRT_PI * ratio / (1 - abs(x))
