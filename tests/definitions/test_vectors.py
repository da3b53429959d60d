"""Coefficient vectors: an argument that a formula indexes along its first axis."""

from functools import reduce

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support.torch_cases import value_and_gradients
from torch import func
from torch.testing import assert_close

import nonlin
from nonlin import graph
from nonlin.torch import ActivationModule, Learnable


def rational(x, c):
    return (c[0] + c[1] * x) / (1 + (c[-1] * x) ** 2)


def polynomial(x, c):
    return reduce(lambda value, term: value * x + term, c[1:], c[0]) / len(c)


def unpacked(x, c):
    a, _, b, *rest = abs(c)
    return a * x + b * x * x + sum(rest)


def stacked_data(x, c):
    return x[0] * c[0] - x[3] * x[1] * c[2]


pade = nonlin.activation(rational)
X, G = np.random.default_rng(0).normal(size=(2, 4, 5))
C = np.array([0.5, -1.5, 2.0, 0.75])


def expected(formula, c=C):
    x, c = (torch.tensor(each, requires_grad=True) for each in (X, c))
    y = formula(x, c)
    g = G[0] if y.ndim == 1 else G
    return g, [each.detach().numpy() for each in (y, *torch.autograd.grad(y, (x, c), torch.tensor(g)))]


def same(got, true):
    for a, b in zip(got, true, strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize("formula", [rational, polynomial, unpacked, stacked_data])
@pytest.mark.parametrize("c", [C, np.outer(C, np.arange(1.0, 6))[:3]], ids=np.shape)
def test_one_gradient_for_the_vector(formula, c):
    f, (g, true) = nonlin.activation(formula), expected(formula, c)
    same([f(X, c), *f.grad(g, X, c, wrt=("x", "c"))], true)
    args = torch.tensor(X), torch.tensor(c)
    for _ in range(2):
        assert_close(value_and_gradients(f, *args), value_and_gradients(formula, *args))


def test_on_each_place(place):
    _, true = expected(rational)
    x, g, c = map(place.put, (X, G, C))
    same(map(place.get, [pade(x, c), *pade.grad(g, x, c, wrt=("x", "c"))]), true)
    out = place.put(0 * X), place.put(0 * C)
    assert pade.grad(g, x, c, wrt=("x", "c"), out=out)[1] is out[1]
    same(map(place.get, out), true[1:])


@pytest.mark.parametrize(
    ("wrap", "vector"),
    [
        (np.asarray, list),
        (torch.tensor, lambda c: [torch.tensor(c[0]), *c[1:]]),
        (lambda a: da.from_array(a, 3), np.asarray),
        (lambda a: da.from_array(a, 3), da.from_array),
        (xr.DataArray, lambda c: xr.DataArray(c, {"power": [*"abcd"]})),
        (xr.DataArray, np.asarray),
        (pd.DataFrame, pd.Series),
    ],
)
def test_on_each_kind_of_array(wrap, vector):
    x, g, c = wrap(X), wrap(G), vector(C)
    dx, dc = pade.grad(g, x, c, wrt=("x", "c"))
    same([pade(x, c), dx, dc], expected(rational)[1])
    assert isinstance(c, list | np.ndarray) or type(dc) is type(c)


def test_in_a_graph_and_under_jax():
    _, true = expected(rational)
    x, c = graph.placeholder("x"), graph.variable("c", C)
    same(graph.Executor([y := pade(x, c), *graph.gradients(y, [x, c], G)]).run({x: X}), true)
    same([graph.Executor(pade.grad(G, x, c, wrt="c")).run({x: X})], true[2:])
    with jax.enable_x64(True):
        y, pull = jax.vjp(jax.jit(pade), jnp.array(X), jnp.array(C))
        same([y, *pull(G)], true)


def test_under_transforms_and_in_a_module():
    x, c = torch.tensor(X), torch.tensor(C)

    def transformed(f):
        ensemble = torch.vmap(f, (None, 0))(x, torch.stack([c, 2 * c]))
        return ensemble, func.hessian(lambda c: f(x, c).sum())(c), value_and_gradients(f, x, c)

    assert_close(transformed(pade), transformed(rational))
    compiled = torch.compile(lambda x, c: pade(x, c), fullgraph=True, dynamic=True, backend="aot_eager")
    for vector in (c, c[:3].clone()):
        assert_close(value_and_gradients(compiled, x, vector), value_and_gradients(rational, x, vector))
    assert_close(compiled(x, [c[0], 2.0]), rational(x, [c[0], 2.0]))
    ActivationModule(pade, c=(weight := torch.nn.Parameter(c)))(x).backward(torch.tensor(G))
    (layer := ActivationModule(pade, c=Learnable(C.tolist()), dtype=x.dtype))(x).backward(torch.tensor(G))
    same([weight.grad, layer.c.grad], expected(rational)[1][2:] * 2)


def test_many_entries_keep_their_tails():
    f, x = nonlin.activation(lambda x, c: 1 / sum(np.exp(k * x) for k in c)), np.array([[-60], [60], [100]], "f4")
    slopes = f.grad(np.ones_like(x), x, np.ones((5, 3, 1), "f4"), wrt="c")
    np.testing.assert_allclose(slopes[0], -x * np.exp(-x.astype(float)) / 25, rtol=1e-5, atol=1e-40)


def test_each_length_has_its_own_trace():
    f = nonlin.activation(polynomial)
    for length in (2, 4, 1, 2, 4, 3):
        for precision in (None, "high"):
            same([f(X, C[:length], precision=precision)], [np.polyval(C[:length], X) / length + 0 * X])


def test_repeated_calls_follow_options_and_lengths():
    @nonlin.activation
    def choosy(x, a, b, both=True):
        return x * a[-1] + (b[-1] if both and len(a) > 2 else 1)

    alone = nonlin.activation(lambda x: x[0] * x[-1])
    for make in (np.asarray, torch.tensor):
        for m, n, both in [(2, 2, True), (3, 2, True), (3, 4, True), (3, 4, False), (4, 1, True)] * 2:
            y = choosy(make(X), b=make(np.full(5, C[n - 1]) if not both or m < 3 else C[:n]), a=make(C[:m]), both=both)
            same([y, alone(make(X[:m]))], [X * C[m - 1] + (C[n - 1] if both and m > 2 else 1), X[0] * X[m - 1]])


def test_inlined():
    def outer(x, c, a):
        captured = nonlin.activation(lambda x: x * c[1])
        return pade(x, c) + pade(x, 2 * c) + pade(x, c[1:]) + pade(x, [a, 1.0]) + captured(x)

    true = rational(X, C) + rational(X, 2 * C) + rational(X, C[1:]) + rational(X, [3.0, 1.0]) + X * C[1]
    same([nonlin.activation(outer)(X, C, 3.0)], [true])


def test_entries_may_run_along_the_channels():
    x, c = torch.tensor(X).expand(2, 4, 5), torch.tensor(G.T[:2])
    declared = nonlin.activation(channelwise="c")(lambda x, c: c[0] * x + c[1])
    inlined = nonlin.activation(lambda x, c: nonlin.prelu(x, c[1]))
    for f, plain in (
        (declared, lambda x, c: c[0, :, None] * x + c[1, :, None]),
        (inlined, lambda x, c: F.prelu(x, c[1])),
    ):
        y, *gradients = true = value_and_gradients(plain, x, c)
        assert_close(value_and_gradients(f, x, c), true)
        g = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
        assert_close(f.grad(g, x, c, wrt=("x", "c")), gradients)


def test_derivative_and_check():
    f = nonlin.activation(polynomial)
    same([f.derivative(X, C[:2], wrt="c")], [np.stack([X, np.ones_like(X)]) / 2])
    report = nonlin.check(pade, c=[0.5, 1.0, 2.0], dtypes="float32", domain=(0.1, 8), samples=32)
    assert report.ok and "d/dc[2]" in str(report)
    assert nonlin.gradient_error(pade, X, C) < 1e-4


@pytest.mark.parametrize(
    ("c", "error", "message"),
    [
        (C[:1], ValueError, "entry 1 is asked of a vector that has 1 along"),
        (2.0, TypeError, "c is indexed, so it must be a list or have a first axis of known size, got float"),
        (np.array(2.0), TypeError, r"got ndarray of shape \(\)"),
        (np.ones(65), ValueError, "must have 1 to 64 entries, got 65"),
        (graph.placeholder("c"), TypeError, "first axis of known size"),
        (["a", "b"], TypeError, r"c\[0\] must be"),
        (np.ones((2, 3)), ValueError, r"c\[0\] must broadcast"),
    ],
    ids=range(7),
)
def test_a_bad_vector(c, error, message):
    with pytest.raises(error, match=f"^rational: .*{message}"):
        pade(X, c)


def test_a_slice_of_a_vector_is_no_list():
    with pytest.raises(TypeError, match="unsupported operand"):
        nonlin.activation(lambda x, c: sum(c[:2] + c[2:]) * x)(X, C)


def test_what_has_been_broadcast_cannot_be_indexed():
    with pytest.raises(TypeError, match="only an argument can be indexed"):
        nonlin.activation(lambda x, w: w.expand_as(x)[1])(torch.zeros(2, 3), torch.arange(3.0))
