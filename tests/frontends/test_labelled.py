"""xarray and pandas."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal, assert_series_equal
from xarray.testing import assert_identical

import nonlin

X = np.linspace(-5, 5, 24, dtype=np.float32).reshape(4, 6)
G, ALPHA = np.cos(X), np.linspace(0.5, 2, 4, dtype=np.float32)
ROWS, COLUMNS = list("abcd"), [10, 20, 30, 40, 50, 60]


def grid(values):
    coords = {"row": ROWS, "column": COLUMNS[: values.shape[1]], "height": ("row", [1, 2, 3, 4]), "day": 7}
    return xr.DataArray(values, coords, ("row", "column"), name="signal", attrs={"source": "probe"})


def by_row(values):
    return xr.DataArray(values, {"row": ROWS}, ("row",), name="alpha")


def test_a_data_array_keeps_its_labels():
    assert_identical(nonlin.mish(grid(X)), grid(nonlin.mish(X)))
    assert_identical(nonlin.mish(grid(X).variable), grid(nonlin.mish(X)).variable)
    assert_identical(nonlin.mish(grid(X)[0, 0]), grid(nonlin.mish(X))[0, 0])
    assert_identical(nonlin.mish(grid(X).stack(cell=[...])), grid(nonlin.mish(X)).stack(cell=[...]))
    assert_identical(nonlin.mish.derivative(grid(X), order=2), grid(nonlin.mish.derivative(X, order=2)))
    assert_identical(nonlin.elu.grad_from_output(G, grid(X)), grid(nonlin.elu.grad_from_output(G, X)))


@pytest.mark.parametrize(("f", "name"), [(nonlin.celu, "alpha"), (nonlin.prelu, "weight")])
def test_parameters_align_by_name_and_label(f, name):
    alpha = by_row(ALPHA)[::-1]
    assert_identical(f(grid(X), alpha), grid(f(X, ALPHA[:, None])))
    assert_identical(f(grid(X).T, alpha), grid(f(X, ALPHA[:, None])).T)
    dx, dalpha = f.grad(grid(G).T, grid(X), alpha, wrt=("x", name))
    expected = f.grad(G, X, ALPHA[:, None], wrt=("x", name))
    assert_identical(dx, grid(expected[0]))
    assert_identical(dalpha, by_row(expected[1][:, 0])[::-1])


def test_a_parameter_may_add_a_dimension():
    alpha = xr.DataArray(ALPHA[:2], {"trial": [1, 2]}, ("trial",))
    y = nonlin.celu(grid(X), alpha)
    assert y.dims == ("row", "column", "trial")
    assert_identical(y.sel(trial=2, drop=True), grid(nonlin.celu(X, ALPHA[1])))
    assert nonlin.celu.grad(y, grid(X), alpha).dims == ("row", "column")


def test_plain_arrays_go_by_position():
    weight = np.linspace(0, 1, 6)
    assert_identical(nonlin.prelu(grid(X), weight), grid(nonlin.prelu(X, weight)))
    assert np.array_equal(
        nonlin.prelu.grad(G, grid(X), weight, wrt="weight"), nonlin.prelu.grad(G, X, weight, wrt="weight")
    )


def test_a_packed_gate_has_the_labels_of_its_first_half():
    y = nonlin.swiglu(grid(X))
    assert_identical(y, grid(nonlin.swiglu(X)))
    assert_identical(nonlin.swiglu.grad(y.T, grid(X)), grid(nonlin.swiglu.grad(y.data, X)))
    assert_identical(nonlin.glu.derivative(grid(X), 0), grid(nonlin.glu.derivative(X, 0)))


def test_a_dataset_is_taken_variable_by_variable():
    def both(values):
        return xr.Dataset({"u": grid(values), "v": grid(values)[:, 0].drop_vars("column")}, {"z": [1]}, {"run": 3})

    assert_identical(nonlin.prelu(both(X), by_row(ALPHA)), both(nonlin.prelu(X, ALPHA[:, None])))
    got = nonlin.celu.grad(both(G), both(X), by_row(ALPHA), wrt="alpha")
    shares = [nonlin.celu.grad(G[:, :n], X[:, :n], ALPHA[:, None], wrt="alpha")[:, 0] for n in (6, 1)]
    assert_identical(got, by_row(sum(shares)))


def test_xarray_over_dask_stays_lazy():
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")):
        x = grid(X).chunk(row=2)
        found = nonlin.celu(x, by_row(ALPHA)), nonlin.celu.grad(x, x, by_row(ALPHA), wrt="alpha")
        drawn = nonlin.rrelu(x, training=True)
    assert all(isinstance(each.data, da.Array) for each in (*found, drawn))
    assert_identical(found[0].compute(), nonlin.celu(grid(X), by_row(ALPHA)))
    assert_identical(found[1].compute(), nonlin.celu.grad(X, grid(X), by_row(ALPHA), wrt="alpha"))


def test_xarray_can_be_written_to():
    x, out = grid(X.copy()), grid(np.zeros_like(X)).T
    assert nonlin.silu(x, out=out) is out and nonlin.silu(x, inplace=True) is x
    assert_identical(x, grid(nonlin.silu(X)))
    assert_identical(out.T, x)


def table(values):
    return pd.DataFrame(values, pd.Index(ROWS, name="row"), pd.Index(COLUMNS[: values.shape[1]], name="column"))


def test_pandas_objects_keep_their_labels():
    x = table(X)
    x.attrs["source"] = "probe"
    assert_frame_equal(nonlin.mish(x), table(nonlin.mish(X)), check_exact=True)
    assert_series_equal(nonlin.mish(x[20]), table(nonlin.mish(X))[20], check_exact=True)
    assert_frame_equal(nonlin.swiglu(x), table(nonlin.swiglu(X)))
    assert_frame_equal(nonlin.swiglu.grad(table(G[:, :3]), x), table(nonlin.swiglu.grad(G[:, :3], X)))
    assert_frame_equal(nonlin.mish(x.iloc[:0]), x.iloc[:0])
    assert nonlin.mish(x).attrs == x.attrs
    assert nonlin.rrelu(x, training=True).index.equals(x.index)


@pytest.mark.parametrize(("f", "name"), [(nonlin.celu, "alpha"), (nonlin.prelu, "weight")])
def test_a_series_aligns_with_the_columns(f, name):
    values = np.linspace(0.5, 2, 6, dtype=np.float32)
    alpha = pd.Series(values, COLUMNS, name="alpha").iloc[::-1]
    assert_frame_equal(f(table(X), alpha), table(f(X, values)))
    assert_series_equal(f(table(X).loc["a"], alpha), table(f(X, values)).loc["a"])
    dx, dalpha = f.grad(table(G).iloc[::-1], table(X), alpha, wrt=("x", name))
    expected = f.grad(G, X, values, wrt=("x", name))
    assert_frame_equal(dx, table(expected[0]))
    assert_series_equal(dalpha, pd.Series(expected[1], COLUMNS, name="alpha").iloc[::-1])


def test_each_column_keeps_its_dtype_and_its_missing_values():
    columns = {"single": X[0, :3], "whole": [-1, 2**60 + 1, 3], "gaps": pd.array([-1.5, None, 2], "Float32")}
    x = pd.DataFrame(columns | {"counts": pd.array([None, -2, 9], "Int8")})
    expected = {"single": np.zeros(3, "f"), "whole": [0, 2**60 + 1, 3], "gaps": pd.array([0, None, 2], "Float32")}
    assert_frame_equal(nonlin.relu(x), pd.DataFrame(expected | {"counts": pd.array([None, 0, 9], "Int8")}))
    assert_series_equal(nonlin.leaky_relu(x["gaps"], 2), pd.Series([-3, None, 2], dtype="Float32", name="gaps"))
    slopes = pd.Series([1.0, 2, 3, 4], x.columns)
    assert nonlin.leaky_relu(x, slopes)["counts"].tolist() == [pd.NA, -8, 9]
    total = nonlin.leaky_relu.grad(np.ones(x.shape), x, slopes, wrt="negative_slope")
    assert total.tolist() == pytest.approx([X[0, :3].sum(), -1, -1.5, -2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nonlin.elu(grid(X), by_row(ALPHA)[:3]), ValueError, "elu: alpha must have the input's labels"),
        (lambda: nonlin.elu(grid(X), xr.DataArray(ALPHA, dims="column")), ValueError, "elu: alpha must have size 6"),
        (lambda: nonlin.elu(grid(X), np.ones((2, 1, 1))), ValueError, "elu: an array without labels must fit"),
        (lambda: nonlin.elu(grid(X), table(X)), TypeError, "elu: alpha .* got DataFrame from pandas"),
        (lambda: nonlin.elu(grid(X).chunk(), inplace=True), TypeError, "elu: out= and inplace=True"),
        (lambda: nonlin.elu(grid(X), out=grid(X.copy())[::-1]), ValueError, "elu: out must have the input's labels"),
        (lambda: nonlin.elu.grad(by_row(ALPHA), grid(X)), ValueError, "elu: g must have the output's shape"),
        (lambda: nonlin.glu(grid(X[:, :5])), ValueError, "glu: x must have an even size"),
        (lambda: nonlin.elu(table(X), pd.Series(ALPHA)), ValueError, "elu: alpha must have the input's labels"),
        (lambda: nonlin.elu(table(X), np.ones((2, 1, 1))), ValueError, "elu: an array without labels must fit"),
        (lambda: nonlin.elu(table(X), inplace=True), TypeError, "elu: out= and inplace=True need .* pandas"),
        (lambda: nonlin.elu(table(X).assign(word="a")), TypeError, "elu: x must have .*dtype"),
        (lambda: nonlin.elu(pd.Series([1.0], dtype="category")), TypeError, "elu: x must have .*dtype"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_levels_of_an_index_are_matched_by_name():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["a", "b"])
    x, slope = pd.Series(-1.0, index), pd.Series([1.0, 2.0, 3.0, 4.0], index)
    for swapped in (slope.swaplevel(), slope.swaplevel().sort_index()):
        pd.testing.assert_series_equal(nonlin.leaky_relu(x, swapped), -slope)
        gradient = nonlin.leaky_relu.grad(slope, x, swapped, wrt="negative_slope")
        pd.testing.assert_series_equal(gradient, -swapped)


@pytest.mark.parametrize("last", [np.array(["a", "b"]), np.broadcast_to(-1.0, 2)], ids=["strings", "read-only"])
def test_a_dataset_with_a_bad_variable_is_not_written_to(last):
    dataset = xr.Dataset({"first": ("x", -np.ones(2)), "last": ("x", last)})
    with pytest.raises((TypeError, ValueError), match="relu"):
        nonlin.relu(dataset, inplace=True)
    assert (dataset["first"] == -1).all()
