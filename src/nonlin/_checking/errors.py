"""Error in units of the last place, as the accuracy contract counts it."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np


def compute_range(dtype: np.dtype[Any]) -> Any:
    """The limits of the type in which `dtype` is computed."""
    return np.finfo(np.float64 if dtype.itemsize == 8 else np.float32)


def unit(magnitude: Any, dtype: np.dtype[Any]) -> Any:
    """The spacing of `dtype` at each magnitude."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.clip(magnitude, float(info.smallest_normal), float(info.max)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def tolerance_in(dtype: np.dtype[Any], tolerance: float) -> float:
    """A 16-bit result is computed in float32 and rounded once, so it is held to more."""
    return tolerance if dtype.itemsize > 2 else max(tolerance / 32, 0.51)


def ulps(got: Any, nearest: Any, dtype: np.dtype[Any], residue: Any = 0.0) -> Any:
    """The error of each result whose true value is nearest·(1 + residue). It is inf for NaN."""
    step, largest = unit(np.abs(nearest), dtype), float(ml_dtypes.finfo(dtype).max)
    errors = np.abs((got - nearest) / step - nearest / step * residue)
    # An infinity stands for every number from the first that would round to it.
    beyond = np.maximum((largest - np.abs(nearest)) / step + 1, 0)
    beyond[np.abs(nearest) < largest / 2] = np.inf
    errors = np.where(np.isinf(got) & (np.sign(got) == np.sign(nearest)), beyond, errors)
    tiny = compute_range(dtype).smallest_normal
    errors[(np.abs(nearest) < tiny) & (np.abs(got) <= tiny)] = 0
    return np.where(np.isnan(errors), np.inf, errors)


def as_floats(true: Sequence[Any]) -> tuple[Any, Any]:
    """mpmath's numbers in the form that `ulps` takes."""
    nearest = np.array([float(each) for each in true])
    return nearest, np.array(
        [float(a / b - 1) if 0 < abs(b) < np.inf else 0 for a, b in zip(true, nearest.tolist(), strict=True)]
    )


def near_a_zero(function: Callable[[Any], Any], x: Any, *, origin: bool) -> Any:
    """Which of `x` lie within 0.5 of an isolated zero, where no formula can keep its relative accuracy.

    One at 0 counts only with `origin`, since floats are dense enough there for a good formula to keep it.
    """
    grid = x[:, None] + np.linspace(-1, 1, 257)
    size = np.abs(function(grid))
    walls = np.minimum(np.fmax.accumulate(size, axis=1), np.fmax.accumulate(size[:, ::-1], axis=1)[:, ::-1])
    dips = (size <= np.roll(size, 1, axis=1)) & (size <= np.roll(size, -1, axis=1))
    dips &= (16 * size < walls) & (walls > 1e-6)  # lower walls may be the noise of a formula that cancels
    distance = np.abs(grid - x[:, None])
    if not origin:
        dips &= (np.abs(grid) > 1 / 64) & (distance < np.abs(x[:, None]))
    return (dips & (distance <= 0.51)).any(axis=1)
