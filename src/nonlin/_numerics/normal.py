"""The normal distribution and the error functions.

A tail is a Gaussian times a slowly varying ratio of polynomials. All its coefficients are positive, so nothing cancels.
"""

import math
from fractions import Fraction

from nonlin._ir.expr import Expr, real, select
from nonlin._ir.primitives import LN2, SQRT2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.exponential import Exponential, far_limit, near_limit, nearest_multiple, saturation
from nonlin._numerics.machine import at_least, at_most, flip_sign, horner, shortcut, signbit
from nonlin._numerics.precision import Precision

ERF_REACH = {"fast": 4, "float32": 4, "float64": 6}  # from here on erf rounds to 1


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
    return Exponential(shifted, r, -Fraction(rate), far, True, precision), a


def _tail_ratio(a: Expr, precision: Precision) -> Expr:
    """Φ(−a)·exp(a²/2)"""
    name = precision.name
    return horner(a, coefficients.NORMAL_TAIL[name]) / horner(a, coefficients.NORMAL_TAIL_DIVISOR[name])


def gaussian(a: Expr, x: Expr, precision: Precision) -> Expr:
    e, _ = _gaussian(x, 0.5, precision)
    return e.absorb(a) * e.head


def exp_of_minus_square(a: Expr, x: Expr, precision: Precision) -> Expr:
    """a·exp(−x²), the slope of erf and erfc, from the exponential that erfc computes anyway."""
    e, _ = _gaussian(x, 1, precision)
    return e.absorb(a) * e.head


def normal_cdf(a: Expr, x: Expr, precision: Precision) -> Expr:
    e, magnitude = _gaussian(x, 0.5, precision)
    if a is x:  # max(x, −0) − |x|·Φ(−|x|) takes no select
        linear = shortcut(e.far, select(x == -math.inf, 0, at_least(x, -0.0)), at_least(x, -0.0))
        return fma(-(e.absorb(magnitude) * _tail_ratio(magnitude, precision)), e.head, linear)
    tail = e.absorb(a) * _tail_ratio(magnitude, precision) * e.head
    return select(signbit(x), tail, a - tail)


def erfc(x: Expr, precision: Precision) -> Expr:
    e, a = _gaussian(x, 1, precision)
    tail = e.absorb(real(2)) * _tail_ratio(precision.round(SQRT2) * a, precision) * e.head
    return select(signbit(x), 2 - tail, tail)


def erf_name(precision: Precision) -> str:
    """Formulas often add 1 to erf, so a narrow result gets the compute type's polynomial."""
    return f"float{precision.width}" if precision.is_narrow else precision.name


def erf(x: Expr, precision: Precision) -> Expr:
    """1 − exp(−|x|·P(|x|))"""
    name = erf_name(precision)
    a = at_most(abs(x), ERF_REACH[name])
    return flip_sign(saturation(a * horner(a, coefficients.ERF[name]), Fraction(1), precision), x, precision)
