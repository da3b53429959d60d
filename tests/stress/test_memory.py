"""Memory stays flat, large arrays need no temporaries, and impossible ones are refused."""

import gc
import time

import numpy as np
import pytest
from support.processes import isolated, linux_only, memory, reset_peak

import nonlin

MIB = 1 << 20


def growth(step, count, warm):
    """Bytes gained over `count` steps, after `warm` have filled the bounded caches."""
    for k in range(warm):
        step(k)
    gc.collect()
    before = memory()
    for k in range(warm, warm + count):
        step(k)
    gc.collect()
    return memory() - before


def peak(call):
    """Bytes beyond those in use before, and CPU seconds, of a call that has been compiled."""
    call()
    reset_peak()
    before, start = memory(), time.process_time()
    call()
    return memory("VmHWM") - before, time.process_time() - start


@linux_only
@pytest.mark.parametrize("calls", [50_000, pytest.param(1_000_000, marks=pytest.mark.long)])
@isolated
def test_many_calls(calls):
    x = np.ones(16, np.float32)
    assert growth(lambda k: nonlin.leaky_relu(x, k / calls), calls, 1000) < MIB


@linux_only
@pytest.mark.long
@isolated
def test_many_training_steps():
    import torch

    x = torch.ones(16, requires_grad=True)
    assert growth(lambda k: nonlin.elu(x, 1 + k / 1000).sum().backward(), 100_000, 2000) < 2 * MIB


@linux_only
@isolated
def test_a_thousand_parameter_values_and_shapes_compile_nothing():
    from nonlin._backends.cpu import jit

    x = np.ones(5000, np.float32)

    def step(k):
        nonlin.scaled_softplus.grad(x[: k + 2], x[: k + 2], 0.001 * (k + 1), clip=float(k), wrt=("x", "alpha"))

    step(0)
    jit.object_file = None
    assert growth(step, 1000, 1100) < 3 * MIB


@linux_only
@isolated
def test_a_dropped_definition_takes_its_kernels_with_it():
    from nonlin._backends.cpu import jit

    def step(k):
        assert nonlin.activation(lambda x: x + k)(np.ones(1)) == k + 1
        gc.collect()

    step(0)
    gc.freeze()
    loaded = len(jit._engines)
    assert growth(step, 50, 20) < MIB
    assert len(jit._engines) == loaded


def _large_calls(size):
    """(name, call, bytes of its result)."""
    x = np.full((size // 1000, 1000), 0.5, np.float32)
    ones, row, half = np.broadcast_to(np.float32(1), x.shape), x[0].copy(), x.view(np.float16)[:, :1000]
    yield "dense", lambda: nonlin.silu(x), x.nbytes
    yield "in place", lambda: nonlin.relu(x, out=x), 0
    yield "strided", lambda: nonlin.silu(x.T[::-2]), x.nbytes // 2
    yield "broadcast g", lambda: nonlin.silu.grad(ones, x), x.nbytes
    yield "summed", lambda: nonlin.leaky_relu.grad(ones, x, row, wrt="negative_slope"), 0
    yield "packed", lambda: nonlin.swiglu(x), x.nbytes // 2
    yield "16-bit", lambda: nonlin.relu(half, precision="high"), x.nbytes // 2


@linux_only
@isolated
def test_no_hidden_temporary():
    for name, call, result in _large_calls(10**7):
        assert peak(call)[0] < result + 5 * MIB, name


@linux_only
@pytest.mark.long
@isolated
def test_time_and_peak_memory_grow_linearly():
    nonlin.set_num_threads(1)
    small = {name: min(peak(call)[1] for _ in range(2)) for name, call, _ in _large_calls(10**7)}
    for name, call, result in _large_calls(10**8):
        (used, seconds), (_, again) = peak(call), peak(call)
        assert result - 5 * MIB < used < result + 5 * MIB, name
        assert min(seconds, again) < 40 * small[name], name  # 10 if linear and out of cache; 100 if quadratic


@linux_only
@pytest.mark.long
@isolated
def test_an_array_past_2_to_the_31_elements():
    """4 GiB, in place: flat, then through the walker."""
    x = np.full(2**31 + 2**17 + 3, -1, np.float16)
    marks = [0, 2**30, 2**31 - 1, 2**31, 2**31 + 1, len(x) - 1]
    x[marks] = -3

    def holds(usual, marked):
        bits, unusual = x.view(np.uint16), []
        for start in range(0, len(x), 1 << 22):
            unusual += (
                start + np.flatnonzero(bits[start : start + (1 << 22)] != np.float16(usual).view("u2"))
            ).tolist()
        return unusual == marks and np.all(x[marks] == marked)

    reset_peak()
    before = memory()
    nonlin.leaky_relu(x, 2.0, out=x)
    assert holds(-2, -6)
    nonlin.leaky_relu(x[::-1], 2.0, out=x[::-1])
    assert holds(-4, -12)
    ones = np.broadcast_to(np.float16(1), x.shape)
    assert nonlin.leaky_relu.grad(ones, x, np.ones(()), wrt="negative_slope") == -4 * len(x) - 8 * len(marks)
    assert memory("VmHWM") - before < 200 * MIB


@pytest.mark.parametrize("rows", [2**25, 2**39, 2**50], ids=["petabytes", "2^64 elements", "2^75 elements"])
def test_an_allocation_too_large(rows):
    import torch

    x, slope = np.broadcast_to(np.float32(1), (rows, 1)), np.broadcast_to(np.float32(1), 2**25)
    with pytest.raises((MemoryError, ValueError), match=r"Unable to allocate|too (big|large)"):
        nonlin.leaky_relu(x, slope)
    with pytest.raises((MemoryError, RuntimeError), match=r"allocate|overflow"):
        nonlin.leaky_relu(torch.ones(()).expand(x.shape), torch.ones(()).expand(slope.shape))
    assert nonlin.leaky_relu(x[:1], slope[:1]) == 1
