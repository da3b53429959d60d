"""Every function of nonlin.math against mpmath, with derivatives written out by hand."""

import operator
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from support.cases import DTYPES
from support.references import mp
from support.ulp import evenly_in_ulp, same_bits, ulp_errors

import nonlin
from nonlin import math as m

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


LN2, RATE = mp.log(2), 0.6875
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
    "exp2": Function(lambda x: 2**x, lambda x: (2**x, 2**x * LN2, 2**x * LN2**2), (0.0, 1, 1, inf), -1e4, 1e4),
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
}  # fmt: skip


@cache
def activation(name):
    return nonlin.activation(lambda x: FUNCTIONS[name].formula(x))


def inputs(function, dtype):
    wide = np.float64 if dtype == np.float64 else np.float32
    x = np.concatenate([evenly_in_ulp(wide, 60), evenly_in_ulp(wide, 120, 2.0**-6, 2.0**7), [-0.999, 0.5, 1.5, 2.5]])
    with np.errstate(over="ignore"):
        x = np.unique(x.astype(dtype).astype(np.float64))
    return x[(x > function.low) & (x < function.high) & (x != 0)].astype(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_derivatives(name):
    failures = []
    for dtype in DTYPES:
        x = inputs(FUNCTIONS[name], dtype)
        exact = np.array([[*map(mp.mpf, FUNCTIONS[name].exact(mp.mpf(float(each))))] for each in x]).T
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


SPECIAL = [-inf, -3, -1, -0.5, -0.0, 0.0, 0.5, 1, 2, 3, inf, nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_has_the_special_values_of_c(dtype, place):
    x, n = (each.ravel().astype(dtype) for each in np.meshgrid(SPECIAL, SPECIAL))
    got = place.get(nonlin.activation(lambda x, n: x**n)(place.put(x), place.put(n)))
    with np.errstate(all="ignore"):
        expected = np.float_power(x, n).astype(dtype)
    np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)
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
