import sys
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import BFLOAT16, CASES, MAGNIFYING, Case
from support.portable import assert_like_the_kernels, scalar_function, special_inputs, truth, worst_errors
from support.processes import run
from support.ulp import fast_errors
from support.x64 import enable_x64

import nonlin
from nonlin import math as m

X = np.linspace(-5, 5, 48, dtype=np.float32).reshape(2, 4, 6)
G = np.cos(X)
ALPHA = np.linspace(0.5, 2, 6, dtype=np.float32)


@nonlin.activation
def serf(x, beta=1.0):
    return x * m.erf(m.softplus(beta * x))


def assert_close(got, expected, tolerance=3e-6):
    assert isinstance(got, jax.Array) and (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol=tolerance, atol=tolerance)


def slope(f):
    return jax.grad(lambda x: f(x).sum())


def errors(case, dtype):
    """Of the value and the gradient under jit. The special inputs ride along, to be compiled for once."""
    f, special = scalar_function(case, jnp), special_inputs(dtype)

    def compute(x):
        found = [*map(np.asarray, jax.jit(lambda x: (f(x), slope(f)(x)))(np.concatenate([x, special])))]
        if dtype in (np.float32, np.float64):
            assert_like_the_kernels(case, special, [each[len(x) :] for each in found])
        return [each[: len(x)] for each in found]

    return [error for error, _ in worst_errors(case, np.dtype(dtype), 50, 2, compute)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_and_gradient_survive_xla(case):
    assert max(errors(case, np.float32)) <= 16


@pytest.mark.parametrize("case", CASES + MAGNIFYING, ids=str)
def test_the_fast_tier_keeps_its_bound_under_xla(case):
    f, special = scalar_function(case, jnp, precision="fast"), special_inputs(np.float32)
    x, exact = truth(case, np.dtype(np.float32), 50, 2)
    found = map(np.asarray, jax.jit(lambda x: (f(x), slope(f)(x)))(np.concatenate([x, special])))
    for order, (got, true) in enumerate(zip(found, exact, strict=True)):
        assert fast_errors(got[: len(x)], true)[np.abs(x) < (30 if case.name == "snake" else np.inf)].max() <= 1e-5
        if case.name != "snake":
            np.testing.assert_allclose(got[len(x) :], case.evaluate(special, order), rtol=1e-5, atol=1e-5)


def test_the_fast_tier_does_not_magnify_the_tails_of_xlas_tanh():
    u = np.linspace(-20, 20, 4001, dtype=np.float32).astype(np.float64)
    x, sigmoid = jnp.float32(256 * u), 1 / (1 + np.exp(-u))
    slow = nonlin.activation(lambda x: m.sigmoid(x / 256, times=x))
    assert_close(slow(x, precision="fast"), np.float32(256 * u * sigmoid), 1e-5)
    assert_close(nonlin.swish(x, 1 / 256, precision="fast"), np.float32(256 * u * sigmoid), 1e-5)


DELICATE = [Case("elu"), Case("gelu"), Case("gelu", {"approximate": "tanh"}), Case("mish"), Case("softplus")]


@pytest.mark.parametrize("case", [*DELICATE, Case("tanh"), Case("squareplus")], ids=str)
def test_float64(case):
    with enable_x64():
        assert max(errors(case, np.float64)) <= 16


@pytest.mark.parametrize(("case", "dtype"), list(zip(DELICATE, [BFLOAT16, np.float16] * 3, strict=False)), ids=str)
def test_16_bit_types_round_once(case, dtype):
    assert max(errors(case, dtype)) <= 0.51


@pytest.mark.parametrize("f", [nonlin.mish, serf], ids=["mish", "serf"])
def test_any_order_in_either_mode(f):
    x = jnp.asarray(X)

    def forward(f):
        return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

    assert_close(f(x), f(X))
    assert_close(forward(f)(x), f.derivative(X))
    assert_close(jax.jit(forward(slope(f)))(x), f.derivative(X, order=2))
    assert_close(jax.jit(slope(slope(slope(f))))(x), f.derivative(X, order=3), 1e-5)


def test_derivatives_are_nonlins_own():
    straight_through = nonlin.activation(lambda x, k=2.0: m.surrogate(m.round(x), k * x * x))
    assert jax.grad(straight_through)(1.25) == 5
    assert jax.grad(jax.grad(straight_through))(1.25) == 4
    assert jax.grad(jax.grad(nonlin.softplus))(0.0) == 0.25  # its primitives have a kink there
    assert jax.grad(lambda w: jax.grad(nonlin.prelu)(-1.0, w))(0.0) == 1


def test_parameter_gradients_under_vmap():
    def pulled(x, g, alpha):
        return jax.vjp(nonlin.scaled_softplus, x, alpha, jnp.float32(3))[1](g)

    found = jax.jit(jax.vmap(pulled, (1, 1, None)))(X, G, ALPHA)
    for k in range(4):
        expected = nonlin.scaled_softplus.grad(G[:, k], X[:, k], ALPHA, np.array(3, "f"), wrt=("x", "alpha", "clip"))
        for got, wanted in zip(found, expected, strict=True):
            assert_close(got[k], wanted)


def test_mixed_precision_keeps_only_the_arguments():
    x, weight = X.astype(BFLOAT16), ALPHA[:4]
    y, pull_back = jax.vjp(nonlin.prelu, jnp.asarray(x), jnp.asarray(weight))
    assert sum(each.nbytes for each in jax.tree.leaves(pull_back)) == x.nbytes + weight.nbytes
    expected = nonlin.prelu.grad(G.astype(BFLOAT16), x, weight, wrt=("x", "weight"))
    for got, wanted in zip((y, *pull_back(G.astype(BFLOAT16))), (nonlin.prelu(x, weight), *expected), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, g: nonlin.glu(x, 1),
        lambda x, g: nonlin.swiglu.grad(g[..., :3], x),
        lambda x, g: nonlin.geglu.grad(g, x, g[0], wrt="up"),
        lambda x, g: nonlin.prelu.grad(g, x, x[0, :, 0], wrt="weight"),
        lambda x, g: nonlin.elu.grad_from_output(g, nonlin.elu(x, 2), 2),
        lambda x, g: nonlin.celu.grad(g, x, 0.5, wrt="alpha"),
        lambda x, g: nonlin.swish.derivative(x, ALPHA, order=2, wrt="beta"),
        lambda x, g: nonlin.relu.derivative(x, order=2),
        lambda x, g: nonlin.softplus(x, [1, 2, 3, 4, 5, 6], save="output"),
        lambda x, g: nonlin.hardtanh(x.astype("int8"), -2, 1000),
        lambda x, g: nonlin.mish(x[:0]),
        lambda x, g: nonlin.hardtanh.grad_from_output(g, nonlin.hardtanh(x.astype(BFLOAT16), -0.3, 0.3), -0.3, 0.3),
    ],
)
def test_every_kind_of_call(call):
    assert_close(jax.jit(call)(X, G), call(X, G))


def test_packed_gates_and_gradient_ops_are_differentiable():
    x = jnp.asarray(X)
    assert_close(slope(nonlin.swiglu)(x), nonlin.swiglu.grad(np.ones((2, 4, 3), "f"), X))
    assert_close(slope(lambda x: nonlin.silu.grad(G, x))(x), G * nonlin.silu.derivative(X, order=2))


@pytest.mark.parametrize("f", [nonlin.relu, nonlin.hardswish, lambda x: nonlin.leaky_relu(x, 0)])
def test_a_flat_piece_ignores_the_gradient(f):
    x, g = jnp.full(3, -4.0), jnp.array([np.nan, np.inf, 1])
    assert jax.vjp(f, x)[1](g)[0].tolist() == jax.jvp(f, (x,), (g,))[1].tolist() == [0, 0, 0]


def test_export_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6"), X.dtype)
    exported = jax.export.export(jax.jit(slope(nonlin.swiglu)))(shape)
    assert_close(exported.call(X[0]), nonlin.swiglu.grad(np.ones((4, 3), "f"), X[0]))


def test_under_jaxs_strictest_settings():
    f = nonlin.activation(channelwise="weight")(lambda x, weight: nonlin.prelu(x, weight))
    x, weight = X[0].astype(BFLOAT16), ALPHA
    with jax.checking_leaks(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = slope(lambda weight: f(x, weight))(weight)
    assert_close(got, f.grad(np.ones_like(x), x, weight, wrt="weight"))


def test_high_precision_needs_x64():
    with pytest.raises(ValueError, match=r"gelu: precision='high'.*jax_enable_x64"):
        nonlin.gelu(jnp.asarray(X), precision="high")
    with enable_x64():
        assert_close(nonlin.gelu(jnp.asarray(X), precision="high"), nonlin.gelu(X, precision="high"), 1e-9)


def test_a_new_number_compiles_nothing(caplog):
    x = jnp.asarray(X)
    nonlin.elu(x, 1)
    with jax.log_compiles():
        y = nonlin.elu(x, 0.25)
    assert not caplog.records
    assert_close(y, nonlin.elu(X, 0.25))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nonlin.silu(x, out=x), TypeError, "silu: out= and inplace=True need .* JAX arrays"),
        (lambda x: nonlin.silu(x, inplace=True), TypeError, "silu: out= and inplace=True"),
        (lambda x: nonlin.silu(x.astype(int)), TypeError, "silu: x must have dtype .* got int32"),
        (lambda x: nonlin.elu(x, x * 1j), TypeError, "elu: alpha must have dtype .* got complex64"),
        (lambda x: nonlin.elu(x, np.ma.array(X)), TypeError, "elu: alpha .* got MaskedArray"),
        (lambda x: nonlin.elu(x, x[0, 0, :5]), ValueError, "elu: alpha must broadcast"),
        (lambda x: nonlin.elu.grad(x[0], x), ValueError, "elu: g must have the output's shape"),
        (lambda x: nonlin.scaled_softplus(x, x), ValueError, "alpha must be positive"),
        (jax.jit(lambda x: nonlin.scaled_softplus(x, -1)), ValueError, "alpha must be positive"),
        (lambda x: nonlin.rrelu(x, training=True), TypeError, "no global generator"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.asarray(X))


def test_sharded_arrays():
    """In a process of its own, since the number of devices is fixed once JAX has started."""
    script = Path(__file__).with_name("jax_on_two_devices.py")
    run([sys.executable, script], env={"JAX_NUM_CPU_DEVICES": 2, "JAX_PLATFORMS": "cpu"})


@jax.tree_util.register_pytree_node_class
class Param:
    """As Flax's, but with nothing beyond the protocol."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_an_object_that_jax_takes_as_an_array():
    x, alpha = jnp.asarray(X), jnp.asarray(ALPHA)
    expected, along_alpha = X + np.sin(ALPHA * X) ** 2 / ALPHA, X * np.sin(2 * ALPHA * X) / ALPHA
    along_alpha = (along_alpha - np.sin(ALPHA * X) ** 2 / ALPHA**2).sum((0, 1))
    for given in [(x, Param(alpha)), (Param(x), alpha), (X, Param(ALPHA)), (Param(x), Param(alpha))] * 2:
        assert_close(nonlin.snake(*given), expected)
    assert_close(jax.jit(jax.vmap(nonlin.snake, (0, None)))(Param(x), Param(alpha)), expected)
    assert_close(jax.grad(lambda p: nonlin.snake(x, alpha=p).sum())(Param(alpha)).value, along_alpha, 1e-4)
    assert_close(nonlin.snake.grad(Param(jnp.ones_like(x)), x, Param(alpha), wrt="alpha"), along_alpha, 1e-4)
    assert_close(nonlin.prelu(x, Param(alpha[:4])), np.where(X > 0, X, ALPHA[:4, None] * X))
    with pytest.raises(ValueError, match="alpha"):
        nonlin.celu(x, Param(0.0))


def test_such_an_object_as_a_default_and_as_a_vector():
    scale = Param(jnp.float32(2))

    @nonlin.activation
    def line(x, c, scale=scale):
        return scale * (c[0] + c[1] * x)

    for scale.value, c in [(2.0, Param(jnp.array([1.0, 3.0]))), (4.0, [1.0, Param(jnp.float32(3))])]:
        assert_close(line(jnp.asarray(X), c), scale.value * (1 + 3 * X))


def test_weak_types_follow_jax():
    weak, whole, half = jnp.full(3, -1.5), jnp.full(3, 2), jnp.full(3, 0.5, jnp.bfloat16)
    pairs = [(weak, 0.1), (weak, half), (half, weak), (-1.5, half), (-1.5, weak), (weak, whole.astype("i4"))]
    for x, slope in pairs:
        ours, theirs = nonlin.leaky_relu(x, slope), jax.nn.leaky_relu(x, slope)
        assert jax.typeof(ours) == jax.typeof(theirs) and np.array_equal(ours, theirs)
    for transform in (jax.jit, lambda f: jax.vmap(jax.grad(f))):
        assert jax.typeof(transform(nonlin.silu)(weak)) == jax.typeof(transform(jax.nn.silu)(weak))
    assert nonlin.hardtanh(whole, 0, 1).weak_type and (nonlin.silu(weak) * half).dtype == jnp.bfloat16
