"""x times a smooth step of x."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr, Real

_SQRT_8_OVER_PI = m.constant("1.5957691216057307117597842397375274739034")
_CUBIC = m.constant("0.044715")


@activation
def silu(x: Expr, inplace: bool = False) -> Expr:
    """x·σ(x). Smooth. Tends to 0 and inf.

    Elfwing, Uchibe and Doya, "Sigmoid-Weighted Linear Units for Neural Network Function Approximation", 2017.
    """
    return m.sigmoid(x, times=x)


@activation
def swish(x: Expr, beta: Real = 1.0) -> Expr:
    """x·σ(beta·x). Smooth. Tends to 0 and inf.

    Ramachandran, Zoph and Le, "Searching for Activation Functions", 2017.
    """
    return m.sigmoid(m.scale(beta, x), times=x)


@activation
def gelu(x: Expr, approximate: str = "none") -> Expr:
    """x·Φ(x), or with approximate="tanh", x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2. Smooth. Tends to 0 and inf.

    Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
    """
    m.require(approximate in ("none", "tanh"), f"approximate must be 'none' or 'tanh', got {approximate!r}")
    if approximate == "none":
        return m.normal_cdf(x, times=x)
    cubic = m.wide(_SQRT_8_OVER_PI * _CUBIC * (x * (1 / _CUBIC + x * x)))
    slope = m.fma(3 * _SQRT_8_OVER_PI * _CUBIC, x * x, _SQRT_8_OVER_PI)
    return m.sigmoid(m.with_derivative(cubic, {x: slope}), times=x)


@activation
def quick_gelu(x: Expr) -> Expr:
    """x·σ(1.702·x). Smooth. Tends to 0 and inf.

    Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
    """
    return m.sigmoid(m.wide(m.constant("1.702") * x), times=x)


@activation
def mish(x: Expr, inplace: bool = False) -> Expr:
    """x·tanh(softplus(x)). Smooth. Tends to 0 and inf.

    Misra, "Mish: A Self Regularized Non-Monotonic Activation Function", 2019.
    """
    # With e = eˣ and d = e² + 2e + 2, the gate is 1 − 2/d, or below 0, where that cancels, e·(1 − (e² + e)/d).
    t = m.where(x > 21.5, 21.5, x)  # here the gate and the slope round to 1, and e⁴ is still a float32
    e = m.exp(t)
    d = m.fma(e, e + 2, 2)
    value = m.where(x < 0, m.exp(t, times=x), x) * (1 - m.where(x < 0, m.fma(e, e, e), 2) / d)
    value = m.when_narrow(value, m.exp(t, times=x * ((e + 2) / d)))
    numerator = m.fma(e, m.fma(e, e + 4, m.fma(4, t, 6)), m.fma(4, t, 4))
    slope = m.exp(t, times=numerator) / m.when_narrow(m.fma(e, m.fma(e, m.fma(e, e + 4, 8), 8), 4), d * d)
    return m.with_derivative(value, {x: m.with_derivative(slope, {x: _mish_curvature(x)})})


def _mish_curvature(x: Expr) -> Expr:
    """4e·((2x + 4) + (2x + 8)·e + (6 − 3x)·e² + (2 − 2x)·e³)/d³, with both polynomials reversed in 1/e above 0."""
    below, t = x < 0, m.where(x < 0, x, -x)
    q = m.exp(t)
    terms = [m.fma(2, x, 4), m.fma(2, x, 8), m.fma(-3, x, 6), m.fma(-2, x, 2)]
    c0, c1, c2, c3 = (m.where(below, a, b) for a, b in zip(terms, reversed(terms), strict=True))
    d = m.where(below, m.fma(q, q + 2, 2), m.fma(2 * q, q + 1, 1))
    factor = 4 * m.fma(q, m.fma(q, m.fma(q, c3, c2), c1), c0) / (d * d * d)
    return m.exp(t, times=m.where(below, factor, m.exp(t, times=factor)))
