"""Elementary functions as compositions of primitives.

A value is arranged so that nothing cancels or overflows early, which makes it a poor thing to differentiate. So each
declares its slope, in a form that can be differentiated again.
"""

import math

from nonlin._ir import primitives as p
from nonlin._ir.expr import ONE, Expr, apply, select

_HUGE = 2.0**60  # 1 is negligible beside it in float64, and its square is a float32


def _signed(magnitude: Expr, like: Expr) -> Expr:
    return select(apply("signbit", like), -magnitude, magnitude)


def _sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def _one_minus_square(x: Expr) -> Expr:
    """The product does not cancel near ±1, and the derivative of the difference does not near 0."""
    return p.surrogate((1 - x) * (1 + x), 1 - x * x)


# Whole numbers and remainders


def ceil(x: Expr) -> Expr:
    return -apply("floor", -x)


def trunc(x: Expr) -> Expr:
    return _signed(apply("floor", abs(x)), x)


def fmod(a: Expr, b: Expr) -> Expr:
    """The quotient comes from the remainder, since a/b may round up to a whole number."""
    rest = _signed(abs(a) % abs(b), a)
    return p.sloped(rest, (a, 1), (b, -apply("round", (a - rest) / b)))


# Algebraic functions


def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
    span, early = end - start, abs(weight) < 0.5
    value = p.fma(select(early, weight, weight - 1), span, select(early, start, end))
    return p.sloped(value, (start, 1 - weight), (end, weight), (weight, span))


def cbrt(x: Expr) -> Expr:
    """A Newton step removes the error that the power has from the rounding of 1/3."""
    a = abs(x)
    rough = a ** (1 / 3)
    value = select((a == 0) | (a == math.inf), x, _signed(p.fma(a / (rough * rough) - rough, 1 / 3, rough), x))
    root = p.surrogate(value, p.stop(value) * (x / p.stop(x)) ** (1 / 3))  # a power of 1 does not mind that rounding
    return p.sloped(value, (x, (1 / 3) / (root * root)))


def _rescaled(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
    """(k, a/k, b/k) for the larger magnitude k. Any k would give the same function, so it counts as a constant."""
    k = p.stop(select(abs(a) < abs(b), abs(b), abs(a)))
    u, v = (select(abs(each) == math.inf, _signed(ONE, each), each / k) for each in (a, b))
    return k, u, v


def hypot(a: Expr, b: Expr) -> Expr:
    k, u, v = _rescaled(a, b)
    norm = _sqrt(p.fma(u, u, v * v))
    value = select((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, select((a == 0) & (b == 0), 0, k * norm))
    cos, sin = u / norm, v / norm
    along_a, along_b, mixed = (each / norm / k for each in (sin * sin, cos * cos, -cos * sin))  # 1 − cos² would cancel
    return p.sloped(value, (a, p.sloped(cos, (a, along_a), (b, mixed))), (b, p.sloped(sin, (a, mixed), (b, along_b))))


# Angles


def tan(x: Expr) -> Expr:
    cos = apply("cos", x) + 0 * x  # NaN at ±inf
    return p.sloped(select(x == 0, x, apply("sin", x) / cos), (x, 1 / (cos * cos)))


def asin(x: Expr) -> Expr:
    cos = _sqrt(_one_minus_square(x))
    return p.sloped(apply("atan", x / cos), (x, 1 / cos))


def acos(x: Expr) -> Expr:
    return p.sloped(2 * apply("atan", _sqrt((1 - x) / (1 + x))), (x, -1 / _sqrt(_one_minus_square(x))))


def atan2(y: Expr, x: Expr) -> Expr:
    origin = (x == 0) & (y == 0)
    acute = apply("atan", select(origin, 0, select(abs(y) == abs(x), 1, abs(y) / abs(x))))
    k, u, v = _rescaled(x, y)
    square = p.fma(u, u, v * v)
    along_y, along_x = (select(origin, 0, each / square / k) for each in (u, -v))
    return p.sloped(_signed(select(apply("signbit", x), p.PI - acute, acute), y), (y, along_y), (x, along_x))


# Hyperbolic functions


def _sinh(x: Expr) -> Expr:
    """Beyond 20, e⁻ˣ is negligible beside eˣ."""
    a = abs(x)
    t = p.expm1(1, a)
    return _signed(select(a > 20, p.exp(0.5, a), (t + t / (t + 1)) / 2), x)


def cosh(x: Expr) -> Expr:
    half = p.exp(0.5, abs(x))
    return p.sloped(half + 0.25 / half, (x, p.sloped(_sinh(x), (x, p.exp(0.5, x) + p.exp(0.5, -x)))))


def sinh(x: Expr) -> Expr:
    return p.sloped(_sinh(x), (x, cosh(x)))


def _log_of_sum(a: Expr, excess: Expr) -> Expr:
    """ln(1 + excess), for a sum that tends to 2a and so may overflow."""
    return apply("log1p", select(a > _HUGE, a, excess)) + select(a > _HUGE, p.LN2, 0)


def asinh(x: Expr) -> Expr:
    a = abs(x)
    excess = p.fma(a, a / (1 + _sqrt(p.fma(a, a, 1))), a)
    return p.sloped(_signed(_log_of_sum(a, excess), x), (x, 1 / apply("root", x, 1)))


def acosh(x: Expr) -> Expr:
    a = abs(x)
    root = select(a > _HUGE, a, _sqrt((a - 1) * (a + 1)))
    return p.sloped(select(x < 1, math.nan, _log_of_sum(x, (x - 1) + root)), (x, 1 / root))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    return p.sloped(_signed(apply("log1p", 2 * a / (1 - a)) / 2, x), (x, 1 / _one_minus_square(x)))


def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = apply("wide", a - b)  # which is NaN for equal infinities
    value = select(a == b, a + p.LN2, select(a < b, b, a) + p.softplus_excess(1, gap))
    return p.sloped(value, (a, p.gate(1, gap)), (b, p.gate(1, -gap)))
