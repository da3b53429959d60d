"""nonlin.check passes the catalog, and finds what is wrong with naive formulas."""

import numpy as np
import pytest
from support.references import mp
from support.ulp import ulp_errors

import nonlin
from nonlin import math as m


def faults(formula, **options):
    return {(each.kind, each.quantity): each for each in nonlin.check(formula, dtypes="float32", **options).faults}


@pytest.mark.parametrize("name", nonlin.catalog())
def test_the_catalog_is_ok(name):
    report = nonlin.check(nonlin.catalog()[name], samples=64)
    assert report.ok and not report.notes, report
    assert {each.dtype for each in report.errors} == {"float16", "bfloat16", "float32", "float64"}


def test_a_sound_formula_is_ok_and_its_limit_is_noted():
    @nonlin.activation
    def serf(x, beta=1.0):
        return x * m.erf(m.softplus(beta * x))

    report = nonlin.check(serf)
    assert report.ok and str(report).startswith("serf at beta=1.0: ok")
    assert {each.quantity for each in report.errors} == {"value", "d/dx", "d/dbeta"}
    assert {each.inputs for each in report.notes if each.kind == "limit"} == {(-np.inf,)}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_reported_error_is_the_true_one(dtype):
    f = nonlin.activation(lambda x: m.exp(x) - 1)
    (worst,) = nonlin.check(f, dtypes=dtype, order=0, domain=(0.1, 1)).errors
    assert 0.1 <= worst.at <= 1 and worst.ulp > 3
    assert worst.ulp == pytest.approx(ulp_errors(f(np.array([worst.at], dtype)), [mp.expm1(worst.at)])[0], rel=1e-6)


def test_the_textbook_softplus():
    found = faults(lambda x: m.log(1 + m.exp(x)))
    assert set(found) == {("overflow", "value"), ("nan", "d/dx"), ("cancellation", "value")}
    assert 88.7 < min(found["overflow", "value"].inputs) < 89 and "exp(x) overflows" in str(found["overflow", "value"])
    assert max(found["cancellation", "value"].inputs) < -3
    assert not faults(lambda x: m.log(1 + m.exp(x)), domain=(-2, 80))


@pytest.mark.parametrize(
    ("formula", "kind", "quantity", "low", "high"),
    [
        (lambda x: x - m.tanh(x), "cancellation", "value", -0.5, 0.5),
        (lambda x: x * (1 + m.erf(x)), "cancellation", "value", -11, -1.5),
        (lambda x: (x + m.sqrt(x * x + 4)) / 2, "cancellation", "value", -2e19, -5),
        (lambda x: x / m.sqrt(1 + x * x), "overflow", "value", -np.inf, np.inf),
        (lambda x: m.exp(x) / (1 + m.exp(x)), "nan", "value", 88, np.inf),
        (lambda x: m.sin(x) / x, "nan", "value", 0, 0),
        (lambda x: m.log(x), "nan", "value", -np.inf, 0),
        (lambda x: (x > 0) * m.sqrt(x), "nan", "value", -np.inf, 0),
        (lambda x: m.sqrt(x * x), "nan", "d/dx", -np.inf, np.inf),
        (lambda x: m.exp(m.exp(m.exp(x))) * m.exp(-m.exp(m.exp(x))), "nan", "value", 1, np.inf),
    ],
)
def test_a_fault_is_named_with_its_inputs(formula, kind, quantity, low, high):
    inputs = faults(formula, samples=64)[kind, quantity].inputs
    assert low <= min(inputs) <= max(inputs) <= high


def test_cancellation_is_seen_in_float64_too():
    (fault,) = nonlin.check(lambda x: m.exp(x) - 1 - x, dtypes="float64", order=0).faults
    assert fault.kind == "cancellation" and min(map(abs, fault.inputs)) < 1e-100


@pytest.mark.parametrize(
    ("formula", "quantity"),
    [
        (lambda x: m.with_derivative(m.sin(x), {x: -m.cos(x)}), "d/dx"),
        (lambda x, b=1.0: m.with_derivative(m.sin(b * x), {x: m.cos(b * x)}), "d/dx"),
        (lambda x, b=1.0: m.with_derivative(b * m.tanh(x), {b: x}), "d/db"),
        (lambda x: m.with_derivative(m.sin(x), {x: m.with_derivative(m.cos(x), {x: m.sin(x)})}), "d²/dx²"),
        (lambda x: m.from_output(m.tanh(x), {x: 1 - m.tanh(x)}), "d/dx from the output"),
    ],
)
def test_a_wrong_declared_slope(formula, quantity):
    assert [key for key in faults(formula, order=2, domain=(-9, 9)) if key[0] == "gradient"] == [("gradient", quantity)]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: m.softplus(m.surrogate(m.round(x), x)),
        lambda x: m.tanh(x) * m.stop_gradient(m.sigmoid(x)),
        lambda x: m.where(x > 0.1, x, 0),
        lambda x: m.sin(1.3 * x),
        lambda x: m.exp(-x * x),
        lambda x: m.sigmoid(x) - 0.75,
        lambda x: 1,
    ],
)
def test_surrogates_jumps_zeros_and_ill_conditioning_are_no_faults(formula):
    assert not faults(formula, domain=(-1e30, 1e30))


def test_every_data_input_is_varied():
    f = nonlin.activation(inputs=2)(lambda gate, up: m.tanh(gate) * (m.exp(up) - 1))
    assert faults(f)["cancellation", "value"].detail.startswith("up in")


def test_parameters_and_options_are_passed_on():
    report = nonlin.check(nonlin.gelu, dtypes=["bfloat16"], order=0, approximate="tanh")
    assert report.ok and report.parameters == {"approximate": "tanh"}
    with pytest.raises(ValueError, match="alpha must be positive"):
        nonlin.check(nonlin.scaled_softplus, alpha=-1)
    with pytest.raises(TypeError, match="got gamma="):
        nonlin.check(nonlin.swish, gamma=1)
    with pytest.raises(ValueError, match="must hold a float16 number"):
        nonlin.check(nonlin.relu, domain=(1e6, 1e7))
    with pytest.raises(ValueError, match="dtypes must be"):
        nonlin.check(nonlin.relu, dtypes="int8")
