"""TensorFlow's, Hetu's and Paddle's operators, on arrays and on graph nodes."""

import json
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import nonlin
from nonlin import graph
from nonlin.compat import hetu, paddle, tensorflow

RECORDED = json.loads(Path(__file__).with_name("tensorflow.json").read_text())
X, G = np.array([-3, -0.5, 0, 1.9, 5]), np.array([1.0, 2, 4, -1, 3])


def on_arrays(function, *arrays, **options):
    return function(*arrays, **options)


def on_nodes(function, *arrays, **options):
    nodes = [graph.placeholder(f"input{k}") for k in range(len(arrays))]
    return graph.Executor(function(*nodes, **options)).run(dict(zip(nodes, arrays, strict=True)))


def on_tensors(function, *arrays, **options):
    return function(*map(import_module("torch").from_numpy, arrays), **options).numpy()


@pytest.fixture(params=[on_arrays, on_nodes, on_tensors])
def call(request):
    return request.param


def differentiated(function, x, g, **options):
    return on_nodes(lambda x, g: graph.gradients(function(x, **options), [x], g)[0], x, g)


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: f"{case['op']}{case['attrs'] or ''}")
def test_tensorflows_own_outputs(case, call):
    name = re.sub(r"(?<=.)([A-Z])", r"_\1", case["op"]).lower()
    forward, backward, attrs = getattr(tensorflow, name), getattr(tensorflow, f"{name}_grad"), case["attrs"]
    x, g, y = (np.array(each, np.float32) for each in (RECORDED["x"], RECORDED["g"], case["y"]))
    tolerance = {"rtol": RECORDED["rtol"], "atol": RECORDED["atol"]}
    np.testing.assert_allclose(call(forward, x, **attrs), y, **tolerance)
    kept = x if case["grad_takes"] == "features" else y
    np.testing.assert_allclose(call(backward, g, kept, **attrs), case["dx"], **tolerance)
    np.testing.assert_allclose(differentiated(forward, x, g, **attrs), case["dx"], **tolerance)


def test_tensorflows_alpha_is_a_float32():
    assert tensorflow.leaky_relu(np.array([-1.0]))[0] == -0.20000000298023224
    assert tensorflow.leaky_relu_grad(gradients=[1.0], features=[0.0])[0] == 0.20000000298023224


@pytest.mark.parametrize("name", [name for name in tensorflow.__all__ if name.endswith("_grad")])
@pytest.mark.parametrize("shapes", [((2, 3), (3,)), ((3,), (2, 3))])
def test_tensorflows_gradient_ops_do_not_broadcast(name, shapes):
    with pytest.raises(ValueError, match="shape"):
        getattr(tensorflow, name)(*map(np.ones, shapes))


def test_scaled_softplus(call):
    alpha, clip = np.array([[0.5], [2.0]]), np.array(3.0)
    expected = np.minimum(alpha * np.logaddexp(0, X / alpha), clip)
    np.testing.assert_allclose(call(tensorflow.scaled_softplus, X, alpha, clip), expected, rtol=1e-14)


def test_a_node_takes_the_name_and_ctx_that_it_is_given():
    x = graph.placeholder("x")
    assert tensorflow.relu(x, name="hidden").name == paddle.soft_relu(x, name="hidden").name == "hidden"
    assert hetu.relu_op(x, ctx="cuda:1").ctx == hetu.leaky_relu_gradient_op(x, x, 0.1, "cuda:1").ctx == "cuda:1"
    np.testing.assert_array_equal(hetu.relu_op(X, ctx="cpu"), np.maximum(X, 0))


def test_hetus_relu_has_slope_one_half_at_zero(call):
    np.testing.assert_array_equal(call(hetu.relu_op, X), np.maximum(X, 0))
    for got in call(hetu.relu_gradient_op, X, G), differentiated(hetu.relu_op, X, G):
        np.testing.assert_array_equal(got, [0, 0, 2, -1, 3])


def test_hetus_leaky_relu_has_slope_one_at_zero(call):
    np.testing.assert_array_equal(call(hetu.leaky_relu_op, X, alpha=0.25), [-0.75, -0.125, 0, 1.9, 5])
    for got in (
        call(hetu.leaky_relu_gradient_op, X, G, alpha=0.25),
        differentiated(hetu.leaky_relu_op, X, G, alpha=0.25),
    ):
        np.testing.assert_array_equal(got, [0.25, 0.5, 4, -1, 3])


def test_paddles_mask_is_on_the_output(call):
    y = np.logaddexp(0, np.clip(X, -2, 2))
    np.testing.assert_allclose(call(paddle.soft_relu, X, threshold=2.0), y, rtol=1e-14)
    expected = G * np.where(y < 2, 1 - np.exp(-y), 0)
    assert expected[0] == pytest.approx(0.119, abs=1e-3) and expected[3] == 0
    for got in call(paddle.soft_relu_grad, X, y, G, threshold=2.0), differentiated(paddle.soft_relu, X, G, threshold=2):
        np.testing.assert_allclose(got, expected, rtol=1e-14)
    assert nonlin.soft_relu.grad(G, X, 2.0)[0] == 0


def test_paddles_gradient_computes_half_precision_in_float32():
    y, g = np.array([1e-3, 0.5, 40], np.float16), np.full(3, 3, np.float16)
    expected = (3 * -np.expm1(-y.astype(np.float64)) * [1, 1, 0]).astype(np.float16)
    np.testing.assert_array_equal(paddle.soft_relu_grad(None, y, g, 40.0), expected, strict=True)
