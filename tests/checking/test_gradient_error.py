"""The Jacobian check passes right gradients and catches wrong ones."""

from importlib import import_module

import numpy as np
import pytest

import nonlin
from nonlin import gradient_error, graph
from nonlin import math as m
from nonlin.compat import tensorflow

X = np.array([-0.9, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 0.7, 0.9], np.float32).reshape(5, 2)
ROW = np.array([0.5, 1.5], np.float32)


@nonlin.activation
def wrong_along_x(x, k):
    return m.with_derivative(k * m.sin(x), {x: m.cos(x)})


@nonlin.activation
def wrong_along_k(x, k):
    return m.with_derivative(k * m.sin(x), {k: x})


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def array(request):
    return import_module(request.param).asarray


def test_right_gradients_pass(array):
    assert gradient_error(tensorflow.leaky_relu, array(X)) < 1e-3
    assert gradient_error(nonlin.scaled_softplus, array(X), array(ROW), 0.7) < 1e-3
    assert gradient_error(lambda x, w: nonlin.gelu(x * w, "tanh") + w, array(X), array(ROW)) < 1e-3
    assert gradient_error(nonlin.glu, array(X), 1) < 1e-3


@pytest.mark.parametrize("f", [wrong_along_x, wrong_along_k])
def test_a_wrong_gradient_along_any_input_is_caught(f, array):
    gap = 0.5 * np.cos(0.1) if f is wrong_along_x else 0.9 - np.sin(0.9)
    assert gradient_error(f, array(X), array(ROW)) == pytest.approx(gap, abs=1e-3)


def test_a_number_is_an_input_too():
    assert gradient_error(wrong_along_k, X, 2.0) > 0.1


def test_graphs_take_values_in_order_or_a_feed_and_check_their_variables():
    x, k = graph.placeholder("x"), graph.placeholder("k")
    (dk,) = graph.gradients(nonlin.swish(x, k), [k])
    assert gradient_error(dk, X, ROW) == gradient_error(dk, {k: ROW, "x": X}) < 1e-6
    assert gradient_error(wrong_along_k(x, graph.variable("k", ROW)), X) > 0.1
    with pytest.raises(ValueError, match="a value for each of"):
        gradient_error(dk, X)


def test_a_registered_rule_that_drops_alpha_is_caught():
    f = nonlin.activation(name="forgetful_leaky_relu")(lambda x, alpha: nonlin.leaky_relu(x, alpha))
    graph.register_gradient(f.__name__, lambda node, g: tensorflow.leaky_relu_grad(g, node.inputs[0]), replace=True)
    assert gradient_error(lambda x: f(x, 0.2), X) < 1e-6
    assert gradient_error(lambda x: f(x, 0.5), X) == pytest.approx(0.3)


def test_nan_is_never_a_pass():
    assert gradient_error(m.sqrt, X) == np.inf


def test_bad_calls():
    with pytest.raises(TypeError, match="floating-point input"):
        gradient_error(nonlin.relu, np.arange(3))
    with pytest.raises(ValueError, match="step must be positive"):
        gradient_error(nonlin.relu, X, step=0)
    with pytest.raises(ValueError, match="is lost beside"):
        gradient_error(nonlin.relu, 1e30)
