"""Random formulas and their first derivatives: compiled and portable, against mpmath.

A random formula may be ill-conditioned, so the reference carries a first-order bound on the error that any evaluation
with accurate primitives can have. Points where that bound means nothing, as at a kink or a pole, are left out.
"""

import operator
from typing import NamedTuple

import mpmath
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nonlin
from nonlin import math as m
from nonlin._backends import portable
from nonlin._definition.formula import RUNTIME
from nonlin._frontends.numpy_library import NUMPY
from nonlin._kernels.op import partials

mp = mpmath.MPContext()
mp.prec = 200
STEP = mp.mpf(2) ** -60
ULPS = 16  # allowed to each primitive

UNARY = {
    **{name: getattr(mp, name) for name in "exp expm1 log log1p sqrt tanh erf erfc sin cos atan".split()},  # noqa: SIM905
    "sigmoid": lambda a: 1 / (1 + mp.exp(-a)),
    "softplus": lambda a: mp.log1p(mp.exp(a)),
    "normal_cdf": mp.ncdf,
    "x_minus_tanh": lambda a: a - mp.tanh(a),
    "expm1_minus_x": lambda a: mp.expm1(a) - a,
    "sin_squared": lambda a: mp.sin(a) ** 2,
    "rsqrt": lambda a: 1 / mp.sqrt(a),
    "abs": abs,
    "wide": lambda a: a,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
TAKING_TIMES = ["exp", "expm1", "sigmoid", "softplus", "normal_cdf"]


@st.composite
def trees(draw, depth=3):
    if not depth or (depth < 3 and not draw(st.integers(0, 4))):
        return draw(st.sampled_from(["x", "x", "x", "a", 1.0, 2.0, -0.75, 0.0, -1.0]))
    below = trees(depth - 1)
    unary = st.tuples(st.sampled_from(list(UNARY)), below)
    arithmetic = st.tuples(st.sampled_from(list(ARITHMETIC)), below, below)
    others = (
        st.tuples(st.sampled_from(["maximum", "minimum", *TAKING_TIMES]), below, below),
        st.tuples(st.just("**"), below, st.sampled_from([2, 3, -1, 0.5, 1.5])),
        st.tuples(st.just("where"), below, below, below),
    )
    return draw(draw(st.sampled_from([unary, unary, arithmetic, arithmetic, *others])))


def traced(tree, x, a):
    if not isinstance(tree, tuple):
        return {"x": x, "a": a}.get(tree) if isinstance(tree, str) else m.where(True, tree, tree)
    name, args = tree[0], [traced(each, x, a) for each in tree[1:]]
    if name in ARITHMETIC:
        return ARITHMETIC[name](*args)
    if name == "**":
        return args[0] ** tree[2]
    if name == "where":
        return m.where(args[0] > 0.125, *args[1:])
    return getattr(m, name)(args[0], times=args[1]) if name in TAKING_TIMES and args[1:] else getattr(m, name)(*args)


class UndecidedError(Exception):
    """Rounding errors could change the result by any amount."""


class Exact(NamedTuple):
    value: object
    slope: object
    value_error: object = 0
    slope_error: object = 0


def unary(f, a, eps):
    singular = f in (abs, UNARY["log"], UNARY["sqrt"], UNARY["rsqrt"]) or f not in UNARY.values()
    distance = abs(a.value + 1) if f == UNARY["log1p"] else abs(a.value) if singular else 1
    if abs(a.value) > 1e4 or distance < 1e-6 or a.value_error > 1e-3 * min(distance, 1 / (1 + abs(a.value))):
        raise UndecidedError
    low, value, high = (f(a.value + k * STEP) for k in (-1, 0, 1))
    if isinstance(value, mp.mpc):
        raise UndecidedError
    first, second = (high - low) / (2 * STEP), abs(high - 2 * value + low) / STEP**2
    inner = a.value_error + eps * abs(a.value)  # a primitive may scale its argument
    slope_error = abs(first) * a.slope_error + (second * inner + eps * abs(first) + inner**2) * abs(a.slope)
    slope_error += second * inner * a.slope_error
    return Exact(value, first * a.slope, abs(first) * inner + second * inner**2 + eps * abs(value), slope_error)


def product(a, b, eps):
    def error(u, du, v, dv):
        return abs(u) * dv + abs(v) * du + du * dv + eps * abs(u * v)

    slope_error = error(a.value, a.value_error, b.slope, b.slope_error)
    slope_error += error(b.value, b.value_error, a.slope, a.slope_error)
    slope = a.value * b.slope + b.value * a.slope
    return Exact(a.value * b.value, slope, error(a.value, a.value_error, b.value, b.value_error), slope_error)


def exceeds(a, b):
    if abs(a.value - b.value) <= 2 * (a.value_error + b.value_error):
        raise UndecidedError
    return a.value > b.value


def exact(tree, x, a, eps):
    if not isinstance(tree, tuple):
        return Exact(mp.mpf({"x": x, "a": a}.get(tree, tree)), int(tree == "x"))
    name, first = tree[0], exact(tree[1], x, a, eps)
    if name == "where":  # whatever the other arm holds must not matter
        return exact(tree[2 if exceeds(first, Exact(0.125, 0)) else 3], x, a, eps)
    second = exact(tree[2], x, a, eps) if tree[2:] else None
    if name in ("maximum", "minimum"):
        result = first if exceeds(first, second) == (name == "maximum") else second
    elif name in "+-":
        value, slope = (ARITHMETIC[name](u, v) for u, v in zip(first[:2], second[:2], strict=True))
        errors = (first[k + 2] + second[k + 2] + eps * (abs(first[k]) + abs(second[k])) for k in (0, 1))
        result = Exact(value, slope, *errors)
    elif name == "**":
        result = unary(lambda u: u ** tree[2], first, eps)
    elif name in "*/":
        result = product(first, second if name == "*" else unary(lambda u: 1 / u, second, eps), eps)
    else:
        result = unary(UNARY[name], first, eps)
        result = result if second is None else product(result, second, eps)
    if any(each and not 1e-12 < abs(each) < 1e12 for each in result[:2]):  # far from float32's limits
        raise UndecidedError
    return result


@pytest.mark.parametrize("count", [40, pytest.param(800, marks=pytest.mark.long)])
def test_random_formulas(count):
    decided = []

    @settings(
        max_examples=count, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(trees(), st.sampled_from([np.float32, np.float64]))
    def check(tree, dtype):
        f = nonlin.activation(lambda x, a: traced(tree, x, a))
        x, a = np.random.default_rng(0).normal(0, 2, 12).astype(dtype), 1.375
        op = f._formula.variant((RUNTIME, RUNTIME)).op
        with np.errstate(all="ignore"):
            slow = [portable.evaluate(each, [x, a], NUMPY)[0] for each in (op, partials(op, (0,), 1))]
        results = {"compiled": (f(x, a), f.derivative(x, a)), "portable": slow}
        for k, point in enumerate(x.tolist()):
            try:
                true = exact(tree, point, a, ULPS * float(np.finfo(dtype).eps))
            except UndecidedError:
                decided.append(False)
                continue
            decided.append(True)
            for backend, (value, slope) in results.items():
                assert abs(float(value[k]) - true.value) <= true.value_error + 1e-30, (backend, point, value[k], true)
                assert abs(float(slope[k]) - true.slope) <= true.slope_error + 1e-30, (backend, point, slope[k], true)

    check()
    assert np.mean(decided) > 0.5
