"""The normal distribution and the error functions.

A tail is a Gaussian times a slowly varying ratio of polynomials. All its coefficients are positive, so nothing cancels.
"""

import math
from fractions import Fraction

from nonlin._ir.expr import Expr, real, select
from nonlin._ir.primitives import LN2, SQRT2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import Exponential, far_limit, near_limit, nearest_multiple, series
from nonlin._numerics.machine import at_most, flip_sign, horner, shortcut, signbit
from nonlin._numerics.precision import Precision


def _gaussian(x: Expr, rate: float, precision: Precision) -> tuple[Exponential, Expr]:
    """exp(−rate·x²) for a rate of 1/2 or 1, and |x| limited to where that has vanished."""
    near, limit = (precision.round(math.sqrt(each(precision) / rate)) for each in (near_limit, far_limit))
    far = abs(x) > near
    a = shortcut(far, at_most(abs(x), limit), abs(x))
    step = -LN2 / Fraction(rate)
    shifted, n = nearest_multiple(a * a, step, precision)
    if precision.has_spare_bits:
        r = fma(n, precision.round(-step), a * a)  # the square of a narrow input is exact
    else:
        # n·head is exact, since n has at most 12 bits, so the fma subtracts it from the unrounded square.
        quantum = Fraction(1, 2 ** (precision.fraction_bits - 12))
        head = round(step / quantum) * quantum
        r = fma(n, precision.round(head - step), fma(a, a, n * -head))
    return Exponential(shifted, series(r, precision, -rate), far, True, precision), a


def _tail_ratio(a: Expr, precision: Precision) -> Expr:
    """Φ(−a)·exp(a²/2)"""
    name = precision.name
    return horner(a, coefficients.NORMAL_TAIL[name]) / horner(a, coefficients.NORMAL_TAIL_DIVISOR[name])


def gaussian(a: Expr, u: Pair, precision: Precision) -> Expr:
    e, _ = _gaussian(u.rounded(), 0.5, precision)
    return e.absorb(a) * e.head


def exp_of_minus_square(a: Expr, x: Expr, precision: Precision) -> Expr:
    """a·exp(−x²), the slope of erf and erfc, from the exponential that they compute anyway."""
    e, _ = _gaussian(x, 1, precision)
    return e.absorb(a) * e.head


def normal_cdf(a: Expr, u: Pair, precision: Precision) -> Expr:
    x = u.rounded()
    e, magnitude = _gaussian(x, 0.5, precision)
    tail = e.absorb(a) * _tail_ratio(magnitude, precision) * e.head
    return select(signbit(x), tail, a - tail)


def _erfc_of_magnitude(x: Expr, precision: Precision) -> Expr:
    e, a = _gaussian(x, 1, precision)
    return e.absorb(real(2)) * _tail_ratio(precision.round(SQRT2) * a, precision) * e.head


def erfc(x: Expr, precision: Precision) -> Expr:
    tail = _erfc_of_magnitude(x, precision)
    return select(signbit(x), 2 - tail, tail)


def erf(x: Expr, precision: Precision) -> Expr:
    """From 1 up, erfc is below 0.16, so 1 − erfc is more accurate than erfc itself."""
    near = fma(x, horner(x * x, coefficients.ERF[precision.name]), x)
    return select(abs(x) < 1, near, flip_sign(1 - _erfc_of_magnitude(x, precision), x, precision))
