"""sin, cos, sin² and atan.

The argument is reduced by a multiple of π held in three words. The multiple is picked with a rounded 1/π, which can
leave the remainder 12% beyond half a step; the polynomials are fitted that far.
"""

from fractions import Fraction

from nonlin._ir.expr import ZERO, Expr, apply, select
from nonlin._ir.primitives import PI, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.machine import flip_sign, horner, shift_left, shortcut, signbit
from nonlin._numerics.precision import Precision


def _reduce(u: Pair, step: Fraction, precision: Precision, *, offset: bool = False) -> tuple[Expr, Expr]:
    """(r, a number whose sign bit is n's parity) with u = n·step + r, or with `offset` (n − ½)·step + r.

    Where neighbouring floats are too far apart for the reduction, u counts as 0.
    """
    lost, step = u.beyond(float((2**22 if precision.width == 32 else 2**45) * step / PI), precision), step / u.rate
    hi = shortcut(lost, select(lost, 0, u.hi), u.hi)
    inverse = precision.round(1 / step)
    shifted = fma(hi, inverse, 0.5) + precision.shifter if offset else fma(hi, inverse, precision.shifter)
    n = shifted - precision.shifter - (0.5 if offset else 0)
    r = hi
    for word in precision.split(step, 3):
        r = fma(n, -word, r)
    if u.lo is not ZERO:
        r = r + shortcut(lost, select(lost, 0, u.lo), u.lo)
    return precision.round(u.rate) * r, shift_left(shifted, precision.width - 1)


def _odd_series(x: Expr, series: tuple[float, ...]) -> Expr:
    z = x * x
    return fma(x * z, horner(z, series), x)


def sin(u: Pair, precision: Precision) -> Expr:
    r, parity = _reduce(u, PI, precision)
    return apply("bit_xor", _odd_series(r, coefficients.SIN[precision.name]), parity)


def cos(u: Pair, precision: Precision) -> Expr:
    r, parity = _reduce(u, PI, precision, offset=True)
    return apply("bit_xor", _odd_series(r, coefficients.SIN[precision.name]), parity)


def sin_squared(u: Pair, precision: Precision) -> Expr:
    """sin²(r) after an even number of quarter turns, 1 − sin²(r) after an odd one."""
    r, parity = _reduce(u, PI / 2, precision)
    z = r * r
    square = fma(r, r, z * z * horner(z, coefficients.SIN_SQUARED[precision.name]))
    return select(signbit(parity), 1 - square, square)


def atan(x: Expr, precision: Precision) -> Expr:
    a = abs(x)
    angle = _odd_series(select(a > 1, 1 / a, a), coefficients.ATAN[precision.name])
    right_hi, right_lo = precision.split(PI / 2, 2)
    return flip_sign(select(a > 1, right_hi - (angle - right_lo), angle), x, precision)
