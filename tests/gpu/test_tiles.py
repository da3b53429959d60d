"""Layouts that span many tiles, sums in several rounds, and 64-bit indices."""

import numpy as np
import pytest
from support.cases import BFLOAT16, DTYPES
from support.internals import op_of
from support.ulp import same_bits

import nonlin
from nonlin._backends.gpu import tiling
from nonlin._backends.gpu.plan import Plan
from nonlin._kernels import dtypes
from nonlin._kernels.layout import dense
from nonlin._kernels.op import vjp


def whole_numbers(shape, dtype, seed):
    """Their products add up exactly in float64, so every order of additions has the same result."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@pytest.fixture
def leaky():
    """A definition of its own, whose plans no other test has made."""
    return nonlin.activation(lambda x, slope: nonlin.math.where(x > 0, x, slope * x), name="leaky")


def check(gpu, f, x_shape, slope_shape, dtype):
    shape = np.broadcast_shapes(x_shape, slope_shape)
    g, x, slope = (whole_numbers(each, dtype, k) for k, each in enumerate((shape, x_shape, slope_shape)))
    assert same_bits(gpu.get(f(gpu.put(x), gpu.put(slope))), f(x, slope))
    got = f.grad(*map(gpu.put, (g, x, slope)), wrt=("x", "slope"))
    assert all(map(same_bits, map(gpu.get, got), f.grad(g, x, slope, wrt=("x", "slope"))))


SHAPES = [
    ((10_000,), ()),  # one sum, in several chunks
    ((5_001,), (1,)),  # ragged
    ((3, 8), ()),  # nothing kept, and less than a tile
    ((5, 3, 1000), (3, 1)),  # long rows
    ((3, 37, 7, 7), (37, 1, 1)),  # short rows, which groups straddle
    ((130, 16), (130, 1)),
    ((170, 72), (72,)),  # columns, in several chunks
    ((1500, 3), (3,)),
    ((4, 5, 6, 16), (5, 1, 16)),  # kept and reduced loops in turn
    ((90, 1), (40,)),  # x is summed too
]


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_parameters_and_their_sums(gpu, leaky, shapes, dtype):
    check(gpu, leaky, *shapes, dtype)


@pytest.mark.parametrize("shapes", [SHAPES[4], SHAPES[8]], ids=str)
def test_64_bit_indices(gpu, leaky, shapes, monkeypatch):
    monkeypatch.setattr(tiling, "NARROW", 0)
    check(gpu, leaky, *shapes, np.float32)


def scattered(shape, dtype, random):
    """Whole numbers in any stride order, with steps and gaps."""
    order = random.permutation(len(shape)) if random.random() < 0.4 else np.arange(len(shape))
    cuts = [slice(random.choice([0, 0, 0, 1, 8]), None, random.choice([1, 1, 1, 2])) for _ in shape]
    whole = whole_numbers([shape[k] * cut.step + cut.start for k, cut in zip(order, cuts, strict=True)], dtype, random)
    return whole[(*cuts, ...)].transpose(np.argsort(order))


@nonlin.activation
def packed_product(x, scale, shift):
    gate, up = nonlin.math.halves(x)
    return scale * gate * up + shift


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(gpu, seed):
    random, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
    shape = tuple(random.choice([1, 2, 3, 8, 16, 33], random.integers(1, 4)))
    x, scale, shift = ([n if random.random() < kept else 1 for n in shape] for kept in (0.9, 0.5, 0.3))
    arrays = [scattered(each, dtype, random) for each in ([*x[:-1], 2 * shape[-1]], scale, shift)]
    y = packed_product(*arrays)
    assert same_bits(gpu.get(packed_product(*map(gpu.put, arrays))), y)
    arrays, wrt = [scattered(y.shape, dtype, random), *arrays], ("x", "scale", "shift")
    got = packed_product.grad(*map(gpu.put, arrays), wrt=wrt)
    assert all(map(same_bits, map(gpu.get, got), packed_product.grad(*arrays, wrt=wrt)))


def test_partial_sums_that_need_further_rounds(gpu, leaky, monkeypatch):
    monkeypatch.setattr(tiling, "_FEWEST_STEPS", 2)
    check(gpu, leaky, (200, 32), (32,), np.float64)


def test_offsets_beyond_32_bits(gpu, leaky):
    """Three short rows, 2³¹ + 8 elements apart. The pages between them are never touched."""
    import torch

    step = 2**31 + 8
    try:
        memory = torch.empty(step * 2 + 16, dtype=torch.int8, device=gpu.device)
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    rows, x = memory.as_strided((3, 16), (step, 1)), whole_numbers((3, 16), np.int8, 0)
    rows.copy_(gpu.put(x))
    nonlin.relu(rows, out=rows)
    assert same_bits(gpu.get(rows.contiguous()), np.maximum(x, 0))


def test_sums_are_in_float64_and_rounded_once(gpu, leaky):
    g = np.array([2.0**40, 1, 2.0**-8, 2.0**-12, 2.0**-40, -(2.0**40), 0, 0]).astype(BFLOAT16)
    x, slope = gpu.put(np.full(8, -1, BFLOAT16)), gpu.put(np.ones(1, BFLOAT16))
    assert gpu.get(leaky.grad(gpu.put(g), x, slope, wrt="slope")) == -(1 + 2.0**-7)
    g[[0, 3, 5]] = 0  # above the tie by 2⁻⁴⁰, which a float32 on the way would lose
    assert gpu.get(leaky.grad(gpu.put(g), x, slope, wrt="slope")) == -(1 + 2.0**-7)


def test_a_sum_into_a_strided_out_or_over_its_own_input(gpu, leaky):
    g, x, slope = (whole_numbers(shape, np.float32, k) for k, shape in enumerate([(9, 8), (9, 8), (8,)]))
    expected, whole = leaky.grad(g, x, slope, wrt="slope"), gpu.put(np.full(16, 77, np.float32))
    arguments = [*map(gpu.put, (g, x, slope))]
    leaky.grad(*arguments, wrt="slope", out=whole[::2])
    assert same_bits(gpu.get(whole), np.stack([expected, np.full(8, 77, np.float32)], 1).ravel())
    assert same_bits(gpu.get(leaky.grad(*arguments, wrt="slope", out=arguments[2])), expected)


def test_a_mask_is_read_while_x_is_summed(gpu):
    x, slope, g = (whole_numbers(shape, np.float32, k) for k, shape in enumerate([(11,), (5, 1), (5, 11)]))
    leaf = gpu.put(x).requires_grad_()
    nonlin.leaky_relu(leaf, gpu.put(slope), save="mask").backward(gpu.put(g))
    assert same_bits(gpu.get(leaf.grad), nonlin.leaky_relu.grad(g, x, slope))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 49, 1000, 2**16 + 1, 2**30 - 1, 2**30])
def test_division_by_multiplication(size):
    magic, shift = (tiling.divisor("", size)[name] for name in ("magic", "shift"))
    assert magic < 2**32
    last = (2**31 - 1) // size * size
    for n in (0, size - 1, size, last - 1, last, 2**31 - 1):
        assert ((n * magic >> 32) + n) >> shift == n // size


@pytest.mark.parametrize(
    ("x", "slope"),
    [((2**26,), ()), ((64, 256, 64, 64), (256, 1, 1)), ((2**18, 256), (256,)), ((2**13, 1), (2**13,)), ((2**35,), ())],
    ids=str,
)
def test_a_large_sum_has_many_programs_and_little_scratch(leaky, x, slope):
    op = vjp(op_of(leaky), (0, 1))
    shapes = x, slope, np.broadcast_shapes(x, slope)
    plan = Plan(op, [dense(dtypes.BFLOAT16, shape, range(len(shape))) for shape in shapes])
    assert all(4000 <= launch.programs <= 10_000 for launch in plan.launches)
    assert sum(8 * size for size, _ in plan._totals.values()) <= 2 * np.prod(shapes[2]) / 20
