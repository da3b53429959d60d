"""The contract's error bounds, for every catalog entry, against mpmath."""

import json
from functools import cache

import numpy as np
import pytest
from support import mpfr, references
from support.cases import BFLOAT16, CASES, Case
from support.processes import ROOT
from support.ulp import evenly_in_ulp, every_finite, ulp_errors

import nonlin

SWEEP = ROOT / "docs/data/sweep.json"


def assert_within(case, x, order, true, bound, **options):
    errors = ulp_errors(case.evaluate(x, order, **options), true, case.near_a_zero(x, order))
    worst = errors.argmax()
    assert errors[worst] <= bound, f"order {order} is {errors[worst]:.3f} ULP off at x = {float(x[worst])!r}"


def samples(case, dtype):
    """Evenly spaced over all floats, then densely where functions bend and where exponentials underflow."""
    underflow = -np.log(np.finfo(dtype).smallest_normal)
    tails = [underflow * np.linspace(0.95, 1.15, 60) / rate for rate in (1, 1.702, 2)]
    tails += [np.linspace(0.97, 1.03, 60) * edge for edge in ((2 * underflow) ** 0.5, (underflow / 0.0743) ** (1 / 3))]
    kinks = np.array([0, *case.kinks], dtype)
    x = np.concatenate([
        evenly_in_ulp(dtype, 500),
        evenly_in_ulp(dtype, 900, 2.0**-8, 2.0**6),
        *(sign * tail for tail in tails for sign in (-1, 1)),
        kinks, np.nextafter(kinks, -np.inf), np.nextafter(kinks, np.inf),
        evenly_in_ulp(dtype, 100, 2.0**6, 2.0**20),
    ]).astype(dtype)  # fmt: skip
    return x[np.abs(x) <= case.reach()]


def test_every_catalog_entry_has_a_case():
    assert {case.name for case in CASES} == set(nonlin.catalog())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_references_agree_with_their_own_differences(case):
    mp = references.mp
    for x in (-4.3, -1.7, -0.3, 0.2, 0.9, 2.6, 7.1):
        orders = references.exact(case.name, x, 3, **case.parameters)
        step = mp.mpf(2) ** -30
        below, above = (references.exact(case.name, x + each, 2, **case.parameters) for each in (-step, step))
        for order in (0, 1):
            assert abs((above[order] - below[order]) / (2 * step) - orders[order + 1]) < 1e-15


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_and_two_derivatives(case, dtype):
    x = samples(case, dtype)
    for order, true in enumerate(case.exact(x, 3, dtype)):
        assert_within(case, x, order, true, case.bound(order))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_high_precision_rounds_once(case):
    x = samples(case, np.float32)
    for order, true in enumerate(case.exact(x, 2, np.float64)):
        assert_within(case, x, order, true, 0.51, precision="high")


@cache
def _exact_on_16_bits(reference, parameters, dtype, reach):
    """Entries that have one reference between them share its values."""
    x = every_finite(dtype)
    x = x[np.abs(x.astype(np.float64)) <= reach]
    case = Case(reference, dict(parameters))
    exact = mpfr.exact(reference, x.astype(np.float64), 2, **case.rounded_parameters(np.float32))
    np.testing.assert_allclose(exact[:, ::251], case.exact(x[::251], 2, np.float32).astype(np.float64), rtol=1e-15)
    return x, exact


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("reference", sorted({getattr(references, case.name).__name__ for case in CASES}))
def test_every_16_bit_input(reference, dtype):
    for case in CASES:
        if getattr(references, case.name).__name__ == reference:
            x, exact = _exact_on_16_bits(reference, tuple(case.parameters.items()), dtype, case.reach())
            for order, true in enumerate(exact):
                assert_within(case, x, order, true, 0.51)
    _exact_on_16_bits.cache_clear()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_worst_inputs_that_the_sweep_found(case):
    """They also show whether the published figures are those of today's kernels."""
    for order, found in enumerate(json.loads(SWEEP.read_text())["cases"][str(case)]["nonlin"]):
        x = np.array([float.fromhex(found["x"])], np.float32)
        error = ulp_errors(case.evaluate(x, order), case.exact(x, 2, np.float32)[order], case.near_a_zero(x, order))[0]
        assert error <= case.bound(order)
        assert error == pytest.approx(found["ulp"], abs=0.01)
