"""The functions that formulas are written in: ``from nonlin import math as m``.

They take a formula's arguments and Python numbers, and have stable derivatives of every order. Arithmetic, ``**``,
comparisons, ``&``, ``|`` and ``~`` are Python's own operators. Given a node of `nonlin.graph`, they return a node.

Several take ``times``, a factor for the result. ``m.sigmoid(u, times=x)`` is x·σ(u), but it stays accurate where σ(u)
alone underflows, and it is 0 where σ(u) has vanished even if x is infinite.
"""

from __future__ import annotations

import builtins as _builtins
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from nonlin._ir import elementary as _elementary
from nonlin._ir import primitives as _p
from nonlin._ir import reductions as _reductions
from nonlin._ir import tracing as _tracing
from nonlin._ir.deferred import lifted as _lifted
from nonlin._ir.derivative import declare as _declare
from nonlin._ir.expr import Expr, Real
from nonlin._ir.expr import apply as _apply
from nonlin._ir.expr import condition as _condition
from nonlin._ir.expr import covering as _covering
from nonlin._ir.expr import node as _node
from nonlin._ir.expr import real as _real
from nonlin._ir.mistakes import FormulaError as _FormulaError
from nonlin._ir.reductions import Dims as _Dims
from nonlin._ir.walk import inputs_of as _inputs_of

# `sum` is left out, since a formula that follows `import *` may use Python's own.
__all__ = [
    "Expr",
    "Real",
    "abs",
    "acos",
    "acosh",
    "amax",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cbrt",
    "ceil",
    "clip",
    "constant",
    "cos",
    "cosh",
    "e",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "expm1_minus_x",
    "floor",
    "fma",
    "fmod",
    "from_output",
    "halves",
    "hypot",
    "inf",
    "lerp",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "maximum",
    "mean",
    "minimum",
    "normal_cdf",
    "pi",
    "pow",
    "require",
    "round",
    "rsqrt",
    "scale",
    "sigmoid",
    "sign",
    "sin",
    "sin_squared",
    "sinh",
    "softplus",
    "sqrt",
    "sqrt_square_plus",
    "stop_gradient",
    "stored",
    "surrogate",
    "tan",
    "tanh",
    "trunc",
    "uniform",
    "when_narrow",
    "where",
    "wide",
    "with_derivative",
    "x_minus_tanh",
]

pi = float(_p.PI)
e = 2.718281828459045
inf = float("inf")


def constant(digits: str) -> Fraction:
    """A decimal constant that keeps all its digits until it is rounded to the compute type, or split by `wide`."""
    return Fraction(digits)


# Pieces


@_lifted
def where(condition: Expr | bool, if_true: Real, if_false: Real) -> Expr:
    """One of two values. NaN or overflow in the one not taken reaches neither the result nor its gradient."""
    return _covering(_apply("select", condition, if_true, if_false), condition, if_true, if_false)


@_lifted
def abs(x: Real) -> Expr:
    """|x|, with slope 0 at 0."""
    return _builtins.abs(_real(x))


@_lifted
def sign(x: Real) -> Expr:
    """−1, 0 or 1; NaN for NaN."""
    x = _real(x)
    return where(x > 0, 1, where(x < 0, -1, _p.stop(x)))


@_lifted
def maximum(a: Real, b: Real) -> Expr:
    """The larger, or NaN if either is. At a tie the gradient goes to a constant, or else to `b`."""
    a, b = _tie_order(a, b)
    return where(a <= b, b, a) if b.op == "const" else where((a <= b) | (b != b), b, a)


@_lifted
def minimum(a: Real, b: Real) -> Expr:
    """The smaller, or NaN if either is. At a tie the gradient goes to a constant, or else to `b`."""
    a, b = _tie_order(a, b)
    return where(a >= b, b, a) if b.op == "const" else where((a >= b) | (b != b), b, a)


def _tie_order(a: Real, b: Real) -> tuple[Expr, Expr]:
    a, b = _real(a), _real(b)
    return (b, a) if a.op == "const" else (a, b)


@_lifted
def clip(x: Real, low: Real | None = None, high: Real | None = None) -> Expr:
    """x limited to [low, high], with slope 0 at both ends."""
    x = _real(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@_lifted
def floor(x: Real) -> Expr:
    """The largest whole number not above x."""
    return _apply("floor", x)


@_lifted
def ceil(x: Real) -> Expr:
    """The smallest whole number not below x."""
    return _elementary.ceil(_real(x))


@_lifted
def trunc(x: Real) -> Expr:
    """x without its fraction."""
    return _elementary.trunc(_real(x))


@_lifted
def round(x: Real) -> Expr:
    """The nearest whole number; ties go to the even one."""
    return _apply("round", x)


# Arithmetic


@_lifted
def fma(a: Real, b: Real, c: Real) -> Expr:
    """a·b + c, rounded once."""
    return _p.fma(a, b, c)


@_lifted
def scale(k: Real, x: Real, *, plus: Real | None = None) -> Expr:
    """k·x, but 0 when k is 0 and x is infinite: the limit of a slope that may be zero. `plus` is added unrounded."""
    return _apply("times", k, x) if plus is None else _apply("times_plus", k, x, plus)


@_lifted
def lerp(start: Real, end: Real, weight: Real) -> Expr:
    """start + weight·(end − start), exact at both ends."""
    return _elementary.lerp(_real(start), _real(end), _real(weight))


@_lifted
def fmod(a: Real, b: Real) -> Expr:
    """The remainder of a/b with a's sign, where ``a % b`` has b's. It serves the same quotients."""
    return _elementary.fmod(_real(a), _real(b))


@_lifted
def pow(x: Real, exponent: Real) -> Expr:
    """x ** exponent."""
    return _real(x) ** exponent


@_lifted
def sqrt(x: Real) -> Expr:
    """√x."""
    return _apply("sqrt", x)


@_lifted
def rsqrt(x: Real) -> Expr:
    """1/√x."""
    return 1 / sqrt(x)


@_lifted
def cbrt(x: Real) -> Expr:
    """The cube root, which has x's sign."""
    return _elementary.cbrt(_real(x))


@_lifted
def hypot(a: Real, b: Real) -> Expr:
    """√(a² + b²), without overflow or underflow in the squares. It has no slope at the origin: that is NaN."""
    return _elementary.hypot(_real(a), _real(b))


@_lifted
def sqrt_square_plus(x: Real, b: Real) -> Expr:
    """√(x² + b), without overflow or underflow in x²."""
    return _apply("root", x, b)


@_lifted
def wide(u: Real) -> Expr:
    """u, with its sums and products carried in twice the compute type's precision.

    As the argument of an exponential or a sine, which magnify its rounding |u| times, it is never rounded at all.
    """
    return _apply("wide", u)


@_lifted
def stored(x: Real) -> Expr:
    """x rounded to the dtype of the result, for comparison with a saved output."""
    return _apply("stored", x)


# Transcendental functions


@_lifted
def exp(u: Real, *, times: Real = 1) -> Expr:
    """eᵘ."""
    return _p.exp(times, u)


@_lifted
def exp2(x: Real) -> Expr:
    """2ˣ, exact at whole numbers."""
    return _apply("exp2", x)


@_lifted
def expm1(u: Real, *, times: Real = 1) -> Expr:
    """eᵘ − 1, accurate near 0."""
    return _p.expm1(times, u)


@_lifted
def expm1_minus_x(x: Real) -> Expr:
    """eˣ − 1 − x, accurate near 0."""
    return _apply("expm1_excess", x)


@_lifted
def log(x: Real) -> Expr:
    """The natural logarithm."""
    return _apply("log", x)


@_lifted
def log2(x: Real) -> Expr:
    """The logarithm to base 2, exact at its powers."""
    return _apply("log2", x)


@_lifted
def log10(x: Real) -> Expr:
    """The logarithm to base 10, exact at its powers."""
    return _apply("log10", x)


@_lifted
def log1p(x: Real) -> Expr:
    """ln(1 + x), accurate near 0."""
    return _apply("log1p", x)


@_lifted
def logaddexp(a: Real, b: Real) -> Expr:
    """ln(eᵃ + eᵇ), without overflow."""
    return _elementary.logaddexp(_real(a), _real(b))


@_lifted
def sigmoid(u: Real, *, times: Real = 1) -> Expr:
    """σ(u) = 1/(1 + e⁻ᵘ)."""
    return _p.gate(times, u)


@_lifted
def softplus(u: Real, *, times: Real = 1) -> Expr:
    """ln(1 + eᵘ)."""
    a, u = _real(times), _real(u)
    excess, is_tail = _p.softplus_excess(a, u), u.op == "neg" and u.args[0].op == "abs"
    tail = _p.gate(a, -abs(u))  # shares its exponential with the value, which a formula's gradient mostly needs too
    slopes: list[tuple[Real, Real]] = [(u, _p.surrogate(where(u < 0, tail, a - tail), _p.gate(a, u)))]
    if a.op != "const":
        slopes.append((a, softplus(u)))
    return _p.sloped(excess if is_tail else where(u <= 0, 0, a * u) + excess, *slopes)


@_lifted
def sinh(x: Real) -> Expr:
    """The hyperbolic sine."""
    return _elementary.sinh(_real(x))


@_lifted
def cosh(x: Real) -> Expr:
    """The hyperbolic cosine."""
    return _elementary.cosh(_real(x))


@_lifted
def tanh(x: Real) -> Expr:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


@_lifted
def x_minus_tanh(x: Real) -> Expr:
    """x − tanh(x), accurate near 0."""
    return _apply("tanhshrink", x)


@_lifted
def asinh(x: Real) -> Expr:
    """The inverse hyperbolic sine."""
    return _elementary.asinh(_real(x))


@_lifted
def acosh(x: Real) -> Expr:
    """The inverse hyperbolic cosine, for x ≥ 1."""
    return _elementary.acosh(_real(x))


@_lifted
def atanh(x: Real) -> Expr:
    """The inverse hyperbolic tangent, for |x| ≤ 1."""
    return _elementary.atanh(_real(x))


@_lifted
def erf(x: Real) -> Expr:
    """The error function."""
    return _apply("erf", x)


@_lifted
def erfc(x: Real) -> Expr:
    """1 − erf(x), accurate for large x."""
    return _apply("erfc", x)


@_lifted
def erfinv(x: Real) -> Expr:
    """The inverse of `erf`, for |x| ≤ 1."""
    return _apply("erfinv", x)


@_lifted
def normal_cdf(u: Real, *, times: Real = 1) -> Expr:
    """Φ(u) = (1 + erf(u/√2))/2, accurate in the lower tail."""
    return _p.normal_cdf(times, u)


@_lifted
def sin(x: Real) -> Expr:
    """The sine, for |x| up to 2²² (2⁴⁵ in float64). Beyond that, ±inf included, it is only bounded."""
    return _apply("sin", x)


@_lifted
def cos(x: Real) -> Expr:
    """The cosine, over the range of `sin`."""
    return _apply("cos", x)


@_lifted
def sin_squared(x: Real) -> Expr:
    """sin²(x), faster and more accurate than the product, over half the range of `sin`."""
    return _apply("sin_squared", x)


@_lifted
def tan(x: Real) -> Expr:
    """The tangent, over the range of `sin`. NaN at ±inf."""
    return _elementary.tan(_real(x))


@_lifted
def asin(x: Real) -> Expr:
    """The inverse sine, for |x| ≤ 1."""
    return _elementary.asin(_real(x))


@_lifted
def acos(x: Real) -> Expr:
    """The inverse cosine, for |x| ≤ 1."""
    return _elementary.acos(_real(x))


@_lifted
def atan(x: Real) -> Expr:
    """The inverse tangent."""
    return _apply("atan", x)


@_lifted
def atan2(y: Real, x: Real) -> Expr:
    """The angle of the point (x, y), in [−π, π], with slope 0 at the origin."""
    return _elementary.atan2(_real(y), _real(x))


# Reductions


@_lifted
def sum(x: Real, dim: _Dims, *, groups: int | None = None) -> Expr:
    """The sum along an axis or a tuple of them, which are kept with size 1. ``(2, ...)`` is axis 2 and all after it.

    With `groups`, the first of those axes is cut into that many equal runs, and each element gets the sum of its own.
    """
    return _reductions.reduced("sum", x, dim, groups)


@_lifted
def mean(x: Real, dim: _Dims, *, groups: int | None = None) -> Expr:
    """`sum` over the number of its terms. NaN if there are none."""
    return sum(x, dim, groups=groups) / _reductions.reduced("count", x, dim, groups)


@_lifted
def amax(x: Real, dim: _Dims, *, groups: int | None = None) -> Expr:
    """The largest of what `sum` would add: NaN if any is, and −inf if there are none. Ties share the gradient."""
    return _reductions.reduced("amax", x, dim, groups)


# Declarations


@_lifted
def stop_gradient(x: Real) -> Expr:
    """x, with derivative 0."""
    return _p.surrogate(x, 0)


@_lifted
def surrogate(value: Real, like: Real) -> Expr:
    """`value`, differentiated as if it were `like`. ``surrogate(m.round(x), x)`` is a straight-through estimator."""
    return _p.surrogate(value, like)


def when_narrow(value: Real, cheaper: Real) -> Expr:
    """`value`, which compiled kernels compute as `cheaper` where a few more roundings do no harm: for 16-bit results,
    and for float32 with ``precision="high"``. The two must be equal in exact arithmetic."""
    if not set(_inputs_of([_real(cheaper)])) <= set(_inputs_of([_real(value)])):
        raise _FormulaError("when_narrow: cheaper must depend only on the arguments that value does")
    return _apply("when_narrow", value, cheaper)


def with_derivative(value: Real, slopes: Mapping[Any, Real]) -> Expr:
    """`value`, with the given slope along each key. Higher derivatives come from differentiating the slopes.

    The slopes stand for all of the value's dependence on the arguments that the keys involve. Any other argument is
    differentiated as usual.
    """
    return _declare(_real(value), [(_real(u), _real(slope)) for u, slope in slopes.items()])


def from_output(y: Expr, slopes: Mapping[Any, Real], when: Expr | bool = True) -> Expr:
    """`y`, a formula's result, with its slope along each argument written in terms of `y` and the parameters.

    This enables ``grad_from_output`` and ``save="output"`` for the parameters that satisfy `when`.
    """
    pairs = (_real(part) for pair in slopes.items() for part in pair)
    return _node("from_output", (_real(y), _condition(when), *pairs))


def require(condition: Expr | bool, message: str) -> None:
    """Make a call raise ValueError with `message` unless its parameters satisfy `condition`."""
    _tracing.require(_condition(condition), message)


def halves(x: Expr, dim: int = -1) -> tuple[Expr, Expr]:
    """The first and second half of the argument `x` along an axis. Their gradients are packed into one array."""
    return _p.halves(_real(x), _reductions.integer(dim, "dim must be an integer", dim))


def uniform(low: Real, high: Real) -> Expr:
    """A fresh draw from [low, high] for each element of the first argument, seeded by the array library's generator."""
    return _p.uniform(low, high)
