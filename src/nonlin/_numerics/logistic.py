"""The sigmoid and its relatives."""

from fractions import Fraction

from nonlin._ir.expr import Expr, select
from nonlin._ir.primitives import fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import Exponential, exponential, near_limit, saturation
from nonlin._numerics.machine import at_least, at_most, flip_sign, horner, shortcut
from nonlin._numerics.precision import Precision

TANH_REACH = {"bfloat16": 3.625, "float16": 4.625}  # from here on tanh rounds to 1


def _decay(u: Pair, precision: Precision) -> Exponential:
    """exp(−|u|), which cannot overflow."""
    return exponential(u.minus_magnitude(precision), precision)


def gate(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·σ(u). σ(v) = 1/(1 + e) and σ(−v) = e/(1 + e) share e = exp(−v), as a derivative needs both."""
    if u.hi.op == "neg":
        e = exponential(u, precision)
        return e.absorb(a, e.rest if e.decaying else at_most(e.rest, 1)) * (e.head / e.head_plus_one)
    e = exponential(u.negated(), precision)
    return e.absorb(a, at_most(e.inverse_rest, 1)) / e.head_plus_one


def bell(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·e/(1 + e)², with the e of `gate`. Expanding the square keeps it from doubling the rounding of 1 + e. Where
    that would overflow, the whole is σ(v)."""
    v = u.negated() if u.hi.op == "neg" else u
    e = exponential(v.negated(), precision)
    near = e.absorb(a) * (e.head / fma(e.head, e.head + 2, 1))
    if e.decaying:
        return near
    far = v.beyond(near_limit(precision) / 2, precision)
    return shortcut(far, select(far & (v.hi < 0), gate(a, v, precision), near), near)


def half_tanh(u: Pair, precision: Precision) -> Expr:
    """tanh(u/2) = (1 − e)/(1 + e), with the e of `bell`, whose derivative needs both."""
    if u.hi.op == "neg":
        return -half_tanh(u.negated(), precision)
    e = exponential(u.negated(), precision)
    return -e.head_minus_one / e.head_plus_one


def softplus_excess(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·log1p(e). Since e ≤ 1, one polynomial does it, with no second range reduction."""
    e = _decay(u, precision)
    return e.absorb(a) * (horner(e.head, (1, *coefficients.LOG1P[precision.name])) * e.head)


def tanh(x: Expr, precision: Precision) -> Expr:
    """t/(2 − t) with t = 1 − exp(−2|x|), which does not cancel near 0."""
    t = saturation(at_most(abs(x), 32), Fraction(2), precision)
    return flip_sign(t / (2 - t), x, precision)


def rounded_tanh(x: Expr, precision: Precision) -> Expr:
    """For a 16-bit result only: 1 − tanh(x) has no correct digits left near where it would round to 1."""
    name = precision.name
    limited = at_least(at_most(x, TANH_REACH[name]), -TANH_REACH[name])
    z = limited * limited
    return limited * horner(z, coefficients.TANH[name]) / horner(z, coefficients.TANH_DIVISOR[name])
