"""Smooth ramps."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin._ir import ramps
from nonlin.math import Expr, Real


@activation
def softplus(x: Expr, beta: Real = 1.0, threshold: Real | None = None) -> Expr:
    """ln(1 + exp(beta·x))/beta, or x where beta·x > threshold if that is given. Smooth. Tends to 0 and inf.

    Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing", 2000.
    """
    m.require(m.abs(beta) > 0, "beta must not be 0")
    y = ramps.of_sharpness(x, beta)
    if threshold is not None:
        return m.where(beta * x > threshold, x, y)
    return m.from_output(y, {x: -m.expm1(-beta * y)})


@activation(examples={"alpha": 0.5})
def scaled_softplus(x: Expr, alpha: Expr, clip: Real | None = None) -> Expr:
    """min(alpha·ln(1 + exp(x/alpha)), clip), which tends to relu as alpha → 0. Where it reaches clip, the gradient goes
    to clip alone. Tends to 0, and to clip or inf.

    TensorFlow 1's tf.contrib.nn.scaled_softplus.
    """
    m.require(alpha > 0, "alpha must be positive")
    y = ramps.of_width(x, alpha) if clip is None else m.minimum(ramps.of_width(x, alpha, shared=True), clip)
    slopes = {x: -m.expm1(-(y / alpha)), alpha: ramps.entropy_from_output(y / alpha)}
    if clip is None:
        return m.from_output(y, slopes)
    clipped = y >= m.stored(clip)
    return m.from_output(y, {**{each: m.where(clipped, 0, slope) for each, slope in slopes.items()}, clip: clipped})


@activation(save="input")
def soft_relu(x: Expr, threshold: Real = 40.0) -> Expr:
    """softplus of x limited to [−threshold, threshold]. Slope 0 at both ends. Tends to softplus(∓threshold).

    PaddlePaddle's soft_relu, with the true derivative.
    """
    m.require(threshold >= 0, "threshold must not be negative")
    y = ramps.softplus(m.where(x >= threshold, threshold, m.where(x <= -threshold, -threshold, x)))
    flat = (y <= m.stored(m.softplus(-threshold))) | (y >= m.stored(m.softplus(threshold)))
    return m.from_output(y, {x: m.where(flat, 0, -m.expm1(-y))})


@activation
def logsigmoid(x: Expr) -> Expr:
    """ln σ(x) = −softplus(−x), the log-likelihood of logistic regression. Smooth. Tends to −inf and 0."""
    y = -ramps.softplus(-x)
    return m.from_output(y, {x: -m.expm1(y)})


@activation(save="input")
def squareplus(x: Expr, b: Real = 4.0) -> Expr:
    """(x + √(x² + b))/2. Smooth, or relu with slope 0 at 0 when b is 0. Tends to 0 and inf.

    Barron, "Squareplus: A Softplus-Like Algebraic Rectifier", 2021.
    """
    m.require(b >= 0, "b must not be negative")
    root = m.sqrt_square_plus(x, b)
    high = m.fma(0.5, root, m.abs(x) / 2)  # the value at |x|; that at −|x| is b/4 over it, which does not cancel
    low = b / 4 / high
    curvature, along_b = b / 2 / root / root / root, 0.25 / root
    slope = m.where(x > 0, 1 - low / root, low / root)
    slope = m.with_derivative(slope, {x: curvature, b: m.where(root == m.inf, 0, -along_b * (x / root) / root)})
    y = m.where(high == 0, 0, m.with_derivative(m.where(x > 0, high, low), {x: slope, b: along_b}))
    return m.from_output(y, {x: 1 / (1 + b / 4 / y / y)}, when=b > 0)
