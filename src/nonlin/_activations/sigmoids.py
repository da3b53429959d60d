"""S-shaped functions."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr


@activation
def sigmoid(x: Expr) -> Expr:
    """σ(x) = 1/(1 + e⁻ˣ), Verhulst's logistic function. Smooth. Tends to 0 and 1."""
    y = m.sigmoid(x)
    return m.from_output(y, {x: y * (1 - y)})


@activation
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent. Smooth. Tends to −1 and 1.

    LeCun et al., "Efficient BackProp", 1998.
    """
    y = m.tanh(x)
    return m.from_output(y, {x: m.fma(-y, y, 1)})


@activation
def tanhshrink(x: Expr) -> Expr:
    """x − tanh(x), as in Torch's nn.TanhShrink. Smooth. Tends to −inf and inf."""
    return m.x_minus_tanh(x)


@activation
def softsign(x: Expr) -> Expr:
    """x/(1 + |x|), a sigmoid with polynomial tails. Slope 1 at 0. Tends to −1 and 1.

    Bergstra et al., "Quadratic Polynomials Learn Better Image Features", 2009.
    """
    finite, divisor = m.clip(x, -1e30, 1e30), 1 + m.abs(x)
    slope = m.surrogate(1 / (divisor * divisor), 1 / divisor / divisor)  # differentiating the square could overflow
    y = m.with_derivative(finite / (1 + m.abs(finite)), {x: slope})
    return m.from_output(y, {x: (1 - m.abs(y)) ** 2})
