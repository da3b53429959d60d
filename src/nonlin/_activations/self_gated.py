"""x times a smooth step of x."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin._ir import ramps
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
    return ramps.mish(x)
