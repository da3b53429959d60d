"""exp and expm1, within about 1 and 2 ULP.

eᵘ = 2ⁿ·eʳ, with n = round(u/ln 2) and eʳ from a polynomial. In the far tails 2ⁿ is not a normal number, so it is split
into two powers of two, and the second goes to the factor that multiplies the exponential. A constant factor in u goes
into the reduction's own constants, so it costs no operation and no rounding.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from nonlin._ir.expr import ZERO, Expr, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.machine import at_least, at_most, horner, scaled, shift_left, shortcut
from nonlin._numerics.precision import Precision


@dataclass(frozen=True, eq=False)
class Exponential:
    """eᵘ = head·rest. The head is always a normal number, and the rest is 1 unless `far` holds.

    Where rest < 1 the head is negligible beside 1, and where rest > 1, 1 is negligible beside the head.
    """

    shifted: Expr  # n, as `nearest_multiple` leaves it
    reduced: Expr  # r/rate
    rate: Fraction
    far: Expr
    decaying: bool  # u ≤ 0 is known
    precision: Precision

    @property
    def _q(self) -> Expr:
        """eʳ − 1, or eʳ itself where the precision has bits to spare, which saves an operation."""
        if self.precision.has_spare_bits:
            return horner(
                self.reduced, _folded((1, *coefficients.EXP[self.precision.name]), 0, self.rate, self.precision)
            )
        return expm1_series(self.reduced, self.precision, self.rate)

    @property
    def _first(self) -> Expr:
        """The part of n that goes into the head."""
        shifter, reach = _shifter(self.precision), self.precision.reach
        return at_least(self.shifted if self.decaying else at_most(self.shifted, shifter + reach), shifter - reach)

    def _power_of_two(self, shifted: Expr) -> Expr:
        return shift_left(shifted, self.precision.fraction_bits)

    @property
    def power(self) -> Expr:
        return self._power_of_two(shortcut(self.far, self._first, self.shifted))

    @property
    def rest(self) -> Expr:
        """0 where no factor could lift the result."""
        return self._power_of_two(self.shifted - self._first + _shifter(self.precision))

    @property
    def inverse_rest(self) -> Expr:
        return self._power_of_two(self._first - self.shifted + _shifter(self.precision))

    @property
    def head(self) -> Expr:
        return self._q * self.power if self.precision.has_spare_bits else fma(self._q, self.power, self.power)

    @property
    def head_plus_one(self) -> Expr:
        return fma(self._q, self.power, 1 if self.precision.has_spare_bits else self.power + 1)

    @property
    def head_minus_one(self) -> Expr:
        """2ⁿ·expm1(r) + (2ⁿ − 1), where the second term is exact for as long as the 1 matters."""
        return fma(self.power, expm1_series(self.reduced, self.precision, self.rate), self.power - 1)

    def absorb(self, factor: Expr, rest: Expr | None = None) -> Expr:
        """factor·rest, in which a vanished exponential wins over an infinite factor."""
        return shortcut(self.far, scaled(factor, self.rest if rest is None else rest), factor)


def near_limit(precision: Precision) -> float:
    """Up to this |u|, 2ⁿ needs no splitting."""
    return precision.round((precision.reach - 1) * LN2)


def far_limit(precision: Precision) -> float:
    """At this |u| both powers of two are used up: the result is 0 or inf."""
    return precision.round((precision.reach + precision.max_exponent) * LN2)


def _shifter(precision: Precision) -> float:
    """Leaves n plus the exponent bias in the lowest bits, so that one shift makes 2ⁿ."""
    return precision.shifter + precision.max_exponent


def nearest_multiple(u: Expr, step: Fraction, precision: Precision, less: int = 0) -> tuple[Expr, Expr]:
    """(n plus a constant, n) for n = round(u/step). A shift makes 2 to the power n − `less` of the first."""
    shifted = fma(u, precision.round(1 / step), _shifter(precision) - less)
    return shifted, shifted - (_shifter(precision) - less)


@lru_cache(maxsize=256)  # rational arithmetic is most of the time that an exponential takes to lower
def _folded(series: tuple[float, ...], lowest: int, rate: Fraction, precision: Precision) -> list[float]:
    return [precision.round(Fraction(c) * rate**k) for k, c in enumerate(series, lowest)]


def expm1_series(r: Expr, precision: Precision, rate: Fraction) -> Expr:
    """expm1(rate·r). Adding r last rounds better, but with a rate it would take one more product."""
    if rate == 1:
        return fma(r * r, horner(r, coefficients.EXPM1[precision.name]), r)
    return horner(r, _folded((1, *coefficients.EXPM1[precision.name]), 1, rate, precision)) * r


def exponential(u: Pair, precision: Precision) -> Exponential:
    decaying = u.hi.op == "neg" and u.hi.args[0].op == "abs"
    far, limit = u.beyond(near_limit(precision), precision), precision.round(Fraction(far_limit(precision)) / u.rate)
    hi = shortcut(far, at_least(u.hi if decaying else at_most(u.hi, limit), -limit), u.hi)
    shifted, n = nearest_multiple(hi, LN2 / u.rate, precision)
    step_hi, step_lo = precision.split(LN2 / u.rate, 2)
    r = fma(n, -step_hi, hi)  # exact
    if u.lo is not ZERO:
        r = r + fma(n, -step_lo, shortcut(far, select(abs(u.hi) > limit, 0, u.lo), u.lo))
    elif not precision.has_spare_bits:
        r = fma(n, -step_lo, r)
    return Exponential(shifted, r, u.rate, far, decaying, precision)


def exp(a: Expr, u: Pair, precision: Precision) -> Expr:
    e = exponential(u, precision)
    return e.absorb(a) * e.head


def expm1(a: Expr, u: Pair, precision: Precision) -> Expr:
    e = exponential(u, precision)
    return (a if e.decaying else e.absorb(a, at_least(e.rest, 1))) * e.head_minus_one


def saturation(a: Expr, rate: Fraction, precision: Precision) -> Expr:
    """1 − exp(−rate·a), for 0 ≤ rate·a ≤ 64.

    The exponential vanishes beside 1 long before it underflows, so it needs no far path, and one word of ln 2 will do.
    """
    shifted, n = nearest_multiple(a, -LN2 / rate, precision)
    power = shift_left(shifted, precision.fraction_bits)
    return fma(-power, expm1_series(fma(n, -precision.round(LN2 / rate), -a), precision, rate), 1 - power)
