"""Norms: they differ in the axes of their statistics, and in the axes along which their weights run."""

from collections.abc import Sequence
from typing import Any

from nonlin import math as m
from nonlin._definition import activation
from nonlin._ir.reductions import ONWARD, Dims, per_channel, plural, reduced, shaped, sizes
from nonlin._ir.tracing import update
from nonlin.math import Expr, Real


def _moments(x: Expr, dim: Dims, groups: int | None = None) -> tuple[Expr, Expr]:
    """The mean, and the variance from a second pass. That has no slope along the mean, since deviations sum to 0."""
    mean = m.mean(x, dim, groups=groups)
    deviation = x - mean
    return mean, m.mean(m.with_derivative(deviation * deviation, {x: 2 * deviation}), dim, groups=groups)


def _affine(deviation: Expr, variance: Real, eps: Real, weight: Real | None, bias: Real | None) -> Expr:
    scale = m.rsqrt(variance + eps) * (1 if weight is None else weight)
    return deviation * scale if bias is None else m.fma(deviation, scale, bias)


def _trailing(
    x: Expr, normalized_shape: int | Sequence[int], **given: Real | None
) -> tuple[Expr, Dims, list[Expr | None]]:
    """x, its last axes, and the weights that have their shape."""
    shape = sizes(normalized_shape, "normalized_shape")
    weights = [None if each is None else shaped(each, name, shape, or_number=True) for name, each in given.items()]
    return shaped(x, "x", (ONWARD, *shape)), tuple(range(-len(shape), 0)), weights


def _channels(x: Expr, **given: Real | None) -> tuple[Expr, list[Any]]:
    """x, and the vectors that run along its axis 1."""
    x = shaped(x, "x", (None, None, ONWARD))
    return x, [None if each is None else per_channel(each, name, x) for name, each in given.items()]


def _moved(old: Expr, new: Expr, momentum: Real, count: Expr) -> Expr:
    """An empty batch moves nothing."""
    return m.where(count == 0, old, (1 - momentum) * old + momentum * new)


@activation(static="normalized_shape", examples={"normalized_shape": (18,), "weight": 1.5})
def rms_norm(x: Expr, normalized_shape: Sequence[int], weight: Real | None = None, eps: Real | None = None) -> Expr:
    """x / √(mean(x²) + eps) · weight over the last axes. eps is by default that of float32, or of float64 for float64.

    Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
    """
    x, dim, (weight,) = _trailing(x, normalized_shape, weight=weight)
    if eps is None:
        eps = m.where(m.stored(1 + 2.0**-40) == 1, 2.0**-23, 2.0**-52)
    return _affine(x, m.mean(x * x, dim), eps, weight, None)


@activation(static="normalized_shape", examples={"normalized_shape": (18,), "weight": 1.5, "bias": 0.5})
def layer_norm(
    x: Expr, normalized_shape: Sequence[int], weight: Real | None = None, bias: Real | None = None, eps: Real = 1e-5
) -> Expr:
    """(x − mean) / √(variance + eps) · weight + bias over the last axes.

    Ba, Kiros and Hinton, "Layer Normalization", 2016.
    """
    x, dim, (weight, bias) = _trailing(x, normalized_shape, weight=weight, bias=bias)
    mean, variance = _moments(x, dim)
    return _affine(x - mean, variance, eps, weight, bias)


@activation(static="num_groups", examples={"num_groups": 2, "weight": 1.5, "bias": 0.5})
def group_norm(
    x: Expr, num_groups: int, weight: Real | None = None, bias: Real | None = None, eps: Real = 1e-5
) -> Expr:
    """layer_norm over each sample's groups of channels, with a weight and a bias for each channel.

    Wu and He, "Group Normalization", 2018.
    """
    if num_groups is None:
        raise TypeError("group_norm: num_groups must be an integer, got None")
    x, (weight, bias) = _channels(x, weight=weight, bias=bias)
    mean, variance = _moments(x, (1, ...), num_groups)
    return _affine(x - mean, variance, eps, weight, bias)


@activation(examples={"weight": 1.5, "bias": 0.5, "training": True})
def batch_norm(
    x: Expr, running_mean: Expr | None, running_var: Expr | None, weight: Real | None = None, bias: Real | None = None,
    training: bool = False, momentum: Real = 0.1, eps: Real = 1e-5,
) -> Expr:  # fmt: skip
    """(x − mean) / √(variance + eps) · weight + bias for each channel, with the batch's statistics in training and the
    running ones otherwise. Training moves those by `momentum` toward the batch's mean and unbiased variance, in place.

    Ioffe and Szegedy, "Batch Normalization", 2015.
    """
    x, (weight, bias, old_mean, old_variance) = _channels(
        x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    if (old_mean is None) != (old_variance is None) or (old_mean is None and not training):
        raise ValueError("batch_norm: running_mean and running_var must both be given, or in training neither")
    if not training:
        return _affine(x - old_mean, old_variance, eps, weight, bias)
    dim = (0, 2, ...)
    x = plural(x, count := reduced("count", x, dim), "training takes more than one value for each channel")
    mean, variance = _moments(x, dim)
    if running_mean is not None and running_var is not None:
        update(running_mean, _moved(old_mean, mean, momentum, count))
        update(running_var, _moved(old_variance, variance * count / (count - 1), momentum, count))
    return _affine(x - mean, variance, eps, weight, bias)
