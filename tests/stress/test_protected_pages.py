"""No read or write outside an array, at every length around the tile and the walker's block."""

import itertools

import numpy as np
import pytest
from support.cases import DTYPES
from support.fences import Fenced
from support.processes import isolated, linux_only, python
from support.ulp import same_bits

import nonlin

pytestmark = linux_only
LENGTHS = [*range(140), *range(254, 259), *range(509, 516), *range(1022, 1027)]


def test_the_fence_stops_a_stray_read():
    code = """
        import numpy as np, nonlin
        from support.fences import Fenced
        x = Fenced(64).array((5,), "f4", at_end=True)
        nonlin.relu(np.lib.stride_tricks.as_strided(x, (6,)))
    """
    assert python(code, check=False).returncode == -11


@isolated
def test_every_length():
    fences = [Fenced(3 * 8 * max(LENGTHS)) for _ in range(3)]
    for dtype in DTYPES:
        values, weights = np.random.default_rng(0).normal(0, 3, (2, max(LENGTHS))).astype(dtype)
        values[::97] = -200  # sends its tile down the general path
        y, dx = nonlin.silu(values), nonlin.silu.grad(weights, values)
        for length, at_end, step in itertools.product(LENGTHS, (False, True), (1, -1, 2, 3)):
            x, g, out = (each.array((length,), dtype, (step * dtype.itemsize,), at_end=at_end) for each in fences)
            x[:], g[:] = values[:length], weights[:length]
            where = dtype, length, at_end, step
            assert same_bits(nonlin.silu(x, out=out), y[:length]) and fences[2].holds_only(out), where
            assert same_bits(nonlin.silu.grad(g, x, out=out), dx[:length]) and fences[2].holds_only(out), where
            assert same_bits(nonlin.silu(x, out=x), y[:length]) and fences[0].holds_only(x), where


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float64", marks=pytest.mark.long)])
@isolated
def test_every_length_of_row(dtype):
    """Rows with gaps, a parameter along either axis, and its summed gradient. All the arithmetic is exact."""
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    fences = [Fenced(4 * 8 * max(LENGTHS)) for _ in range(4)]
    for length, at_end, across in itertools.product(LENGTHS[1:], (False, True), (False, True)):
        x, dx = (each.array((3, length), dtype, ((length + 1) * size, size), at_end=at_end) for each in fences[:2])
        slope, sums = (each.array((length,) if across else (3, 1), dtype, at_end=at_end) for each in fences[2:])
        x[...], slope[...] = rng.integers(-1, 3, x.shape), rng.integers(1, 4, slope.shape)
        nonlin.leaky_relu.grad(x, x, slope, wrt=("x", "negative_slope"), out=(dx, sums))
        where = length, at_end, across
        assert np.array_equal(dx, np.where(x > 0, x, x * slope)) and fences[1].holds_only(dx), where
        assert np.array_equal(sums.ravel(), (x < 0).sum(0 if across else 1)) and fences[3].holds_only(sums), where


@isolated
def test_every_length_of_mask():
    """PyTorch allocates masks itself, so this goes below the front end."""
    from nonlin._backends.cpu.plan import Plan
    from nonlin._backends.cpu.threads import POOL
    from nonlin._definition.formula import RUNTIME
    from nonlin._kernels import dtypes
    from nonlin._kernels.layout import Operand
    from nonlin._kernels.saving import preset

    scheme = preset(nonlin.relu6._formula.variant((RUNTIME, False)).op, (0,), "mask")
    fences = [Fenced(8 * max(LENGTHS)) for _ in range(3)]
    for dtype, length, at_end in itertools.product(DTYPES[1:], LENGTHS[1:], (False, True)):
        x, y = (each.array((length,), dtype, at_end=at_end) for each in fences[:2])
        mask = fences[2].array((-(-length // 8),), np.uint8, at_end=at_end)
        x[:] = np.arange(length) % 11 - 2
        layout = Operand(dtypes.BY_NAME[dtype.name], x.shape, x.strides)
        forward = Plan(scheme.forward, [layout])
        forward.run([x.ctypes.data, y.ctypes.data, mask.ctypes.data], POOL)
        backward = Plan(scheme.backward((0,)), [layout, forward.results[1], layout])
        backward.run([0, mask.ctypes.data, x.ctypes.data, y.ctypes.data], POOL)
        assert np.array_equal(y, x * ((x > 0) & (x < 6))), (dtype, length)
        assert fences[1].holds_only(y) and fences[2].holds_only(mask), (dtype, length)
