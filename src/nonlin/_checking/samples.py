"""The inputs at which a formula is measured."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from nonlin._checking.errors import compute_range, ulps
from nonlin._checking.subject import Subject
from nonlin._ir.expr import COMPARISONS, Expr
from nonlin._ir.walk import topological

_SCREENED = 1 << 16


def _spread(dtype: np.dtype[Any], count: int, domain: tuple[float, float]) -> Any:
    """A quarter each: where activations bend, the binades around that, every binade, and the edges of exp's range."""
    info, steps = ml_dtypes.finfo(dtype), np.arange(max(count // 8, 1))
    spaced = (steps + np.random.default_rng(0).random(len(steps))) / len(steps)
    lowest, highest = np.log2([float(info.smallest_normal), float(info.max)])
    edge = np.log(float(compute_range(dtype).max))
    tails = np.resize([edge, edge / 2, edge**0.5, (2 * edge) ** 0.5], len(steps)) * (0.85 + 0.35 * spaced)
    positive = np.concatenate([8 * spaced, 2 ** (26 * spaced - 16), 2 ** (lowest + (highest - lowest) * spaced), tails])
    inside = [domain[0] * (1 - spaced) + domain[1] * spaced] if np.isfinite(domain).all() else []
    return np.concatenate([-positive, positive, *inside])


def _landmarks(subject: Subject, point: Mapping[Expr, float], dtype: np.dtype[Any]) -> Any:
    """Likely kinks and poles: small whole numbers, the parameters, and what the formula compares with."""
    compared = [arg for expr in topological(subject.roots) if expr.op in COMPARISONS for arg in expr.args]
    marks = [0, 1, 2, 3, *point.values(), *(float(arg.attr) for arg in compared if arg.op == "const")]
    info = ml_dtypes.finfo(dtype)
    centres = np.unique(np.abs(marks))
    positive = np.concatenate([centres * (1 + k * float(info.eps)) for k in (-1, 0, 1)])
    positive = np.append(positive, [float(info.smallest_normal), float(info.max)])
    return np.concatenate([-positive, positive])


def _within(values: Any, dtype: np.dtype[Any], domain: tuple[float, float]) -> Any:
    rounded = np.unique(values.astype(dtype).astype(np.float64)) + 0.0
    return rounded[np.isfinite(rounded) & (rounded >= domain[0]) & (rounded <= domain[1])].astype(dtype)


def _suspects(subject: Subject, varied: Expr, dtype: np.dtype[Any], count: int, domain: tuple[float, float]) -> Any:
    """From many inputs, all of them in a 16-bit type, the one in each stretch that differs most from float64."""
    every = np.arange(_SCREENED, dtype=np.uint16).view(dtype) if dtype.itemsize == 2 else None
    x, point = (
        _within(_spread(dtype, _SCREENED, domain) if every is None else every, dtype, domain),
        subject.rounded_point(dtype),
    )
    narrow, wide = subject.computed(varied, x, point), subject.computed(varied, x.astype(np.float64), point)
    # Each runs away from 0, so that of equally wrong inputs the one where the trouble starts is taken.
    stretches = np.array_split(np.arange(len(x)), max(count // len(narrow), 1))
    stretches = [each[::-1] if len(each) and x[each[0]] < 0 else each for each in stretches]
    worst = []
    for got, nearly in zip(narrow, wide, strict=True):
        errors = ulps(got, nearly, dtype)
        worst += [each[errors[each].argmax()] for each in stretches if errors[each].any()]
    return x[worst].astype(np.float64)


def samples(subject: Subject, varied: Expr, dtype: np.dtype[Any], count: int, domain: tuple[float, float]) -> Any:
    """About `count` finite inputs of `dtype`, in order."""
    chosen = [
        _spread(dtype, count * 3 // 4, domain),
        _landmarks(subject, subject.rounded_point(dtype), dtype),
        _suspects(subject, varied, dtype, max(count // 4, 1), domain),
    ]
    x = _within(np.concatenate([*chosen, domain]), dtype, domain)
    if not len(x):
        raise ValueError(f"check: domain must hold a {dtype.name} number, got {domain}")
    return x
