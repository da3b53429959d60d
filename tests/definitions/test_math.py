"""Every function of nonlin.math against mpmath, with derivatives written out by hand."""

import operator
from functools import cache, reduce
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from support.cases import DTYPES
from support.references import mp
from support.ulp import evenly_in_ulp, same_bits, ulp_errors

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin._backends import portable
from nonlin._frontends.numpy_library import NUMPY
from nonlin._ir import ramps
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import real, variable
from nonlin._kernels import dtypes
from nonlin.graph._node import RULES

inf, nan = np.inf, np.nan


class Function(NamedTuple):
    formula: object
    exact: object  # x -> (value, first derivative, second derivative)
    special: tuple  # the values at -inf, -0, +0 and inf; None where none is promised
    low: float = -inf
    high: float = inf


def gauss(x):
    return 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def bell(x):
    return logistic(x) * logistic(-x)


def finely(function):
    """For the references that cancel near 0."""
    return lambda x: mp.workprec(120 + 3 * max(-mp.mag(x), 0))(function)(x)


def power(n):
    return lambda x: (x**n, n * x ** (n - 1), n * (n - 1) * x ** (n - 2))


def two_to_the(x):
    return [2**x * mp.ln2**k for k in range(3)]


def logarithm(base):
    return lambda x: [each / mp.log(base) for each in (mp.log(x), 1 / x, -1 / x**2)]


def cube_root(x):
    y = mp.sign(x) * mp.cbrt(abs(x))
    return y, y / (3 * x), -2 * y / (9 * x * x)


def inverse_erf(x):
    y = mp.erfinv(x) if abs(x) > 2**-60 else x / gauss(0)
    return y, 1 / gauss(y), 2 * y / gauss(y) ** 2


RATE = 0.6875
FUNCTIONS = {
    "abs": Function(m.abs, lambda x: (abs(x), mp.sign(x), 0), (inf, 0.0, 0.0, inf)),
    "sign": Function(m.sign, lambda x: (mp.sign(x), 0, 0), (-1, -0.0, 0.0, 1)),
    "floor": Function(m.floor, lambda x: (mp.floor(x), 0, 0), (-inf, -0.0, 0.0, inf)),
    "round": Function(m.round, lambda x: (mp.nint(x), 0, 0), (-inf, -0.0, 0.0, inf)),
    "clip": Function(lambda x: m.clip(x, -2, 3), lambda x: (min(max(x, -2), 3), -2 < x < 3, 0), (-2, -0.0, 0.0, 3)),
    "maximum": Function(lambda x: m.maximum(x, x / 4), lambda x: (max(x, x / 4), 1 if x > 0 else 0.25, 0),
                        (-inf, -0.0, 0.0, inf)),
    "minimum": Function(lambda x: m.minimum(1, x), lambda x: (min(x, 1), x < 1, 0), (-inf, -0.0, 0.0, 1)),
    "sqrt": Function(m.sqrt, power(0.5), (nan, -0.0, 0.0, inf), low=0),
    "rsqrt": Function(m.rsqrt, power(-0.5), (nan, -inf, inf, 0.0), low=0),
    "cube": Function(lambda x: m.pow(x, 3), power(3), (-inf, -0.0, 0.0, inf)),
    "inverse_square": Function(lambda x: x**-2, power(-2), (0.0, inf, inf, 0.0)),
    "pow": Function(lambda x: m.pow(x, 0.3125), power(0.3125), (inf, 0.0, 0.0, inf), low=0),
    "pow_high": Function(lambda x: x**67, power(67), (-inf, -0.0, 0.0, inf)),
    "pow_middle": Function(lambda x: x**40, power(40), (inf, 0.0, 0.0, inf)),
    "pow_negative": Function(lambda x: x**-13, power(-13), (-0.0, -inf, inf, 0.0)),
    "pow_half": Function(lambda x: x**0.5, power(0.5), (inf, 0.0, 0.0, inf), low=0),
    "power_of_2": Function(lambda x: 2**x, two_to_the, (0.0, 1, 1, inf), -1e4, 1e4),
    "exp2": Function(m.exp2, two_to_the, (0.0, 1, 1, inf), -1e4, 1e4),
    "exp": Function(m.exp, lambda x: (mp.exp(x),) * 3, (0.0, 1, 1, inf), -1e4, 1e4),
    "exp_with_a_rate": Function(lambda x: m.exp(-RATE * x),
                                lambda x: [(-RATE) ** k * mp.exp(-RATE * x) for k in range(3)],
                                (inf, 1, 1, 0.0), -100, 1e4),
    "sigmoid_with_a_rate": Function(lambda x: m.sigmoid(3 * x),
                                    lambda x: (logistic(3 * x), 3 * bell(3 * x), -9 * bell(3 * x) * mp.tanh(1.5 * x)),
                                    (0.0, 0.5, 0.5, 1), -1e4, 1e4),
    "sin_with_a_rate": Function(lambda x: m.sin(3 * x),
                                lambda x: (mp.sin(3 * x), 3 * mp.cos(3 * x), -9 * mp.sin(3 * x)),
                                (None, None, 0.0, None), -(2**20), 2**20),
    "expm1": Function(m.expm1, lambda x: (mp.expm1(x), mp.exp(x), mp.exp(x)), (-1, None, 0.0, inf), -1e4, 1e4),
    "expm1_minus_x": Function(m.expm1_minus_x, finely(lambda x: (mp.expm1(x) - x, mp.expm1(x), mp.exp(x))),
                              (inf, 0.0, 0.0, inf), -1e4, 1e4),
    "log": Function(m.log, lambda x: (mp.log(x), 1 / x, -1 / x**2), (nan, -inf, -inf, inf), low=0),
    "log1p": Function(m.log1p, lambda x: (mp.log1p(x), 1 / (1 + x), -1 / (1 + x) ** 2), (nan, None, 0.0, inf), low=-1),
    "sigmoid": Function(m.sigmoid, lambda x: (logistic(x), bell(x), -bell(x) * mp.tanh(x / 2)), (0.0, 0.5, 0.5, 1),
                        -1e4, 1e4),
    "softplus": Function(m.softplus, lambda x: (mp.log1p(mp.exp(x)), logistic(x), bell(x)), (0.0, None, None, inf),
                         -1e4, 1e4),
    "tanh": Function(m.tanh, lambda x: (mp.tanh(x), mp.sech(x) ** 2, -2 * mp.tanh(x) * mp.sech(x) ** 2),
                     (-1, -0.0, 0.0, 1), -1e4, 1e4),
    "x_minus_tanh": Function(m.x_minus_tanh,
                             finely(lambda x: (x - mp.tanh(x), mp.tanh(x) ** 2, 2 * mp.tanh(x) * mp.sech(x) ** 2)),
                             (-inf, None, 0.0, inf), -1e4, 1e4),
    "erf": Function(m.erf, lambda x: (mp.erf(x), gauss(x), -2 * x * gauss(x)), (-1, -0.0, 0.0, 1), -1e4, 1e4),
    "erfc": Function(m.erfc, lambda x: (mp.erfc(x), -gauss(x), 2 * x * gauss(x)), (2, 1, 1, 0.0), -1e4, 1e4),
    "normal_cdf": Function(m.normal_cdf, lambda x: (mp.ncdf(x), mp.npdf(x), -x * mp.npdf(x)), (0.0, 0.5, 0.5, 1),
                           -1e4, 1e4),
    "sin": Function(m.sin, lambda x: (mp.sin(x), mp.cos(x), -mp.sin(x)), (None, None, 0.0, None), -(2**22), 2**22),
    "cos": Function(m.cos, lambda x: (mp.cos(x), -mp.sin(x), -mp.cos(x)), (None, 1, 1, None), -(2**22), 2**22),
    "sin_squared": Function(m.sin_squared, lambda x: (mp.sin(x) ** 2, mp.sin(2 * x), 2 * mp.cos(2 * x)),
                            (None, 0.0, 0.0, None), -(2**21), 2**21),
    "atan": Function(m.atan, lambda x: (mp.atan(x), 1 / (1 + x * x), -2 * x / (1 + x * x) ** 2),
                     (-np.pi / 2, -0.0, 0.0, np.pi / 2)),
    "sqrt_square_plus": Function(lambda x: m.sqrt_square_plus(x, 4),
                                 lambda x: (mp.hypot(x, 2), x / mp.hypot(x, 2), 4 / mp.hypot(x, 2) ** 3),
                                 (inf, 2, 2, inf), -2, 2),
    "ceil": Function(m.ceil, lambda x: (mp.ceil(x), 0, 0), (-inf, -0.0, 0.0, inf)),
    "trunc": Function(m.trunc, lambda x: (int(x), 0, 0), (-inf, -0.0, 0.0, inf)),
    "cbrt": Function(m.cbrt, cube_root, (-inf, -0.0, 0.0, inf)),
    "erfinv": Function(m.erfinv, inverse_erf, (nan, -0.0, 0.0, nan), -1, 1),
    "log2": Function(m.log2, logarithm(2), (nan, -inf, -inf, inf), low=0),
    "log10": Function(m.log10, logarithm(10), (nan, -inf, -inf, inf), low=0),
    "tan": Function(m.tan, lambda x: (mp.tan(x), mp.sec(x) ** 2, 2 * mp.tan(x) * mp.sec(x) ** 2),
                    (nan, -0.0, 0.0, nan), -(2**22), 2**22),
    "asin": Function(m.asin, lambda x: (mp.asin(x), (1 - x * x) ** -0.5, x * (1 - x * x) ** -1.5),
                     (nan, -0.0, 0.0, nan), -1, 1),
    "acos": Function(m.acos, lambda x: (mp.acos(x), -((1 - x * x) ** -0.5), -x * (1 - x * x) ** -1.5),
                     (nan, np.pi / 2, np.pi / 2, nan), -1, 1),
    "sinh": Function(m.sinh, lambda x: (mp.sinh(x), mp.cosh(x), mp.sinh(x)), (-inf, -0.0, 0.0, inf), -1e4, 1e4),
    "cosh": Function(m.cosh, lambda x: (mp.cosh(x), mp.sinh(x), mp.cosh(x)), (inf, 1, 1, inf), -1e4, 1e4),
    "asinh": Function(m.asinh, lambda x: (mp.asinh(x), (x * x + 1) ** -0.5, -x * (x * x + 1) ** -1.5),
                      (-inf, -0.0, 0.0, inf)),
    "acosh": Function(m.acosh, lambda x: (mp.acosh(x), (x * x - 1) ** -0.5, -x * (x * x - 1) ** -1.5),
                      (nan, nan, nan, inf), low=1),
    "atanh": Function(m.atanh, lambda x: (mp.atanh(x), 1 / (1 - x * x), 2 * x / (1 - x * x) ** 2),
                      (nan, -0.0, 0.0, nan), -1, 1),
}  # fmt: skip


@cache
def activation(name):
    return nonlin.activation(lambda x: FUNCTIONS[name].formula(x))


def inputs(function, dtype):
    wide = np.float64 if dtype == np.float64 else np.float32
    x = np.concatenate([evenly_in_ulp(wide, 60), evenly_in_ulp(wide, 120, 2.0**-6, 2.0**7), [-0.999, 0.5, 1.5, 2.5]])
    gaps, overflow = np.geomspace(np.finfo(wide).eps, 0.1, 6), np.log(np.finfo(wide).max)
    x = np.concatenate([x, 1 - gaps, 1 + gaps, gaps - 1, [overflow + 0.5, -overflow - 0.5]])
    with np.errstate(over="ignore"):
        x = np.unique(x.astype(dtype).astype(np.float64))
    return x[(x > function.low) & (x < function.high) & (x != 0)].astype(dtype)


@cache
def truth(name, dtype):
    x = inputs(FUNCTIONS[name], dtype)
    return x, np.array([[*map(mp.mpf, FUNCTIONS[name].exact(mp.mpf(float(each))))] for each in x]).T


def compiled(formula, *arrays, along=()):
    """The derivative along the arguments at these positions, in turn. `portably` is the same on the other backend."""
    if len(arrays) == 1:
        return nonlin.activation(lambda x: differentiated(formula, [x], along))(*arrays)
    return nonlin.activation(inputs=2)(lambda a, b: differentiated(formula, [a, b], along))(*arrays)


def portably(formula, *arrays, along=()):
    leaves = [variable(name) for name in "ab"[: len(arrays)]]
    roots, given = [differentiated(formula, leaves, along)], dict(zip(leaves, arrays, strict=True))
    with np.errstate(all="ignore"):
        (got,) = portable.evaluate_expressions(roots, given, NUMPY, dtypes.BY_NAME[arrays[0].dtype.name])
    return np.broadcast_to(got, arrays[0].shape).copy()


def differentiated(formula, leaves, along):
    return reduce(derivative, [leaves[position] for position in along], formula(*leaves))


BACKENDS = pytest.mark.parametrize("backend", [compiled, portably])
WIDE = pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_derivatives(name):
    failures = []
    for dtype in DTYPES:
        x, exact = truth(name, dtype)
        for order, bound in enumerate((0.51, 0.51) if dtype.itemsize == 2 else (4, 6, 16)):
            errors = ulp_errors(activation(name).derivative(x, order=order), exact[order])
            if errors.max() > bound:
                failures.append(f"{dtype} order {order}: {errors.max():.3g} ULP at {float(x[errors.argmax()])!r}")
    assert not failures


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name):
    for dtype in DTYPES:
        got = activation(name).derivative(np.array([-inf, -0.0, 0.0, inf, nan], dtype), order=0)
        for value, expected in zip(got, (*FUNCTIONS[name].special, nan), strict=True):
            assert expected is None or same_bits(value, np.array(expected, dtype)), f"{dtype}: {got}"


@BACKENDS
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.endswith("with_a_rate")])
def test_a_function_of_a_constant(name, backend):
    """A constant times a rate is another constant, which float32 does not hold."""
    x, (exact, *_) = truth(name, DTYPES[2])
    chosen = np.flatnonzero((abs(x) > 2.0**-6) & (abs(x) < 2.0**7))
    chosen = chosen[:: len(chosen) // 6]

    def table(k):
        values = [FUNCTIONS[name].formula(real(float(each))) for each in x[chosen]]
        return reduce(lambda rest, at: m.where(k == at, values[at], rest), range(len(values)), k)

    assert ulp_errors(backend(table, np.arange(len(chosen), dtype=np.float32)), exact[chosen]).max() <= 4


def test_a_slope_that_is_a_product_of_constants(place):
    slopes = nonlin.activation(lambda x: nonlin.leaky_relu(x / 3)).derivative(place.put(np.float32([-1, 1])))
    np.testing.assert_allclose(place.get(slopes), [0.01 / 3, 1 / 3], rtol=2e-7)


ELEMENTARY = ["ceil", "trunc", "cbrt", "exp2", "log2", "log10", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh",
              "atanh", "erfinv"]  # fmt: skip


@WIDE
@pytest.mark.parametrize("name", ELEMENTARY)
def test_on_the_portable_backend(name, dtype):
    formula, (x, exact) = FUNCTIONS[name].formula, truth(name, dtype)
    for order, bound in enumerate((4, 6, 16)):
        assert ulp_errors(portably(formula, x, along=[0] * order), exact[order]).max() <= bound
    special = portably(formula, np.array([-inf, -0.0, 0.0, inf, nan], dtype))
    assert same_bits(special, np.array([*FUNCTIONS[name].special, nan], dtype))


@pytest.mark.parametrize("name", ELEMENTARY)
def test_a_gpu_has_the_same_bits(name, gpu):
    x = np.r_[truth(name, DTYPES[2])[0], SPECIAL].astype(np.float32)
    assert same_bits(gpu.get(activation(name)(gpu.put(x))), activation(name)(x))


@pytest.mark.parametrize("name", ELEMENTARY[2:])
def test_a_fifth_derivative(name):
    x = np.array([1.3, 2.1] if name == "acosh" else [0.3, 0.8])
    true = [float(mp.diff(lambda t: FUNCTIONS[name].exact(t)[0], each, 5)) for each in x]
    np.testing.assert_allclose(portably(FUNCTIONS[name].formula, x, along=[0] * 5), true, rtol=1e-13)


# x: (value, slope). The slopes are PyTorch's.
EDGES = {
    "asin": {1: (np.pi / 2, inf), -1: (-np.pi / 2, inf), 1.5: (nan, nan), 0: (0, 1)},
    "acos": {1: (0, -inf), -1: (np.pi, -inf), -1.5: (nan, nan), 1.5: (nan, nan)},
    "atanh": {1: (inf, inf), -1: (-inf, inf), 3: (nan, -0.125), 0: (0, 1)},
    "erfinv": {1: (inf, inf), -1: (-inf, inf), 1.5: (nan, nan)},
    "acosh": {1: (0, inf), 0.5: (nan, nan), -(2.0**70): (nan, 2.0**-70), inf: (inf, 0)},
    "asinh": {0: (0, 1), -inf: (-inf, 0)},
    "sinh": {0: (0, 1), -inf: (-inf, inf)},
    "cosh": {0: (1, 0), -inf: (inf, -inf)},
    "tan": {0: (0, 1), inf: (nan, nan)},
    "cbrt": {0: (0, inf), -1: (-1, 1 / 3), inf: (inf, 0)},
    "log2": {0: (-inf, inf), inf: (inf, 0)},
    "ceil": {-0.5: (-0.0, 0), 1: (1, 0)},
    "trunc": {-0.5: (-0.0, 0), 0.5: (0, 0)},
}


@WIDE
@pytest.mark.parametrize("name", EDGES)
def test_the_ends_of_a_domain(name, dtype):
    x, expected = np.array([*EDGES[name]], dtype), np.array([*EDGES[name].values()], dtype).T.copy()
    for order in (0, 1):
        assert same_bits(activation(name).derivative(x, order=order), expected[order])
        assert same_bits(portably(FUNCTIONS[name].formula, x, along=[0] * order), expected[order])


@WIDE
@BACKENDS
def test_exact_results_are_exact(backend, dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, n).astype(dtype)
    np.testing.assert_array_equal(backend(m.exp2, n.astype(dtype)), powers)
    np.testing.assert_array_equal(backend(m.log2, powers), n)
    n = range(11 if dtype == np.float32 else 23)
    np.testing.assert_array_equal(backend(m.log10, np.array([float(10**k) for k in n], dtype)), n)
    n = np.arange(-255, 256).astype(dtype)
    np.testing.assert_array_equal(backend(m.cbrt, n * n * n), n)


def exact_atan2(y, x):
    s = x * x + y * y
    return mp.atan2(y, x), x / s, -y / s, -2 * x * y / s**2, 2 * x * y / s**2


def exact_hypot(a, b):
    h = mp.hypot(a, b)
    return h, a / h, b / h, b * b / h**3, a * a / h**3


def exact_logaddexp(a, b):
    gap = min(max(a - b, -1e4), 1e4)
    return max(a, b) + mp.log1p(mp.exp(-abs(gap))), logistic(gap), logistic(-gap), bell(gap), bell(gap)


def exact_fmod(a, b):
    quotient = int(a / b)
    return mp.fsub(a, mp.fmul(quotient, b, exact=True), exact=True), 1, -quotient, 0, 0


# Each gives the value, its slopes along a and b, and its second derivatives along them.
BINARY = {"atan2": exact_atan2, "hypot": exact_hypot, "logaddexp": exact_logaddexp, "fmod": exact_fmod}


@WIDE
@BACKENDS
@pytest.mark.parametrize("name", BINARY)
def test_two_arguments(name, backend, dtype):
    rng = np.random.default_rng(1)
    a = np.r_[evenly_in_ulp(dtype, 40, 2.0**13 * np.finfo(dtype).tiny, np.finfo(dtype).max / 4), rng.normal(0, 30, 120)]
    b = a * rng.choice([-1, 1], len(a)) * 2 ** rng.uniform(-12, 2, len(a))
    a, b = np.r_[a, b].astype(dtype), np.r_[b, a].astype(dtype)
    exact = np.array([[*map(mp.mpf, BINARY[name](mp.mpf(float(s)), mp.mpf(float(t))))] for s, t in np.c_[a, b]]).T
    cancels = (name == "logaddexp") & (np.maximum(a, b) < 0)  # its zeros lie along eᵃ + eᵇ = 1
    for along, true in zip([(), (0,), (1,), (0, 0), (1, 1)], exact, strict=True):
        errors = ulp_errors(backend(getattr(m, name), a, b, along=along), true, cancels & (not along))
        assert errors.max() <= (4, 6, 16)[len(along)], (along, a[errors.argmax()], b[errors.argmax()])


@pytest.mark.parametrize("name", ["atan2", "hypot", "logaddexp"])
def test_mixed_derivatives(name):
    a, b = np.array([0.3, -1.7]), np.array([-0.9, 0.4])
    true = [float(mp.diff(lambda s, t: BINARY[name](s, t)[0], point, (2, 2))) for point in zip(a, b, strict=True)]
    for along in ((0, 1, 0, 1), (1, 0, 0, 1), (1, 1, 0, 0)):
        np.testing.assert_allclose(portably(getattr(m, name), a, b, along=along), true, rtol=1e-13)


def test_slopes_at_the_origin_and_at_infinity():
    a, b = np.array([0, inf, 1]), np.array([0, 1, -inf])
    expected = {"atan2": [[0, 0, 0], [0, 0, 0]], "hypot": [[nan, 1, 0], [nan, 0, -1]]}
    for name, slopes in (expected | {"logaddexp": [[0.5, 1, 1], [0.5, 0, 0]]}).items():
        np.testing.assert_array_equal([portably(getattr(m, name), a, b, along=[k]) for k in (0, 1)], slopes)


@WIDE
def test_lerp(dtype):
    start, end = np.random.default_rng(2).uniform(0.1, 9, (2, 50)).astype(dtype)
    weight = np.r_[0, 1, np.linspace(0, 1, 48)].astype(dtype)
    start[1] = end[0] = 1e20
    f = nonlin.activation(lambda start, end, weight: m.lerp(start, end, weight))
    got = f(start, end, weight)
    assert (got[0], got[1]) == (start[0], end[1])
    true = [s + mp.mpf(w) * (mp.mpf(e) - s) for s, e, w in np.c_[start, end, weight].tolist()]
    assert ulp_errors(got[2:], true[2:]).max() <= 2
    slopes = f.derivative(start, end, weight, wrt=("start", "end", "weight"))
    np.testing.assert_array_equal(slopes, [1 - weight, weight, end - start])


def test_a_program_may_have_a_graph_op_of_its_own_under_a_newer_name():
    def rule(node, g):
        return [g]

    with mock.patch.dict(RULES):
        graph.register_gradient("sinh", rule)
        assert graph.lookup_gradient("sinh") is rule
        with pytest.raises(ValueError, match="already has a rule"):
            graph.register_gradient("sinh", rule)


def soft(x, width):
    return width * mp.log1p(mp.exp(x / width))


RAMPS = {
    "mish": (lambda x, p: ramps.mish(x * p), lambda x, p: x * p * mp.tanh(soft(x * p, 1))),
    "softplus": (ramps.of_sharpness, lambda x, p: soft(x, 1 / p)),
    "scaled_softplus": (ramps.of_width, soft),
    "with a clip": (lambda x, p: ramps.of_width(x, p, shared=True), soft),
}


@BACKENDS
@pytest.mark.parametrize("name", RAMPS)
def test_mixed_derivatives_of_the_ramps(name, backend):
    formula, exact = RAMPS[name]
    x, p = np.array([-2.3, 0, 0.4, 3.1]), np.array([0.6, 1.3, 2.2, 0.9])
    true = [float(mp.diff(exact, point, (2, 2))) for point in zip(x, p, strict=True)]
    np.testing.assert_allclose(backend(formula, x, p, along=(1, 0, 0, 1)), true, rtol=1e-12, atol=1e-14)


SPECIAL = [-inf, -3, -1, -0.5, -0.0, 0.0, 0.5, 1, 2, 3, inf, nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_has_the_special_values_of_c(dtype, place):
    x, n = (each.ravel().astype(dtype) for each in np.meshgrid(SPECIAL, SPECIAL))
    got = place.get(nonlin.activation(lambda x, n: x**n)(place.put(x), place.put(n)))
    with np.errstate(all="ignore"):
        expected = np.float_power(x, n).astype(dtype)
    np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@WIDE
@pytest.mark.parametrize("name", BINARY)
def test_two_arguments_have_the_special_values_of_c(name, dtype, place):
    a, b = (each.ravel().astype(dtype) for each in np.meshgrid(SPECIAL, SPECIAL))
    formula = getattr(m, name)
    with np.errstate(all="ignore"):
        expected = getattr(np, name.replace("atan", "arctan"))(a.astype(np.float64), b).astype(dtype)
    kernel = nonlin.activation(inputs=2)(lambda a, b: formula(a, b))
    for got in (place.get(kernel(place.put(a), place.put(b))), portably(formula, a, b)):
        np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(dtype).eps)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_and_floored_quotients_are_numpys(dtype, place):
    rng = np.random.default_rng(0)
    a, b = (each.ravel() for each in np.meshgrid(*[[*SPECIAL, 0.1, -0.1, 0.7, 1e-6, -1e-6, 1e4]] * 2))
    a, b = (np.r_[each, rng.normal(size=700) * 10 ** rng.uniform(-2, 2, 700)].astype(dtype) for each in (a, b))
    for operation in (operator.mod, operator.floordiv):
        got = place.get(nonlin.activation(inputs=2)(operation)(place.put(a), place.put(b)))
        with np.errstate(all="ignore"):
            assert same_bits(got, operation(a, b))


def test_the_slopes_of_a_remainder():
    f, x = nonlin.activation(lambda x, b: x % b + 3 * (x // b)), np.array([-1.0, 0.0, 0.5, 1.0, 7.3])
    for b in (0.1, 0.5, -2.0):
        np.testing.assert_array_equal(f.derivative(x, b, wrt=("x", "b")), [np.ones(5), -(x // b)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_that_is_a_parameter(dtype):
    f = nonlin.activation(lambda x, n: x**n)
    x, n = (each.ravel().astype(dtype) for each in np.meshgrid([-2.5, -1, 0, 0.3, 1, 7, inf], [-3, 0, 0.5, 1, 2, 3]))
    with np.errstate(all="ignore"):
        slope = np.where(n == 0, 0, n * x ** (n - 1))
        np.testing.assert_allclose(f(x, n), x**n, rtol=4 * np.finfo(dtype).eps)
        np.testing.assert_allclose(f.derivative(x, n), slope, rtol=6 * np.finfo(dtype).eps)
    along_n = f.derivative(np.array([0, 2], dtype), 2.0, wrt="n")
    np.testing.assert_allclose(along_n, [0, 4 * np.log(2)], rtol=6 * np.finfo(dtype).eps)


def test_a_cheaper_form_serves_narrow_results_only():
    """The two forms differ here, against the rule, so that the test can tell them apart."""
    f = nonlin.activation(lambda x: m.when_narrow(2 * x, 3 * x))
    assert [float(f(np.ones(1, dtype))[0]) for dtype in DTYPES] == [3, 3, 2, 2]
    assert f(np.ones(1, np.float32), precision="high") == 3
    assert all(f.derivative(np.ones(1, dtype)) == 2 for dtype in DTYPES)
    with pytest.raises(TypeError, match="only on the arguments that value does"):
        nonlin.activation(lambda x, a: m.when_narrow(x, a))(1.0, 2.0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_narrow_formula_may_cancel_tanh_or_erf_against_1(dtype):
    x = np.linspace(-2.75, -1, 64).astype(dtype)
    for formula, exact in ((lambda x: 1 + m.tanh(x), mp.tanh), (lambda x: 1 + m.erf(x), mp.erf)):
        true = np.array([1 + exact(float(each)) for each in x])
        assert ulp_errors(nonlin.activation(formula)(x), true).max() < 2


def test_importing_everything_leaves_the_built_in_sum():
    scope = {}
    exec("from nonlin.math import *\ntotal = sum([1, 2, 3])", scope)
    assert scope["total"] == 6


@pytest.mark.parametrize("dim", [1.0, "a", None, (1,)])
def test_a_bad_axis_of_halves_is_refused_and_spoils_no_other_formula(dim):
    x = np.arange(4.0).reshape(1, 4)
    bad, good = nonlin.activation(lambda x: m.halves(x, dim)[0]), nonlin.activation(lambda x: m.halves(x, 1)[0])
    with pytest.raises(TypeError, match="dim must be an integer"):
        bad(x)
    assert good(x).tolist() == [[0, 1]]
