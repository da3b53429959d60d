"""The fast tier's sigmoids. Its other primitives only have shorter polynomials, but for Φ, which is a composite.

A sigmoid divides anyway, so its exponential may be a ratio too: eʳ = (E + r)/(E − r), where E = r·coth(r/2) is nearly
a parabola. That takes two products, against a polynomial's four, and keeps the tails' relative accuracy.
"""

from fractions import Fraction
from typing import NamedTuple

from nonlin._ir.expr import Expr, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import Exponential, exponential, near_limit, nearest_multiple
from nonlin._numerics.machine import at_most, flip_sign, shift_left, shortcut
from nonlin._numerics.precision import Precision

_TANH_REACH = 16  # tanh has long rounded to 1, and no product overflows


def _even_part(r: Expr, rate: Fraction, precision: Precision) -> Expr:
    """E at rate·r, over the rate."""
    constant, curvature = map(Fraction, coefficients.COTH[precision.name])
    return fma(r * r, precision.round(curvature * rate), precision.round(constant / rate))


class _Odds(NamedTuple):
    """e⁻ᵛ = rest·against/favour, so σ(v) = favour/total."""

    e: Exponential
    favour: Expr
    against: Expr
    total: Expr


def _odds(u: Pair, precision: Precision) -> _Odds:
    """For v = ±u. A derivative needs σ(v) and σ(−v), so they share this."""
    e = exponential(u if u.hi.op == "neg" else u.negated(), precision)
    even = _even_part(e.reduced, e.rate, precision)
    above, below = even + e.reduced, even - e.reduced
    return _Odds(e, below, e.power * above, fma(e.power, above, below))


def gate(a: Expr, u: Pair, precision: Precision) -> Expr:
    e, favour, against, total = _odds(u, precision)
    if u.hi.op == "neg":
        return e.absorb(a, e.rest if e.decaying else at_most(e.rest, 1)) * (against / total)
    return e.absorb(a, at_most(e.inverse_rest, 1)) * (favour / total)


def bell(a: Expr, u: Pair, precision: Precision) -> Expr:
    """Where the square would overflow, the whole is σ(v)."""
    v = u.negated() if u.hi.op == "neg" else u
    e, favour, against, total = _odds(u, precision)
    near, far = e.absorb(a) * (favour * against / (total * total)), v.beyond(near_limit(precision) / 2, precision)
    return shortcut(far, select(far & (v.hi < 0), gate(a, v, precision), near), near)


def half_tanh(u: Pair, precision: Precision) -> Expr:
    _, favour, against, total = _odds(u, precision)
    return (against - favour if u.hi.op == "neg" else favour - against) / total


def tanh(x: Expr, precision: Precision) -> Expr:
    """(h·(E + r) + r)/(h·(E + r) + E) with h = (2ⁿ − 1)/2, which is r/E near 0, and never above 1."""
    a = at_most(abs(x), _TANH_REACH)
    shifted, n = nearest_multiple(a, LN2 / 2, precision, less=1)
    r = fma(n, -precision.round(LN2 / 2), a)
    even, h = _even_part(r, Fraction(2), precision), shift_left(shifted, precision.fraction_bits) - 0.5
    return flip_sign(fma(h, even + r, r) / fma(h, even + r, even), x, precision)
