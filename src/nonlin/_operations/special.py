"""Special functions that take a few lines of nonlin.math."""

import math
from fractions import Fraction

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._ir import primitives as p
from nonlin._ir.expr import ZERO, Expr
from nonlin._numerics.machine import horner
from nonlin._operations.kinks import clip

_SINC = [Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(11)]  # in (πx)² < 1; the next term is 4e-23
_MILLS = [Fraction((-1) ** k * math.prod(range(1, 2 * k, 2))) for k in range(16)]  # in x⁻² < 1/144; the next is 6e-18


def sinc(x: Expr) -> Expr:
    """sin(πx)/(πx), from the distance to a whole number, which is exact. Near 0 the quotient's slope would cancel."""
    whole, angle = m.round(x), p.PI * x
    sine = m.sin(p.PI * (x - whole))
    sine = m.where(m.round(whole / 2) == whole / 2, sine, -sine)
    return m.where(abs(angle) < 1, horner(angle * angle, _SINC), sine / angle)


def logit(x: Expr, eps: Expr | None = None) -> Expr:
    """ln(x/(1 − x)). The quotient's rounding would swamp it near ½, where 2x − 1 is exact."""
    if eps is not None:
        x = m.where(eps < 0, x, m.where(x < eps, eps, clip(x, None, 1 - eps)))
    value = m.where(x < 0.25, m.log(x / (1 - x)), m.log1p((2 * x - 1) / (1 - x)))
    return p.sloped(value, (x, m.where((x < 0) | (x > 1), math.nan, 1 / (x * (1 - x)))))


def _times_logarithm(x: Expr, y: Expr, logarithm: Expr, antilogarithm: Expr) -> Expr:
    """0 where x is, unless y is NaN."""
    value = m.where((x == 0) & (y == y), 0, x * logarithm)
    along_x = m.where((x == 0) & (antilogarithm <= 0), 0, logarithm)
    return p.sloped(value, (x, along_x), (y, x / antilogarithm))


def xlogy(x: Expr, y: Expr) -> Expr:
    return _times_logarithm(x, y, m.log(y), y)


def xlog1py(x: Expr, y: Expr) -> Expr:
    return _times_logarithm(x, y, m.log1p(y), 1 + y)


def entr(x: Expr) -> Expr:
    value = m.where(x < 0, -m.inf, m.where(x == 0, 0, -x * m.log(x)))
    return p.sloped(value, (x, -(1 + m.log(x))))


def log_ndtr(x: Expr) -> Expr:
    """ln Φ(x). Φ(−12) is still a normal float32. Below that it is φ(x)/|x| times an asymptotic series."""
    tail = m.normal_cdf(m.where(x < 0, x, -x))
    far = -(x / 2 * x) + m.log(horner((1 / x) ** 2, _MILLS) / (p.SQRT2 * p.SQRT_PI)) - m.log(-x)
    return m.where(x < -12, far, m.where(x < 0, m.log(tail), m.log1p(-tail)))


def logaddexp(a: Expr, b: Expr) -> Expr:
    """With a 0 it is how NumPy spells softplus."""
    return catalog.softplus(b if a is ZERO else a) if a is ZERO or b is ZERO else m.logaddexp(a, b)


def logaddexp2(a: Expr, b: Expr) -> Expr:
    gap = m.where(a == b, 0, a - b)  # two equal infinities have no difference
    value = m.maximum(a, b) + m.softplus(-p.LN2 * abs(gap), times=1 / p.LN2)
    return p.sloped(value, (a, m.sigmoid(p.LN2 * (a - b))), (b, m.sigmoid(p.LN2 * (b - a))))
