"""The public call on NumPy arrays: its arguments, its results, and what it refuses."""

import numpy as np
import pytest
from support.ulp import same_bits

import nonlin
from nonlin._backends.cpu import jit

X = np.linspace(-3, 3, 12, dtype=np.float32)
READ_ONLY = np.broadcast_to(np.zeros(12, np.float32), (12,))

BAD_CALLS = [
    (lambda x, out: nonlin.relu.grad(x[:1], x, out=out), ValueError, r"relu: g must.*shape \(12,\).*\(1,\)"),
    (lambda x, out: nonlin.relu.grad(x[None], x, out=out), ValueError, "g must have the output's shape"),
    (lambda x, out: nonlin.scaled_softplus(x, 0.0, out=out), ValueError, "alpha must be positive, got alpha=0.0"),
    (lambda x, out: nonlin.scaled_softplus(x, np.nan, out=out), ValueError, "alpha must be positive"),
    (lambda x, out: nonlin.scaled_softplus(x, 1e-60, out=out), ValueError, "0 in float32"),
    (lambda x, out: nonlin.scaled_softplus(x, x, out=out), ValueError, "alpha must be positive.*from -3 to 3"),
    (lambda x, out: nonlin.scaled_softplus.grad(x, x, -1, out=out), ValueError, "alpha must be positive"),
    (lambda x, out: nonlin.scaled_softplus.derivative(x, -1, out=out), ValueError, "alpha must be positive"),
    (lambda x, out: nonlin.scaled_softplus(x, np.ones(5), out=out), ValueError, r"alpha must broadcast.*\(5,\)"),
    (lambda x, out: nonlin.scaled_softplus(x, out=out), TypeError, "got no alpha"),
    (lambda x, out: nonlin.soft_relu(x, -1, out=out), ValueError, "threshold must not be negative"),
    (lambda x, out: nonlin.hardtanh(x, 1, -1, out=out), ValueError, "min_val must not exceed max_val"),
    (lambda x, out: nonlin.celu(x, 0, out=out), ValueError, "alpha must not be 0"),
    (lambda x, out: nonlin.gelu(x, "fast", out=out), ValueError, "'none' or 'tanh', got 'fast'"),
    (lambda x, out: nonlin.gelu(x, 1.0, out=out), (TypeError, ValueError), "gelu: approximate"),
    (lambda x, out: nonlin.elu(x, "1", out=out), TypeError, "alpha must be a number"),
    (lambda x, out: nonlin.elu(x, None, out=out), TypeError, "alpha must be a number"),
    (lambda x, out: nonlin.elu(x, 1j, out=out), TypeError, "alpha must be.*complex"),
    (lambda x, out: nonlin.elu(x, slope=1, out=out), TypeError, "elu: .*slope"),
    (lambda x, out: nonlin.elu(x, precision="low", out=out), ValueError, "precision must be"),
    (lambda x, out: nonlin.elu(x, save="all", out=out), ValueError, "save must be"),
    (lambda x, out: nonlin.silu(x, save="output", out=out), ValueError, "output does not determine"),
    (lambda x, out: nonlin.elu(x, inplace=True, out=out), ValueError, "inplace"),
    (lambda x, out: nonlin.elu.grad(x, x, wrt="beta", out=out), ValueError, "wrt must be one of"),
    (lambda x, out: nonlin.elu.derivative(x, order=-1, out=out), ValueError, "order must be"),
    (lambda x, out: nonlin.leaky_relu.grad_from_output(x, x, -0.1, out=out), ValueError, "negative_slope=-0.1"),
    (lambda x, out: nonlin.elu.grad_from_output(x, x, -2, out=out), ValueError, "alpha=-2"),
    (lambda x, out: nonlin.softplus.grad_from_output(x, x, threshold=1, out=out), ValueError, "does not determine"),
    (lambda x, out: nonlin.rrelu.grad(x, x, training=True, out=out), ValueError, "random"),
    (lambda x, out: nonlin.relu(x.astype(complex), out=out), TypeError, "x must have dtype.*complex128"),
    (lambda x, out: nonlin.relu(x.astype(object), out=out), TypeError, "x must have dtype.*object"),
    (lambda x, out: nonlin.relu("x", out=out), TypeError, "x must be.*str"),
    (lambda x, out: nonlin.swiglu(x[:11], out=out), ValueError, "even size"),
    (lambda x, out: nonlin.glu(x, 1, out=out), ValueError, "axis 1"),
    (lambda x, out: nonlin.prelu(x.reshape(3, 4), np.ones(3), out=out), ValueError, "axis 1"),
    (lambda x, out: nonlin.relu(x, out=READ_ONLY), ValueError, "writable"),
    (lambda x, out: nonlin.relu(x, out=out[:6]), ValueError, r"out must have shape \(12,\)"),
    (lambda x, out: nonlin.relu(x, out=out.view(np.int32)), ValueError, "dtype float32"),
    (lambda x, out: nonlin.relu(x, out=[0.0] * 12), TypeError, "out must be a NumPy array"),
    (lambda x, out: nonlin.relu(x[1:], out=x[:-1]), ValueError, "overlaps x"),
    (lambda x, out: nonlin.relu(x, out=x[::-1]), ValueError, "overlaps x"),
    (lambda x, out: nonlin.elu(x, x[:1], out=x), ValueError, "overlaps alpha"),
    (lambda x, out: nonlin.swiglu(x, out=x[:6]), ValueError, "overlaps gate"),
    (lambda x, out: nonlin.relu(x, out=np.lib.stride_tricks.as_strided(out, (12,), (0,))), ValueError, "itself"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_call_says_why_and_writes_nothing(call, error, message):
    x, out = X.copy(), np.full(12, 7, np.float32)
    for _ in range(2):  # the second finds whatever the first has cached
        with pytest.raises(error, match=message):
            call(x, out)
    assert same_bits(x, X)
    assert (out == 7).all()


def test_out_may_interleave_with_the_input():
    both = np.repeat(X, 2)
    nonlin.relu(both[::2], out=both[1::2])
    assert same_bits(both, np.stack([X, np.maximum(X, 0)], 1).ravel())


@pytest.mark.parametrize("x", [[-1, 2], (-1.0, 2.0), np.array([-1, 2]), np.array([-1, 2], np.int8)], ids=repr)
def test_integers_and_lists_become_float64(x):
    assert same_bits(nonlin.leaky_relu(x, 0.1), np.array([-0.1, 2]))


def test_numbers_and_booleans_become_float64():
    assert type(nonlin.sigmoid(0)) is np.float64
    assert nonlin.sigmoid(0) == 0.5
    assert same_bits(nonlin.relu(np.array([True, False])), np.array([1.0, 0.0]))


def test_wrt_decides_what_comes_back():
    assert isinstance(nonlin.elu.grad(X, X, wrt="x"), np.ndarray)
    assert [type(each) for each in nonlin.elu.grad(X, X, wrt=("x",))] == [np.ndarray]
    gate, up = nonlin.swiglu.grad(X, X, 2 * X)
    assert all(map(same_bits, (up, gate), nonlin.swiglu.grad(X, X, 2 * X, wrt=("up", "gate"))))


def test_prelus_weight_runs_along_axis_1():
    x, weight = -np.ones((2, 3, 3)), np.array([1.0, 2.0, 3.0])
    assert (nonlin.prelu(x, weight) == -weight[:, None]).all()
    assert same_bits(nonlin.prelu.grad(x, x, weight, wrt="weight"), np.full(3, 6.0))


def test_rrelu_draws_from_numpys_generator():
    np.random.seed(0)
    slopes = -nonlin.rrelu(-np.ones(1000), 0.1, 0.3, training=True)
    np.random.seed(0)
    assert same_bits(slopes, -nonlin.rrelu(-np.ones(1000), 0.1, 0.3, training=True))
    assert 0.1 <= slopes.min() < 0.11 < 0.29 < slopes.max() <= 0.3


def test_numbers_are_rounded_once_to_the_compute_type():
    x = np.array([-3], np.float16)
    assert nonlin.leaky_relu(x, 0.3331)[0] == np.float16(np.float32(-3) * np.float32(0.3331)) != x * np.float16(0.3331)
    assert nonlin.leaky_relu(np.array([-1.0]), 0.2)[0] == -0.2


def test_new_numbers_and_lengths_do_not_compile(monkeypatch):
    nonlin.celu(X, 1.5)
    monkeypatch.setattr(jit, "Code", None)
    for length in range(2, 12):
        assert nonlin.celu(X[:length], length)[0] == pytest.approx(length * np.expm1(-3 / length))
