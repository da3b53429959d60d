"""Ops with a frame on the portable backend, under NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.processes import python
from support.reductions import (
    PAIRS,
    SOME_QUICKLY,
    SPECIAL_ROWS,
    amax,
    arguments,
    assert_gradients,
    block,
    expected,
    far_from_zero,
)
from torch.utils._pytree import tree_map_only

import nonlin
from nonlin import math as m
from nonlin._frontends import numpy as numpy_frontend
from nonlin._frontends.numpy_library import NUMPY


class Narrow(torch.Tensor):
    """A tensor that no kernel can read and that, like one on MPS, cannot be float64."""

    def __new__(cls, inner):
        if inner.dtype is torch.float64:
            raise TypeError("no float64")
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def narrow(array):
    return Narrow(torch.from_numpy(array))


@pytest.fixture
def portably(monkeypatch):
    """Calls on arrays that a kernel has not seen. One of a subclass is never remembered."""

    class Unseen(np.ndarray):
        pass

    def call(f, x, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(numpy_frontend, "can_compile", lambda: False)
            patch.setattr(numpy_frontend, "Plan", None)
            patch.setattr(numpy_frontend, "_key", lambda values: object())
            return np.asarray(f(x.view(Unseen), *args, **kwargs))

    return call


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_values_under_numpy(pair, portably):
    for dtype, tolerance in ((np.float32, 2e-6), (np.float64, 1e-14), (np.float16, 2e-3)):
        for args in (arguments(dtype=dtype), arguments(1, 1, dtype), arguments(2, 1, dtype)):
            y, wanted = portably(pair.ours, *args), expected(pair, *args)
            assert (y.shape, y.dtype) == (wanted.shape, dtype)
            assert_allclose(y, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("pair", SOME_QUICKLY, ids=str)
def test_values_and_gradients_without_float64(pair):
    args = arguments(h=20)
    g = np.sin(np.float32(wanted := expected(pair, *args)) * 9)
    tensors = [narrow(each).requires_grad_() for each in args]
    y = pair.ours(*tensors)
    gradients = torch.autograd.grad(y, tensors, narrow(g), allow_unused=True)
    assert_allclose(y.inner, wanted, rtol=2e-6, atol=2e-6)
    assert_gradients(pair, g, args, [None if each is None else each.inner.numpy() for each in gradients])


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_statistics_and_special_values(library, portably):
    call = portably if library == "numpy" else lambda f, x, *args: f(narrow(x), *args).inner
    x, wanted = far_from_zero()
    assert_allclose(call(nonlin.layer_norm, x, 1000), wanted, atol=1e-6)
    assert_array_equal(call(nonlin.rms_norm, np.full((2, 3000), 6e4, np.float16), 3000), 1)
    assert_array_equal(call(amax, SPECIAL_ROWS), SPECIAL_ROWS.max(-1, keepdims=True))
    assert_array_equal(call(amax, np.zeros((2, 0), np.float32)), [[-np.inf]] * 2)
    centred = nonlin.activation(lambda x: x - m.mean(x, -1))
    assert_array_equal(call(centred, np.float32([1, np.inf])), [-np.inf, np.nan])


def test_backward_sees_the_deviations_that_forward_saw():
    rows, standard = far_from_zero()
    x, weight = narrow(rows).requires_grad_(), narrow(np.ones(1000, np.float32)).requires_grad_()
    (got,) = torch.autograd.grad(nonlin.layer_norm(x, 1000, weight), weight, torch.ones_like(x))
    assert_allclose(got.inner, standard.sum(0), atol=2e-6)


def test_channels_last_stays():
    x, w, _ = map(torch.from_numpy, arguments())
    x = x.contiguous(memory_format=torch.channels_last)
    assert block(Narrow(x), w, w).stride() == x.stride()


DRAWS = """
    import numpy as np, nonlin
    from nonlin import math as m
    twice = nonlin.activation(lambda x, b: nonlin.dropout(x * b, 0.3) + m.uniform(0, 1))
    x = np.ones((7, 3, 11), np.float32)
    np.random.seed(0)
    found = [nonlin.dropout(x), nonlin.dropout(x.transpose(1, 2, 0)), twice(x[0], x[:, :1]), nonlin.dropout(x[0, 0, 0])]
    found += [nonlin.dropout(x[:0])]
    text = str([each.tolist() for each in found])
"""


def test_the_draws_are_the_kernels():
    scope = {}
    exec("if True:" + DRAWS, scope)
    assert python(DRAWS + "    print(text)", env={"NONLIN_CPU": "portable"}).stdout.strip() == scope["text"]


def test_pytorch_draws_as_numpy_does():
    from nonlin._backends.portable.philox import draws
    from nonlin._frontends.torch.portable import CPU_LIBRARY

    seeds = np.array([2**63 - 2, 5])
    assert_array_equal(draws(torch.from_numpy(seeds), 3, 101, CPU_LIBRARY), draws(seeds, 3, 101, NUMPY))
