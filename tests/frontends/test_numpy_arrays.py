"""Every kind of NumPy array, and the types that nonlin refuses."""

import array
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from support.processes import python
from support.ulp import same_bits

import nonlin

X = np.linspace(-6, 6, 72, dtype=np.float32).reshape(6, 12)
ALPHA = np.linspace(0.5, 2, 12, dtype=np.float32)


def unaligned(x, _):
    copy = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    copy[...] = x
    return copy


def read_only(x, _):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def mapped(x, folder):
    np.save(path := folder / f"{x.ndim}.npy", x)
    return np.load(path, mmap_mode="r")


def big_endian(x, _):
    return x.astype(x.dtype.newbyteorder(">"))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("awkward", [unaligned, read_only, mapped, big_endian])
def test_awkward_arrays_give_the_same_bits(awkward, dtype, tmp_path):
    x, alpha = X.astype(dtype), ALPHA.astype(dtype)
    odd_x, odd_alpha = awkward(x, tmp_path), awkward(alpha, tmp_path)
    got = [nonlin.celu(odd_x, odd_alpha), *nonlin.celu.grad(odd_x, odd_x, odd_alpha, wrt=("x", "alpha"))]
    expected = [nonlin.celu(x, alpha), *nonlin.celu.grad(x, x, alpha, wrt=("x", "alpha"))]
    assert all(type(a) is np.ndarray and same_bits(a, b) for a, b in zip(got, expected, strict=True))
    assert np.array_equal(odd_x, x)


def test_awkward_arrays_can_be_written_to(tmp_path):
    for x in (unaligned(X, None), big_endian(X, None), np.memmap(tmp_path / "x", np.float32, "w+", shape=X.shape)):
        x[...] = X
        assert nonlin.silu(x, inplace=True) is x
        assert np.array_equal(x, nonlin.silu(X))
    with pytest.raises(ValueError, match="silu: out must be writable"):
        nonlin.silu(read_only(X, None), inplace=True)


def test_the_other_byte_order_needs_no_temporary():
    x = np.ones(1 << 18, ">f4")
    nonlin.silu(x)
    tracemalloc.start()
    nonlin.silu(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_zero_dimensional_and_empty_arrays(shape):
    x, value = np.full(shape, X[0, 0]), nonlin.celu(X, 2.0)[0, 0]
    y = nonlin.celu(x, 2.0)
    assert type(y) is np.ndarray and same_bits(y, np.full(shape, value))
    assert (nonlin.celu.grad(x, x, 2.0, wrt="alpha") == 0) == (x.size == 0)


@pytest.mark.parametrize(
    ("given", "kind", "dtype"),
    [
        (2, np.float64, np.float64),
        (True, np.float64, np.float64),
        (Fraction(1, 2), np.float64, np.float64),
        (10**30, np.float64, np.float64),
        (np.float16(2), np.float16, np.float16),
        (np.int8(2), np.float64, np.float64),
        ([[1, 2.5]], np.ndarray, np.float64),
        ((np.float32(1),), np.ndarray, np.float64),
        ([], np.ndarray, np.float64),
        (np.array([True]), np.ndarray, np.float64),
        (np.arange(3, dtype=np.uint16), np.ndarray, np.float64),
    ],
)
def test_numbers_lists_and_integers(given, kind, dtype):
    y = nonlin.softsign(given)
    assert (type(y), y.dtype) == (kind, dtype)
    wide = np.asarray(given, np.float64)
    np.testing.assert_allclose(y, wide / (1 + wide), rtol=1e-3 if dtype is np.float16 else 1e-15)


def test_a_subclass_keeps_its_type_and_attributes():
    class Tagged(np.ndarray):
        def __array_finalize__(self, source):
            self.tag = getattr(source, "tag", None)

    x = X.view(Tagged)
    x.tag = "volts"
    for got, expected in ((nonlin.mish(x), nonlin.mish(X)), (nonlin.mish.grad(X, x), nonlin.mish.grad(X, X))):
        assert type(got) is Tagged and got.tag == "volts" and same_bits(got, expected)


def test_a_masked_array_keeps_its_mask():
    x = np.ma.array(X, mask=X > 4, fill_value=-9)
    y = nonlin.mish(x)
    assert np.array_equal(y.mask, x.mask) and not np.shares_memory(y.mask, x.mask) and y.fill_value == -9
    assert same_bits(y.compressed(), nonlin.mish(x.compressed()))
    assert nonlin.mish(np.ma.array(X)).mask is np.ma.nomask
    assert nonlin.mish(np.ma.masked).mask
    packed = np.ma.array([1.0, 2, 3, 4, 5, 6], mask=[1, 0, 0, 0, 1, 0])
    assert nonlin.swiglu(packed).mask.tolist() == [True, True, False]
    assert nonlin.swiglu.grad(np.ones(3), packed).mask.tolist() == [True, True, False] * 2


def test_masked_values_reach_no_sum_and_break_no_requirement():
    hidden = np.zeros(X.shape, bool)
    hidden[0], hidden[:, 3] = True, True
    x = np.ma.array(np.where(hidden, np.nan, X), mask=hidden)
    alpha = np.ma.masked_less(np.where(np.arange(12) == 5, -1, ALPHA), 0)
    dx, dalpha = nonlin.scaled_softplus.grad(X, x, alpha, wrt=("x", "alpha"))
    assert np.array_equal(dx.mask, hidden | alpha.mask)
    assert np.flatnonzero(dalpha.mask).tolist() == [3, 5]
    expected = nonlin.scaled_softplus.grad(X[1:], X[1:], ALPHA, wrt="alpha")
    assert same_bits(dalpha.compressed(), np.delete(expected, [3, 5]))
    with pytest.raises(ValueError, match="alpha must be positive"):
        nonlin.scaled_softplus(x, -alpha)


def test_writing_with_masks():
    x, out = np.ma.array(X.copy(), mask=X > 4), np.ma.masked_all_like(X)
    assert nonlin.silu(x, out=out) is out and np.array_equal(out.mask, x.mask)
    assert not nonlin.silu(X, out=out).mask.any()
    with pytest.raises(TypeError, match="silu: out must be a masked array"):
        nonlin.silu(x, out=np.empty_like(X))
    assert nonlin.silu(x, inplace=True) is x and np.array_equal(x.mask, X > 4)
    assert same_bits(x.compressed(), nonlin.silu(X[X <= 4]))


class Convertible:
    shape, dtype = X.shape, X.dtype

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("converted")


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        raise AssertionError("converted")


@pytest.mark.parametrize("stranger", [Convertible(), X.view(WithUnits), array.array("f", [1]), {1.0}, 1j], ids=type)
def test_an_unknown_type_is_refused_with_the_known_ones(stranger):
    known = "NumPy.*PyTorch.*JAX.*TensorFlow.*Dask.*xarray.*pandas"
    with pytest.raises(TypeError, match=f"mish: x must be .*{known}.* got {type(stranger).__name__}"):
        nonlin.mish(stranger)
    with pytest.raises(TypeError, match=f"elu: alpha must be .*{known}"):
        nonlin.elu(X, stranger)


@pytest.mark.parametrize("inner", [Convertible(), np.ma.masked_array([1.0], [True]), "1", None], ids=type)
def test_a_list_does_not_hide_an_unknown_type(inner):
    with pytest.raises(TypeError, match=f"mish: x .* a list that holds {type(inner).__name__}"):
        nonlin.mish([[1.0], [inner]])


def test_a_front_end_is_loaded_only_for_its_arrays():
    libraries = {"jax", "tensorflow", "keras", "dask", "xarray", "pandas"}
    script = f"import sys, nonlin; nonlin.relu([1]); print([m for m in sys.modules if {libraries} & set(m.split('.'))])"
    assert python(script).stdout == "[]\n"
