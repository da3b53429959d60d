"""Activations with a periodic part."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr


@activation(examples={"alpha": 1.0})
def snake(x: Expr, alpha: Expr, beta: Expr | None = None) -> Expr:
    """x + sin²(alpha·x)/beta. beta defaults to alpha, and then alpha = 0 gives the limit x. Smooth. Tends to −inf and
    inf. Accurate up to |alpha·x| = 2²⁰; beyond that the periodic part is only bounded.

    Ziyin, Hartwig and Ueda, "Neural Networks Fail to Learn Periodic Functions and How to Fix It", 2020.
    """
    u = m.wide(m.scale(alpha, x))
    if beta is not None:
        return x + m.sin_squared(u) / beta
    v = m.scale(alpha, x)
    series = x * (1 + v * (1 - v * v * (1 / 3)))  # exact to float64 for small u, where dividing by alpha is not
    wave = m.surrogate(m.fma(m.sin_squared(u), 1 / alpha, x), x + m.sin_squared(u) / alpha)
    y = m.where(m.abs(v) < 2**-14, series, wave)
    return m.with_derivative(y, {x: 1 + m.sin(2 * u)})
