"""Operations with a kink, a tie or a jump, and with PyTorch's value and slope there and at NaN.

Most are a value that takes its derivatives from a second expression, which only has to have the right slopes.
"""

import numbers
import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any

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


def _larger(value: Expr, a: Expr, b: Expr) -> Expr:
    """A tie gives each half of the gradient, and a NaN gives each all of it."""
    return m.surrogate(value, _share(a, a < b, a == b) + _share(b, b < a, a == b))


def _smaller(value: Expr, a: Expr, b: Expr) -> Expr:
    return m.surrogate(value, _share(a, b < a, a == b) + _share(b, a < b, a == b))


def maximum(a: Expr, b: Expr) -> Expr:
    return a | b if a.is_condition and b.is_condition else _larger(m.maximum(a, b), a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return a & b if a.is_condition and b.is_condition else _smaller(m.minimum(a, b), a, b)


@cache
def _has_even_ties() -> bool:
    """PyTorch 2.14 changed the slopes of clamp, fmax and fmin at a tie. It need not be imported to tell."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is None:
        from importlib import metadata  # 20 ms

        version = next((each.version for each in metadata.distributions(name="torch")), "0")
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 14)


def fmax(a: Expr, b: Expr) -> Expr:
    value = m.where((a >= b) | (b != b), a, b)
    return _larger(value, a, b) if _has_even_ties() else value


def fmin(a: Expr, b: Expr) -> Expr:
    value = m.where((a <= b) | (b != b), a, b)
    return _smaller(value, a, b) if _has_even_ties() else value


def clip(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """At a bound the gradient goes to x. It goes nowhere at NaN, nor below two bounds that are equal."""
    if low is None or high is None:
        if (bound := high if low is None else low) is None:
            return x
        inside, outside = (x <= bound, x > bound) if low is None else (x >= bound, x < bound)
        twin = select([inside, outside], [x, bound], 0)
    else:
        bounds = m.where((x < low) & (low < high), low, 0) + m.where((x > high) | (high < low), high, 0)
        twin = m.where((x >= low) & (x <= high), x, bounds)
    return m.surrogate(_limited(x, low, high), twin)


def _limited(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else m.where((x < low) | (low != low), low, x)
    return x if high is None else m.where((x > high) | (high != high), high, x)


def clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    """Until PyTorch 2.13 it is `clip`. Later a tie with a number gives x nothing, and one with a tensor half."""
    low, high = (None if bound is None else real(bound) for bound in (min, max))
    if not _has_even_ties() or (low is None and high is None):
        return clip(x, low, high)
    value = _limited(x, low, high)
    if isinstance(min, numbers.Real) or isinstance(max, numbers.Real):
        return m.surrogate(value, m.where(value == value, m.clip(x, low, high), 0))
    if low is None or high is None:
        return _smaller(value, x, real(high)) if low is None else _larger(value, x, low)
    at_low, at_high = (x == low) & (low < high), (x == high) & (low < high)
    twin = _share(x, (x < low) | (x > high), at_low | at_high)
    twin += _share(low, ~(at_low | ((x < low) & (low <= high))), at_low)
    return m.surrogate(value, twin + _share(high, ~(at_high | ((x > high) & (low <= high)) | (high < low)), at_high))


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


def c_power(x: Expr, exponent: Expr) -> Expr:
    """0⁰ is flat along the exponent."""
    if exponent.op == "const" or (x.op == "const" and x.attr != 0):
        return x**exponent
    return m.where((x == 0) & (exponent == 0), 1, x**exponent)


def power(x: Expr, exponent: Expr) -> Expr:
    """PyTorch takes a root for the number ±½, which differs from C's pow at −0 and −inf."""
    if exponent.op == "const" and abs(exponent.attr) == 0.5:
        return m.sqrt(x) if exponent.attr > 0 else m.rsqrt(x)
    return c_power(x, exponent)
