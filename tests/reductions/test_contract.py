"""Against float64, a value or gradient is at most twice as far off as eager PyTorch's, or within 4 ULP of the row's
largest result."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.plain import FUSED, noise

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


class Eager:
    logsumexp = staticmethod(torch.logsumexp)

    def __getattr__(self, name):
        return getattr(F, name)


def _last(x):
    return x.shape[-1:]


# Each call, and how many weights it has. x has the shape (batch, channels, length).
CALLS = {
    "softmax": (lambda n, x: n.softmax(x, -1), 0),
    "log_softmax": (lambda n, x: n.log_softmax(x, -1), 0),
    "logsumexp": (lambda n, x: n.logsumexp(x, -1, True), 0),
    "rms_norm": (lambda n, x, w: n.rms_norm(x, _last(x), w, 1e-6), 1),
    "layer_norm": (lambda n, x, w, b: n.layer_norm(x, _last(x), w, b), 2),
    "group_norm": (lambda n, x, w, b: n.group_norm(x, 2, w, b), 2),
    "batch_norm": (lambda n, x, w, b: n.batch_norm(x, None, None, w, b, True), 2),
}
NORMS = [name for name in CALLS if name.endswith("norm")]


def outcome(f, args, g):
    leaves = [each.detach().requires_grad_() for each in args]
    y = f(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, g.to(y.dtype))


def row_peaks(name, values):
    """The largest magnitude in each row, group or channel. A weight's gradient is one row."""
    values = values.abs()
    if values.ndim == 1 or name == "batch_norm":
        return values.amax((0, 2)[: values.ndim], True)
    return (values.reshape(len(values), 2, -1) if name == "group_norm" else values).amax(-1, True)


def assert_contract(name, found, eager, true):
    for k, (got, other, exact) in enumerate(zip(found, eager, true, strict=True)):
        info = torch.finfo(got.dtype)
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        ulp = torch.exp2(row_peaks(name, exact).clamp(min=info.smallest_normal).log2().floor()) * info.eps
        error = row_peaks(name, got.double() - exact)
        allowed = torch.maximum(4 * ulp, 2 * (other.double() - exact).abs().nan_to_num(0, 0).max())
        fits = row_peaks(name, exact) < info.max
        assert torch.all((error <= allowed)[fits]), (
            f"result {k} is {(error / allowed)[fits].max():.3g} times too far off"
        )


def check(name, x, weights=None, g=None):
    call, count = CALLS[name]
    size = x.shape[-1 if name in ("rms_norm", "layer_norm") else 1]
    args = [x, *(noise(size, 1 + k, weights or x.dtype) for k in range(count))]
    g = noise((*x.shape[:2], 1) if name == "logsumexp" else x.shape, 9, x.dtype) if g is None else g
    true = outcome(lambda *each: call(Eager(), *each), [each.double() for each in args], g)
    eager = outcome(lambda *each: call(Eager(), *each).to(x.dtype), args, g)
    found = outcome(lambda *each: call(FUSED, *each), args, g)
    assert_contract(name, found, eager, true)
    return found


def grid(*axes, quick=(), misses=()):
    """`misses` are the cases in which the contract is known not to hold."""
    miss = pytest.mark.xfail(reason="float32 terms that cancel", raises=AssertionError)
    marks = {row: [pytest.mark.long] * (row not in quick) + [miss] * (row in misses) for row in product(*axes)}
    return [pytest.param(*row, marks=each, id=" ".join(map(str, row))) for row, each in marks.items()]


SHAPES = [(5, 4, 1), (5, 4, 2), (5, 4, 3), (16, 6, 33), (3, 8, 768), (2, 4, 4099), (1, 2, 262_144), (2000, 4, 16)]
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    grid(
        CALLS,
        [HALF, BRAIN, SINGLE],
        SHAPES,
        quick=[(name, SINGLE, SHAPES[4]) for name in ("softmax", "layer_norm")],
        misses=[("rms_norm", SINGLE, shape) for shape in SHAPES[:2]],
    ),
)
def test_ordinary_data(name, dtype, shape):
    for scale, mean in (1, 0), (8, 3), (0.01, 0):
        x = (noise(shape) * scale + mean).to(dtype)
        check(name, x)
        if name in ("group_norm", "batch_norm"):
            check(name, x.mT.contiguous().mT)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"), grid(NORMS, [HALF, BRAIN], SHAPES[3:], quick=[("layer_norm", BRAIN, SHAPES[7])])
)
def test_float32_weights_beside_16_bit_data(name, dtype, shape):
    """Their gradients are sums of thousands of terms, which 16 bits would not hold."""
    found = check(name, noise(shape, dtype=dtype), SINGLE)
    assert [each.dtype for each in found] == [dtype, dtype, SINGLE, SINGLE][: len(found)]


@pytest.mark.parametrize(("name", "shape"), grid(CALLS, SHAPES[3:], quick=[(name, SHAPES[4]) for name in NORMS[1:3]]))
def test_a_mean_far_larger_than_the_deviation(name, shape):
    check(name, (noise(shape) + 1e4).float())


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    grid(
        CALLS,
        [BRAIN, SINGLE],
        SHAPES[3:],
        misses=[("batch_norm", SINGLE, SHAPES[7])],
    ),
)
def test_gradients_that_cancel(name, dtype, shape):
    """That of `y.sum()`, and one with a large mean."""
    x = noise(shape, dtype=dtype)
    g = noise((*shape[:2], 1) if name == "logsumexp" else shape, 5)
    check(name, x, g=(g + 100).to(dtype))
    check(name, x, g=torch.ones((), dtype=dtype).expand(g.shape))


@pytest.mark.parametrize(("name", "dtype", "scale"), grid(CALLS, [BRAIN, SINGLE], [1e-30, 1e-15, 1e4, 1e12, 1e17]))
def test_huge_and_tiny_magnitudes(name, dtype, scale):
    check(name, (noise(SHAPES[3]) * scale).to(dtype))


@pytest.mark.parametrize(("name", "scale"), grid(NORMS, [1e-6, 300, 15_000], quick=[("rms_norm", 15_000)]))
def test_squares_beyond_float16(name, scale):
    assert check(name, (noise(SHAPES[3]) * scale).to(HALF))[0].isfinite().all()
