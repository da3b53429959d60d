"""Operations with a kink, a tie or a jump, and with PyTorch's value and slope there and at NaN.

Most are a value that takes its derivatives from a second expression, which only has to have the right slopes.
"""

from collections.abc import Sequence
from fractions import Fraction

from nonlin import math as m
from nonlin._ir.expr import Expr, FormulaError, Real, apply, real

_LARGEST = (2 - 2**-52) * 2.0**1023, (2 - 2**-23) * 2.0**127, (2 - 2**-7) * 2.0**127, 65504.0  # of each float type


def truth(x: Expr) -> Expr:
    return x if x.is_condition else x != 0


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.is_condition and b.is_condition else a + b


def multiply(a: Expr, b: Expr) -> Expr:
    return a & b if a.is_condition and b.is_condition else a * b


def absolute(x: Expr) -> Expr:
    """Slope 0 at 0 and at NaN."""
    return m.surrogate(abs(x), m.where(x > 0, x, m.where(x < 0, -x, 0)))


def sign(x: Expr, at_nan: Real = 0) -> Expr:
    return m.where(x > 0, 1, m.where(x < 0, -1, m.where(x == 0, 0, at_nan)))


def signbit(x: Expr) -> Expr:
    return apply("signbit", x)


def copysign(x: Expr, other: Expr) -> Expr:
    return m.where(signbit(other), -abs(x), abs(x))


def heaviside(x: Expr, at_zero: Expr, at_nan: Real = 0) -> Expr:
    return m.where(x > 0, 1, m.where(x < 0, 0, m.where(x == 0, at_zero, at_nan)))


def _share(x: Expr, loses: Expr, ties: Expr) -> Expr:
    return m.where(loses, 0, m.where(ties, x / 2, x))


def maximum(a: Expr, b: Expr) -> Expr:
    """A tie gives each half of the gradient, and a NaN gives each all of it."""
    if a.is_condition and b.is_condition:
        return a | b
    return m.surrogate(m.maximum(a, b), _share(a, a < b, a == b) + _share(b, b < a, a == b))


def minimum(a: Expr, b: Expr) -> Expr:
    if a.is_condition and b.is_condition:
        return a & b
    return m.surrogate(m.minimum(a, b), _share(a, b < a, a == b) + _share(b, a < b, a == b))


def fmax(a: Expr, b: Expr) -> Expr:
    return m.where((a >= b) | (b != b), a, b)


def fmin(a: Expr, b: Expr) -> Expr:
    return m.where((a <= b) | (b != b), a, b)


def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """At a bound the gradient goes to x. It goes nowhere at NaN, nor below two bounds that are equal."""
    value = x if min is None else m.where((x < min) | (min != min), min, x)
    if max is None:
        return x if min is None else m.surrogate(value, m.where(x >= min, x, m.where(x < min, min, 0)))
    value = m.where((value > max) | (max != max), max, value)
    if min is None:
        return m.surrogate(value, m.where(x <= max, x, m.where(x > max, max, 0)))
    bounds = m.where((x < min) & (min < max), min, 0) + m.where((x > max) | (max < min), max, 0)
    return m.surrogate(value, m.where((x >= min) & (x <= max), x, bounds))


def select(conditions: Sequence[Expr], choices: Sequence[Real], default: Real) -> Expr:
    for test, choice in reversed([*zip(conditions, choices, strict=True)]):
        default = m.where(test, choice, default)
    return real(default)


def is_finite(x: Expr) -> Expr:
    return abs(x) < m.inf


def is_close(a: Expr, b: Expr, rtol: Real = 1e-5, atol: Real = 1e-8, equal_nan: bool = False) -> Expr:
    near = (a == b) | (is_finite(a - b) & (abs(a - b) <= atol + rtol * abs(b)))
    return near | ((a != a) & (b != b) & bool(equal_nan))


def nan_to_num(x: Expr, nan: Real | None = None, posinf: Real | None = None, neginf: Real | None = None) -> Expr:
    """The default for ±inf is the first of `_LARGEST` that the result's type holds."""
    largest = select([m.stored(each) < m.inf for each in _LARGEST[:-1]], _LARGEST[:-1], _LARGEST[-1])
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return select([is_finite(x), x > 0, x < 0], [x, high, low], 0 if nan is None else nan)


def rounded(x: Expr, decimals: int = 0) -> Expr:
    scale = Fraction(10) ** abs(int(decimals))
    return m.round(x * scale) / scale if decimals >= 0 else m.round(x / scale) * scale


def divide(a: Expr, b: Expr, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode not in (None, "trunc", "floor"):
        raise FormulaError(f"rounding_mode is None, 'trunc' or 'floor', got {rounding_mode!r}")
    return a / b if rounding_mode is None else m.trunc(a / b) if rounding_mode == "trunc" else a // b


def power(x: Expr, exponent: Expr) -> Expr:
    """PyTorch takes a root for the number ±½, which differs from C's pow at −0 and −inf."""
    if exponent.op == "const" and abs(exponent.attr) == 0.5:
        return m.sqrt(x) if exponent.attr > 0 else m.rsqrt(x)
    return x**exponent
