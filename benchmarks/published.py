"""Ten published activations that are not in the catalog, as a user would write them.

Each has a parameter that can be learned for each channel. Where the original has none, it is a factor beta on x.
"""

import nonlin
from nonlin import math as m
from nonlin.math import Expr, Real


@nonlin.activation(channelwise=["p1", "p2", "beta"])
def acon_c(x: Expr, p1: Real = 1.0, p2: Real = 0.25, beta: Real = 1.0) -> Expr:
    """ACON-C, a smooth maximum of p1·x and p2·x."""
    gap = (p1 - p2) * x
    return m.sigmoid(beta * gap, times=gap) + p2 * x


@nonlin.activation(channelwise="beta")
def gcu(x: Expr, beta: Real = 1.0) -> Expr:
    """The growing cosine unit."""
    return x * m.cos(beta * x)


@nonlin.activation(channelwise="beta")
def golu(x: Expr, beta: Real = 1.0) -> Expr:
    """The Gompertz linear unit."""
    return m.exp(-m.exp(-beta * x), times=x)


@nonlin.activation(channelwise="alpha")
def isrlu(x: Expr, alpha: Real = 1.0) -> Expr:
    """The inverse square root linear unit."""
    r = m.rsqrt(1 + alpha * x * x)
    return m.where(x >= 0, x, m.with_derivative(x * r, {x: r**3}))


@nonlin.activation(channelwise="beta")
def logish(x: Expr, beta: Real = 1.0) -> Expr:
    """Logish."""
    return x * m.log1p(m.sigmoid(beta * x))


@nonlin.activation(channelwise=["a", "b"])
def pelu(x: Expr, a: Real = 1.0, b: Real = 1.0) -> Expr:
    """The parametric exponential linear unit."""
    return a * m.where(x >= 0, x / b, m.expm1(x / b))


@nonlin.activation(channelwise="beta")
def serf(x: Expr, beta: Real = 1.0) -> Expr:
    """The log-softplus error function."""
    return x * m.erf(m.softplus(beta * x))


@nonlin.activation(channelwise="mu")
def smu(x: Expr, mu: Real = 1.0, alpha: Real = 0.25) -> Expr:
    """The smooth maximum unit, a smooth leaky_relu of slope alpha."""
    gap = (1 - alpha) * x
    return alpha * x + m.normal_cdf(2**0.5 * mu * gap, times=gap)


@nonlin.activation(channelwise="beta")
def tanhexp(x: Expr, beta: Real = 1.0) -> Expr:
    """TanhExp, also published as TeLU."""
    return x * m.tanh(m.exp(beta * x))


@nonlin.activation(channelwise="alpha")
def xatlu(x: Expr, alpha: Real = 0.25) -> Expr:
    """The expanded arctan linear unit, whose gate runs from −alpha to 1 + alpha."""
    return x * (0.5 + (1 + 2 * alpha) / m.pi * m.atan(x))


PUBLISHED = [acon_c, gcu, golu, isrlu, logish, pelu, serf, smu, tanhexp, xatlu]
