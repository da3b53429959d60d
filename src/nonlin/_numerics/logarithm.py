"""Logarithms and powers."""

import math
import struct
from fractions import Fraction

from nonlin._ir.expr import Expr, apply, const, select
from nonlin._ir.primitives import LN2, fma
from nonlin._numerics import coefficients
from nonlin._numerics.doubleword import Pair
from nonlin._numerics.exponential import exp
from nonlin._numerics.machine import bits, horner, shift_left, shift_right, shortcut, signbit
from nonlin._numerics.precision import Precision


def _pattern(value: float, precision: Precision) -> int:
    return int.from_bytes(struct.pack(">f" if precision.width == 32 else ">d", value))


def _split(x: Expr, precision: Precision) -> tuple[Expr, Expr]:
    """(n, f) with x = 2ⁿ·(1 + f) and √½ ≤ 1 + f < √2. Unless x is positive and normal, |n| is out of range."""
    places = precision.fraction_bits
    # Adding 1 − √½, as bit patterns, carries into the exponent exactly when the significand has reached √2.
    floor = _pattern(math.sqrt(0.5), precision)
    moved = apply("bit_add", x, bits(_pattern(1, precision) - floor))
    n = apply("bit_add", shift_right(moved, places), precision.shifter) - (precision.shifter + precision.max_exponent)
    return n, apply("bit_add", apply("bit_and", moved, bits((1 << places) - 1)), bits(floor)) - 1


def _is_odd(x: Expr, precision: Precision) -> Expr:
    """Holds unless x is positive, and both x and 1/x are normal."""
    return abs(_split(x, precision)[0]) > precision.max_exponent - 2


def _reduced(x: Expr, precision: Precision) -> tuple[Expr, Expr]:
    """`_split`, for subnormal numbers too."""
    odd, subnormal, places = _is_odd(x, precision), x < precision.smallest_normal, precision.fraction_bits
    n, f = _split(shortcut(odd, select(subnormal, 2.0**places * x, x), x), precision)
    return shortcut(odd, select(subnormal, n - places, n), n), f


def _excess(f: Expr, precision: Precision) -> Expr:
    """ln(1 + f) − f. The logarithm is 2·atanh(s), and 2s = f − s·f keeps the rounding of s out of the leading term."""
    s = f / (2 + f)
    z = s * s
    return s * fma(z, horner(z, [2 * c for c in coefficients.ATANH[precision.name]]), -f)


def _with_special_values(x: Expr, result: Expr, precision: Precision) -> Expr:
    general = select(x > 0, select(x < math.inf, result, x), select(x == 0, -math.inf, math.nan))
    return shortcut(_is_odd(x, precision), general, result)


def _assembled(x: Expr, n: Expr, f: Expr, precision: Precision) -> Expr:
    ln2_hi, ln2_lo = precision.split(LN2, 2)
    return _with_special_values(x, fma(n, ln2_hi, f + fma(n, ln2_lo, _excess(f, precision))), precision)


def log(x: Expr, precision: Precision) -> Expr:
    return _assembled(x, *_reduced(x, precision), precision)


def log_to_base(ln_base: Fraction, x: Expr, precision: Precision) -> Expr:
    """At a power of the base, all that precedes the last fma is off by less than half an ULP of the whole number."""
    n, f = _reduced(x, precision)
    (step_hi, step_lo), (unit_hi, unit_lo) = precision.split(LN2 / ln_base, 2), precision.split(1 / ln_base, 2)
    small = fma(_excess(f, precision), unit_hi, fma(n, step_lo, unit_lo * f) if step_lo else unit_lo * f)
    return _with_special_values(x, fma(n, step_hi, fma(f, unit_hi, small)), precision)


def log1p(x: Expr, precision: Precision) -> Expr:
    """The rounded 1 + x only picks n. Then f = 2⁻ⁿ·x + (2⁻ⁿ − 1), whose second term is exact while it matters."""
    u = 1 + x
    (n, rough), odd = _split(u, precision), _is_odd(u, precision)
    scale = shift_left((precision.shifter + precision.max_exponent) - n, precision.fraction_bits)
    f = fma(x, scale, scale - 1)
    return _assembled(u, n, shortcut(odd, select(odd, rough, f), f), precision)


def _precise_log(x: Expr, precision: Precision) -> Pair:
    """A power multiplies the logarithm's error by the exponent. So of 2·atanh(s) the leading term is a pair, and only
    the rest, at most a hundredth of it, is rounded."""
    n, f = _reduced(x, precision)
    divisor = Pair(const(2)).plus(Pair(f))
    s = f / divisor.hi
    lost = fma(-s, divisor.lo, fma(-s, divisor.hi, f)) / divisor.hi
    z = s * s
    rest = fma(s * z, horner(z, [2 * c for c in coefficients.ATANH[precision.name]]), 2 * fma(lost, z, lost))
    return Pair(n).times(Pair.of_constant(LN2, precision)).plus(Pair(2 * s).plus(Pair(rest)))


def power(a: Expr, x: Expr, y: Expr, precision: Precision) -> Expr:
    """a·exp(y·ln|x|), with C's special values. A finite negative base needs a whole exponent."""
    ln = _precise_log(abs(x), precision)
    exponent = Pair(_with_special_values(abs(x), ln.hi, precision), ln.lo).times(Pair(y))
    magnitude = select((y == 0) | (abs(x) == 1), a, exp(a, exponent, precision))
    is_whole = apply("floor", y) == y
    signed = select(signbit(x) & is_whole & (apply("floor", y / 2) != y / 2), -magnitude, magnitude)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, select(a == 0, 0, signed))
