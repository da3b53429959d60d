import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reductions import (
    PAIRS,
    SOME_QUICKLY,
    SPECIAL_ROWS,
    amax,
    arguments,
    assert_gradients,
    block,
    expected,
    far_from_zero,
)
from support.x64 import enable_x64

import nonlin
from nonlin import math as m


def slope(f):
    return jax.jit(jax.grad(lambda *args: f(*args).sum()))


@pytest.mark.parametrize("pair", SOME_QUICKLY, ids=str)
def test_values_and_gradients(pair):
    args = arguments()
    g = np.sin(np.float32(wanted := expected(pair, *args)) * 9)

    @jax.jit
    def both(*args):
        y, pull = jax.vjp(pair.ours, *args)
        return y, pull(g)

    y, gradients = both(*args)
    assert (y.shape, y.dtype) == (wanted.shape, np.float32)
    assert_allclose(y, wanted, rtol=2e-6, atol=2e-6)
    assert_gradients(pair, g, args, gradients)


@pytest.mark.long
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_higher_orders_in_both_modes_under_vmap(pair):
    def third(f):
        def first(*args):
            return jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))(*args)

        def second(*args):
            return sum(jnp.sin(each).sum() for each in jax.jvp(first, args, tuple(map(jnp.cos, args)))[1])

        return jax.jit(jax.vmap(jax.grad(second, (0, 1, 2)), (0, None, 0)))

    with enable_x64():
        x, w, v = arguments(2, 2, np.float64)
        args = np.stack([x, x + x * x]), w, np.stack([v, -v])
        wanted = third(lambda *args: pair.textbook(jnp, *args))(*args)
        for got, each in zip(third(pair.ours)(*args), wanted, strict=True):
            assert_allclose(got, each, rtol=1e-8, atol=1e-9 * (1 + np.abs(each).max()))


def test_the_hessian_of_logsumexp():
    x = np.float32([0.5, -1, 2])
    p = np.exp(x) / np.exp(x).sum()
    assert_allclose(jax.jit(jax.hessian(lambda x: nonlin.logsumexp(x, 0)))(x), np.diag(p) - np.outer(p, p), atol=2e-7)


def test_ties_share_and_declarations_hold():
    @nonlin.activation
    def declared(x):
        total = m.sum(x, -1)
        return m.amax(x, -1) + m.stop_gradient(m.sum(x * x, -1)) + m.with_derivative(m.floor(total), {total: 10})

    assert_array_equal(slope(declared)(jnp.float32([[1, 3, 3], [2, 0, 1]])), [[10, 10.5, 10.5], [11, 10, 10]])


def test_a_row_that_is_not_used_and_an_empty_batch_have_gradients_of_zero():
    padded = nonlin.activation(lambda x, valid: m.where(valid, nonlin.softmax(x) * nonlin.softmax(x), 0))
    x = jnp.float32([[0, 1, -np.inf], [-np.inf] * 3])
    got = slope(padded)(x, jnp.array([[True], [False]]))
    assert np.isfinite(got).all() and got[0, 1] > 0 and not got[1].any()
    empty = jnp.zeros((0, 3))
    assert_array_equal(slope(lambda w: nonlin.batch_norm(empty, None, None, w, w, True))(jnp.ones(3)), [0, 0, 0])


def test_statistics_hold_without_float64():
    x, wanted = far_from_zero()
    assert_allclose(nonlin.layer_norm(jnp.asarray(x), 1000), wanted, atol=1e-6)
    assert_array_equal(nonlin.rms_norm(jnp.full((2, 3000), 6e4, jnp.float16), 3000), 1)
    assert_array_equal(amax(jnp.asarray(SPECIAL_ROWS)), SPECIAL_ROWS.max(-1, keepdims=True))
    scaled = nonlin.activation(lambda x, scale: nonlin.softmax(x * scale))
    assert_array_equal(scaled(jnp.float32([[1.1e20, 0], [1.3e20, 0], [1.7e20, 0]]), 0.3), [[1, 0]] * 3)


@pytest.mark.long
def test_symbolic_sizes():
    x, w, _ = arguments()
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, h, 6"), np.float32)
    program = jax.export.export(slope(lambda x: block(x, w, w)))(like)
    assert_allclose(program.call(x), block.grad(np.ones_like(x), x, w, w, wrt="x"), atol=2e-6)


def test_what_needs_state_is_refused():
    x = jnp.ones((2, 3))
    with pytest.raises(TypeError, match="running_mean is updated in place, which JAX arrays cannot be"):
        nonlin.batch_norm(x, jnp.zeros(3), jnp.ones(3), training=True)
    with pytest.raises(TypeError, match="no global generator"):
        nonlin.dropout(x)
    assert_array_equal(nonlin.dropout(x, training=False), x)
