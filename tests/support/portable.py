"""How the portable backend's error is measured, by the tests and by tools/portable_accuracy.py."""

from functools import cache

import numpy as np

from support.cases import GATED
from support.ulp import evenly_in_ulp, ulp_errors


def scalar_function(case, xp):
    """The case as a function of one 1-D array of the library `xp`, which is the gate of a gated one, with up = 1."""

    def f(x):
        if case.name == "glu":
            join = getattr(xp, "concatenate", None) or xp.concat
            return case.function(join([xp.ones_like(x), x], 0))
        return case.function(*((x, xp.ones_like(x)) if case.name in GATED else (x,)), **case.parameters)

    return f


def samples(case, dtype, count):
    """About 11·count normal numbers: over the whole line, where functions bend, and where exponentials underflow."""
    info = np.finfo(np.float64 if dtype == np.float64 else np.float32)
    reach = -np.log(info.smallest_normal)
    edges = [reach / rate for rate in (1, 1.702, 2)] + [(2 * reach) ** 0.5, (reach / 0.0743) ** (1 / 3)]
    tails = np.concatenate([edge * np.linspace(0.94, 1.12, count // 2) for edge in edges])
    ranges = [evenly_in_ulp(info.dtype, count, info.smallest_normal), evenly_in_ulp(info.dtype, 2 * count, 2**-6, 2**7)]
    with np.errstate(over="ignore"):
        x = np.concatenate([*ranges, tails, -tails, [0, *case.kinks]]).astype(dtype)
    size = np.abs(x.astype(np.float64))
    return x[(size <= min(case.reach(), info.max)) & ((size >= info.smallest_normal) | (size == 0))]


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
        worst.append((float(errors.max()), float(x[errors.argmax()])))
    return worst
