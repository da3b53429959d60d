"""Random ranks, shapes, strides, alignments, broadcasts and dtypes, between protected pages.

Values are small multiples of 1/4 and the functions are piecewise polynomials. Every product and sum is then exact, and
NumPy's float64 result, rounded once, is the only right answer.
"""

from math import prod

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.cases import DTYPES
from support.fences import Fenced, extent
from support.places import TorchPlace
from support.processes import isolated, linux_only

import nonlin

pytestmark = linux_only
SIZES = st.sampled_from([2, 3, 1, 2, 5, 7, 1, 8, 17, 31, 33, 63, 64, 65, 130, 257, 513, 1500, 9001, 3, 4, 0])


def examples(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.long)])


def search(check, count):
    nonlin.set_num_threads(3)
    options = {"deadline": None, "database": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}
    settings(max_examples=count, **options)(given(st.data())(check))()


class Layouts:
    """Draws arrays. Tensors need strides that are whole elements and not negative."""

    def __init__(self, data, tensors=False):
        self.draw, self.tensors = data.draw, tensors
        self.rng = np.random.default_rng(self.draw(st.integers(0, 99)))
        self.shape = ()
        for size in self.draw(st.lists(SIZES, max_size=6)):
            self.shape += (size if max(prod(self.shape), 1) * size <= 150_000 else 2,)

    def empty(self, shape, dtype, overlapping=False):
        draw = self.draw
        pitch = dtype.itemsize + (0 if self.tensors else draw(st.sampled_from([0, 0, 0, 0, 1])))  # a packed record
        kind = draw(st.sampled_from(["dense", "permuted", "gaps", *["any"] * overlapping]))
        strides, step = [0] * len(shape), pitch
        for axis in reversed(range(len(shape))) if kind == "dense" else draw(st.permutations(range(len(shape)))):
            if kind == "gaps" and step < 1 << 20:
                step = step * draw(st.integers(1, 2)) + pitch * draw(st.integers(0, 1))
            strides[axis] = pitch * draw(st.integers(0, 5)) if kind == "any" else step
            step *= max(shape[axis], 1)
            if kind != "dense" and not self.tensors and draw(st.booleans()):
                strides[axis] *= -1
        low, high = extent(shape, strides, dtype.itemsize)
        fence, margin = Fenced(high - low + 64), 0 if self.tensors else draw(st.sampled_from([0, 0, 0, 1, 3, 36]))
        return fence, fence.array(shape, dtype, strides, at_end=draw(st.booleans()), margin=margin)

    def filled(self, shape, dtype, overlapping=True):
        _, array = self.empty(shape, dtype, overlapping)
        array[...] = self.rng.integers(-8, 9, shape) / 4
        return array

    def broadcast(self, dtype, numbers=True):
        """An array that broadcasts to the shape, or a Python number."""
        if numbers and not self.draw(st.integers(0, 3)):
            return self.draw(st.integers(-8, 8)) / 4
        kept = self.shape[self.draw(st.integers(0, len(self.shape))) :]
        return self.filled(tuple(size if self.draw(st.booleans()) else 1 for size in kept), dtype)


def wide(*values):
    return [np.array(each, np.float64) for each in values]


def summed(terms, whole, like):
    terms, shape = np.broadcast_to(terms, whole), np.shape(like)
    padded = (1,) * (len(whole) - len(shape)) + shape
    return terms.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def assert_exact(got, expected, dtype=None):
    assert dtype is None or got.dtype == dtype
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(*wide(got, np.asarray(expected).astype(got.dtype)), strict=True)


def star_relu(g, x, scale, bias):
    g, x, scale, bias = wide(g, x, scale, bias)
    positive = np.maximum(x, 0)
    terms = (2 * g * scale * positive, g * positive**2, g)
    return scale * positive**2 + bias, [summed(t, g.shape, v) for t, v in zip(terms, (x, scale, bias), strict=True)]


def three_inputs(data):
    layouts, dtype = Layouts(data), data.draw(st.sampled_from(DTYPES))
    x = layouts.filled(layouts.shape, dtype) if data.draw(st.integers(0, 4)) else layouts.broadcast(dtype, False)
    args = x, *(layouts.broadcast(data.draw(st.sampled_from([dtype, *DTYPES]))) for _ in range(2))
    g = layouts.filled(np.broadcast_shapes(*map(np.shape, args)), dtype)
    before = wide(g, *args)
    y, gradients = star_relu(g, *args)

    fence, out = layouts.empty(g.shape, dtype) if data.draw(st.booleans()) else (None, None)
    assert_exact(nonlin.star_relu(*args, out=out), y, dtype)
    assert fence is None or fence.holds_only(out)

    wanted = data.draw(st.lists(st.integers(0, 2), min_size=1, unique=True))
    found = nonlin.star_relu.grad(g, *args, wrt=tuple(("x", "scale", "bias")[k] for k in wanted))
    for k, got in zip(wanted, found, strict=True):
        assert_exact(got, gradients[k], getattr(args[k], "dtype", None))
    assert all(np.array_equal(a, b) for a, b in zip(before, wide(g, *args), strict=True))


def packed_and_in_place(data):
    layouts, dtype = Layouts(data), data.draw(st.sampled_from(DTYPES))
    shape = layouts.shape or (1,)
    x, g = layouts.filled((*shape[:-1], 2 * shape[-1]), dtype, overlapping=False), layouts.filled(shape, dtype)
    (gate, up), (weights,) = np.split(*wide(x), 2, -1), wide(g)
    assert_exact(nonlin.reglu(x), np.maximum(gate, 0) * up, dtype)
    nonlin.reglu.grad(g, x, out=x)
    assert_exact(x, np.concatenate([weights * up * (gate > 0), weights * np.maximum(gate, 0)], -1))


def overlapping_out(data):
    """Two views of one buffer: the call is refused exactly when writing could change what is read or written."""
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=2))
    buffer = np.arange(-32.0, 32.0, dtype=np.float32)
    views = st.tuples(st.integers(30, 33), st.lists(st.integers(-5, 5), min_size=len(shape), max_size=len(shape)))
    x, out = (
        np.ndarray(shape, "f4", buffer, 4 * at, [4 * s for s in steps])
        for at, steps in data.draw(st.tuples(views, views))
    )
    read, written, before = x.flatten().tolist(), out.flatten().tolist(), buffer.copy()
    if len(set(written)) == len(written) and (read == written or not set(read) & set(written)):
        assert nonlin.hardtanh(x, -1.0, 2.0, out=out).flatten().tolist() == np.clip(read, -1, 2).tolist()
    else:
        with pytest.raises(ValueError, match="overlap"):
            nonlin.hardtanh(x, -1.0, 2.0, out=out)
        assert np.array_equal(buffer, before)


def through_autograd(data):
    import torch

    layouts, dtype, place = Layouts(data, tensors=True), data.draw(st.sampled_from(DTYPES)), TorchPlace()
    x, g, slope = layouts.filled(layouts.shape, dtype), layouts.filled(layouts.shape, dtype), layouts.broadcast(dtype)
    learned = isinstance(slope, np.ndarray) and data.draw(st.booleans())
    tensors = [place.put(x).requires_grad_(), place.put(slope) if isinstance(slope, np.ndarray) else slope]
    if learned:
        tensors[1].requires_grad_()
    y = nonlin.leaky_relu(*tensors, save=None if learned else data.draw(st.sampled_from([None, "mask", "input"])))
    found = torch.autograd.grad(y, tensors[: 1 + learned], place.put(g))
    x, g, slope = wide(x, g, slope)
    assert_exact(place.get(y), np.where(x > 0, x, slope * x), dtype)
    for got, expected in zip(
        found, [np.where(x > 0, g, slope * g), summed(g * np.minimum(x, 0), x.shape, slope)], strict=False
    ):
        assert_exact(place.get(got), expected, dtype)


@examples(35, 500)
@isolated
def test_three_inputs_and_their_gradients(count):
    search(three_inputs, count)


@examples(15, 200)
@isolated
def test_packed_and_in_place(count):
    search(packed_and_in_place, count)


@examples(100, 2000)
@isolated
def test_overlapping_out(count):
    search(overlapping_out, count)


@examples(20, 400)
@isolated
def test_tensors_through_autograd(count):
    search(through_autograd, count)
