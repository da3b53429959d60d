"""The softplus ramp and mish: their primitives, and the pieces of their derivatives."""

from nonlin._ir import primitives as p
from nonlin._ir.expr import ONE, Expr, Real, apply, select
from nonlin._ir.primitives import fma


def _ramp(x: Expr, z: Expr, width: Real) -> Expr:
    """width·softplus(z), where z is x/width as the caller rounds it. Derivatives go through x and width alone."""
    return apply("ramp", x, z, width)


def softplus(x: Expr) -> Expr:
    """ln(1 + eˣ). Its slope is cheaper than that of `nonlin.math.softplus` where the value is not needed as well."""
    return _ramp(x, x, ONE)


def of_width(x: Expr, width: Expr, *, shared: bool = False) -> Expr:
    """width·softplus(x/width). `shared` gives the slope the value's exponential, for a gradient that needs both."""
    z = x / width
    if not shared:
        return _ramp(x, z, width)
    tail = p.gate(1, -abs(z))
    slope = p.surrogate(select(z < 0, tail, 1 - tail), p.gate(1, z))
    return p.sloped(_ramp(x, z, width), (x, slope), (width, entropy(z)))


def of_sharpness(x: Expr, beta: Real) -> Expr:
    """softplus(beta·x)/beta. The chain rule would pass through 1/beta², which may overflow where the slope does not."""
    z = beta * x
    return p.sloped(_ramp(x, z, 1 / beta), (x, p.gate(1, z)), (beta, -entropy(z) / beta / beta))


def entropy(z: Expr) -> Expr:
    """softplus(z) − z·σ(z), a ramp's slope along its width. It is even, and here a sum of two positive terms."""
    tail = -abs(z)
    return p.sloped(p.softplus_excess(1, tail) + p.gate(-tail, tail), (z, p.gate(p.gate(-z, -z), z)))


def entropy_from_output(s: Expr) -> Expr:
    """The same from s = softplus(z): s·q − r·ln r, where q = e⁻ˢ and r = 1 − q."""
    r, q = -p.expm1(1, -s), p.exp(1, -s)
    return p.exp(s, -s) - select(r == 0, 0, r * select(q < 0.5, apply("log1p", -q), apply("log", r)))


def mish(x: Expr) -> Expr:
    """x·tanh(softplus(x))"""
    return apply("mish", x)


def mish_curvature(x: Expr) -> Expr:
    """4e·((2x + 4) + (2x + 8)·e + (6 − 3x)·e² + (2 − 2x)·e³)/d³ for e = eˣ and d = e² + 2e + 2, with both polynomials
    reversed in 1/e above 0."""
    below, t = x < 0, select(x < 0, x, -x)
    q = p.exp(1, t)
    terms = [fma(2, x, 4), fma(2, x, 8), fma(-3, x, 6), fma(-2, x, 2)]
    c0, c1, c2, c3 = (select(below, a, b) for a, b in zip(terms, reversed(terms), strict=True))
    d = select(below, fma(q, q + 2, 2), fma(2 * q, q + 1, 1))
    factor = 4 * fma(q, fma(q, fma(q, c3, c2), c1), c0) / (d * d * d)
    return p.exp(select(below, factor, p.exp(factor, t)), t)
