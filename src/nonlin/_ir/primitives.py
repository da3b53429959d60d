"""Constructors for the primitives that have no operator.

Those that decay exponentially take the factor `a` that multiplies them. The product is then right where the
primitive alone would underflow, and is 0, not NaN, where `a` has overflowed and the exponential has vanished.
"""

import itertools
from fractions import Fraction

from nonlin._ir.expr import Expr, Real, apply, node, real

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877297603333")
SQRT2 = Fraction("1.41421356237309504880168872420969807856967187537694807317668")
SQRT_PI = Fraction("1.77245385090551602729816748334114518279754945612238712821381")

# Primitives of the form a·f(u).
SCALED = frozenset({"exp", "expm1", "gate", "bell", "softplus_excess", "gaussian", "normal_cdf"})

CHANNELS = "channels"
_draws = itertools.count()


def exp(a: Real, u: Real) -> Expr:
    """a·eᵘ"""
    return apply("exp", a, u)


def expm1(a: Real, u: Real) -> Expr:
    """a·(eᵘ − 1)"""
    return apply("expm1", a, u)


def gate(a: Real, u: Real) -> Expr:
    """a·σ(u)"""
    return apply("gate", a, u)


def bell(a: Real, u: Real) -> Expr:
    """a·σ(u)·σ(−u)"""
    return apply("bell", a, u)


def half_tanh(u: Real) -> Expr:
    """tanh(u/2), which is σ(u) − σ(−u)"""
    return apply("half_tanh", u)


def softplus_excess(a: Real, u: Real) -> Expr:
    """a·(softplus(u) − max(u, 0))"""
    return apply("softplus_excess", a, u)


def gaussian(a: Real, u: Real) -> Expr:
    """a·exp(−u²/2)"""
    return apply("gaussian", a, u)


def normal_cdf(a: Real, u: Real) -> Expr:
    """a·Φ(u)"""
    return apply("normal_cdf", a, u)


def power(a: Real, x: Expr, n: Expr) -> Expr:
    """a·xⁿ, which is 0 wherever a is"""
    plain = x**n
    return apply("scaled_pow", a, x, n) if plain.op == "pow" else apply("times", a, plain)


def fma(a: Real, b: Real, c: Real) -> Expr:
    """a·b + c, rounded once"""
    return apply("fma", a, b, c)


def rounded(x: Real, dtype: str) -> Expr:
    """x, rounded to the float type of this name. Derivatives pass through it."""
    return apply("stored", x, attr=dtype)


def typed(output: Real, dtype: str) -> Expr:
    """An op's output, in an array of the type of this name. A condition may be a "bool"."""
    return apply("typed", output, attr=dtype)


def stop(value: Real) -> Expr:
    """`value`, with derivative 0"""
    return apply("stop", value)


def surrogate(value: Real, twin: Real) -> Expr:
    """`value`, with the derivatives of `twin`"""
    return apply("surrogate", value, twin)


def declared(value: Real, *pairs: tuple[Real, Real]) -> Expr:
    """`value`, whose derivative gains slope·du for each (u, slope)"""
    return apply("declared", value, *(part for pair in pairs for part in pair))


def sloped(value: Real, *pairs: tuple[Real, Real]) -> Expr:
    """`value`, whose derivative is only the sum of slope·du for each (u, slope)"""
    return declared(stop(value), *pairs)


def uniform(low: Real, high: Real) -> Expr:
    """A draw. Its number keeps two with the same bounds apart."""
    return apply("uniform", low, high, attr=next(_draws))


def along_channels(weight: Real, x: Real) -> Expr:
    """`weight`, marked as running along axis 1 of `x` if it is 1-D. To all else it is its own surrogate."""
    return node("surrogate", (real(weight), real(weight), real(x)), CHANNELS)


def is_along_channels(expr: Expr) -> bool:
    return expr.op == "surrogate" and expr.attr == CHANNELS


def halves(packed: Expr, axis: int) -> tuple[Expr, Expr]:
    """The two halves of an input along an axis"""
    return node("half", (packed,), (0, axis)), node("half", (packed,), (1, axis))
