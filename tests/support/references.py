"""Every catalog entry in mpmath.

A reference is a generator that yields the value, then the first and the second derivative, so that a test pays only
for the orders that it reads. Gated entries are taken with up = 1.
"""

from functools import cache
from itertools import islice

import mpmath

mp = mpmath.MPContext()
mp.prec = 120


def _sigma(x):
    """σ(x) and σ(−x)"""
    e = mp.exp(-x)
    s = 1 / (1 + e)
    return s, e * s


def _softplus(x):
    e = mp.exp(-abs(x))
    return max(x, 0) + (e - e * e / 2 if e < 1e-15 else mp.log(1 + e))


def _expm1(x):
    return x + x * x / 2 if abs(x) < 1e-15 else mp.exp(x) - 1


def _line(value, slope):
    yield from (value, slope, 0)


def relu(x):
    return _line(x, 1) if x > 0 else _line(0, 0)


def relu6(x):
    return hardtanh(x, 0, 6)


def leaky_relu(x, negative_slope=0.01):
    return _line(x, 1) if x > 0 else _line(negative_slope * x, negative_slope)


def prelu(x, weight):
    return leaky_relu(x, weight)


def rrelu(x, lower=1 / 8, upper=1 / 3):
    return leaky_relu(x, (mp.mpf(lower) + upper) / 2)


def squared_relu(x):
    return star_relu(x, 1, 0)


def star_relu(x, scale, bias):
    yield from (scale * x * x + bias, 2 * scale * x, 2 * scale) if x > 0 else (bias, 0, 0)


def hardtanh(x, min_val=-1, max_val=1):
    return _line(x, 1) if min_val < x < max_val else _line(min(max(x, min_val), max_val), 0)


def hardsigmoid(x):
    return _line(x / 6 + 0.5, mp.mpf(1) / 6) if -3 < x < 3 else _line(int(x > 0), 0)


def hardswish(x):
    yield from (x * (x + 3) / 6, (2 * x + 3) / 6, mp.mpf(1) / 3) if -3 < x < 3 else relu(x)


def hardshrink(x, lambd=0.5):
    return _line(x, 1) if abs(x) > lambd else _line(0, 0)


def softshrink(x, lambd=0.5):
    return _line(x - mp.sign(x) * lambd, 1) if abs(x) > lambd else _line(0, 0)


def threshold(x, threshold, value):
    return _line(x, 1) if x > threshold else _line(value, 0)


def elu(x, alpha=1):
    if x > 0:
        yield from _line(x, 1)
    else:
        yield alpha * _expm1(x)
        yield from [alpha * mp.exp(x)] * 2


_SELU_ALPHA, _SELU_SCALE = mp.mpf("1.6732632423543772848170429916717"), mp.mpf("1.0507009873554804934193349852946")


def selu(x):
    return (_SELU_SCALE * each for each in elu(x, _SELU_ALPHA))


def celu(x, alpha=1):
    if x > 0:
        yield from _line(x, 1)
    else:
        yield alpha * _expm1(x / alpha)
        yield (slope := mp.exp(x / alpha))
        yield slope / alpha


def xielu(x, alpha_p, alpha_n, beta=0.5):
    if x > 0:
        yield from (alpha_p * x * x + beta * x, 2 * alpha_p * x + beta, 2 * alpha_p)
    else:
        t = _expm1(x)
        yield alpha_n * (x * x / 2 + x**3 / 6 if x > -1e-9 else t) + (beta if x > -1e-9 else mp.mpf(beta) - alpha_n) * x
        yield alpha_n * t + beta if x > -1 else alpha_n * mp.exp(x) + (mp.mpf(beta) - alpha_n)
        yield alpha_n * mp.exp(x)


def softplus(x, beta=1, threshold=None):
    if threshold is not None and beta * x > threshold:
        yield from _line(x, 1)
    else:
        yield _softplus(beta * x) / beta
        s, c = _sigma(beta * x)
        yield s
        yield beta * s * c


def scaled_softplus(x, alpha, clip=None):
    orders = softplus(x, 1 / mp.mpf(alpha))
    value = next(orders)
    if clip is not None and value >= clip:
        yield from _line(clip, 0)
    else:
        yield value
        yield from orders


def soft_relu(x, threshold=40):
    return softplus(x) if abs(x) < threshold else _line(_softplus(mp.sign(x) * threshold), 0)


def logsigmoid(x):
    return (sign * each for sign, each in zip((-1, 1, -1), softplus(-x), strict=True))


def squareplus(x, b=4):
    if b == 0:
        yield from relu(x)
    else:
        root = mp.sqrt(x * x + b)
        yield (value := (x + root) / 2 if x > 0 else b / (2 * (root - x)))
        yield value / root
        yield b / (2 * root**3)


def sigmoid(x):
    s, c = _sigma(x)
    yield s
    yield s * c
    yield -s * c * mp.tanh(x / 2)


def tanh(x):
    yield (t := mp.tanh(x))
    s, c = _sigma(2 * x)
    yield 4 * s * c
    yield -8 * t * s * c


def tanhshrink(x):
    t = mp.tanh(x)
    yield x**3 / 3 - 2 * x**5 / 15 if abs(x) < 1e-6 else x - t
    yield t * t
    yield 2 * t * mp.sech(x) ** 2


def softsign(x):
    d = 1 + abs(x)
    yield from (x / d, 1 / (d * d), -2 * mp.sign(x) / d**3)


def _gated_by_sigmoid(x, u, du, d2u):
    s, c = _sigma(u)
    yield x * s
    yield s + x * du * s * c
    yield s * c * (2 * du + x * d2u + x * du * du * (c - s))


def swish(x, beta=1):
    return _gated_by_sigmoid(x, beta * x, beta, 0)


def silu(x):
    return swish(x)


_QUICK, _CUBIC = mp.mpf("1.702"), mp.mpf("0.044715")
_TWICE_ROOT_2_OVER_PI, _NORMAL_PEAK = 2 * mp.sqrt(2 / mp.pi), 1 / mp.sqrt(2 * mp.pi)


def quick_gelu(x):
    return swish(x, _QUICK)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        k, cube = _TWICE_ROOT_2_OVER_PI, _CUBIC * x * x
        yield from _gated_by_sigmoid(x, k * x * (1 + cube), k * (1 + 3 * cube), 6 * k * _CUBIC * x)
    elif abs(x) > 60:  # the rest is below 1e-780
        yield from relu(x)
    else:
        yield x * (cdf := mp.ncdf(x))
        yield cdf + x * (density := _NORMAL_PEAK * mp.exp(-x * x / 2))
        yield (2 - x * x) * density


def mish(x):
    ramp = _softplus(x)
    yield x * (t := mp.tanh(ramp))
    (s, c), slope = _sigma(x), mp.sech(ramp) ** 2
    yield t + x * slope * s
    yield slope * s * (2 + x * (c - 2 * t * s))


def snake(x, alpha, beta=None):
    if beta is None and alpha == 0:
        yield from _line(x, 1)
    else:
        beta = alpha if beta is None else beta
        cos, sin = mp.cos_sin(alpha * x)
        yield x + sin * sin / beta
        yield 1 + 2 * sin * cos * alpha / beta
        yield 2 * (cos * cos - sin * sin) * alpha * alpha / beta


glu, swiglu, geglu, reglu = sigmoid, silu, gelu, relu


def exact(name, x, orders, **parameters):
    """The first `orders` of the value and its derivatives at a finite x, as mpmath numbers."""
    return [mp.mpf(each) for each in islice(globals()[name](mp.mpf(x), **parameters), orders)]


@cache
def zeros(name, order, parameters=()):
    """Where this derivative changes sign smoothly within ±12."""

    def f(x):
        return exact(name, x, order + 1, **dict(parameters))[order]

    grid = [(mp.mpf(k) + 0.37) / 8 for k in range(-96, 96)]
    values = [f(x) for x in grid]
    found = []
    for low, high, at_low, at_high in zip(grid, grid[1:], values, values[1:], strict=False):
        if at_low * at_high < 0:
            for _ in range(45):
                middle = (low + high) / 2
                low, high = (middle, high) if f(middle) * at_low > 0 else (low, middle)
            if abs(f(low)) + abs(f(high)) < 1e-9 and (order == 2 or abs(low) > 1e-9):
                found.append(float(low))
    return found
