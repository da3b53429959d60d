"""Tuples of results, and boolean arrays among the arguments and the results."""

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support.cases import DTYPES
from torch import func
from torch.testing import assert_close

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin._backends.cpu import jit


@nonlin.activation(inputs=2)
def neuron(v, i, decay=0.5):
    u = decay * v + i
    spike = m.surrogate(u > 1, m.sigmoid(4 * (u - 1)))
    return spike, u * (1 - spike), u > 1


def plain_neuron(v, i, decay=0.5):
    u = decay * v + i
    soft = torch.sigmoid(4 * (u - 1))
    spike = (u > 1).to(u.dtype) + (soft - soft.detach())
    return spike, u * (1 - spike), u > 1


masked = nonlin.activation(lambda x, keep: m.where(keep & (x < 1), x * x, -1) + keep)

V, J, G = np.random.default_rng(0).normal(size=(3, 5, 37))
KEEP = G > 0


def tensors(*arrays):
    return [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]


def expected(g=(G, 2 * G)):
    results = plain_neuron(*(args := tensors(V, J)))
    loss = sum((y * torch.tensor(each)).sum() for y, each in zip(results, g, strict=False) if each is not None)
    return [y.detach().numpy() for y in results], [each.numpy() for each in torch.autograd.grad(loss, args)]


def same(got, true):
    assert type(got) is tuple
    for a, b in zip(got, true, strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_result_has_its_dtype(place, dtype):
    v, i = (np.round(4 * each).astype(dtype) for each in (V, J))
    u = v.astype(float) / 2 + i.astype(float)
    for _ in range(2):
        spike, rest, fired = map(place.get, neuron(place.put(v), place.put(i)))
        np.testing.assert_array_equal(fired, u > 1, strict=True)
        assert spike.dtype == rest.dtype == dtype
        assert (spike == fired).all() and (rest.astype(float) == np.where(u > 1, 0, u)).all()


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 3), xr.DataArray, pd.DataFrame, np.ma.array])
def test_on_each_kind_of_array(wrap):
    values, gradients = expected()
    v, i, g, keep = map(wrap, (V, J, G, KEEP))
    same(neuron(v, i), values)
    same(neuron.grad((g, 2 * g, None), v, i), gradients)
    same((masked(v, keep),), [np.where(KEEP & (V < 1), V * V, -1) + KEEP])


def test_a_boolean_result_keeps_missing_values():
    _, positive = nonlin.activation(lambda x: (x, x > 0))(pd.Series([1.0, None], dtype="Float64"))
    pd.testing.assert_series_equal(positive, pd.Series([True, None], dtype="boolean"))


def test_in_a_graph_and_under_jax():
    values, gradients = expected()
    v, i, keep = map(graph.placeholder, "vik")
    spike, rest, fired = neuron(v, i)
    nodes = [spike, rest, fired, *graph.gradients((spike + 2 * rest) * G, [v, i]), masked(v, fired | keep)]
    same(tuple(graph.Executor(nodes).run({v: V, i: J, keep: KEEP})), [*values, *gradients, masked(V, values[2] | KEEP)])
    with jax.enable_x64(True):
        same(jax.jit(neuron)(V, J), values)
        _, pull, _ = jax.vjp(lambda v, i: ((y := neuron(v, i))[:2], y[2]), jnp.array(V), jnp.array(J), has_aux=True)
        same(pull((G, 2 * G)), gradients)


@pytest.mark.parametrize("g", [(G, 2 * G), (G, None), (None, G)], ids=["both", "first", "second"])
@pytest.mark.parametrize("compiled", [False, True])
def test_any_of_the_results_may_have_a_gradient(g, compiled):
    values, gradients = expected(g)
    same(neuron.grad((*g, None), V, J), gradients)
    f = torch.compile(lambda v, i: neuron(v, i), fullgraph=True, backend="aot_eager") if compiled else neuron
    for _ in range(2):
        results = f(*(args := tensors(V, J)))
        assert [y.requires_grad for y in results] == [True, True, False]
        same(tuple(y.detach() for y in results), values)
        used = [(y, torch.tensor(each)) for y, each in zip(results, g, strict=False) if each is not None]
        same(torch.autograd.grad([y for y, _ in used], args, [each for _, each in used]), gradients)


def test_one_kernel_each_way(monkeypatch):
    f, texts, code = nonlin.activation(lambda a, b: (m.tanh(a) * b, m.exp(a - b), a < b)), [], jit.Code
    monkeypatch.setattr(jit, "Code", lambda text: texts.append(text) or code(text))
    p, q, _ = f(*tensors(V, J))
    (p * q).sum().backward()
    assert sum("@kernel" in text or '@"kernel"' in text for text in texts) == 2


def test_transforms_and_export():
    v, i = (each.detach() for each in tensors(V[:2, :3], J[:2, :3]))

    def transformed(f):
        def reals(v):
            return torch.stack(f(v, i)[:2])

        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(reals(torch.autograd.forward_ad.make_dual(v, i)))[1]
        return torch.vmap(f)(v, i), func.jacrev(reals)(v), func.hessian(lambda v: reals(v).prod(0).sum())(v), tangent

    assert_close(transformed(neuron), transformed(plain_neuron))
    module = type("Neuron", (torch.nn.Module,), {"forward": lambda self, v, i: neuron(v, i)})()
    assert_close(torch.export.export(module, (v, i)).module()(v, i), plain_neuron(v, i))


def test_derivative_out_and_numbers():
    f = nonlin.activation(lambda x, k: [k * x**3, m.exp(k * x)])
    assert f(1.0, 0.0) == (0, 1) and nonlin.activation(lambda x: (x,))(2.0) == (2,)
    assert f.derivative(2.0, 0.0, order=2, wrt=("x", "k")) == ((0, 0), (0, 4))
    same(f.derivative(V, 2.0), [6 * V**2, 2 * np.exp(2 * V)])
    for make in (np.asarray, torch.tensor):
        out = make(V.copy()), make(J.copy()), make(KEEP.copy())
        assert all(a is b for a, b in zip(neuron(*out[:2], out=out), out, strict=True))
        same(out, expected()[0])


def test_inlined_and_checked():
    def twice(v, i):
        _, rest, fired = neuron(v, i)
        return masked(neuron(rest, i)[1], ~fired)

    same((nonlin.activation(twice)(V, J),), [twice(V, J)])
    report = nonlin.check(lambda x: (m.tanh(x), m.log(1 + m.exp(x)), x > 0), dtypes="float32", samples=32)
    assert {fault.quantity for fault in report.faults} == {"value of y[1]", "d/dx of y[1]"}


def test_bad_calls():
    with pytest.raises(TypeError, match="g must be a tuple with an array or None for each of 3 results, got ndarray"):
        neuron.grad(G, V, J)
    with pytest.raises(ValueError, match="out must have an array for each of 3 results, got 1"):
        neuron(V, J, out=V.copy())
    with pytest.raises(ValueError, match="dtype bool"):
        neuron(V, J, out=(V.copy(), V.copy(), V.copy()))
    with pytest.raises(ValueError, match="the output does not determine"):
        neuron.grad_from_output((G, G, None), V, J)
    with pytest.raises(ValueError, match="inplace=True writes one result"):
        nonlin.activation(lambda x, inplace=False: (x, x))(V.copy(), True)


def test_a_lone_comparison_is_a_number_and_other_conditions_are_booleans(place):
    x, keep = place.put(V.astype("f4")), place.put(KEEP)
    assert place.get(nonlin.activation(lambda x: x > 0)(x)).dtype == np.float32
    for formula, args, true in [
        (lambda x, keep: ~keep & (x > 0), (x, keep), ~KEEP & (V > 0)),
        (lambda a, b: a & ~b, (keep, place.put(V > 0)), KEEP & (V <= 0)),
    ]:
        np.testing.assert_array_equal(place.get(nonlin.activation(formula)(*args)), true, strict=True)


@pytest.mark.parametrize("keep", [KEEP, KEEP[0], KEEP[:, :1], KEEP[0, 0], KEEP.T.copy().T], ids=np.shape)
def test_a_boolean_argument_broadcasts(place, keep):
    x, flags = place.put(V), place.put(np.asarray(keep))
    np.testing.assert_array_equal(place.get(masked(x, flags)), np.where(keep & (V < 1), V * V, -1) + keep)
    np.testing.assert_array_equal(place.get(masked.grad(x, x, flags)), np.where(keep & (V < 1), 2 * V * V, 0))


@pytest.mark.parametrize("formula", [lambda keep, x: m.where(keep, 3 * x, 0), lambda keep, x: 3 * x * keep])
def test_a_boolean_tensor_may_come_first(formula):
    f, (keep, x) = nonlin.activation(formula), tensors(KEEP, V.astype("f4"))
    for _ in range(2):
        assert_close(y := f(keep, x), 3 * x * keep)
        assert_close(torch.autograd.grad(y.sum(), x)[0], 3.0 * keep)
    assert_close(f.grad(x.detach(), keep, x.detach(), wrt="x"), 3 * x * keep)
    gradient = jax.grad(lambda x: f(jnp.array(KEEP), x).sum())(jnp.array(V))
    np.testing.assert_array_equal(gradient, np.float32(3) * KEEP, strict=True)


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, jnp.asarray])
def test_a_condition_has_to_be_boolean(make):
    x = make(V)
    masked(x, make(KEEP))
    for other in (V, KEEP.astype(np.int32)):
        with pytest.raises(TypeError, match=r"keep (serves as a condition, so it must be boolean|must have dtype)"):
            masked(x, make(other))
