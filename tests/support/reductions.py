"""Calls with reductions for the front ends' tests, each beside the textbook's formula in an array library `xp`.

All take x of shape (n, 4, h, 6), w of shape (4,) and v of shape (6,).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import nonlin
from nonlin import math as m


class Pair(NamedTuple):
    name: str
    ours: Callable
    textbook: Callable

    def __str__(self):
        return self.name


def arguments(n=3, h=5, dtype=np.float32):
    random = np.random.default_rng(n)
    return [random.normal(size=shape).astype(dtype) for shape in ((n, 4, h, 6), (4,), (6,))]


def _log_sum(xp, x, axis):
    return xp.log(xp.sum(xp.exp(x), axis, keepdims=True))


def _standard(xp, x, axis):
    deviation = x - xp.mean(x, axis, keepdims=True)
    return deviation / xp.sqrt(xp.mean(deviation**2, axis, keepdims=True) + 1e-5)


def _block(xp, x, w, v):
    y = _standard(xp, x.reshape(x.shape[0], 2, -1), 2).reshape(x.shape) * w[:, None, None] + w[:, None, None]
    return y / (1 + xp.exp(-y))


block = nonlin.activation(lambda x, w, b: nonlin.silu(nonlin.group_norm(x, 2, w, b)))
peaked = nonlin.activation(lambda x, v: x / m.amax(m.exp(x * v + 0.3), (1, 3)) + m.sum(v * v, -1))
gated = nonlin.activation(lambda x: nonlin.softmax(m.halves(x, 1)[0]) * m.halves(x, 1)[1])

PAIRS = [
    Pair("softmax", lambda x, w, v: nonlin.softmax(x, 1), lambda xp, x, w, v: xp.exp(x - _log_sum(xp, x, 1))),
    Pair("log_softmax", lambda x, w, v: nonlin.log_softmax(x), lambda xp, x, w, v: x - _log_sum(xp, x, 3)),
    Pair(
        "logsumexp",
        lambda x, w, v: nonlin.logsumexp(x, (1, 2)),
        lambda xp, x, w, v: _log_sum(xp, x, (1, 2))[:, 0, 0],
    ),
    Pair(
        "rms_norm",
        lambda x, w, v: nonlin.rms_norm(x, (6,), v, 1e-6),
        lambda xp, x, w, v: x * v / xp.sqrt(xp.mean(x * x, 3, keepdims=True) + 1e-6),
    ),
    Pair("layer_norm", lambda x, w, v: nonlin.layer_norm(x, 6, v, v), lambda xp, x, w, v: _standard(xp, x, 3) * v + v),
    Pair("group_norm and silu", lambda x, w, v: block(x, w, w), _block),
    Pair(
        "batch_norm",
        lambda x, w, v: nonlin.batch_norm(x, None, None, w, None, True),
        lambda xp, x, w, v: _standard(xp, x, (0, 2, 3)) * w[:, None, None],
    ),
    Pair(
        "batch_norm in evaluation",
        lambda x, w, v: nonlin.batch_norm(x, w, w * w + 1),
        lambda xp, x, w, v: (x - w[:, None, None]) / xp.sqrt(w * w + 1 + 1e-5)[:, None, None],
    ),
    Pair(
        "amax",
        lambda x, w, v: peaked(x, v),
        lambda xp, x, w, v: x / xp.max(xp.exp(x * v + 0.3), (1, 3), keepdims=True) + xp.sum(v * v),
    ),
    Pair(
        "packed",
        lambda x, w, v: gated(x),
        lambda xp, x, w, v: xp.exp(x[:, :2] - _log_sum(xp, x[:, :2], 3)) * x[:, 2:],
    ),
]
_QUICK = ("logsumexp", "group_norm and silu", "packed")
SOME_QUICKLY = [pair if pair.name in _QUICK else pytest.param(pair, marks=pytest.mark.long) for pair in PAIRS]


def expected(pair, *args):
    return pair.textbook(np, *map(np.float64, args))


def expected_gradients(pair, g, *args):
    """By the complex step, which subtracts nothing, along one direction for each argument: (direction, slope)."""
    found = []
    for k, arg in enumerate(args):
        direction = np.cos(np.arange(arg.size)).reshape(arg.shape)
        moved = [
            np.complex128(each) + 1e-30j * direction if j == k else np.float64(each) for j, each in enumerate(args)
        ]
        found.append((direction, np.sum(g * np.imag(pair.textbook(np, *moved))) / 1e-30))
    return found


def assert_gradients(pair, g, args, gradients):
    """A gradient of None is 0."""
    for gradient, (direction, slope) in zip(gradients, expected_gradients(pair, g, *args), strict=True):
        terms = direction * (0 if gradient is None else np.float64(gradient))
        assert gradient is None or gradient.shape == direction.shape
        assert abs(terms.sum() - slope) <= 2e-6 * (np.abs(terms).sum() + 1), (pair.name, terms.sum(), slope)


def far_from_zero():
    """Rows whose mean is 10⁴ times their deviation, and their layer_norm."""
    x = (1e4 + np.random.default_rng(0).normal(size=(4, 1000))).astype(np.float32)
    return x, _standard(np, np.float64(x), 1)


SPECIAL_ROWS = np.float32([[1, np.nan, 2], [np.nan, 1, 2], [-np.inf] * 3, [0, -np.inf, np.inf]]).repeat([1, 1, 40], 1)
amax = nonlin.activation(lambda x: m.amax(x, -1))
