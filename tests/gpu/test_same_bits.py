"""The GPU backend's results are the CPU backend's, bit for bit."""

import numpy as np
import pytest
from support.cases import CASES, DTYPES, GATED, Case
from support.ulp import evenly_in_ulp, same_bits

import nonlin
from nonlin import math as m


def one_tile(dtype):
    """A part of ordinary values, which takes a program's usual form, then a part from the whole line, which cannot."""
    count, words = 2048 // dtype.itemsize, f"i{dtype.itemsize}"
    random = np.random.default_rng(0)
    special = np.array([np.inf, -np.inf, np.nan, 0.5, -0.5, 1, -1, 3, -3, 6, 40, -40]).astype(dtype)
    nvidia_nan = np.array([np.iinfo(words).max, -1], words).view(dtype)
    line = np.concatenate([special, nvidia_nan, evenly_in_ulp(dtype, count // 4)])
    tails = random.uniform(-1, 1, count - len(line)) * (800 if dtype.itemsize == 8 else 120)
    return np.concatenate([random.uniform(-5, 5, count).astype(dtype), line, tails.astype(dtype)])


def assert_same(gpu, f, *arrays, **options):
    """NumPy arrays go to the CPU backend."""
    expected, got = f(*arrays, **options), f(*map(gpu.put, arrays), **options)
    pairs = zip(expected, got, strict=True) if isinstance(expected, tuple) else [(expected, got)]
    for a, b in pairs:
        assert same_bits(gpu.get(b), a)


def data_for(case, dtype):
    x = one_tile(dtype)
    other = np.random.default_rng(1).normal(0, 2, len(x)).astype(dtype)
    if case.name == "glu":
        return other[::-1].copy(), np.concatenate([other, x])
    return (other[::-1].copy(), x, other) if case.name in GATED else (other, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_and_gradient(gpu, case, dtype):
    g, *data = data_for(case, dtype)
    assert_same(gpu, case.function, *data, **case.parameters)
    assert_same(gpu, case.function.grad, g, *data, **case.parameters)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_input(gpu, dtype):
    assert_same(gpu, nonlin.leaky_relu, np.arange(2**16, dtype=np.uint16).view(dtype), negative_slope=0.3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_higher_derivatives(gpu, dtype):
    assert_same(gpu, nonlin.gelu.derivative, one_tile(dtype), order=2)
    assert_same(gpu, nonlin.silu.derivative, one_tile(dtype), order=3)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_high_precision(gpu, dtype):
    assert_same(gpu, nonlin.mish, one_tile(dtype), precision="high")


@pytest.mark.parametrize("name", ["gelu", "silu", "softplus", "tanh"])
def test_fast_precision(gpu, name):
    g, x = data_for(Case(name), DTYPES[2])
    assert_same(gpu, getattr(nonlin, name), x, precision="fast")
    assert_same(gpu, getattr(nonlin, name).grad, g, x, precision="fast")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_from_the_output(gpu, dtype):
    g, x = data_for(Case("softplus"), dtype)
    assert_same(gpu, nonlin.softplus.grad_from_output, g, nonlin.softplus(x))


FORMULAS = {
    "rounding": lambda x: m.where(x > 2, m.floor(x), m.round(2 * x)),
    "floor": lambda x: m.floor(x),
    "zeros": lambda x: m.where(~(x > 1) & (x != 0.5), -x, -0.0),
    "products": lambda x: m.where(x < 0, m.fma(x, 0.0 * x, -0.0), m.fma(x, -0.3, -0.0)),
    "stored": lambda x: m.stored(x / 3) * 3,
    "roots": lambda x: m.sqrt(m.abs(x)) - m.rsqrt(x * x + 1),
    "logarithms": lambda x: m.where(x > 0, m.log(x), m.log1p(x)),
    "power": lambda x: m.pow(m.abs(x), x),
    "circular": lambda x: m.sin(x) + m.cos(x) * m.atan(x),
    "errors": lambda x: m.where(x < 1, m.erf(x), m.erfc(x)),
    "constants": lambda x: m.where(x > 3, m.inf, m.where(x < -3, 1e-42, float("nan"))),
    "ignores_x": lambda x: 2.5,
}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_every_operation_in_a_users_formula(gpu, name, dtype):
    assert_same(gpu, nonlin.activation(FORMULAS[name], name=name), one_tile(dtype))


def test_a_number_is_rounded_once_to_the_compute_type(gpu):
    for dtype, slope in ((np.float64, 0.1), (np.float64, 1e-310), (np.float32, 1e-42), (np.float32, 1e300)):
        assert_same(gpu, nonlin.leaky_relu, np.array([-1, -3, 2], dtype), negative_slope=slope)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [1, 13, 4099])
def test_a_mask_has_a_bit_an_element(gpu, dtype, length):
    import torch

    x = np.random.default_rng(0).normal(size=length).astype(dtype)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        leaf = gpu.put(x).requires_grad_()
        y = nonlin.leaky_relu(leaf, 0.2, save="mask")
    assert sum(each.nbytes for each in saved) == (length + 7) // 8
    y.backward(gpu.put(x))
    assert same_bits(gpu.get(leaf.grad), nonlin.leaky_relu.grad(x, x, 0.2))


def test_autograd_differentiates_a_backward_pass(gpu):
    import torch

    x = np.random.default_rng(0).normal(size=(6, 8))
    alpha = np.linspace(0.5, 2, 8)
    leaves = [gpu.put(each).requires_grad_() for each in (x, alpha)]
    (slope,) = torch.autograd.grad(nonlin.snake(*leaves).sum(), leaves[0], create_graph=True)
    along_x, along_alpha = map(gpu.get, torch.autograd.grad(slope.sum(), leaves))
    assert same_bits(along_x, nonlin.snake.derivative(x, alpha, order=2))
    np.testing.assert_allclose(along_alpha, (2 * x * np.cos(2 * alpha * x)).sum(0), rtol=1e-12)


def test_under_torch_compile(gpu, monkeypatch):
    import torch

    from nonlin._backends.gpu.launch import Launch

    launched, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, *rest: launched.append(self) or run(self, *rest))
    g, x, up = (np.random.default_rng(k).normal(size=(5, 24)).astype(np.float32) for k in range(3))
    leaves = [gpu.put(each).requires_grad_() for each in (x, up)]
    backend = "inductor" if gpu.device == "cuda" else "aot_eager"
    y = torch.compile(lambda a, b: nonlin.swiglu(a, b), backend=backend, fullgraph=True)(*leaves)
    y.backward(gpu.put(g))
    assert len(launched) == 2
    assert same_bits(gpu.get(y), nonlin.swiglu(x, up))
    assert all(map(same_bits, [gpu.get(each.grad) for each in leaves], nonlin.swiglu.grad(g, x, up)))
