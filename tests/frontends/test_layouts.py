"""A result depends on values and dtype alone: not on length, position, strides, threads or the library."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from support.cases import DTYPES
from support.ulp import same_bits

import nonlin


def draw(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 3, shape)).astype(dtype)


def plainly(f, *arrays, **options):
    """The result for contiguous NumPy copies of the broadcast arrays."""
    return f(*(np.array(each, order="C") for each in np.broadcast_arrays(*arrays)), **options)


VIEWS = {
    "transposed": lambda a: a.transpose(2, 0, 3, 1),
    "channels_last": lambda a: a.transpose(0, 3, 1, 2),
    "half": lambda a: a[..., 70:],
    "long_rows": lambda a: a[..., 3:131],
    "short_rows": lambda a: a[..., :3],
    "column": lambda a: a[..., 5],
    "step_2": lambda a: a[..., ::2],
    "cropped": lambda a: a[1:, :2, 1:4, 1:18],
    "reversed": lambda a: a[::-1, :, :, ::-1],
    "repeated": lambda a: np.broadcast_to(a[:, :1, :, :1], a.shape),
    "one": lambda a: a[0, 0, 0, 0, ...],
    "empty": lambda a: a[:, :0],
}


def each_view(places=("numpy", "torch", "interpreter", "cuda"), but=None):
    """Only NumPy has negative strides."""
    pairs = [(at, view) for at in places for view in VIEWS if view != but and (at == "numpy" or view != "reversed")]
    return pytest.mark.parametrize(("place", "view"), pairs, indirect=["place"])


def viewed(name, dtype=np.float32, seed=0):
    return VIEWS[name](draw((2, 3, 5, 140), dtype, seed))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_length_around_the_tile(place, dtype):
    x = draw(200, dtype)
    x[[37, 150]] = -95, 100  # these send their tiles down the general path
    expected = np.concatenate([nonlin.silu(x[k : k + 1]) for k in range(len(x))])
    for length in [*range(1, 35), *range(62, 67), *range(127, 131), 199]:
        buffer = place.put(np.full(length + 2, 7, dtype))
        nonlin.silu(place.put(x)[1 : length + 1], out=buffer[1:-1])
        assert same_bits(place.get(buffer), np.concatenate([[7], expected[1 : length + 1], [7]]).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@each_view()
def test_strided_input(place, view, dtype):
    x = viewed(view, dtype)
    y = place.get(nonlin.elu(place.put(x), 0.7))
    assert same_bits(y, plainly(nonlin.elu, x, alpha=0.7))
    if view != "repeated" and x.size:
        assert y.strides == np.empty_like(x).strides


@each_view()
def test_strided_gradient(place, view):
    g = viewed(view)
    x = draw(g.shape, seed=1)
    assert same_bits(place.get(nonlin.elu.grad(place.put(g), place.put(x))), plainly(nonlin.elu.grad, g, x))


@each_view(but="repeated")
def test_strided_out_and_in_place(place, view):
    x = viewed(view)
    expected, target = plainly(nonlin.elu, x), place.put(viewed(view, seed=1))
    assert nonlin.elu(place.put(np.array(x, order="C")), out=target) is target
    assert same_bits(place.get(target), expected)
    target = place.put(x)
    assert nonlin.elu(target, inplace=True) is target
    assert same_bits(place.get(target), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_out_is_written_past_the_cache_at_any_alignment(dtype):
    length = (32 << 20) // dtype.itemsize + 77
    pattern = draw(1009, dtype)
    pattern[5] = -95  # sends its tile down the general path
    x, expected = np.resize(pattern, length), np.resize(nonlin.silu(pattern), length)
    buffer = np.empty(length + 32, dtype)
    for offset in (0, 1, 16 // dtype.itemsize):
        buffer[:] = 7
        nonlin.silu(x, out=buffer[offset : offset + length])
        assert buffer[offset : offset + length].tobytes() == expected.tobytes()
        assert (buffer[:offset] == 7).all() and (buffer[offset + length :] == 7).all()
    assert nonlin.silu(x, out=x).tobytes() == expected.tobytes()


def test_out_leaves_its_gaps_alone(place):
    whole = place.put(np.full((40, 10), 9, np.float32))
    for columns in (slice(0, 3), slice(4, None, 2)):
        nonlin.relu(place.put(np.full((40, 3), -1, np.float32)), out=whole[:, columns])
    assert (place.get(whole) == [0, 0, 0, 9, 0, 9, 0, 9, 0, 9]).all()


@each_view(("torch", "interpreter", "cuda"))
@pytest.mark.parametrize("gradient", ["same", "contiguous", "scalar"])
def test_a_mask_serves_any_layout(place, view, gradient):
    x = viewed(view)
    g = {"same": viewed(view, seed=1), "contiguous": draw(x.shape), "scalar": np.broadcast_to(draw(()), x.shape)}
    leaf = place.put(x).requires_grad_()
    nonlin.leaky_relu(leaf, -0.3, save="mask").backward(place.put(g[gradient]))
    assert same_bits(place.get(leaf.grad), np.where(x > 0, g[gradient], np.float32(-0.3) * g[gradient]))


SHAPES = [  # x, alpha, clip
    ((700,), (), (1,)),
    ((4, 6, 7, 7), (6, 1, 1), ()),
    ((3, 5, 300), (5, 1), (300,)),
    ((150, 3), (3,), (150, 1)),
    ((9, 2, 96), (96,), (9, 1, 96)),
    ((5, 1), (1, 40), (3, 1, 1)),
    ((6, 17), (6, 17), (1, 1, 17)),
    ((0, 4), (4,), ()),
]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_each_gradient_is_summed_to_its_own_shape(place, shapes, order):
    x, alpha, clip = (np.asarray(draw(shape, np.float64, seed), order=order) for seed, shape in enumerate(shapes))
    alpha, clip = np.asarray(np.abs(alpha) + 0.3), np.asarray(np.abs(clip) + 1)
    z = x / alpha
    slope, ramp = 1 / (1 + np.exp(-z)), np.logaddexp(0, z)
    free = alpha * ramp < clip
    g = draw(free.shape, np.float64, 3)
    found = nonlin.scaled_softplus.grad(*map(place.put, (g, x, alpha, clip)), wrt=("x", "alpha", "clip"))
    for got, terms, shape in zip(found, (free * slope, free * (ramp - z * slope), ~free), shapes, strict=True):
        padded = (1,) * (g.ndim - len(shape)) + shape
        expected = (g * terms).sum(tuple(k for k, size in enumerate(padded) if size == 1)).reshape(shape)
        assert got.shape == shape
        np.testing.assert_allclose(place.get(got), expected, rtol=1e-11, atol=1e-12)


def test_a_transposed_operand_beside_a_sum(place):
    x, g, alpha = draw((2, 64, 96)), draw((2, 96, 64), seed=1).transpose(0, 2, 1), draw((64, 1), seed=2)
    dx, dalpha = map(place.get, nonlin.elu.grad(*map(place.put, (g, x, alpha)), wrt=("x", "alpha")))
    assert same_bits(dx, plainly(nonlin.elu.grad, g, x, alpha))
    np.testing.assert_allclose(dalpha, (g * np.expm1(np.minimum(x, 0.0))).sum((0, 2))[:, None], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_panels_of_any_shape(dtype):
    """Both ways, with rows and columns left over, across tasks, and backwards."""
    for rows, columns in [(8, 32), (9, 33), (67, 47), (130, 531), (1001, 300)]:
        x = (20 * draw((2, rows, columns))).astype(dtype)
        turned, expected = np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2), np.maximum(x, 0) + 0
        assert same_bits(nonlin.relu(turned, out=np.ones_like(x)), expected)
        assert same_bits(nonlin.relu(x[..., ::-1].copy(), out=np.ones_like(turned)[..., ::-1]), expected[..., ::-1])
        assert same_bits(nonlin.hardtanh(x, turned, turned), x)


@pytest.mark.parametrize("shape", [(40, 32), (75, 288), (64, 50)], ids=str)
def test_a_transposed_gradient_beside_a_mask(shape):
    torch = pytest.importorskip("torch")
    x, g = torch.from_numpy(draw(shape)).requires_grad_(), torch.from_numpy(draw(shape[::-1], seed=1)).T
    assert torch.equal(torch.autograd.grad(nonlin.relu(x, save="mask"), x, g)[0], g * (x > 0))


@pytest.mark.parametrize("shape", [(400_001,), (3, 150_000), (700, 1, 600)], ids=str)
def test_a_sum_nearly_as_large_as_the_input_needs_no_large_temporary(shape):
    x, alpha, clip = draw((2, *shape)), np.abs(draw(shape, seed=1)) + np.float32(0.5), np.array(2, np.float32)
    grad = partial(nonlin.scaled_softplus.grad, x, x, alpha, clip)
    grad(wrt=("alpha", "x", "clip"))
    tracemalloc.start()
    try:
        dalpha, dx, dclip = grad(wrt=("alpha", "x", "clip"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - dalpha.nbytes - dx.nbytes < x.nbytes / 4
    terms = plainly(nonlin.scaled_softplus.grad, x, x, alpha, clip, wrt="alpha")
    assert same_bits(dalpha, terms.sum(0, np.float64).astype(np.float32))
    assert same_bits(dx, grad())
    assert same_bits(dclip, grad(wrt="clip"))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_float32_parameter_beside_16_bit_data(place, dtype):
    x, g, alpha = draw((50, 9), dtype), draw((50, 9), dtype, 1), np.linspace(0.31, 1.7, 9, dtype=np.float32)
    dx, dalpha = map(place.get, nonlin.snake.grad(*map(place.put, (g, x, alpha)), wrt=("x", "alpha")))
    assert same_bits(dx, nonlin.snake.grad(g, x, alpha))
    wide, a = x.astype(np.float64), alpha.astype(np.float64)
    terms = g.astype(np.float64) * (wide * np.sin(2 * a * wide) / a - (np.sin(a * wide) / a) ** 2)
    assert dalpha.dtype == np.float32
    np.testing.assert_allclose(dalpha, terms.sum(0), atol=2e-7 * np.abs(terms).sum(0).max())


@pytest.mark.parametrize("shape", [(2,), (3, 10), (2, 3, 270), (0, 8), (4, 0)], ids=str)
@pytest.mark.parametrize("name", ["swiglu", "reglu"])
def test_packed_halves_are_two_arrays(place, name, shape):
    f, packed = getattr(nonlin, name), draw(shape)
    gate, up = np.split(packed, 2, -1)
    g = draw(gate.shape, seed=1)
    assert same_bits(place.get(f(place.put(packed))), plainly(f, gate, up))
    gradient = place.get(f.grad(place.put(g), place.put(packed)))
    assert same_bits(gradient, np.concatenate(plainly(f.grad, g, gate, up), -1))


@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_glu_splits_any_axis(place, dim):
    x = draw((4, 6, 10))
    up, gate = np.split(x, 2, dim)
    g = draw(up.shape, seed=1)
    assert same_bits(place.get(nonlin.glu(place.put(x), dim)), nonlin.sigmoid(gate) * up)
    expected = np.concatenate([g * nonlin.sigmoid(gate), nonlin.sigmoid.grad(g * up, gate)], dim)
    np.testing.assert_allclose(place.get(nonlin.glu.grad(place.put(g), place.put(x), dim)), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integers_stay_integers(place, dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.min + 1, 0, 1, 5, 6, 7, info.max - 1, info.max] * 9, dtype)
    assert same_bits(place.get(nonlin.relu(place.put(x))), np.maximum(x, 0))
    assert same_bits(place.get(nonlin.relu6(place.put(x))), np.clip(x, 0, 6))
    assert same_bits(place.get(nonlin.hardtanh(place.put(x), -1e30, 5)), np.minimum(x, 5))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_high_precision_rounds_once(place, dtype):
    """A slope that puts each product just beside a tie, where rounding through a wider type first goes wrong."""
    step = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23}[dtype.name]
    x = place.put(np.full(20, -1, dtype))
    for slope, nearest in ((1 + step / 2 + 2.0**-45, 1 + step), (1 + 3 * step / 2 - 2.0**-45, 1 + step)):
        assert (place.get(nonlin.leaky_relu(x, slope, precision="high")).astype(np.float64) == -nearest).all()
