"""Exponential linear units."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr, Real

_SELU_SCALE = m.constant("1.0507009873554804934193349852946")
_SELU_FLOOR = _SELU_SCALE * m.constant("1.6732632423543772848170429916717")


@activation
def elu(x: Expr, alpha: Real = 1.0, inplace: bool = False) -> Expr:
    """x if x > 0, else alpha·(eˣ − 1). Slope alpha at 0. Tends to −alpha and inf.

    Clevert, Unterthiner and Hochreiter, "Fast and Accurate Deep Network Learning by Exponential Linear Units", 2015.
    """
    y = m.where(x > 0, x, m.expm1(x, times=alpha))
    return m.from_output(y, {x: m.where(y > 0, 1, y + alpha)}, when=alpha >= 0)


@activation
def selu(x: Expr, inplace: bool = False) -> Expr:
    """1.0507·elu(x, 1.6733). Slope 1.7581 at 0. Tends to −1.7581 and inf.

    Klambauer et al., "Self-Normalizing Neural Networks", 2017.
    """
    y = m.where(x > 0, _SELU_SCALE * x, m.expm1(x, times=_SELU_FLOOR))
    return m.from_output(y, {x: m.where(y > 0, _SELU_SCALE, m.wide(y + _SELU_FLOOR))})


@activation
def celu(x: Expr, alpha: Real = 1.0, inplace: bool = False) -> Expr:
    """x if x > 0, else alpha·(exp(x/alpha) − 1). Slope 1 at 0. Tends to −alpha and inf.

    Barron, "Continuously Differentiable Exponential Linear Units", 2017.
    """
    m.require(m.abs(alpha) > 0, "alpha must not be 0")
    z = x / alpha
    curve = m.where(m.abs(z) < 2**-60, x, m.expm1(z, times=alpha))  # z may have underflowed where x has not
    # expm1(z) − z·eᶻ, rearranged on either side so that at most one bit cancels.
    along_alpha = m.where(m.abs(z) < 1, m.expm1_minus_x(z) - z * m.expm1(z), m.exp(z, times=1 - z) - 1)
    y = m.where(x > 0, x, m.with_derivative(curve, {x: m.exp(z), alpha: along_alpha}))
    return m.from_output(y, {x: m.where(y > 0, 1, (y + alpha) / alpha)})


@activation(examples={"alpha_p": 0.8, "alpha_n": 0.8})
def xielu(x: Expr, alpha_p: Expr, alpha_n: Expr, beta: Real = 0.5) -> Expr:
    """alpha_p·x² + beta·x if x > 0, else alpha_n·(eˣ − 1 − x) + beta·x. Slope beta at 0.
    Tends to inf on both sides when alpha_n > beta.

    Huang and Schlag, "Deriving Activation Functions Using Integration", 2024.
    """
    near = m.fma(alpha_n, m.expm1_minus_x(x), beta * x)
    near = m.surrogate(m.where(x > -(2**-60), m.fma(alpha_n / 2, x, beta) * x, near), near)  # x² alone may underflow
    far = m.exp(x, times=alpha_n) + m.scale(beta - alpha_n, x, plus=-alpha_n)
    return m.where(x > 0, m.scale(m.scale(alpha_p, x) + beta, x), m.where(m.abs(x) < 1, near, far))
