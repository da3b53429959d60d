"""Gradients of parameters, gradients from the output, and third derivatives, against mpmath."""

import numpy as np
import pytest
from support import references
from support.cases import CASES, DTYPES, Case
from support.references import mp
from support.ulp import evenly_in_ulp, same_bits, ulp_errors

import nonlin

POINTS = np.array([-30, -7.3, -2.2, -0.8, -0.3, -1e-3, 1e-5, 0.2, 0.9, 2.6, 5.5, 11, 30])
LEARNED = [
    Case("leaky_relu", {"negative_slope": 0.2}),
    Case("prelu", {"weight": 0.0}),
    Case("rrelu", {"lower": 0.1, "upper": 0.4}),
    Case("elu", {"alpha": 1.3}),
    Case("celu", {"alpha": 0.7}),
    Case("celu", {"alpha": -3.0}),
    Case("softplus", {"beta": 1.5}),
    Case("scaled_softplus", {"alpha": 0.7, "clip": 6.0}),
    Case("soft_relu", {"threshold": 3.0}),
    Case("squareplus", {"b": 1.5}),
    Case("swish", {"beta": 0.6}),
    Case("swish", {"beta": 0.0}),
    Case("snake", {"alpha": 0.7}),
    Case("snake", {"alpha": 1e-6}),
    Case("snake", {"alpha": 0.7, "beta": 1.9}),
    Case("star_relu", {"scale": 0.9, "bias": -0.4}),
    Case("xielu", {"alpha_p": 0.7, "alpha_n": 0.9, "beta": 0.5}),
    Case("xielu", {"alpha_p": 0.0, "alpha_n": 0.5, "beta": 0.5}),
    Case("hardtanh", {"min_val": -1.5, "max_val": 2.0}),
    Case("softshrink", {"lambd": 0.5}),
    Case("threshold", {"threshold": 0.5, "value": -1.0}),
]


def difference(f, at):
    step = mp.mpf(2) ** -40
    return float((f(at + step) - f(at - step)) / (2 * step))


@pytest.mark.parametrize("case", LEARNED, ids=str)
def test_derivatives_along_parameters(case):
    for name, value in case.parameters.items():

        def along(x, name=name, value=value):
            return difference(lambda p: references.exact(case.name, x, 1, **case.parameters | {name: p})[0], value)

        expected = np.array([*map(along, POINTS)])
        got = case.function.derivative(POINTS, wrt=name, **case.parameters)
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-21, err_msg=name)
        total = case.function.grad(POINTS, POINTS, wrt=name, **case.parameters)
        assert total.shape == ()
        np.testing.assert_allclose(total, POINTS @ expected, rtol=1e-11, atol=1e-20)


def test_snake_at_alpha_0_has_the_limit():
    assert same_bits(nonlin.snake(POINTS, 0.0), POINTS)
    assert same_bits(nonlin.snake.derivative(POINTS, 0.0, wrt="alpha"), POINTS**2)


def test_alphas_gradient_keeps_its_tail():
    x = np.array([-80, -20, 20, 80], np.float32)
    true = [references.exact("softplus", -abs(z), 1)[0] + abs(z) / (1 + mp.exp(abs(z))) for z in map(float, x)]
    assert ulp_errors(nonlin.scaled_softplus.derivative(x, 1.0, wrt="alpha"), true).max() <= 6


@pytest.mark.parametrize("case", CASES, ids=str)
def test_third_derivative(case):
    expected = [difference(lambda t: references.exact(case.name, t, 3, **case.parameters)[2], x) for x in POINTS]
    np.testing.assert_allclose(case.evaluate(POINTS, 3), expected, rtol=1e-11, atol=1e-22)


_SELU_SCALE, _SELU_FLOOR = next(references.selu(mp.mpf(1))), -next(references.selu(mp.mpf(-1000)))
# The slope as an exact function of y, and the range of y.
FROM_OUTPUT = [
    (Case("relu"), lambda y: int(y > 0), (0, 9)),
    (Case("relu6"), lambda y: int(0 < y < 6), (0, 6)),
    (Case("leaky_relu", {"negative_slope": 0.25}), lambda y: 1 if y > 0 else 0.25, (-9, 9)),
    (Case("elu", {"alpha": 1.5}), lambda y: 1 if y > 0 else y + 1.5, (-1.5, 9)),
    (Case("selu"), lambda y: _SELU_SCALE if y > 0 else y + _SELU_FLOOR, (-1.75809932, 9)),
    (Case("celu", {"alpha": 3.0}), lambda y: 1 if y > 0 else y / 3 + 1, (-3, 9)),
    (Case("softplus"), lambda y: -mp.expm1(-y), (0, 200)),
    (Case("scaled_softplus", {"alpha": 0.5}), lambda y: -mp.expm1(-2 * y), (0, 200)),
    (Case("scaled_softplus", {"alpha": 0.5, "clip": 6.0}), lambda y: -mp.expm1(-2 * y) * (y < 6), (0, 6)),
    (Case("soft_relu"), lambda y: -mp.expm1(-y) * (y < 40), (1e-17, 40)),
    (Case("logsigmoid"), lambda y: -mp.expm1(y), (-200, 0)),
    (Case("sigmoid"), lambda y: y * (1 - y), (0, 1)),
    (Case("tanh"), lambda y: 1 - y * y, (-1, 1)),
    (Case("softsign"), lambda y: (1 - abs(y)) ** 2, (-1, 1)),
    (Case("squared_relu"), lambda y: 2 * mp.sqrt(y), (0, 200)),
    (Case("squareplus"), lambda y: y * y / (y * y + 1), (0, 200)),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("case", "slope", "bounds"), FROM_OUTPUT, ids=[str(case) for case, *_ in FROM_OUTPUT])
def test_gradient_from_the_output(case, slope, bounds, dtype):
    y = np.concatenate([np.linspace(*bounds, 101), evenly_in_ulp(np.float32, 100, 1e-30, 200)]).astype(dtype)
    y = y[(y.astype(np.float64) >= bounds[0]) & (y.astype(np.float64) <= bounds[1])]
    got = case.function.grad_from_output(np.ones_like(y), y, **case.parameters)
    assert ulp_errors(got, [slope(mp.mpf(float(each))) for each in y]).max() <= (6 if dtype.itemsize > 2 else 0.51)


@pytest.mark.parametrize("case", [case for case in CASES + LEARNED if case.name != "glu"], ids=str)
def test_the_output_gives_the_gradient_that_the_input_does_or_is_refused(case):
    f, x = case.function, POINTS[1:-1]
    if case.name.endswith("glu"):
        x = x[:-1]
    y = f(x, **case.parameters)
    linear = {"prelu", "rrelu", "hardtanh", "hardsigmoid", "hardshrink", "softshrink", "threshold"}
    if case.name in {each.name for each, *_ in FROM_OUTPUT} | linear:
        np.testing.assert_allclose(
            f.grad_from_output(x, y, **case.parameters), f.grad(x, x, **case.parameters), rtol=1e-6
        )
    else:
        with pytest.raises(ValueError, match="output does not determine"):
            f.grad_from_output(y, y, **case.parameters)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_three_gradients_of_scaled_softplus_from_its_output(dtype):
    """No 16-bit type holds this clip, so a clipped output is not equal to it."""
    x, names = np.array([-4, -1, 0, 0.5, 2, 9, 50], dtype), ("x", "alpha", "clip")
    alpha, clip, g = np.full(7, 0.5, np.float32), np.full(7, 3.3, np.float32), np.ones_like(x)
    y = nonlin.scaled_softplus(x, alpha, clip)
    found = nonlin.scaled_softplus.grad_from_output(g, y, alpha, clip, wrt=names)
    for got, expected in zip(found, nonlin.scaled_softplus.grad(g, x, alpha, clip, wrt=names), strict=True):
        rtol = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-6, "float64": 1e-14}[dtype.name]
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=max(rtol, 2e-7))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_soft_relus_flat_pieces_are_found_from_its_output(dtype):
    x = np.array([-3, -2, -1.9, 0, 1.9, 2, 3], dtype)
    got = nonlin.soft_relu.grad_from_output(np.ones_like(x), nonlin.soft_relu(x, 2.0), 2.0)
    assert (got != 0).tolist() == [False, False, True, True, True, False, False]
