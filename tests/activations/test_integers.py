"""Integer data stays exact, whatever holds its bounds and wherever it is computed."""

import operator
from contextlib import contextmanager, nullcontext

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import torch
from support import optional
from support.x64 import enable_x64

import nonlin
from nonlin import graph
from nonlin import math as m
from nonlin._frontends import numpy as numpy_frontend
from nonlin._frontends.torch import devices

BIG = 2**62 + 1  # its nearest float64s are 1,024 apart


@nonlin.activation(integers=True)
def at_most(x, limit=BIG):
    """No requirement makes a repeated call look at the number."""
    return m.where(x > limit, limit, x)


@contextmanager
def without_kernels(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "can_compile", lambda: False)
        devices.guards.forget()
        yield
    devices.guards.forget()


def strided(array):
    """With a layout that no other place has left a plan for."""
    return np.repeat(array, 3)[::3] if array.ndim else array


# Each has its context, and how a NumPy array gets there.
PLACES = {
    "numpy": (nullcontext, np.asarray),
    "torch": (nullcontext, torch.from_numpy),
    "triton": (devices.interpreting, torch.from_numpy),
    "jax": (enable_x64, jax.numpy.asarray),
    "dask": (nullcontext, da.from_array),
    "portable numpy": (lambda: without_kernels(numpy_frontend), strided),
    "portable torch": (lambda: without_kernels(devices), torch.from_numpy),
}


@pytest.fixture(params=PLACES)
def put(request):
    if request.param == "triton":
        optional.triton()
    context, convert = PLACES[request.param]
    with context():
        yield convert


def around(dtype, *points):
    info = np.iinfo(dtype)
    near = [point + step for point in (info.min, 0, info.max, *points) for step in (-1, 0, 1)]
    return np.array([each for each in near if info.min <= each <= info.max], dtype)


def clamped(x, low, high):
    info = np.iinfo(x.dtype)
    return [min(max(min(max(each, low), high), info.min), info.max) for each in x.tolist()]


def listed(y):
    return np.asarray(y).tolist()


def test_large_bounds_of_every_kind(put):
    x = around(np.int64, -BIG, BIG)
    holders = [int, np.int64, lambda n: put(np.array(n)), lambda n: put(np.full(x.shape, n))]
    for holder in holders:
        for low, high in [(-5, 5), (-BIG, BIG), (BIG, BIG + 1), (-5, 5), (-(2**63) + 1, 2**63 - 2)]:
            assert listed(nonlin.hardtanh(put(x), holder(low), holder(high))) == clamped(x, low, high)
        with pytest.raises(ValueError, match="min_val must not exceed max_val"):
            listed(nonlin.hardtanh(put(x), holder(BIG + 1), holder(BIG)))
    with pytest.raises(ValueError, match="min_val must not exceed max_val"):
        nonlin.hardtanh(put(x), 2**24 + 1, 2**24)
    with pytest.raises(ValueError, match="min_val must not exceed max_val"):
        nonlin.hardtanh(put(x), BIG, float(BIG - 1))


def test_a_large_int_after_small_ones_and_as_a_default(put):
    x = around(np.int64, BIG)
    for limit in (3, 4, BIG, BIG - 2, 5, 2**70):
        assert listed(at_most(put(x), limit)) == clamped(x, -(2**63), limit)
    for _ in range(2):
        assert listed(at_most(put(x))) == clamped(x, -(2**63), BIG)


def test_unsigned_data_and_bounds(put, request):
    if "portable torch" in request.node.name:
        pytest.skip("PyTorch cannot compare uint64")
    x, top = around(np.uint64, BIG, 2**64 - 3), 2**64 - 3
    for low, high in [(BIG, top), (-BIG, np.uint64(top)), (put(np.array(-BIG)), put(np.array(top, np.uint64)))]:
        assert listed(nonlin.hardtanh(put(x), low, high)) == clamped(x, int(low), top)
    x = around(np.int64, BIG)
    assert listed(nonlin.hardtanh(put(x), BIG, top)) == clamped(x, BIG, top)


@pytest.mark.parametrize(("data", "bounds"), [("int8", "int64"), ("uint8", "int8"), ("int16", "float32")])
def test_arrays_of_bounds_saturate(put, data, bounds):
    x, most = around(data), 100 if bounds == "int8" else 2**40
    low, high = put(np.array(-most, bounds)), put(np.array(most, bounds))
    assert listed(nonlin.hardtanh(put(x), low, high)) == clamped(x, -most, most)


def test_out_and_inplace():
    for put in (np.array, torch.tensor):
        x, out = put(around(np.int64, BIG)), put(around(np.int64, 7))
        expected = clamped(np.asarray(x), 0, BIG)
        assert nonlin.hardtanh(x, 0, BIG, out=out) is out and listed(out) == expected
        assert nonlin.hardtanh(x, 0, BIG, inplace=True) is x and listed(x) == expected


def test_floats_take_a_large_int_as_a_number():
    x = torch.tensor([1.0, 1e30], requires_grad=True)
    nonlin.hardtanh(x, -BIG, BIG).sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_under_transforms_and_behind_other_front_ends():
    x = around(np.int64, -BIG, BIG)
    expected, tensor = clamped(x, -BIG, BIG), torch.from_numpy(x)

    def f(x, low=-BIG, high=BIG):
        return nonlin.hardtanh(x, low, high)

    assert listed(torch.vmap(f)(tensor)) == listed(f(pd.Series(x))) == expected
    assert listed(torch.vmap(f)(tensor, torch.full(x.shape, -BIG), torch.full(x.shape, BIG))) == expected
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
    for high in (5, BIG, BIG + 1):
        assert listed(compiled(tensor, -BIG, high)) == clamped(x, -BIG, high)
    with enable_x64():
        assert listed(jax.jit(f)(x)) == listed(jax.jit(f)(x, -BIG, BIG)) == expected
    node = at_most(nonlin.hardtanh(graph.variable("x", x), -BIG, BIG + 1), BIG)
    assert listed(graph.Executor([node]).run()[0]) == expected


@pytest.mark.parametrize(("dtype", "constants"), [("int64", [BIG, -BIG]), ("uint8", [300, -1, 0.5, np.inf, np.nan])])
def test_constants_in_a_formula(put, dtype, constants):
    tests = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    pairs = [(test, constant) for test in tests for constant in constants]

    @nonlin.activation(integers=True)
    def compared(x):
        return (*(m.where(test(x, constant), 1, 0) for test, constant in pairs), m.where(x > 0, constants[0], x))

    x = around(dtype, BIG, -BIG)
    *found, selected = map(listed, compared(put(x)))
    assert found == [[int(test(each, constant)) for each in x.tolist()] for test, constant in pairs]
    assert selected == [min(constants[0], np.iinfo(dtype).max) if each > 0 else each for each in x.tolist()]
