"""An activation means the same inside a formula as outside."""

import gc
import pickle
import weakref

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.internals import op_of
from support.torch_cases import value_and_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nonlin
from nonlin import graph
from nonlin import math as m

inner = nonlin.activation(lambda x, w: nonlin.prelu(x, w))
CHANNELWISE = {
    "direct": (inner, F.prelu),
    "twice removed": (nonlin.activation(lambda x, w: inner(x - 1, w)), lambda x, w: F.prelu(x - 1, w)),
    "an expression": (nonlin.activation(lambda x, w: nonlin.prelu(x, 2 * w * w)), lambda x, w: F.prelu(x, 2 * w * w)),
    "declared too": (nonlin.activation(channelwise="w")(lambda x, w: nonlin.prelu(x, w)), F.prelu),
    "pickled": (pickle.loads(pickle.dumps(nonlin.activation(lambda x, w: -inner(x, w)))), lambda x, w: -F.prelu(x, w)),
}


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float64)


@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 3), (3, 3, 3, 3)], ids=str)
@pytest.mark.parametrize("name", CHANNELWISE)
def test_a_channelwise_weight_runs_along_axis_1(name, shape):
    (ours, theirs), x, w = CHANNELWISE[name], draw(*shape), draw(3)
    y, *gradients = expected = value_and_gradients(theirs, x, w)
    g = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(shape).numpy()
    for _ in range(2):
        assert_close(value_and_gradients(ours, x, w), expected)
        assert_close([*map(torch.from_numpy, ours.grad(g, x.numpy(), w.numpy(), wrt=("x", "w")))], gradients)
    np.testing.assert_allclose(jax.jit(ours)(x.numpy(), w.numpy()), y, rtol=1e-5)
    node = ours(graph.placeholder("x"), graph.placeholder("w"))
    np.testing.assert_allclose(graph.Executor(node).run({"x": x.numpy(), "w": w.numpy()}), y)


def test_axis_1_is_that_of_the_inner_call():
    f, row, x, w = nonlin.activation(lambda row, x, w: nonlin.prelu(row + x, w)), draw(3), draw(2, 3, 3), draw(3) + 1
    assert_close(f(row, x, w), F.prelu(row + x, w))


def test_a_weight_that_would_run_along_two_axes_is_refused():
    f, x, w = nonlin.activation(lambda x, w: nonlin.prelu(x, w) + w), draw(2, 3, 3), draw(3)
    with pytest.raises(ValueError, match="w is 1-D, and would run along axis 1"):
        f(x, w)
    assert_close(f(x[0], w), F.prelu(x[0], w) + w)
    assert_close(f(x, w[:, None]), F.prelu(x, w) + w[:, None])


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_draws_reach_every_element_and_are_independent(ones):
    np.random.seed(0), torch.manual_seed(0)
    x = ones(4000)
    y = np.asarray(nonlin.activation(lambda x: nonlin.rrelu(x - 1, training=True))(x / 2))
    assert -0.167 < y.min() < -0.16 and -0.07 < y.max() < -0.062
    assert 1800 < nonlin.activation(lambda x: m.where(m.uniform(0, 1) < 0.5, 0, x))(x).sum() < 2200
    noisy = nonlin.activation(lambda x: x * m.uniform(0, 1))
    for f in (lambda x: x * (m.uniform(0, 1) - m.uniform(0, 1)), lambda x: noisy(x) - noisy(x)):
        assert np.asarray(nonlin.activation(f)(x)).var() == pytest.approx(1 / 6, rel=0.1)


def test_an_inlined_rrelu_draws_as_pytorch_does():
    found = []
    for f in (nonlin.activation(lambda x: 2 * nonlin.rrelu(x, training=True)), lambda x: 2 * F.rrelu(x, training=True)):
        torch.manual_seed(1)
        found.append(value_and_gradients(f, draw(40)))
    assert_close(*found)


def test_an_inner_formula_may_capture_what_has_the_name_of_its_own_argument():
    def outer(x, a=3.0):
        noise, captured = m.uniform(0, 1), x
        return nonlin.activation(lambda x: x * captured + a + noise)(x + 1) - noise

    f, x = nonlin.activation(outer), np.array([2.0, 5.0])
    np.testing.assert_allclose(f(x), (x + 1) * x + 3)


def test_an_argument_that_has_escaped_its_formula_is_refused():
    escaped = []
    nonlin.activation(lambda y: escaped.append(y) or y)(1.0)
    with pytest.raises(TypeError, match="uses an argument of another formula"):
        nonlin.activation(lambda x: x + escaped[0])(1.0)


@pytest.mark.parametrize("options", [{"save": "x"}, {"save": "input"}, {"out": 3}], ids=str)
def test_an_inlined_call_takes_no_out_or_save(options):
    with pytest.raises(TypeError, match="silu: inside a formula it takes no out or save"):
        nonlin.activation(lambda x: nonlin.silu(x, **options))(1.0)


@pytest.mark.parametrize("formula", [lambda x: abs(x), lambda x: 2 * x + 1, lambda x: m.tanh(x)])
def test_arithmetic_on_integers_that_stay_integers_is_refused(formula):
    f = nonlin.activation(integers=True)(formula)
    assert f(np.zeros(3)).dtype == np.float64
    with pytest.raises(TypeError, match="only compares and selects"):
        f(np.arange(3))


@pytest.mark.parametrize("zero", [torch.tensor, np.array])
def test_an_option_that_is_an_array_is_read_at_each_call(zero):
    x, dim = draw(4, 6), zero(0)
    for axis in (0, 0, 0, 1):
        dim[...] = axis
        assert_close(nonlin.glu(x, dim=dim), F.glu(x, axis))


def test_a_formula_that_was_vmapped_is_freed_and_one_that_was_traced_still_runs():
    def used(how, k):
        f = nonlin.activation(lambda x: x * k)
        return how(lambda x: f(x)), weakref.ref(op_of(f))

    x = draw(2, 3)
    (_, vmapped), (traced, _) = used(lambda f: torch.vmap(f)(x), 2.5), used(lambda f: make_fx(f)(x), 3.5)
    gc.collect()
    assert vmapped() is None
    assert_close(traced(x), 3.5 * x)
