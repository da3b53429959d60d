"""How the portable backend's error is measured, by the tests and by tools/portable_accuracy.py."""

from functools import cache
from unittest import mock

import ml_dtypes
import numpy as np

from nonlin._backends import portable
from nonlin._frontends.numpy import FRONTEND
from support.cases import GATED
from support.ulp import evenly_in_ulp, ulp_errors


def scalar_function(case, xp, **options):
    """The case as a function of one 1-D array of the library `xp`, which is the gate of a gated one, with up = 1."""

    def f(x):
        if case.name == "glu":
            join = getattr(xp, "concatenate", None) or xp.concat
            return case.function(join([xp.ones_like(x), x], 0), **options)
        return case.function(*((x, xp.ones_like(x)) if case.name in GATED else (x,)), **case.parameters, **options)

    return f


def samples(case, dtype, count):
    """About 11·count normal numbers: over the whole line, where functions bend, and where exponentials underflow."""
    info = np.finfo(np.float64 if dtype == np.float64 else np.float32)
    reach = -np.log(info.smallest_normal)
    edges = [reach / rate for rate in (1, 1.702, 2)] + [(2 * reach) ** 0.5, (reach / 0.0743) ** (1 / 3)]
    tails = np.concatenate([edge * np.linspace(0.94, 1.12, count // 2) for edge in edges])
    least = 8 * info.smallest_normal  # below this, x/6 is subnormal, which XLA and TensorFlow flush to zero
    ranges = [evenly_in_ulp(info.dtype, count, least), evenly_in_ulp(info.dtype, 2 * count, 2**-6, 2**7)]
    with np.errstate(over="ignore"):
        x = np.concatenate([*ranges, tails, -tails, [0, *case.kinks]]).astype(dtype)
    size = np.abs(x.astype(np.float64))
    return x[(size <= min(case.reach(), info.max)) & ((size >= least) | (size == 0))]


@cache
def truth(case, dtype, count, orders):
    x = samples(case, dtype, count)
    return x, case.exact(x, orders, np.float64 if dtype == np.float64 else np.float32)


def worst_errors(case, dtype, count, orders, compute):
    """(error in ULP, x) for each order. `compute(x)` gives the value and its derivatives, as NumPy arrays."""
    x, exact = truth(case, dtype, count, orders)
    worst = []
    for order, (got, true) in enumerate(zip(compute(x), exact, strict=True)):
        assert got.dtype == x.dtype
        errors = ulp_errors(got, true, case.near_a_zero(x, order))
        if order == 2 and dtype != np.float16:  # a term of a sum may have been flushed on its own
            errors[np.abs(true.astype(np.float64)) < 4 * float(ml_dtypes.finfo(dtype).smallest_normal)] = 0
        worst.append((float(errors.max()), float(x[errors.argmax()])))
    return worst


def eagerly(case, library, convert, orders, **options):
    """A `compute` for `worst_errors` that runs each op with `library`, on the arrays that `convert` makes."""

    def apply(op, args, out=()):
        converted = [convert(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        return [np.asarray(each) for each in portable.evaluate(op, converted, library)]

    def compute(x):
        with mock.patch.object(FRONTEND, "apply", apply), np.errstate(all="ignore"):
            return [case.evaluate(x, order, **options) for order in range(orders)]

    return compute


def special_inputs(dtype):
    largest = ml_dtypes.finfo(dtype).max
    return np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, largest, -largest, 1e4, -1e4], dtype)


def assert_like_the_kernels(case, x, found):
    """`found` has the value and the first derivative at `special_inputs`. A periodic part is only bounded there."""
    for order, got in enumerate(found):
        expected = case.evaluate(x, order)
        if case.name == "snake" and order:
            assert np.array_equal(np.isfinite(got), np.isfinite(expected))
        else:
            np.testing.assert_allclose(got, expected, rtol=2e-6, atol=np.finfo(x.dtype).smallest_normal)
