"""Reductions and dropout on Dask, xarray, pandas, NumPy's subclasses and graph nodes: right, or refused."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.reductions import SOME_QUICKLY, arguments, block, expected, gated

import nonlin
from nonlin import graph
from nonlin import math as m

X, W, V = arguments()
ROWS = X[0, :, 0]
outer = nonlin.activation(lambda a, b: nonlin.dropout(a * b))
noisy = nonlin.activation(lambda x: x + m.uniform(1, 2))


def close(got, wanted):
    assert got.shape == wanted.shape
    assert_allclose(got, wanted, rtol=2e-6, atol=2e-6)


def labelled(x=X):
    coords = {"c": [*"abcd"], "w": np.arange(6) * 10, "wavelength": ("c", [1.0, 2, 3, 4])}
    return xr.DataArray(x, coords, ("n", "c", "h", "w"), "x", {"unit": "K"})


def frame():
    return pd.DataFrame(ROWS, [*"abcd"], [*"uvwxyz"])


@pytest.mark.parametrize("pair", SOME_QUICKLY, ids=str)
def test_dask_reduces_across_chunks(pair):
    y = pair.ours(da.from_array(X, (2, 1, 3, 4)), da.from_array(W, 3), V)
    assert isinstance(y, da.Array) and y.shape == expected(pair, X, W, V).shape
    close(y.compute(scheduler="synchronous"), expected(pair, X, W, V))


def test_dask_keeps_rows_apart_and_sums_gradients_over_all():
    x = da.from_array(X, (1, 4, 2, 6))
    assert nonlin.softmax(x).chunks == nonlin.dropout(x).chunks == x.chunks
    wanted = block.grad(X * X, X, W, W, wrt=("x", "w"))
    for got, each in zip(block.grad(x * x, x, W, W, wrt=("x", "w")), wanted, strict=True):
        close(got.compute(), each)
    close(gated.grad(x[:, :2], x).compute(), gated.grad(X[:, :2], X))
    close(nonlin.logsumexp(x[0, 0, 0].rechunk(2), 0).compute(), np.log(np.exp(X[0, 0, 0]).sum()))
    with pytest.raises(ValueError, match="x must have a known shape"):
        nonlin.softmax(x[x > 0])
    with pytest.raises(TypeError, match="running_mean is updated in place, which Dask arrays cannot be"):
        nonlin.batch_norm(x, np.zeros(4), np.ones(4), training=True)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: da.from_array(x, 10),
        lambda x: xr.DataArray(x, dims=("a", "b")[-x.ndim :]),
        lambda x: xr.DataArray(x, dims=("a", "b")[-x.ndim :]).chunk(10),
        lambda x: pd.DataFrame(x) if x.ndim == 2 else pd.Series(x),
        np.ma.MaskedArray,
    ],
    ids=["dask", "xarray", "xarray of dask", "pandas", "masked"],
)
def test_draws(wrap):
    x = wrap(np.ones((20, 30)))
    for y in (nonlin.dropout(x), outer(wrap(np.ones(30)), x)):
        assert type(y) is type(x) and set(np.asarray(y).flat) == {0, 2}
        assert len(np.unique(np.asarray(y)[:, :20].reshape(2, 10, 2, 10).swapaxes(1, 2).reshape(4, 100), axis=0)) == 4
    assert type(noisy(x)) is type(x) and len(np.unique(np.asarray(noisy(x)).round())) == 2


def test_dropping_what_has_the_shape_of_no_argument():
    for y in (outer(da.ones((20, 1), chunks=7), da.ones(30)), outer(np.ma.ones((20, 1)), np.ones(30))):
        assert len(np.unique(np.asarray(y), axis=0)) == 20


@pytest.mark.parametrize("pair", SOME_QUICKLY, ids=str)
@pytest.mark.parametrize("n", [3, 1])
def test_xarray_aligns_labels(pair, n):
    x = labelled(X[:n])
    w, v = xr.DataArray(W, {"c": x.c.values}), xr.DataArray(V, {"w": x.w.values})
    y = pair.ours(x, w[::-1], v[::-1])
    close(y.values, expected(pair, X[:n], W, V))
    assert y.dims == (("n", "w") if pair.name == "logsumexp" else x.dims) and (y.name, y.attrs) == ("x", x.attrs)
    assert_array_equal(y.w, x.w)


def test_xarray_gradients_reduced_axes_and_refusals():
    x, w = labelled(), xr.DataArray(W, {"c": [*"abcd"]})[::-1]
    got = block.grad(x * x, x.chunk(2), w, w, wrt="w")
    close(got.values, block.grad(X * X, X, W, W, wrt="w")[::-1])
    assert_array_equal(got.c, w.c)
    kept = nonlin.logsumexp(x, 1, keepdim=True)
    assert (kept.dims, kept.shape, set(kept.coords)) == (x.dims, (3, 1, 5, 6), {"w"})
    out = x.copy()
    assert nonlin.softmax(x, out=out) is out
    close(out.values, nonlin.softmax(X))
    with pytest.raises(ValueError, match="out must have the result's dimensions"):
        nonlin.softmax(x, out=out[..., ::-1])
    with pytest.raises(ValueError, match="so their names must too"):
        nonlin.layer_norm(x, 6, xr.DataArray(V, dims="other"))
    square = xr.DataArray(np.eye(3), dims=("a", "b"))
    with pytest.raises(ValueError, match="so their names must too"):
        outer(square, square.T)
    with pytest.raises(TypeError, match="a Dataset has none"):
        nonlin.softmax(x.to_dataset())


def test_pandas():
    x, v = frame(), pd.Series(V, [*"uvwxyz"])
    pd.testing.assert_frame_equal(nonlin.layer_norm(x, 6, v[::-1]), x * 0 + nonlin.layer_norm(ROWS, 6, V))
    pd.testing.assert_frame_equal(nonlin.softmax(x[:1], 0), x[:1] * 0 + 1)
    pd.testing.assert_series_equal(nonlin.logsumexp(x, 1), np.log(np.exp(x).sum(axis=1)))
    pd.testing.assert_series_equal(nonlin.logsumexp(x[:1], 1), np.log(np.exp(x[:1]).sum(axis=1)))
    pd.testing.assert_series_equal(nonlin.softmax(x.u), np.exp(x.u) / np.exp(x.u).sum())
    assert nonlin.logsumexp(x.u, 0) == pytest.approx(np.log(np.exp(x.u).sum()))
    close(nonlin.softmax(x.astype({"u": float})).to_numpy(), nonlin.softmax(ROWS))
    got = nonlin.rms_norm.grad(x[::-1], x, 6, v[::-1], wrt="weight")
    pd.testing.assert_series_equal(got, pd.Series(nonlin.rms_norm.grad(ROWS, ROWS, 6, V, wrt="weight"), v.index)[::-1])
    with pytest.raises(ValueError, match="weight must have the input's labels"):
        nonlin.rms_norm(x, 6, pd.Series(V))
    with pytest.raises(ValueError, match="more than one value for each channel"):
        nonlin.batch_norm(x[:1], None, None, training=True)
    missing = pd.Series([1, None, 2], dtype="Float32")
    assert nonlin.dropout(missing).isna().tolist() == [False, True, False]
    with pytest.raises(ValueError, match="masked or missing"):
        nonlin.softmax(missing)


def test_masked_arrays_and_other_subclasses():
    x, hidden = np.ma.MaskedArray(X, X > 1), np.ma.MaskedArray(W, [0, 1, 0, 0])
    for call in (
        nonlin.softmax,
        lambda x: nonlin.logsumexp(x, 0),
        lambda x: nonlin.softmax(da.from_array(x)).compute(),
    ):
        with pytest.raises(ValueError, match="x has masked or missing elements"):
            call(x)
    close(nonlin.softmax(np.ma.MaskedArray(X, False)), nonlin.softmax(X))
    assert_array_equal(nonlin.dropout(x).mask, x.mask)
    assert_array_equal(nonlin.batch_norm(x, hidden, W * W).mask, x.mask | hidden.mask[:, None, None])

    class Tagged(np.ndarray):
        pass

    y = nonlin.logsumexp(X.view(Tagged), 1)
    assert type(y) is Tagged
    close(y, np.log(np.exp(X).sum(1)))


def test_graph_nodes_refuse():
    x = graph.placeholder("x")
    for call in (nonlin.softmax, nonlin.dropout, lambda x: nonlin.layer_norm(ROWS, 6, x)):
        with pytest.raises(TypeError, match="graph nodes cannot go into a formula with reductions or dropout"):
            call(x)
    for function in (m.sum, m.mean, m.amax):
        with pytest.raises(TypeError, match="graph nodes cannot be reduced"):
            function(x, (0, 1))


def test_the_names_of_reductions_stay_free_for_a_programs_own_nodes(monkeypatch):
    monkeypatch.setattr("nonlin.graph._rules.RULES", {})
    graph.register_gradient("sum", rule := lambda node, g: [g])
    assert graph.lookup_gradient("sum") is rule
