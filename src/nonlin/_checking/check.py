"""`nonlin.check`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nonlin._checking import reductions
from nonlin._checking import samples as sampling
from nonlin._checking.errors import tolerance_in
from nonlin._checking.measure import Sweep
from nonlin._checking.report import Finding, Measurement, Report
from nonlin._checking.shapes import Shaped, needs_shapes
from nonlin._checking.slopes import wrong_slopes
from nonlin._checking.subject import Subject
from nonlin._definition import Activation, activation
from nonlin._frontends.numpy_library import numpy_dtype
from nonlin._ir.expr import Expr, label
from nonlin._kernels.dtypes import ACCEPTED, FLOATS


def _dtype(given: Any) -> np.dtype[Any]:
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    for dtype in FLOATS:
        if dtype.name == name:
            return numpy_dtype(dtype)
    raise ValueError(f"check: each of dtypes must be {ACCEPTED}, got {given!r}")


def _limits(subject: Subject, varied: Expr, dtype: np.dtype[Any], domain: tuple[float, float]) -> Iterator[Finding]:
    """Notes only: a limit cannot be derived, and a formula need not declare one."""
    x = np.array([*(end for end in domain if math.isinf(end)), math.nan])
    y = subject.computed(varied, x.astype(dtype), subject.rounded_point(dtype))[0]
    if len(odd := x[np.isnan(x) != np.isnan(y)]):
        detail = ", ".join(
            f"{label(varied)} = {each} gives {'a number' if math.isnan(each) else 'NaN'}" for each in odd.tolist()
        )
        yield Finding("limit", dtype.name, "value", tuple(odd.tolist()), detail, is_fault=False)


def _swept(
    subject: Subject, types: Sequence[Any], domain: tuple[float, float], tolerance: float, samples: int
) -> tuple[list[Measurement], list[Finding]]:
    errors, findings = [], []
    for dtype in types:
        for varied in subject.data:
            sweep = Sweep(subject, varied, sampling.samples(subject, varied, dtype, samples, domain))
            for index in range(len(subject.quantities)):
                found, faulty = sweep.judged(index, tolerance_in(dtype, tolerance))
                findings += faulty
                errors += [found] if found else []
        findings += _limits(subject, subject.data[0], dtype, domain)
    return errors, [*findings, *wrong_slopes(subject, domain)]


def check(
    f: Callable[..., Any],
    /,
    *,
    dtypes: Sequence[Any] | Any = ("float16", "bfloat16", "float32", "float64"),
    order: int = 1,
    domain: tuple[float, float] = (-math.inf, math.inf),
    tolerance: float = 64,
    samples: int = 256,
    **parameters: Any,
) -> Report:
    """Measure an activation's kernels against its formula in mpmath, and name the inputs where they go wrong.

    dtypes      those to measure
    order       0 for the value, 1 for the derivative along each argument too, 2 for second derivatives along data too
    domain      the inputs that matter
    tolerance   the error above which an input is a fault, in ULP; 16-bit types get 1/32 of it, and at least 0.51
    samples     about how many inputs go to mpmath, for each dtype and data input
    parameters  numbers and options for the formula, in place of its defaults and examples

    A formula with reductions is measured on small arrays of shapes that suit it, or on those among `parameters`, in ULP
    of each row's largest result. `samples` has no say there.
    """
    types = [_dtype(each) for each in (dtypes if isinstance(dtypes, list | tuple) else [dtypes])]
    if not callable(f):
        raise TypeError(f"check: takes an activation or a formula, got {f!r}")
    if order not in (0, 1, 2):
        raise ValueError(f"check: order must be 0, 1 or 2, got {order!r}")
    if len(domain) != 2 or not domain[0] < domain[1]:
        raise ValueError(f"check: domain must be (low, high) with low < high, got {domain!r}")
    if not types or not samples > 0 or not tolerance > 0:
        raise ValueError(
            f"check: needs a dtype, and positive samples and tolerance, got {types}, {samples}, {tolerance}"
        )

    f = f if isinstance(f, Activation) else activation(f)
    with np.errstate(all="ignore"):
        if needs_shapes(f._formula, parameters):
            shaped = Shaped(f._formula, parameters)
            settings = shaped.settings
            errors, findings = reductions.measured(shaped, parameters, types, order, domain, tolerance)
        else:
            subject = Subject(f, parameters, order)
            settings = subject.settings
            errors, findings = _swept(subject, types, domain, tolerance, samples)
    worst: dict[tuple[str, str], Measurement] = {}
    for found in errors:
        key = found.dtype, found.quantity
        worst[key] = max(worst.get(key, found), found, key=lambda each: each.ulp)
    faults, notes = ([each for each in findings if each.is_fault is wanted] for wanted in (True, False))
    return Report(f._formula.name, settings, list(worst.values()), faults, notes)
