"""log, log1p and powers."""

import math
import struct

from nonlin._ir.expr import ONE, Expr, apply, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import exp
from nonlin._numerics.machine import bits, horner, shift_right, shortcut
from nonlin._numerics.precision import Precision


def _pattern(value: float, precision: Precision) -> int:
    return int.from_bytes(struct.pack(">f" if precision.width == 32 else ">d", value))


def _log_parts(x: Expr, precision: Precision) -> tuple[Expr, Expr, Expr, Expr]:
    """(n, f, c, odd) with ln x = n·ln 2 + f + c and √½ ≤ 1 + f < √2. `odd` holds unless x is positive and normal."""
    places = precision.fraction_bits
    subnormal = x < precision.smallest_normal
    odd = subnormal | ~(x < math.inf)
    normal = shortcut(odd, select(subnormal, 2.0**places * x, x), x)
    # Adding 1 − √½, as bit patterns, carries into the exponent exactly when the significand has reached √2.
    floor = _pattern(math.sqrt(0.5), precision)
    moved = apply("bit_add", normal, bits(_pattern(1, precision) - floor))
    biased = apply("bit_add", shift_right(moved, places), precision.shifter)
    offset = precision.shifter + precision.max_exponent
    n = biased - shortcut(odd, select(subnormal, offset + places, offset), offset)
    f = apply("bit_add", apply("bit_and", moved, bits((1 << places) - 1)), bits(floor)) - 1
    # ln(1 + f) = 2·atanh(s), and 2s = f − s·f keeps the rounding of s out of the leading term.
    s = f / (2 + f)
    z = s * s
    return n, f, s * fma(z, horner(z, [2 * c for c in coefficients.ATANH[precision.name]]), -f), odd


def _with_special_values(x: Expr, result: Expr, odd: Expr) -> Expr:
    general = select(x > 0, select(x < math.inf, result, x), select(x == 0, -math.inf, math.nan))
    return shortcut(odd, general, result)


def log(x: Expr, precision: Precision, correction: Expr | None = None) -> Expr:
    n, f, c, odd = _log_parts(x, precision)
    ln2_hi, ln2_lo = precision.split(LN2, 2)
    small = fma(n, ln2_lo, c if correction is None else c + correction)
    return _with_special_values(x, fma(n, ln2_hi, f + small), odd)


def log1p(x: Expr, precision: Precision) -> Expr:
    """The logarithm of the rounded 1 + x, plus the first-order effect of that rounding."""
    u = 1 + x
    return log(u, precision, (x - (u - 1)) / u)


def power(x: Expr, y: Expr, precision: Precision) -> Expr:
    """exp(y·ln|x|), with the exponent as a pair. A negative base needs a whole exponent."""
    n, f, c, odd = _log_parts(abs(x), precision)
    ln = Pair(n).times(Pair.of_constant(LN2, precision)).plus(Pair(f).plus(Pair(c)))
    exponent = Pair(_with_special_values(abs(x), ln.hi, odd), ln.lo).times(Pair(y))
    magnitude = select((y == 0) | (abs(x) == 1), 1, exp(ONE, exponent, precision))
    signed = select(apply("floor", y / 2) == y / 2, magnitude, -magnitude)
    return select(x < 0, select(apply("floor", y) == y, signed, math.nan), magnitude)
