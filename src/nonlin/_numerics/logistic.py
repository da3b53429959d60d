"""The sigmoid and its relatives. All are built on e = exp(−|u|), which cannot overflow and which they share."""

from nonlin._ir.expr import ONE, Expr, select
from nonlin._ir.primitives import fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import Exponential, exponential
from nonlin._numerics.machine import flip_sign, horner, shortcut, signbit
from nonlin._numerics.precision import Precision


def _decay(u: Pair, precision: Precision) -> Exponential:
    return exponential(u.minus_magnitude(precision), precision)


def gate(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·σ(u), where σ(u) is e/(1 + e) below 0 and 1/(1 + e) above."""
    e, negative = _decay(u, precision), signbit(u.hi)
    return shortcut(e.far, select(negative, e.absorb(a), a), a) * (select(negative, e.head, 1) / (1 + e.head))


def bell(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·e/(1 + e)². Expanding the square keeps it from doubling the rounding of 1 + e."""
    e = _decay(u, precision)
    return e.absorb(a) * (e.head / fma(e.head, e.head + 2, 1))


def softplus_excess(a: Expr, u: Pair, precision: Precision) -> Expr:
    """a·log1p(e). Since e ≤ 1, one polynomial does it with no second range reduction."""
    e = _decay(u, precision)
    return e.absorb(a) * (horner(e.head, (1, *coefficients.LOG1P[precision.name])) * e.head)


def tanh(x: Expr, precision: Precision) -> Expr:
    """−t/(2 + t) with t = expm1(−2|x|), which does not cancel near 0."""
    t = _decay(Pair(2 * x), precision).head_minus_one
    return flip_sign(abs(t) / (2 + t), x, precision)


def tanhshrink(x: Expr, precision: Precision) -> Expr:
    """x − tanh(x). From 1 up it is (x − 1) + 2σ(−2x), a sum of positive terms."""
    a, z = abs(x), x * x
    near = a * z * horner(z, coefficients.TANHSHRINK[precision.name])
    beyond = fma(2, gate(ONE, Pair(-abs(2 * x)), precision), a - 1)
    return flip_sign(select(a < 1, near, beyond), x, precision)
