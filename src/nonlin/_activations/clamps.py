"""Piecewise approximations of smooth functions, and the shrinks."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr, Real


@activation(integers=True)
def hardtanh(x: Expr, min_val: Real = -1.0, max_val: Real = 1.0, inplace: bool = False) -> Expr:
    """x limited to [min_val, max_val]. Slope 0 at both ends. Tends to min_val and max_val.

    Collobert, "Large Scale Machine Learning", 2004.
    """
    m.require(min_val <= max_val, "min_val must not exceed max_val")
    y = m.where(x >= max_val, max_val, m.where(x <= min_val, min_val, x))
    return m.from_output(y, {x: m.where((y <= m.stored(min_val)) | (y >= m.stored(max_val)), 0, 1)})


@activation
def hardsigmoid(x: Expr, inplace: bool = False) -> Expr:
    """(x + 3)/6, limited to [0, 1]. Slope 0 at ±3. Tends to 0 and 1.

    Howard et al., "Searching for MobileNetV3", 2019.
    """
    y = m.where(x >= 3, 1, m.where(x <= -3, 0, (x + 3) * (1 / 6)))
    return m.from_output(y, {x: m.where((y <= 0) | (y >= 1), 0, 1 / 6)})


@activation
def hardswish(x: Expr, inplace: bool = False) -> Expr:
    """x·hardsigmoid(x). Slope 0 at −3 and 1 at 3. Tends to 0 and inf.

    Howard et al., "Searching for MobileNetV3", 2019.
    """
    inner = m.with_derivative(x * ((x + 3) * (1 / 6)), {x: m.fma(x, 1 / 3, 0.5)})
    return m.where(x <= -3, -0.0, m.where(x >= 3, x, inner))


@activation
def hardshrink(x: Expr, lambd: Real = 0.5) -> Expr:
    """0 if |x| ≤ lambd, else x. Slope 0 at ±lambd. Tends to −inf and inf.

    Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
    """
    y = m.where(m.abs(x) <= lambd, 0, x)
    return m.from_output(y, {x: m.where(y == 0, 0, 1)}, when=lambd >= 0)


@activation
def softshrink(x: Expr, lambd: Real = 0.5) -> Expr:
    """0 if |x| ≤ lambd, else x moved toward 0 by lambd. Slope 0 at ±lambd. Tends to −inf and inf.

    Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
    """
    m.require(lambd >= 0, "lambd must not be negative")
    y = m.where(m.abs(x) <= lambd, 0, x - m.where(x < 0, -lambd, lambd))
    return m.from_output(y, {x: m.where(y == 0, 0, 1)})


@activation(examples={"threshold": 0.5, "value": -1.0})
def threshold(x: Expr, threshold: Expr, value: Expr, inplace: bool = False) -> Expr:
    """x if x > threshold, else value. Slope 0 at the threshold. Tends to value and inf.

    Konda, Memisevic and Krueger, "Zero-Bias Autoencoders and the Benefits of Co-adapting Features", 2014.
    """
    y = m.where(x <= threshold, value, x)
    return m.from_output(y, {x: m.where((y <= threshold) | (y == m.stored(value)), 0, 1)}, when=value <= threshold)
