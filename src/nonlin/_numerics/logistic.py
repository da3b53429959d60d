"""The sigmoid and its relatives."""

from nonlin._ir.expr import Expr, const, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import Exponential, expm1_series, exponential, nearest_multiple
from nonlin._numerics.machine import at_most, flip_sign, horner, shift_left
from nonlin._numerics.precision import Precision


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
    """a·e/(1 + e)². Expanding the square keeps it from doubling the rounding of 1 + e."""
    e = _decay(u, precision)
    return e.absorb(a) * (e.head / fma(e.head, e.head + 2, 1))


def softplus_excess(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·log1p(e). Since e ≤ 1, one polynomial does it, with no second range reduction."""
    e = _decay(u, precision)
    return e.absorb(a) * (horner(e.head, (1, *coefficients.LOG1P[precision.name])) * e.head)


def tanh(x: Expr, precision: Precision) -> Expr:
    """t/(2 − t) with t = −expm1(−2|x|), which does not cancel near 0.

    The exponential vanishes beside 1 long before it underflows, so it needs no far path, and one word of ln 2 will do.
    """
    u = at_most(abs(2 * x), 64)
    shifted, n = nearest_multiple(u, -LN2, precision)
    power = shift_left(shifted, precision.fraction_bits)
    t = fma(-power, expm1_series(fma(n, -precision.round(LN2), -u), precision), 1 - power)
    return flip_sign(t / (2 - t), x, precision)


def tanhshrink(x: Expr, precision: Precision) -> Expr:
    """x − tanh(x). From 1 up it is (x − 1) + 2σ(−2x), a sum of positive terms."""
    a, z = abs(x), x * x
    near = a * z * horner(z, coefficients.TANHSHRINK[precision.name])
    beyond = (a - 1) + gate(const(2), Pair(-abs(2 * x)), precision)
    return flip_sign(select(a < 1, near, beyond), x, precision)
