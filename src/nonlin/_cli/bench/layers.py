"""Norms, softmax and dropout as a model has them: alone, and with an activation or a residual sum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import gcd, isqrt
from typing import Any

import numpy as np

import nonlin
from nonlin._cli.bench.inputs import drawn

_ROW, _BATCH, _CHANNELS, _GROUPS, _DROPPED = 1024, 8, 64, 32, 0.1


def _rows(size: int) -> tuple[int, ...]:
    width = _ROW if size % _ROW == 0 else size
    return size // width, width


def _images(size: int) -> tuple[int, ...]:
    """A small size gets a smaller batch, and then fewer channels, so that an image keeps 16 pixels."""
    channels = gcd(size, _CHANNELS, 1 << max(size.bit_length() - 5, 0))
    batch = gcd(size // channels, _BATCH, 1 << max((size // channels).bit_length() - 5, 0))
    pixels = size // channels // batch
    height = next(each for each in range(isqrt(pixels), 0, -1) if pixels % each == 0)
    return batch, channels, height, pixels // height


@dataclass(frozen=True)
class Layer:
    """`written` takes nonlin or PyTorch's functions, and the size of axis 1. It returns a function of the data, then
    the weights, then the running statistics."""

    name: str
    written: Callable[[Any, int], Callable[..., Any]]
    shape: Callable[[int], tuple[int, ...]] = _rows
    inputs: int = 1
    weights: int = 0
    statistics: int = 0
    channels_last: bool = False
    is_random: bool = False
    keeps_shape: bool = True

    def function(self, width: int) -> nonlin.Activation:
        return _fused(self.written, width)

    def arrays(self, size: int, dtype: str) -> tuple[list[Any], Any]:
        """The arguments, of which the first has `size` elements, and the output's gradient."""
        shape, rng = self.shape(size), np.random.default_rng(0)
        *data, g = (drawn(rng, shape, dtype) for _ in range(self.inputs + 1))
        if self.channels_last:
            *data, g = (np.moveaxis(np.moveaxis(each, 1, -1).copy(), -1, 1) for each in (*data, g))
        vectors = [rng.uniform(0.5, 1.5, shape[1]).astype(g.dtype) for _ in range(self.weights + self.statistics)]
        return data + vectors, g if self.keeps_shape else g[:, 0].copy()


@cache
def _fused(written: Callable[[Any, int], Callable[..., Any]], width: int) -> nonlin.Activation:
    return nonlin.activation(written(nonlin, width))


def _group_norm_silu(f: Any, n: int) -> Callable[..., Any]:
    groups = gcd(n, _GROUPS)
    return lambda x, w, b: f.silu(f.group_norm(x, groups, w, b))


def _group_norm(f: Any, n: int) -> Callable[..., Any]:
    groups = gcd(n, _GROUPS)
    return lambda x, w, b: f.group_norm(x, groups, w, b)


LAYERS = [
    Layer("rms_norm", lambda f, n: lambda x, w: f.rms_norm(x, (n,), w, 1e-6), weights=1),
    Layer("layer_norm", lambda f, n: lambda x, w, b: f.layer_norm(x, (n,), w, b), weights=2),
    Layer("softmax", lambda f, n: lambda x: f.softmax(x, -1)),
    Layer("log_softmax", lambda f, n: lambda x: f.log_softmax(x, -1)),
    Layer("logsumexp", lambda f, n: lambda x: f.logsumexp(x, -1), keeps_shape=False),
    Layer("dropout", lambda f, n: lambda x: f.dropout(x, _DROPPED), is_random=True),
    Layer(
        "dropout_add_layer_norm",
        lambda f, n: lambda x, r, w, b: f.layer_norm(r + f.dropout(x, _DROPPED), (n,), w, b),
        inputs=2, weights=2, is_random=True,
    ),
    Layer("group_norm", _group_norm, _images, weights=2),
    Layer("group_norm_silu", _group_norm_silu, _images, weights=2),
    Layer("group_norm_silu_channels_last", _group_norm_silu, _images, weights=2, channels_last=True),
    Layer(
        "batch_norm",
        lambda f, n: lambda x, w, b, mean, var: f.batch_norm(x, mean, var, w, b, True),
        _images, weights=2, statistics=2,
    ),
    Layer(
        "batch_norm_silu",
        lambda f, n: lambda x, w, b, mean, var: f.silu(f.batch_norm(x, mean, var, w, b, True)),
        _images, weights=2, statistics=2,
    ),
    Layer(
        "batch_norm_add_relu",
        lambda f, n: lambda x, r, w, b, mean, var: f.relu(f.batch_norm(x, mean, var, w, b, True) + r),
        _images, inputs=2, weights=2, statistics=2,
    ),
]  # fmt: skip
