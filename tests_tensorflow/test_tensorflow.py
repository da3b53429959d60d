from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from support.cases import BFLOAT16, CASES, GATED, Case
from support.portable import assert_like_the_kernels, scalar_function, special_inputs, worst_errors
from support.ulp import same_bits

import nonlin
from nonlin import math as m

X = np.linspace(-5, 5, 48, dtype=np.float32).reshape(2, 4, 6)
G = np.cos(X)
ALPHA = np.linspace(0.5, 2, 6, dtype=np.float32)

MODES = {"eager": lambda f: f, "graph": tf.function, "xla": lambda f: tf.function(f, jit_compile=True)}
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@nonlin.activation
def serf(x, beta=1.0):
    return x * m.erf(m.softplus(beta * x))


def assert_close(got, expected, tolerance=3e-6):
    assert isinstance(got, tf.Tensor) and (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.float64(got.numpy()), np.float64(expected), rtol=tolerance, atol=tolerance)


def pulled_back(f, g=None):
    """The function that gives f's value, then its gradients."""

    def both(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = f(*args)
        return y, *tape.gradient(y, args, g if g is None else tf.constant(g))

    return both


def errors(case, dtype):
    f, special = tf.function(pulled_back(scalar_function(case, tf)), autograph=False), special_inputs(dtype)

    def compute(x):
        found = [each.numpy() for each in f(tf.constant(np.concatenate([x, special])))]
        if dtype in (np.float32, np.float64):
            assert_like_the_kernels(case, special, [each[len(x) :] for each in found])
        return [each[: len(x)] for each in found]

    return [error for error, _ in worst_errors(case, np.dtype(dtype), 50, 2, compute)]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("case", [case for case in CASES if case.name not in GATED[1:]], ids=str)
def test_value_and_gradient_survive_the_graph_optimizers(case, fused, monkeypatch):
    if not fused:  # as when XLA has given up
        monkeypatch.setattr(tf.xla.experimental, "jit_scope", nullcontext)
    assert max(errors(case, np.float32)) <= 16


@pytest.mark.parametrize(("dtype", "bound"), [(np.float64, 16), (np.float16, 0.51), (BFLOAT16, 0.51)])
@pytest.mark.parametrize("case", [Case("gelu", {"approximate": "tanh"}), Case("softplus")], ids=str)
def test_other_dtypes(case, dtype, bound):
    assert max(errors(case, dtype)) <= bound


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
def test_eager_tensors_get_the_compiled_kernels(dtype):
    x = X.astype(dtype)
    y, dx = pulled_back(nonlin.mish)(tf.constant(x))
    assert same_bits(y.numpy(), nonlin.mish(x)) and same_bits(dx.numpy(), nonlin.mish.derivative(x))


RAW = {
    "Relu": (nonlin.relu, {}, "features"),
    "Relu6": (nonlin.relu6, {}, "features"),
    "LeakyRelu": (lambda x: nonlin.leaky_relu(x, 0.3), {"alpha": 0.3}, "features"),
    "Elu": (nonlin.elu, {}, "outputs"),
    "Selu": (nonlin.selu, {}, "outputs"),
    "Softplus": (nonlin.softplus, {}, "features"),
    "Softsign": (nonlin.softsign, {}, "features"),
}


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("name", RAW)
def test_against_the_raw_ops(name, mode):
    f, attributes, takes = RAW[name]
    kinks = [] if name == "Selu" else [0, 6]  # TensorFlow's selu has the other slope at 0
    x = tf.constant([*np.linspace(-9, 9, 50), *kinks], tf.float32)
    g = np.cos(x.numpy())
    y = getattr(tf.raw_ops, name)(features=x, **attributes)
    dx = getattr(tf.raw_ops, f"{name}Grad")(gradients=g, **{takes: x if takes == "features" else y}, **attributes)
    for got, expected in zip(MODES[mode](pulled_back(f, g))(x), (y, dx), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-6, atol=3e-7)


@in_each_mode
@pytest.mark.parametrize("f", [nonlin.softplus, serf], ids=["softplus", "serf"])
def test_second_order(f, mode):
    x = np.append(X, np.float32(0))
    slope, curvature = mode(pulled_back(lambda x: pulled_back(f)(x)[1]))(tf.constant(x))
    assert_close(slope, f.derivative(x))
    assert_close(curvature, f.derivative(x, order=2))


def test_forward_mode_and_jacobians():
    x = tf.constant(X[0, 0])
    with tf.autodiff.ForwardAccumulator(x, tf.constant(ALPHA)) as accumulator, tf.GradientTape() as tape:
        tape.watch(x)
        y = nonlin.silu(x)
    assert_close(accumulator.jvp(y), nonlin.silu.grad(ALPHA, X[0, 0]))
    assert_close(tape.jacobian(y, x), np.diag(nonlin.silu.derivative(X[0, 0])))


@in_each_mode
def test_scaled_softplus_trains_its_variables(mode):
    variables = tf.Variable(X), tf.Variable(ALPHA), tf.Variable(3.0)
    y, *gradients = mode(lambda: pulled_back(nonlin.scaled_softplus, G)(*variables))()
    args = X, ALPHA, np.array(3, np.float32)
    assert_close(y, nonlin.scaled_softplus(*args))
    for got, expected in zip(gradients, nonlin.scaled_softplus.grad(G, *args, wrt=("x", "alpha", "clip")), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("f", "name", "shapes"),
    [
        (nonlin.celu, "alpha", (None, None)),
        (nonlin.celu, "alpha", ([None, None, None], [None])),
        (nonlin.prelu, "weight", ([None, None, 6], [None])),
        (nonlin.prelu, "weight", ([None, 4, None], [1])),
    ],
)
def test_shapes_that_are_unknown_until_the_graph_runs(f, name, shapes):
    graph = tf.function(pulled_back(f, G), input_signature=[tf.TensorSpec(shape) for shape in shapes])
    assert graph.get_concrete_function().structured_outputs[0].shape.is_compatible_with(X.shape)
    for size in {1, 4 if f is nonlin.prelu else 6} if shapes[1] != [1] else {1}:
        expected = f(X, ALPHA[:size]), *f.grad(G, X, ALPHA[:size], wrt=("x", name))
        for got, wanted in zip(graph(X, ALPHA[:size]), expected, strict=True):
            assert_close(got, wanted, 1e-5)


def test_a_packed_gate_of_unknown_size():
    y, dx = tf.function(pulled_back(nonlin.swiglu, G[..., :3]), input_signature=[tf.TensorSpec(None)])(X)
    assert_close(y, nonlin.swiglu(X))
    assert_close(dx, nonlin.swiglu.grad(G[..., :3], X))


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, g: nonlin.glu.grad(g[:, :2], x, 1),
        lambda x, g: nonlin.prelu.grad(g, x, ALPHA[:4], wrt="weight"),
        lambda x, g: nonlin.elu.grad_from_output(g, nonlin.elu(x, 2), 2),
        lambda x, g: nonlin.celu.grad(g, x, 0.5, wrt="alpha"),
        lambda x, g: nonlin.relu.derivative(x, order=2),
        lambda x, g: nonlin.softplus(x, [1, 2, 3, 4, 5, 6], save="output"),
        lambda x, g: nonlin.gelu(x, precision="high"),
        lambda x, g: nonlin.mish(x[:0]),
        lambda x, g: nonlin.mish(x[0, 0, 0, ...]),
    ],
)
def test_every_kind_of_call(call, mode):
    assert_close(MODES[mode](lambda x, g: call(x, g))(tf.constant(X), tf.constant(G)), call(X, G))


@in_each_mode
def test_integers_and_flat_pieces(mode):
    assert mode(lambda x: nonlin.hardtanh(x, -2, 1000))(tf.constant([-5, 7], tf.int8)).numpy().tolist() == [-2, 7]
    g = np.array([np.nan, np.inf], np.float32)
    assert mode(pulled_back(nonlin.relu, g))(tf.constant([-1.0, -1]))[1].numpy().tolist() == [0, 0]


def test_a_sparse_gradient_and_random_slopes():
    x = -tf.ones((500, 2))
    y, dx = pulled_back(lambda x: tf.gather(nonlin.rrelu(x, 0.1, 0.3, training=True), tf.range(500)))(x)
    assert same_bits(-y.numpy(), dx.numpy()) and 0.1 <= np.min(dx) < 0.11 and 0.29 < np.max(dx) <= 0.3


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_tuple_with_a_vector_and_a_result_that_is_not_used(wrap):
    f = nonlin.activation(lambda keep, x, c: (np.where(keep, c[0] * x + c[1], 0), np.sqrt(x), x > 0))

    def run(keep, x, c):
        with tf.GradientTape() as tape:
            tape.watch([x, c])
            y, _, positive = f(keep, x, c)
        return y, positive, *tape.gradient(y, [x, c])

    found = wrap(run)(tf.constant([True, True, False]), tf.constant([0.0, -1.0, 4.0]), tf.constant([2.0, 1.0]))
    assert [each.numpy().tolist() for each in found] == [[1, -1, 0], [False, False, True], [2, 2, 0], [-1, 2]]
    assert found[1].dtype == tf.bool


@pytest.mark.parametrize("size", [6, None])
def test_a_saved_model_keeps_the_gradient(size, tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: nonlin.softplus(x), input_signature=[tf.TensorSpec([size])])
    tf.saved_model.save(module, tmp_path)
    x = np.arange(-3, 3, dtype=np.float32)
    assert_close(pulled_back(tf.saved_model.load(tmp_path).f)(tf.constant(x))[1], nonlin.sigmoid(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nonlin.silu(x, out=x), TypeError, "silu: out= and inplace=True need .* TensorFlow tensors"),
        (lambda x: nonlin.silu(tf.Variable(x), inplace=True), TypeError, "silu: out= and inplace=True"),
        (lambda x: nonlin.silu(tf.cast(x, tf.int32)), TypeError, "silu: x must have dtype .* got int32"),
        (lambda x: nonlin.silu(tf.constant("a")), TypeError, "silu: x must have dtype .* got string"),
        (lambda x: nonlin.silu(tf.sparse.from_dense(x)), TypeError, "silu: x must be .* got SparseTensor"),
        (lambda x: nonlin.elu(x, ALPHA[:5]), ValueError, "elu: alpha must broadcast"),
        (tf.function(lambda x: nonlin.elu.grad(x[0], x)), ValueError, "elu: g must have the output's shape"),
        (lambda x: nonlin.scaled_softplus(x, tf.Variable(-1.0)), ValueError, "alpha must be positive"),
        (tf.function(lambda x: nonlin.scaled_softplus(x, -1)), ValueError, "alpha must be positive"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.constant(X))
