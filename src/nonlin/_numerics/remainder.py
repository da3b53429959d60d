"""The remainder of a floored division, as Python, NumPy and PyTorch define it."""

import math

from nonlin._ir.expr import Expr, apply, select
from nonlin._ir.primitives import fma
from nonlin._numerics.machine import flip_sign
from nonlin._numerics.precision import Precision


def mod(a: Expr, b: Expr, precision: Precision) -> Expr:
    """It has b's sign. Taking off the nearest multiple is exact, and shortens the quotient by a whole significand, so
    two rounds serve quotients up to 2⁴⁶ (2¹⁰⁴ in float64)."""
    rest = a
    for _ in range(2):
        rest = fma(-apply("round", rest / b), b, rest)
    rest = select((abs(b) == math.inf) & (abs(a) < math.inf), a, rest)
    along_b = flip_sign(rest, b, precision)
    return flip_sign(select(along_b < 0, along_b + abs(b), abs(along_b)), b, precision)
