"""precision="fast": its bound, and the promises that it shares with the default."""

import json

import numpy as np
import pytest
from support import portable
from support.cases import BFLOAT16, CASES, MAGNIFYING, Case
from support.processes import ROOT
from support.references import mp
from support.ulp import evenly_in_ulp, every_finite, fast_errors, same_bits

import nonlin
from nonlin import math as m
from nonlin._frontends.numpy_library import NUMPY

BOUND = 1e-5
SWEEP = json.loads((ROOT / "docs/data/sweep.json").read_text())["cases"]
RANGES = {"sigmoid": (0, 1), "glu": (0, 1), "tanh": (-1, 1), "elu": (-1, np.inf), "celu": (-1, np.inf)}
RANGES |= {"softplus": (0, np.inf), "scaled_softplus": (0, np.inf), "soft_relu": (0, 40), "logsigmoid": (-np.inf, 0)}
X = np.concatenate([evenly_in_ulp(np.float32, 40), evenly_in_ulp(np.float32, 150, 2.0**-4, 2.0**9)])


@pytest.mark.parametrize("case", CASES + MAGNIFYING, ids=str)
def test_value_and_slope(case):
    x = X[np.abs(X) <= case.reach()]
    exact = case.exact(x, 2, np.float32)
    for order in (0, 1):
        assert fast_errors(case.evaluate(x, order, precision="fast"), exact[order]).max() <= BOUND
    for got, true in zip(portable.eagerly(case, NUMPY, np.asarray, 2, precision="fast")(x), exact, strict=True):
        assert fast_errors(got, true)[np.abs(x) < (30 if case.name == "snake" else np.inf)].max() <= BOUND


@pytest.mark.parametrize("case", CASES, ids=str)
def test_special_values_are_the_defaults(case):
    x = portable.special_inputs(np.float32)
    portably = portable.eagerly(case, NUMPY, np.asarray, 2, precision="fast")(x)
    for order in range(1 if case.name == "snake" else 2):
        got, expected = case.evaluate(x, order, precision="fast"), case.evaluate(x, order)
        limits = ~np.isfinite(x) & (np.round(expected) == expected)
        np.testing.assert_array_equal(got[limits], expected[limits])
        for each in (got, portably[order]):
            np.testing.assert_allclose(each, expected, rtol=BOUND, atol=BOUND)


@pytest.mark.parametrize("case", [case for case in CASES if "fast" in SWEEP[str(case)]], ids=str)
def test_what_the_sweep_found(case):
    """It shows too whether the published figures are those of today's kernels."""
    found = SWEEP[str(case)]["fast"]
    for order, worst in enumerate(found["nonlin"]):
        x = np.array([float.fromhex(worst["x"])], np.float32)
        (error,) = fast_errors(case.evaluate(x, order, precision="fast"), case.exact(x, 2, np.float32)[order])
        assert error <= BOUND and error == pytest.approx(worst["error"], abs=1e-9)
    low, high = RANGES.get(case.name, (-np.inf, np.inf))
    assert low <= found["least"] <= found["greatest"] <= high


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ["elu", "gelu", "mish", "silu", "softplus", "tanh"])
def test_a_16_bit_result_is_the_float32_one_rounded(name, dtype):
    case, x = Case(name), every_finite(dtype)
    for order in (0, 1):
        wide = case.evaluate(x.astype(np.float32), order, precision="fast")
        assert same_bits(case.evaluate(x, order, precision="fast"), wide.astype(dtype))


def test_it_is_another_lowering_for_float32_alone():
    assert not same_bits(nonlin.gelu(X, precision="fast"), nonlin.gelu(X))
    assert same_bits(nonlin.gelu(X.astype(np.float64), precision="fast"), nonlin.gelu(X.astype(np.float64)))


@pytest.mark.parametrize("name", ["gelu", "mish", "sigmoid", "silu", "tanh"])
def test_a_result_does_not_depend_on_its_neighbours(name):
    """A rare value sends its whole tile through the general form."""
    x = np.linspace(-30, 30, 4096, dtype=np.float32)
    mixed = np.stack([x, np.resize(np.array([np.inf, -200, np.nan, 1e30], np.float32), len(x))], 1).ravel()
    for order in (0, 1):
        alone, together = (Case(name).evaluate(each, order, precision="fast") for each in (x, mixed))
        assert same_bits(together[::2].copy(), alone)


FORMULAS = {
    "tanhexp": (lambda x: x * m.tanh(m.exp(x)), lambda x: x * mp.tanh(mp.exp(x))),
    "serf": (lambda x: x * m.erf(m.softplus(x)), lambda x: x * mp.erf(mp.log1p(mp.exp(x)))),
    "one plus tanh": (lambda x: x * (1 + m.tanh(x)), lambda x: x * (1 + mp.tanh(x))),
    "one plus erf": (lambda x: x * (1 + m.erf(x)), lambda x: x * mp.erfc(-x)),
    "log of a sigmoid": (lambda x: m.log(m.sigmoid(-x)), lambda x: -mp.log1p(mp.exp(x))),
    "shifted cdf": (lambda x: m.normal_cdf(x - 1, times=x), lambda x: x * mp.ncdf(x - 1)),
    "slow sigmoid": (lambda x: m.sigmoid(x / 16, times=x), lambda x: x / (1 + mp.exp(-x / 16))),
    "written narrowly": (lambda x: m.when_narrow(m.tanh(x), x), mp.tanh),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_of_ones_own(name):
    (formula, exact), x = FORMULAS[name], np.linspace(-60, 60, 241, dtype=np.float32) ** 3 / np.float32(3600)
    f = nonlin.activation(lambda x: formula(x))
    for order in (0, 1):
        true = [mp.diff(exact, mp.mpf(float(each)), order) for each in x]
        assert fast_errors(f.derivative(x, order=order, precision="fast"), true).max() <= BOUND


@pytest.mark.parametrize("rate", [1 / 16, 1, 16])
def test_a_sigmoid_keeps_its_tails_at_any_rate(rate):
    u = np.linspace(-85, 85, 2001)
    x, true = (u / rate).astype(np.float32), 1 / (1 + np.exp(-u.astype(np.float32).astype(np.float64)))
    for f, expected in ((lambda x: m.sigmoid(rate * x), true), (lambda x: m.sigmoid(-(rate * x)), true[::-1])):
        np.testing.assert_allclose(nonlin.activation(f)(x, precision="fast"), expected, rtol=BOUND)
        slope = nonlin.activation(f).derivative(x, precision="fast")
        np.testing.assert_allclose(np.abs(slope), rate * true * true[::-1], rtol=BOUND)


def test_reductions():
    x, g = np.random.default_rng(0).normal(0, 3, (2, 40, 300)).astype(np.float32)
    block = nonlin.activation(lambda x: nonlin.softmax(nonlin.gelu(nonlin.layer_norm(x, 300))))
    for f, args in ((block, [x]), (block.grad, [g, x])):
        got, true = f(*args, precision="fast"), f(*(each.astype(np.float64) for each in args))
        assert np.abs(got - f(*args)).max() > 0
        assert np.abs(got - true).max() <= 2 * BOUND * np.abs(true).max()
