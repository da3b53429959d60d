"""Activations with a periodic part."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr


@activation(examples={"alpha": 1.0}, save="input")
def snake(x: Expr, alpha: Expr, beta: Expr | None = None) -> Expr:
    """x + sin²(alpha·x)/beta. beta defaults to alpha, and then alpha = 0 gives the limit x. Smooth. Tends to −inf and
    inf. Accurate up to |alpha·x| = 2²⁰; beyond that the periodic part is only bounded.

    Ziyin, Hartwig and Ueda, "Neural Networks Fail to Learn Periodic Functions and How to Fix It", 2020.
    """
    u = m.wide(m.scale(alpha, x))
    if beta is not None:
        return x + m.sin_squared(u) / beta
    # For a small v or alpha, dividing by alpha loses what a series keeps. Only higher derivatives need its later terms.
    v, wave, sine = m.scale(alpha, x), m.sin_squared(u), m.sin(2 * u)
    negligible = m.abs(1 / alpha) == m.inf
    inverse = m.where(negligible, 0, 1 / alpha)
    small = m.abs(v) < m.where(negligible, m.inf, 2**-30)
    along_alpha = m.where(small, x * x, m.fma(x, sine, -(wave * inverse)) * inverse)
    twin = m.where(m.abs(v) < 2**-14, x * x * (1 - v * v), (x * sine - wave / alpha) / alpha)
    return m.with_derivative(m.fma(wave, inverse, x), {x: 1 + sine, alpha: m.surrogate(along_alpha, twin)})
