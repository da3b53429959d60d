import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from support.reductions import PAIRS, SPECIAL_ROWS, amax, arguments, assert_gradients, expected, far_from_zero

import nonlin


def of_unknown_sizes(f):
    def call(*args):
        return tf.function(f, input_signature=[tf.TensorSpec([None] * a.ndim, a.dtype) for a in args])(*args)

    return call


MODES = {
    "eager": lambda f: lambda *args: f(*map(tf.constant, args)),
    "graph": tf.function,
    "xla": lambda f: tf.function(f, jit_compile=True),
    "unknown": of_unknown_sizes,
}
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@in_each_mode
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_values_and_gradients(pair, mode):
    args = arguments()
    g = np.sin(np.float32(wanted := expected(pair, *args)) * 9)

    def both(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = pair.ours(*args)
        return y, tape.gradient(y, args, tf.constant(g))

    y, gradients = mode(both)(*args)
    assert (y.shape, y.dtype) == (wanted.shape, tf.float32)
    assert_allclose(y, wanted, rtol=2e-6, atol=2e-6)
    assert_gradients(pair, g, args, [None if each is None else each.numpy() for each in gradients])


@in_each_mode
def test_a_second_derivative(mode):
    def hessian_times(x, u):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = nonlin.logsumexp(x, 0)
            first = inner.gradient(y, x)
        return outer.gradient(first, x, u)

    x, u = np.float32([0.5, -1, 2]), np.float32([1, 2, -3])
    p = np.exp(x) / np.exp(x).sum()
    assert_allclose(mode(hessian_times)(x, u), p * u - p * (p @ u), atol=5e-7)


@in_each_mode
def test_statistics_and_special_values(mode):
    x, wanted = far_from_zero()
    assert_allclose(mode(lambda x: nonlin.layer_norm(x, 1000))(x), wanted, atol=1e-6)
    assert_array_equal(mode(lambda x: nonlin.rms_norm(x, 3000))(np.full((2, 3000), 6e4, np.float16)), 1)
    assert_array_equal(mode(lambda x: amax(x))(SPECIAL_ROWS), SPECIAL_ROWS.max(-1, keepdims=True))
    assert_array_equal(mode(lambda x: amax(x))(np.zeros((2, 0), np.float32)), [[-np.inf]] * 2)
    columns = np.random.default_rng(0).normal(3, 1, size=(200_000, 2)).astype(np.float32)
    wanted = (columns - np.float64(columns).mean(0)) / np.float64(columns).std(0)
    assert_allclose(mode(lambda x: nonlin.batch_norm(x, None, None, training=True, eps=0))(columns), wanted, atol=2e-6)


@in_each_mode
@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_running_statistics_are_assigned(variable, mode):
    x = arguments()[0]
    mean, variance = (
        variable(np.zeros(4, np.float32), trainable=False),
        variable(np.ones(4, np.float32), trainable=False),
    )

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = nonlin.batch_norm(x, mean, variance, training=True)
        return tape.gradient(y, x, x * x)

    gradient = mode(step)(x)
    assert_allclose(mean.numpy(), 0.1 * x.mean((0, 2, 3)), atol=1e-7)
    assert_allclose(variance.numpy(), 0.9 + 0.1 * x.var((0, 2, 3), ddof=1), rtol=1e-6)
    assert_allclose(gradient, nonlin.batch_norm.grad(x * x, x, None, None, training=True, wrt="x"), atol=1e-5)


@in_each_mode
def test_dropout_draws_afresh_and_its_gradient_has_the_same_mask(mode):
    outer = nonlin.activation(lambda a, b: nonlin.dropout(a * b, 0.25))

    def step(a, b):
        with tf.GradientTape() as tape:
            tape.watch(a)
            y = outer(a, b)
        return y, tape.gradient(y, a), nonlin.dropout(y, 0.5), nonlin.dropout(y, 0.5)

    ones = tf.ones((100, 1)), tf.ones(80)
    y, gradient, first, second = (each.numpy() for each in mode(lambda _: step(*ones))(np.float32(0)))
    assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    assert abs((y == 0).mean() - 0.25) < 0.04 and y.any(0).all() and y.any(1).all()
    assert_allclose(gradient, y.sum(1, keepdims=True), rtol=1e-5)
    assert (first != second).any()


def test_a_keras_model_trains_at_any_batch_size():
    class Block(keras.layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight(shape[1:], "ones")
            self.mean, self.variance = (self.add_weight(shape[1:], each, trainable=False) for each in ("zeros", "ones"))

        def call(self, x, training=False):
            x = nonlin.batch_norm(x, self.mean, self.variance, self.weight, training=training)
            return nonlin.dropout(nonlin.rms_norm(x, 4, self.weight), 0.1, training)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), block := Block(), keras.layers.Dense(1)])
    assert not block.mean.numpy().any()
    x = np.random.default_rng(0).normal(2, 1, size=(70, 4)).astype(np.float32)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, x[:, :1] - 2, epochs=15, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3 and (block.weight.numpy() != 1).all()
    mean = 0
    for batch in np.split(x, [32, 64]) * 15:
        mean = 0.9 * mean + 0.1 * batch.mean(0)
    assert_allclose(block.mean.numpy(), mean, rtol=1e-5)


def test_errors():
    x = tf.ones((2, 3))
    with pytest.raises(TypeError, match=r"running_mean is updated in place, so it must be a tf\.Variable"):
        nonlin.batch_norm(x, tf.zeros(3), tf.ones(3), training=True)
    with pytest.raises(TypeError, match="unknown rank"):
        tf.function(lambda x: nonlin.softmax(x), input_signature=[tf.TensorSpec(None)])(x)
    masked = nonlin.activation(lambda x, mask: nonlin.softmax(x + mask))
    with pytest.raises(tf.errors.InvalidArgumentError, match="an unknown size is not broadcast"):
        of_unknown_sizes(lambda x, mask: masked(x, mask))(x, tf.ones((1, 3)))
