"""Smooth ramps."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr, Real


def _entropy(z: Expr) -> Expr:
    """softplus(z) − z·σ(z), which is even, as a sum of two positive terms."""
    tail = -m.abs(z)
    return m.with_derivative(
        m.softplus(tail) + m.sigmoid(tail, times=-tail), {z: m.sigmoid(z, times=m.sigmoid(-z, times=-z))}
    )


def _ramp(x: Expr, z: Expr, width: Real) -> Expr:
    """width·softplus(z) for z = x/width, taking the linear part from x, since z may overflow where x does not."""
    return m.where(z <= 0, 0, x) + m.softplus(-m.abs(z), times=width)


@activation
def softplus(x: Expr, beta: Real = 1.0, threshold: Real | None = None) -> Expr:
    """ln(1 + exp(beta·x))/beta, or x where beta·x > threshold if that is given. Smooth. Tends to 0 and inf.

    Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing", 2000.
    """
    m.require(m.abs(beta) > 0, "beta must not be 0")
    z = beta * x
    y = m.with_derivative(_ramp(x, z, 1 / beta), {x: m.sigmoid(z), beta: -_entropy(z) / beta / beta})
    if threshold is not None:
        return m.where(z > threshold, x, y)
    return m.from_output(y, {x: -m.expm1(-beta * y)})


@activation(examples={"alpha": 0.5})
def scaled_softplus(x: Expr, alpha: Expr, clip: Real | None = None) -> Expr:
    """min(alpha·ln(1 + exp(x/alpha)), clip), which tends to relu as alpha → 0. Where it reaches clip, the gradient goes
    to clip alone. Tends to 0, and to clip or inf.

    TensorFlow 1's tf.contrib.nn.scaled_softplus.
    """
    m.require(alpha > 0, "alpha must be positive")
    z = x / alpha
    slope, tail = m.sigmoid(z), m.sigmoid(-m.abs(z))
    if clip is not None:  # the gradient then needs the value too, and this form shares its exponential
        slope = m.surrogate(m.where(z < 0, tail, 1 - tail), slope)
    y = m.with_derivative(_ramp(x, z, alpha), {x: slope, alpha: _entropy(z)})
    if clip is None:
        return m.from_output(y, dict(zip((x, alpha), _slopes_from_output(y / alpha), strict=True)))
    y = m.minimum(y, clip)
    clipped, (along_x, along_alpha) = y >= m.stored(clip), _slopes_from_output(y / alpha)
    slopes = {x: m.where(clipped, 0, along_x), alpha: m.where(clipped, 0, along_alpha), clip: m.where(clipped, 1, 0)}
    return m.from_output(y, slopes)


def _slopes_from_output(s: Expr) -> tuple[Expr, Expr]:
    """σ(z) and the entropy of z, from s = softplus(z): p = 1 − q and s·q − p·ln p, where q = e⁻ˢ."""
    p, q = -m.expm1(-s), m.exp(-s)
    return p, m.exp(-s, times=s) - m.where(p == 0, 0, p * m.where(q < 0.5, m.log1p(-q), m.log(p)))


@activation(save="input")
def soft_relu(x: Expr, threshold: Real = 40.0) -> Expr:
    """softplus of x limited to [−threshold, threshold]. Slope 0 at both ends. Tends to softplus(∓threshold).

    PaddlePaddle's soft_relu, with the true derivative.
    """
    m.require(threshold >= 0, "threshold must not be negative")
    z = m.where(x >= threshold, threshold, m.where(x <= -threshold, -threshold, x))
    y = m.with_derivative(m.softplus(z), {z: m.sigmoid(z)})
    flat = (y <= m.stored(m.softplus(-threshold))) | (y >= m.stored(m.softplus(threshold)))
    return m.from_output(y, {x: m.where(flat, 0, -m.expm1(-y))})


@activation
def logsigmoid(x: Expr) -> Expr:
    """ln σ(x) = −softplus(−x), the log-likelihood of logistic regression. Smooth. Tends to −inf and 0."""
    y = m.with_derivative(-m.softplus(-x), {x: m.sigmoid(-x)})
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
