"""Error as the contract counts it, and inputs on which to count it."""

import ml_dtypes
import numpy as np

from support.references import mp


def ulp_errors(got, true, relaxed=False):
    """The distance of each result from its mpmath value, in units of the last place of the true value.

    Where `relaxed`, the unit is at least that of 1/4. A true value below the smallest normal float32 (float64 for
    float64) may come back as anything that small, and one beyond the range must come back as the infinity.
    """
    info = ml_dtypes.finfo(got.dtype)
    wide = got.dtype == np.float64
    got, nearest = got.astype(np.float64), np.array([float(each) for each in true])
    with np.errstate(all="ignore"):
        magnitude = np.clip(np.abs(nearest), np.where(relaxed, 0.25, float(info.smallest_normal)), float(info.max))
        unit = np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - info.nmant)
        if wide:
            errors = np.array([float(abs(mp.mpf(a) - b) / c) for a, b, c in zip(got, true, unit, strict=True)])
        else:
            errors = np.abs(got - nearest) / unit
        # An infinity stands for every number from the first that would round to it.
        overflowed = np.isinf(got) & (np.sign(got) == np.sign(nearest))
        errors[overflowed] = np.maximum((float(info.max) - np.abs(nearest)) / unit + 1, 0)[overflowed]
    tiny = np.finfo(np.float64 if wide else np.float32).smallest_normal
    errors[(np.abs(nearest) < tiny) & (np.abs(got) <= tiny)] = 0
    return np.where(np.isnan(errors), np.inf, errors)


def fast_errors(got, true):
    """The distance of each result from its true value, over max(1, |true|). An infinity counts as 2^128."""
    got, true = (np.clip(np.array(each, np.float64), -(2.0**128), 2.0**128) for each in (got, [*map(float, true)]))
    return np.nan_to_num(np.abs(got - true) / np.maximum(1, np.abs(true)), nan=np.inf)


def every_finite(dtype):
    """All finite values of a 16-bit type."""
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    return values[np.isfinite(values.astype(np.float32))]


def evenly_in_ulp(dtype, count, low=0.0, high=None):
    """`count` values of each sign with magnitudes in [low, high], the same number of floats apart."""
    words = np.dtype(f"i{np.dtype(dtype).itemsize}")
    first, last = (int(np.array(each, dtype).view(words)) for each in (low, high or np.finfo(dtype).max))
    positive = np.array([first + (last - first) * k // (count - 1) for k in range(count)], words).view(dtype)
    return np.concatenate([-positive, positive])


def same_bits(a, b):
    """Whether two arrays are identical, NaN payloads aside."""
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    words = f"u{a.itemsize}"
    return bool(np.all((a.view(words) == b.view(words)) | ((a != a) & (b != b))))
