"""The fused functions at sizes that take each way of cutting the work, against plain PyTorch in float64."""

from functools import cache

import pytest
import torch
from support.plain import assert_near, assert_same_derivatives, both, derivatives, noise
from support.ulp import same_bits

# Each formula, and the shapes of its other arguments given that of x.
FORMULAS = {
    "softmax": (lambda n, x: n.softmax(x, -1), lambda s: []),
    "softmax over channels": (lambda n, x: n.softmax(x, 1), lambda s: []),
    "log_softmax over the batch": (lambda n, x: n.log_softmax(x, 0), lambda s: []),
    "logsumexp": (lambda n, x: n.logsumexp(x, -1), lambda s: []),
    "row norm": (
        lambda n, x, w, b: n.gelu((d := x - n.mean(x, -1)) * n.rsqrt(n.mean(d * d, -1) + 1e-5) * w + b),
        lambda s: [s[-1:]] * 2,
    ),
    "group_norm": (lambda n, x, w, b: n.silu(n.group_norm(x, 2, w, b)), lambda s: [s[1:2]] * 2),
    "batch_norm": (
        lambda n, x, r, w, b: n.relu(n.batch_norm(x, None, None, w, b, True) + r),
        lambda s: [s, s[1:2], s[1:2]],
    ),
    "rows then columns": (lambda n, x: (y := x / n.sum(n.exp(x), -1)) - n.amax(y, 0), lambda s: []),
    "two weights": (
        lambda n, x, u, v: n.tanh(x * u + v) * n.mean(x * x, -1),
        lambda s: [s[1:], (*s[:-1], 1)],
    ),
}
ROWS = [(3, 8), (301, 70), (5, 10), (2, 70_002), (17, 20_000), (40_001, 2), (3, 300_000), (1100, 300)]
IMAGES = [(2, 4, 3, 3), (9, 6, 31, 33), (1, 4, 150, 151), (1, 2, 400, 401), (40, 70, 7, 7), (3, 600, 9, 8)]
QUICK = {("softmax", (301, 70)), ("softmax", (2, 70_002)), ("group_norm", (9, 6, 31, 33))}


@cache
def pair(name):
    return both(FORMULAS[name][0])


def arguments(name, shape, channels_last):
    def laid_out(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last and x.shape == shape else x

    return [laid_out(noise(each, k, torch.float64)) for k, each in enumerate([shape, *FORMULAS[name][1](shape)])]


def cases():
    for name in FORMULAS:
        for shape in ROWS + IMAGES:
            marks = () if (name, shape) in QUICK else pytest.mark.long
            yield pytest.param(name, shape, marks=marks, id=f"{name} {shape}")


@pytest.mark.parametrize(("name", "shape"), [*cases()])
def test_values_and_gradients_with_any_number_of_threads(name, shape, threads):
    f, plain = pair(name)
    for channels_last in {False, len(shape) > 2}:
        args = arguments(name, shape, channels_last)
        true, found = derivatives(plain, args, 1), []
        for count in (1, 2, 5):
            threads(count)
            found.append(derivatives(f, args, 1))
        for order in range(2):
            assert_near(found[0][order], true[order], note=f"{channels_last=} {order=}")
            assert all(all(map(same_bits, found[0][order], other[order])) for other in found[1:])
        assert same_bits(f(*(each.numpy() for each in args)), found[0][0][0])


@pytest.mark.long
@pytest.mark.parametrize("shape", [(301, 70), (2, 70_002), (9, 6, 31, 33), (1, 2, 400, 401)], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_second_derivatives(name, shape):
    assert_same_derivatives(pair(name), arguments(name, shape, len(shape) > 2), 2)
