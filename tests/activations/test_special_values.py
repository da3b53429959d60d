"""The kinds of fault that other libraries have had, ruled out for every function and for unusual parameters."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import references
from support.cases import BFLOAT16, CASES, DTYPES, GATED, Case
from support.portable import eagerly
from support.processes import ROOT
from support.ulp import evenly_in_ulp, same_bits, ulp_errors

import nonlin
from nonlin._frontends.numpy_library import NUMPY

KNOWN = json.loads((ROOT / "tests/data/known_answers.json").read_text())["cases"]

_ANY = (-2.0, 0.0, 2.0**-100, 3.0, 2.0**100)
_NONZERO, _POSITIVE = [each for each in _ANY if each], [each for each in _ANY if each > 0]
UNUSUAL = [
    *(Case("leaky_relu", {"negative_slope": each}) for each in _ANY),
    *(Case("elu", {"alpha": each}) for each in _ANY),
    *(Case("celu", {"alpha": each}) for each in _NONZERO),
    *(Case("swish", {"beta": each}) for each in _ANY),
    *(Case("softplus", {"beta": each}) for each in _NONZERO),
    *(Case("softplus", {"beta": 2.0, "threshold": each}) for each in (-1.0, 0.0, 1.0, 20.0)),
    *(Case("scaled_softplus", {"alpha": each}) for each in _POSITIVE),
    *(Case("scaled_softplus", {"alpha": 0.25, "clip": each}) for each in (-2.0, 0.0, 0.5, 2.0**100)),
    *(Case("soft_relu", {"threshold": each}) for each in (0.0, 2.0, 2.0**100)),
    *(Case("squareplus", {"b": each}) for each in (0.0, *_POSITIVE)),
    *(Case("snake", {"alpha": each}) for each in _ANY),
    *(Case("snake", {"alpha": each, "beta": 4.0}) for each in (-2.0, 0.0, 0.7)),
    *(Case("star_relu", {"scale": each, "bias": 1.0}) for each in _ANY),
    *(Case("xielu", {"alpha_p": each, "alpha_n": each}) for each in (*_ANY, 0.5)),
    Case("xielu", {"alpha_p": 0.0, "alpha_n": 1.0, "beta": 0.0}),
    *(Case("hardtanh", {"min_val": -each, "max_val": each}) for each in (0.0, 2.0**100)),
    *(Case("hardshrink", {"lambd": each}) for each in (-1.0, 0.0, 2.0**100)),
    *(Case("softshrink", {"lambd": each}) for each in (0.0, 2.0**100)),
    Case("threshold", {"threshold": -1.0, "value": 3.0}),
]
PIECEWISE_LINEAR = {"relu", "relu6", "leaky_relu", "prelu", "rrelu", "hardtanh", "hardsigmoid", "hardshrink",
                    "softshrink", "threshold", "reglu"}  # fmt: skip


@pytest.mark.parametrize("row", KNOWN, ids=lambda row: f"{row['function']}: {row['fault']}")
def test_known_answer(row):
    case, dtype = Case(row["function"], row["params"]), BFLOAT16 if row["dtype"] == "bfloat16" else row["dtype"]
    got, true = case.evaluate(np.array([float(row["x"])], dtype), row["order"]), float(row["true"])
    if np.isfinite(true) and true:
        assert ulp_errors(got, [true])[0] <= (case.bound(row["order"]) if got.itemsize > 2 else 0.51)
    else:
        np.testing.assert_equal(got[0], true)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_nan_in_nan_out(case, dtype):
    x = np.array([np.nan, -np.nan] * 40, dtype)
    x.view(f"u{dtype.itemsize}")[:2] |= (1 << ml_dtypes.finfo(dtype).nmant) - 1  # a full payload must not carry over
    assert np.isnan(case.evaluate(x).astype(np.float64)).all()
    slopes = case.evaluate(x, 1).astype(np.float64)
    if case.name in PIECEWISE_LINEAR:
        assert np.isin(slopes, case.evaluate(np.array([-9, 0.25, 0.75, 9], dtype), 1).astype(np.float64)).all()
    else:
        assert np.isnan(slopes).all()


def limit(case, sign, order, dtype):
    """The true value very far out, as 0 or an infinity if that is where it is heading."""
    far = references.mp.mpf(10) ** 2000 * sign
    return float(references.exact(case.name, far, order + 1, **case.rounded_parameters(dtype))[order])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES + UNUSUAL, ids=str)
def test_infinities_give_the_limits(case, dtype):
    x = np.array([-np.inf, np.inf] * 40, dtype)
    oscillates = case.name == "snake" and case.parameters["alpha"]
    for order in range(1 if oscillates else 3):
        with np.errstate(over="ignore"):
            expected = np.array([limit(case, sign, order, dtype) for sign in (-1, 1)] * 40).astype(dtype)
        np.testing.assert_allclose(case.evaluate(x, order), expected, rtol=4 * np.finfo(dtype).eps, err_msg=f"{order=}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", UNUSUAL, ids=str)
def test_unusual_parameters(case, dtype):
    """The parameters are powers of two or small, so the rounding of an inner argument adds little."""
    x = np.concatenate([evenly_in_ulp(dtype, 80), evenly_in_ulp(dtype, 60, 2.0**-4, 8.0), [0]]).astype(dtype)
    for each in case.parameters.values():
        if each and not 1e-3 < abs(each) < 1e3:
            x = np.concatenate([x, *(np.linspace(-120, 120, 32, dtype=dtype) * dtype(k) for k in (each, 1 / each))])
    x = x[np.abs(x) <= case.reach()]
    for order, true in enumerate(case.exact(x, 2, dtype)):
        got, zeros = case.evaluate(x, order), case.near_a_zero(x, order)
        inner = np.minimum(np.abs(x), 250) if 3.0 in case.parameters.values() else 0
        excess = ulp_errors(got, true, zeros) - 3 * inner
        assert excess.max() <= 16, f"order {order} at x = {float(x[excess.argmax()])!r}"


@pytest.mark.parametrize("case", CASES + UNUSUAL, ids=str)
def test_no_finite_input_gives_nan(case):
    x = evenly_in_ulp(np.float32, 2000)
    huge = any(isinstance(each, float) and each and not 1e-3 < abs(each) < 1e3 for each in case.parameters.values())
    for order in range(2 if huge else 4):
        assert not np.isnan(got := case.evaluate(x, order)).any(), f"order {order} at x = {x[np.isnan(got)][:3]}"
    for name, value in case.parameters.items():
        if isinstance(value, float):
            got = case.function.derivative(x, wrt=name, **case.parameters)
            assert not np.isnan(got).any(), f"along {name} at x = {x[np.isnan(got)][:3]}"


FLAT = [
    (Case("relu"), -1), (Case("relu6"), 7), (Case("hardtanh"), 2), (Case("hardsigmoid"), -4), (Case("hardswish"), -4),
    (Case("hardshrink"), 0.25), (Case("softshrink"), 0.25), (Case("squared_relu"), -1), (Case("soft_relu"), 50),
    (Case("threshold", {"threshold": 1.0, "value": 2.0}), 0), (Case("star_relu", {"scale": 2.0, "bias": 1.0}), -1),
    (Case("star_relu", {"scale": 0.0, "bias": 1.0}), 1), (Case("scaled_softplus", {"alpha": 1.0, "clip": 2.0}), 5),
    (Case("leaky_relu", {"negative_slope": 0.0}), -1), (Case("elu", {"alpha": 0.0}), -1), (Case("reglu"), -1),
    (Case("squareplus", {"b": 0.0}), -1),
]  # fmt: skip


@pytest.mark.parametrize(("case", "x"), FLAT, ids=str)
def test_a_flat_piece_has_gradient_0_whatever_g_holds(case, x):
    g = np.array([np.nan, np.inf, -np.inf, 1])
    inputs = [np.full(4, float(x))] + [g] * (case.name in GATED)
    got = case.function.grad(g, *inputs, wrt="gate" if case.name in GATED else "x", **case.parameters)
    assert (got == 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_relu_of_negative_zero_is_positive(dtype):
    for f in (nonlin.relu, nonlin.relu6):
        assert same_bits(f(np.full(70, -0.0, dtype)), np.zeros(70, dtype))


# Each with the side on which it is negative and vanishes.
VANISHING = [
    *((Case(name), -1) for name in ("silu", "swish", "gelu", "quick_gelu", "mish", "hardswish", "swiglu", "geglu")),
    (Case("gelu", {"approximate": "tanh"}), -1), (Case("geglu", {"approximate": "tanh"}), -1),
    (Case("logsigmoid"), 1), (Case("softplus", {"beta": -2.0}), 1), (Case("softplus", {"beta": -(2.0**100)}), 1),
    (Case("leaky_relu", {"negative_slope": 0.0}), -1), (Case("elu", {"alpha": 0.0}), -1),
]  # fmt: skip


def far_out(side, dtype):
    """From where every such tail has underflowed, through each stage of the far path."""
    first = 800 if dtype == np.float64 else 115
    x = [*np.geomspace(first, 8 * first, 60), *np.geomspace(8 * first, float(ml_dtypes.finfo(dtype).max) / 2, 20)]
    return (side * np.array(x)).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("case", "side"), VANISHING, ids=str)
def test_a_negative_tail_ends_in_negative_zero(case, side, dtype):
    x = far_out(side, dtype)
    for got in (case.evaluate(x), case.evaluate(x, precision="high"), *eagerly(case, NUMPY, np.asarray, 1)(x)):
        assert same_bits(got, np.full(len(x), -0.0, dtype))


@pytest.mark.parametrize(("case", "side"), VANISHING, ids=str)
def test_a_negative_tail_ends_in_negative_zero_on_a_gpu(case, side, gpu):
    x = far_out(side, np.float32)
    inputs = [x, np.ones_like(x)][: 1 + (case.name in GATED)]
    assert same_bits(gpu.get(case.function(*map(gpu.put, inputs), **case.parameters)), np.full_like(x, -0.0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_positive_tail_ends_in_positive_zero(dtype):
    for case, side in ((Case("softplus"), -1), (Case("sigmoid"), -1), (Case("swish", {"beta": -2.0}), 1)):
        x = far_out(side, dtype)
        for got in (case.evaluate(x), *eagerly(case, NUMPY, np.asarray, 1)(x)):
            assert same_bits(got, np.zeros_like(x))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_fast_path_has_the_bits_of_the_general_one(case):
    """A tile with no rare value takes a shorter program. One value in each tile forces the full one."""
    for dtype in (BFLOAT16, np.float32, np.float64):
        x = np.concatenate([evenly_in_ulp(np.float32, 512, 0.0, 4.0), np.linspace(-130, 130, 2048)]).astype(dtype)
        interleaved = np.stack([x, np.full_like(x, -3e38)], axis=1).ravel()
        for order in (0, 1):
            assert same_bits(case.evaluate(x, order), case.evaluate(interleaved, order)[::2].copy())
