"""Reductions on arrays of random layouts between protected pages, in place, and from many threads."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cases import DTYPES
from support.fences import Fenced, extent
from support.processes import isolated, linux_only
from support.ulp import same_bits

import nonlin
from nonlin import math as m


@nonlin.activation
def norm(x, w, b, dim, groups=None):
    deviation = x - m.mean(x, dim, groups=groups)
    return m.tanh(deviation * m.rsqrt(m.mean(deviation * deviation, dim, groups=groups) + 0.5) * w + b)


halved_norm = nonlin.activation(lambda x, w, b, dim: norm._formula.function(x, w, b, dim, 2))


@nonlin.activation
def softened(x, w, b, dim):
    return nonlin.softmax(x, dim) * w + b


def _mean(x, dim, groups):
    if not groups:
        return x.mean(dim, keepdims=True)
    return np.concatenate([half * 0 + half.mean(dim, keepdims=True) for half in np.split(x, 2, dim[0])], dim[0])


def _summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(k for k, size in enumerate(shape) if size == 1), keepdims=True)


def expected(f, dim, *arrays):
    """The value and the three gradients, derived by hand."""
    g, x, w, b = (each.astype(np.float64) for each in arrays)
    if f is softened:
        unit = np.exp(x) / np.exp(x).sum(dim, keepdims=True)
        y, dx = unit * w + b, unit * (g * w - (g * w * unit).sum(dim, keepdims=True))
    else:
        groups = f is halved_norm
        deviation = x - _mean(x, dim, groups)
        scale = (_mean(deviation**2, dim, groups) + 0.5) ** -0.5
        y = np.tanh((unit := deviation * scale) * w + b)
        g = g * (1 - y * y)
        dx = scale * (g * w - _mean(g * w, dim, groups) - unit * _mean(g * w * unit, dim, groups))
    return y, dx, _summed_to(g * unit, w.shape), _summed_to(g, b.shape)


def fenced(rng, shape, dtype, *, repeats=False):
    """(its memory, an array whose axes are in any order, with any gaps and directions)."""
    order, strides, step = [*range(len(shape))], [0] * len(shape), dtype.itemsize
    kind = rng.choice(["dense", "dense", "channels last", "any order", "anything", "anything"])
    if kind != "dense":
        order = [*order[:1], *order[2:], *order[1:2]] if kind == "channels last" else rng.sample(order, len(order))
    for axis in reversed(order):
        factor = rng.choice([1, 1, 1, -1, 2, -2, *[0] * repeats]) if kind == "anything" else 1
        strides[axis] = step * factor
        step = abs(strides[axis]) * (shape[axis] + (kind == "anything") * rng.choice([0, 0, 1])) or step
    low, high = extent(shape, strides, dtype.itemsize)
    memory = Fenced(high - low)
    return memory, memory.array(shape, dtype, strides, at_end=rng.random() < 0.5)


def check_layout(seed, dtype):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    sizes = rng.choice([[1, 2, 3, 4, 7, 16, 33], [1, 2, 5, 6, 31, 64, 130, 515, 4100, 35_002]])
    while np.prod(shape := tuple(rng.choice(sizes) for _ in range(rng.randint(1, 5))), dtype=float) > 300_000:
        pass
    dim = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    f = rng.choice([norm, softened, *[halved_norm] * 2 * (shape[dim[0]] % 2 == 0)])
    small = [tuple(rng.choice([size, 1]) for size in shape[rng.randint(0, len(shape)) :]) for _ in range(2)]
    other = rng.choice([dtype, np.promote_types("f4", dtype if dtype.itemsize > 2 else "f4")])
    layouts = [(shape, dtype), (shape, dtype), *((each, other) for each in small)]
    g, x, w, b = arrays = [fenced(rng, *each, repeats=True)[1] for each in layouts]
    for array in arrays:
        array[...] = values.normal(size=array.shape)
    memories, outs = zip(*(fenced(rng, *each) for each in layouts), strict=True)
    where = seed, f, dim, [(each.dtype, each.shape, each.strides) for each in (*arrays, *outs)]
    print(where, flush=True)
    before = [each.copy() for each in arrays]

    nonlin.set_num_threads(3)
    f(x, w, b, dim, out=outs[0])
    f.grad(g, x, w, b, dim, wrt=("x", "w", "b"), out=outs[1:])
    found = [each.copy() for each in outs]
    assert all(map(Fenced.holds_only, memories, outs)) and all(map(same_bits, arrays, before)), where
    unit = {2: 2.0**-7, 4: 2.0**-19, 8: 2.0**-40}[dtype.itemsize]
    for k, (got, true) in enumerate(zip(found, expected(f, dim, *arrays), strict=True)):
        terms = x.size // true.size if 0 not in g.strides + x.strides else (x.size // true.size) ** 2
        scale = max(np.abs(true).max(), terms**0.5, np.abs(w.astype("f8")).max() * np.abs(g.astype("f8")).max())
        fits = np.abs(true) < 60_000  # in float16
        assert np.all(np.abs(got.astype("f8") - true)[fits] <= unit * scale), (k, where)

    nonlin.set_num_threads(1)
    f(x, w, b, dim, out=outs[0])
    f.grad(g, x, w, b, dim, wrt=("x", "w", "b"), out=outs[1:])
    assert all(map(same_bits, outs, found)), where

    nonlin.set_num_threads(2)
    for k, array in enumerate((x, g)):
        if 0 not in array.strides:
            call = f.grad if k else f
            args, options = (g, x, w, b, dim)[1 - k :], {"wrt": ("x", "w", "b")} if k else {}
            apart = call(*args, **options)
            together = call(*args, **options, out=(g, *outs[2:]) if k else x)
            for a, c in zip(*(each if k else [each] for each in (apart, together)), strict=True):
                assert np.allclose(a.astype("f8"), c.astype("f8"), 1e-9, 1e-9), (k, where)


@linux_only
@pytest.mark.parametrize(
    ("first", "count"), [(0, 2), *(pytest.param(k, 100, marks=pytest.mark.long) for k in range(100, 500, 100))]
)
@isolated
def test_random_layouts(first, count):
    for seed in range(first, first + count):
        check_layout(seed, DTYPES[seed % len(DTYPES)])


@linux_only
@pytest.mark.long
@isolated
def test_every_length_of_row():
    """Along the reduced axis and across it, and with draws, whose generator writes whole blocks."""
    lengths = [*range(1, 70), *range(254, 259), *range(509, 516), 1023, 1025, 8191, 8193]
    fences, rng = [Fenced(3 * 8 * max(lengths)) for _ in range(2)], np.random.default_rng(0)
    for dtype, length, at_end in ((d, n, e) for d in DTYPES for n in lengths for e in (False, True)):
        x, out = (each.array((3, length), dtype, at_end=at_end) for each in fences)
        x[...] = rng.normal(size=x.shape)
        for f, option in (nonlin.softmax, 0), (nonlin.softmax, 1), (nonlin.dropout, 0.5):
            np.random.seed(length)
            true = f(x.copy(), option)
            np.random.seed(length)
            assert same_bits(f(x, option, out=out), true) and fences[1].holds_only(out), (f, dtype, length, at_end)


def test_callers_on_many_threads_share_no_scratch():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("f4") for shape in [(300, 70), (2, 70_002)] * 4]

    def call(x):
        return nonlin.softmax(x), nonlin.softmax.grad(x, x)

    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(call, arrays * 10)]
    assert all(all(map(same_bits, a, b)) for a, b in zip(found, [*map(call, arrays)] * 10, strict=True))


def test_an_out_that_overlaps_an_input_in_part_is_refused():
    memory = np.arange(20.0).reshape(5, 4)
    for call in (
        lambda: nonlin.softmax(memory[1:], out=memory[:-1]),
        lambda: nonlin.softmax(memory[:4], out=memory[:4].T),
        lambda: nonlin.layer_norm(memory, 4, memory[0], out=memory),
        lambda: nonlin.logsumexp(memory, 1, out=memory[:, 0]),
    ):
        with pytest.raises(ValueError, match="out must be exactly an input or disjoint"):
            call()
    assert np.array_equal(memory.ravel(), np.arange(20.0))


BLOCKS = {
    "layer_norm": nonlin.activation(lambda x, w: nonlin.gelu(nonlin.layer_norm(x, 256, w, w))),
    "softmax": nonlin.activation(lambda x, w: nonlin.softmax(x * w, (1, 2, 3))),
    "group_norm": nonlin.activation(lambda x, w: nonlin.silu(nonlin.group_norm(x, 2, w, w))),
    "batch_norm": nonlin.activation(lambda x, w: nonlin.relu(x + nonlin.batch_norm(x, None, None, w, w, True))),
}


@pytest.mark.long
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 256, 32, 256), (32, 256, 1, 256)], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_no_temporary_of_the_inputs_size(name, shape, channels_last):
    check_temporaries(BLOCKS[name], shape, channels_last)


def test_dropout_beside_a_norm_makes_no_temporary():
    block = nonlin.activation(lambda x, w: nonlin.dropout(nonlin.rms_norm(x, 256, w)))
    check_temporaries(block, (1, 256, 32, 256), False, backward=False)


def check_temporaries(f, shape, channels_last, backward=True):
    """The kernel's scratch comes from Python's allocator, so tracemalloc sees it."""
    x, w = np.ones(shape, "f4"), np.ones(256, "f4")
    x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1) if channels_last else x
    out, dw = np.empty_like(x), np.empty_like(w)
    nonlin.set_num_threads(2)
    try:
        for is_traced in (False, True):
            if is_traced:
                tracemalloc.start()
            f(x, w, out=out)
            if backward:
                f.grad(x, x, w, wrt=("x", "w"), out=(out, dw))
        assert 0 < tracemalloc.get_traced_memory()[1] < x.nbytes // 4
    finally:
        tracemalloc.stop()
        nonlin.set_num_threads(None)
