"""Formulas and derivatives near the limits on their size."""

import numpy as np
import pytest
import torch
from support.internals import op_of

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin._backends.cpu import jit, kernel, parts
from nonlin._ir import derivative
from nonlin._kernels import program
from nonlin._kernels.dtypes import FLOAT32

X = np.float32([*np.linspace(-4, 4, 67), -200, 200, np.inf, -np.inf, 0])


def nested(f, depth):
    @nonlin.activation
    def deep(x):
        for _ in range(depth):
            x = f(x)
        return x

    return deep


def tanh_chain(x, depth):
    """The value and the slope."""
    slope = np.ones_like(x)
    for _ in range(depth):
        x = np.tanh(x)
        slope *= 1 - x * x
    return x, slope


def kernel_of(f):
    op = op_of(f)
    ports = [kernel.Port(FLOAT32)]
    return kernel.kernel_text(program.program_for(op, FLOAT32, (FLOAT32,)), ports, ports, jit.host())


def test_a_long_kernel_has_short_functions_and_an_ordinary_one_is_whole():
    text = kernel_of(nested(m.tanh, 150))
    assert text.count("\n") > 6000 and max(each.count("\n") for each in text.split("define ")) < 2000
    assert kernel_of(nested(m.tanh, 40)).count("define ") == 1


@pytest.mark.parametrize("long", [10, 10_000], ids=["one form", "both forms"])
def test_how_a_long_kernel_is_cut_changes_no_bit(monkeypatch, long):
    def results():
        f, x = nested(lambda x: nonlin.leaky_relu(nonlin.gelu(x) + m.sigmoid(x) - 1), 2), X.astype(np.float16)
        return [each.tobytes() for each in (f(X), f.grad(X, X), f(x), f.grad(x, x))]

    whole = results()
    monkeypatch.setattr(kernel, "PART", 7)
    monkeypatch.setattr(parts, "PART", 7)
    monkeypatch.setattr(kernel, "LONG", long)
    monkeypatch.setattr(program, "LONG", long)
    assert results() == whole


@pytest.mark.long
def test_the_largest_formula_and_its_gradient():
    x, f = np.linspace(-2, 2, 41), nested(m.tanh, 990)
    value, slope = tanh_chain(x, 990)
    np.testing.assert_allclose(f(x), value, rtol=1e-12)
    np.testing.assert_allclose(f.grad(np.ones_like(x), x), slope, rtol=1e-10)


def test_high_orders_that_stay_small():
    x = np.linspace(-2, 2, 9)
    np.testing.assert_allclose(nested(m.sin, 1).derivative(x, order=999), -np.cos(x), rtol=1e-15)
    np.testing.assert_allclose(nonlin.elu.derivative(x, order=1000), np.exp(x) * (x <= 0), rtol=1e-15)


def test_a_derivative_past_the_limits_is_refused():
    with pytest.raises(ValueError, match="at most 30,000 operations"):
        nonlin.silu.derivative(X, order=40)
    for order in (1001, 10**9, 10**30):
        with pytest.raises(ValueError, match="order is at most 1,000"):
            nonlin.relu.derivative(X, order=order)


def by_autograd(f, order):
    y = f(x := torch.ones(3, requires_grad=True))
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)


def by_jax(f, order):
    import jax

    for _ in range(order):
        f = jax.grad(f)
    jax.eval_shape(f, 1.0)


def by_graph(f, order):
    y = f(x := graph.variable("x", X))
    for _ in range(order):
        (y,) = graph.gradients(y, [x])


@pytest.mark.parametrize("differentiate", [by_autograd, by_jax, by_graph])
def test_the_limit_holds_for_autodiff(monkeypatch, differentiate):
    monkeypatch.setattr(derivative, "MAX_DERIVATIVE", 12)
    f = nested(m.tanh, 2)
    differentiate(f, 1)
    with pytest.raises(ValueError, match="at most 12 operations"):
        differentiate(f, 2)
