"""exp and expm1, within 1 and 2 ULP.

eᵘ = 2ⁿ·(1 + q), with n = round(u/ln 2) and q = expm1(u − n·ln 2) from a polynomial. In the far tails 2ⁿ is not a normal
number, so it is split into two powers of two, and the second goes to the factor that multiplies the exponential.
"""

from dataclasses import dataclass
from fractions import Fraction

from nonlin._ir.expr import ONE, ZERO, Expr, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.machine import at_least, at_most, horner, shift_left, shortcut
from nonlin._numerics.precision import Precision


@dataclass(frozen=True, eq=False)
class Exponential:
    """eᵘ = (power + power·q)·rest. Unless `far` holds, `rest` is 1; it is 0 where no factor could lift the result."""

    q: Expr
    power: Expr
    rest: Expr
    far: Expr

    @property
    def head(self) -> Expr:
        """eᵘ/rest: always a normal number, and negligible beside 1 wherever rest < 1."""
        return fma(self.power, self.q, self.power)

    @property
    def head_minus_one(self) -> Expr:
        return fma(self.power, self.q, self.power - 1)

    def absorb(self, factor: Expr) -> Expr:
        """factor·rest, in which a vanished exponential wins over an infinite factor."""
        scaled = factor * self.rest
        return shortcut(self.far, scaled if factor.op == "const" else select(self.rest == 0, 0, scaled), factor)


def near_limit(precision: Precision) -> float:
    """Up to this |u|, 2ⁿ needs no splitting."""
    return precision.round((precision.max_exponent - 3) * LN2)


def far_limit(precision: Precision) -> float:
    """At this |u| both powers of two are used up: the result is 0 or inf."""
    return precision.round((2 * precision.max_exponent - 2) * LN2)


def _shifter(precision: Precision) -> float:
    """Leaves n plus the exponent bias in the lowest bits, so that one shift makes 2ⁿ."""
    return precision.shifter + precision.max_exponent


def nearest_multiple(u: Expr, step: Fraction, precision: Precision) -> tuple[Expr, Expr]:
    """(n in the form that `assemble` takes, n) for n = round(u/step)."""
    shifted = fma(u, precision.round(1 / step), _shifter(precision))
    return shifted, shifted - _shifter(precision)


def assemble(shifted: Expr, q: Expr, far: Expr, precision: Precision, *, decaying: bool) -> Exponential:
    shifter, reach = _shifter(precision), precision.max_exponent - 2
    first = at_least(shifted if decaying else at_most(shifted, shifter + reach), shifter - reach)
    power = shift_left(shortcut(far, first, shifted), precision.fraction_bits)
    return Exponential(q, power, shift_left(shifted - first + shifter, precision.fraction_bits), far)


def exponential(u: Pair, precision: Precision) -> Exponential:
    decaying = u.hi.op == "neg" and u.hi.args[0].op == "abs"
    far, limit = abs(u.hi) > near_limit(precision), far_limit(precision)
    hi = shortcut(far, at_least(u.hi if decaying else at_most(u.hi, limit), -limit), u.hi)
    shifted, n = nearest_multiple(hi, LN2, precision)
    ln2_hi, ln2_lo = precision.split(LN2, 2)
    r = fma(n, -ln2_hi, hi)  # exact
    if not precision.has_spare_bits:
        r = fma(n, -ln2_lo, r)
    if u.lo is not ZERO:
        r = r + shortcut(far, select(abs(u.hi) > limit, 0, u.lo), u.lo)
    q = fma(r * r, horner(r, coefficients.EXPM1[precision.name]), r)
    return assemble(shifted, q, far, precision, decaying=decaying)


def exp(a: Expr, u: Pair, precision: Precision) -> Expr:
    e = exponential(u, precision)
    return e.absorb(a) * e.head


def expm1(a: Expr, u: Pair, precision: Precision) -> Expr:
    e = exponential(u, precision)
    return shortcut(e.far, a * at_least(e.rest, 1), a) * e.head_minus_one


def expm1_excess(x: Expr, precision: Precision) -> Expr:
    """expm1(x) − x. Below −1 both terms of eˣ + (−1 − x) are positive; above 1 they cancel two bits at most."""
    near = x * horner(x, coefficients.EXPM1_EXCESS[precision.name]) * x
    return select(abs(x) < 1, near, exp(ONE, Pair(x), precision) - (at_most(x, precision.largest) + 1))
