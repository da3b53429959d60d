"""Measure value and first derivative on all 2^32 float32 inputs, and write docs/accuracy.md's table.

    python tools/sweep.py [NAME ...] [--jobs N]

The truth comes from the tests' mpmath references. They are too slow to call 2^32 times, so each binade is cut into
pieces on which a polynomial through mpmath's values agrees with mpmath to 0.001 ULP. Results go to
docs/data/sweep.json after each function. With no names, only functions whose lowered program has changed are swept.
PyTorch is measured once; delete that file to measure it again.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from generated import replace_section

import nonlin
from nonlin._ir.text import listing
from nonlin._kernels.dtypes import FLOAT32
from nonlin._kernels.op import partials
from nonlin._kernels.program import program_for

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.cases import CASES, GATED, Case  # noqa: E402

RESULTS = ROOT / "docs/data/sweep.json"
BINADE, CHUNK, TERMS = 1 << 23, 1 << 17, 12
TINY, HUGE = 2.0**-126, 2.0**128
NODES = np.cos(np.pi * (np.arange(TERMS) + 0.5) / TERMS)
PROBES = np.array([-1, -0.83, -0.41, 0.02, 0.37, 0.77, 1])
Array = Any


def floats(start: int, stop: int) -> Array:
    return np.arange(start, stop, dtype=np.uint32).view(np.float32)


def exact(case: Case, x: Array) -> Array:
    return np.clip(case.exact(x, 2, np.float32).astype(np.float64), -1e300, 1e300)


def pieces(case: Case, start: int, stop: int) -> Iterator[tuple[int, int, float, float, list[Array]]]:
    """(start, stop, centre, 1/radius, a polynomial for each order) over bit patterns within one binade."""
    first, last = float(floats(start, start + 1)[0]), float(floats(stop - 1, stop)[0])
    centre, radius = (first + last) / 2, (last - first) / 2
    if stop - start == 1:
        yield start, stop, centre, 0.0, list(exact(case, [first]))
        return
    probed = exact(case, centre + radius * PROBES)
    near = [case.near_a_zero(np.array([first, last]), order).all() for order in (0, 1)]
    polynomials = []
    for values, probes, relaxed in zip(exact(case, centre + radius * NODES), probed, near, strict=True):
        least = np.abs(probes).min() if (probes > 0).all() or (probes < 0).all() else 0
        tolerance = 0.001 * 2.0**-24 * max(least, 0.25 if relaxed else TINY)
        series = np.polynomial.chebyshev.chebtrim(
            np.polynomial.chebyshev.chebfit(NODES, values, TERMS - 1), tolerance / 8
        )
        polynomials.append(np.polynomial.chebyshev.cheb2poly(series))
        if np.abs(np.polynomial.polynomial.polyval(PROBES, polynomials[-1]) - probes).max() > tolerance:
            yield from pieces(case, start, (start + stop) // 2)
            yield from pieces(case, (start + stop) // 2, stop)
            return
    yield start, stop, centre, 1 / radius, polynomials


@numba.njit(fastmath={"contract"})
def interpolate(x: Array, centre: float, scale: float, polynomial: Array, out: Array) -> None:
    out[:] = polynomial[-1]
    for k in range(len(polynomial) - 2, -1, -1):
        term = polynomial[k]
        for i in range(len(x)):
            out[i] = out[i] * ((x[i] - centre) * scale) + term


@numba.njit(inline="always")
def error(got: float, true: float, floor: float) -> float:
    """An infinity counts as 2^128. NaN gives NaN, whose bits are above those of any number."""
    magnitude = np.float64(min(max(abs(true), floor), HUGE / 2))
    inverse_ulp = np.int64((2046 + 23 << 52) - (magnitude.view(np.int64) & (2047 << 52))).view(np.float64)
    limited = HUGE if got > HUGE else -HUGE if got < -HUGE else got
    distance = abs(limited - min(max(true, -HUGE), HUGE)) * inverse_ulp
    return 0.0 if (abs(true) < TINY) & (abs(got) <= TINY) else distance


@numba.njit
def largest_error(got: Array, true: Array, floors: Array) -> float:
    worst = 0
    for i in range(len(got)):
        worst = max(worst, np.float64(error(np.float64(got[i]), true[i], np.float64(floors[i]))).view(np.int64))
    return np.int64(worst).view(np.float64)


@numba.njit
def position_of_largest(got: Array, true: Array, floors: Array) -> int:
    return np.array([error(np.float64(got[i]), true[i], np.float64(floors[i])) for i in range(len(got))]).argmax()


def truths(case: Case) -> Iterator[tuple[Array, Array]]:
    """Chunks of finite inputs, each with its true values and slopes."""
    true = np.empty((2, CHUNK))
    for binade in range(0, 1 << 32, BINADE):
        magnitude = abs(floats(binade, binade + 1)[0])
        if not magnitude <= min(case.reach(), np.finfo(np.float32).max):
            continue
        end = binade + 1 if magnitude == case.reach() else binade + BINADE
        if case.name == "snake" and magnitude >= 0.25:  # it would take a million pieces; float64 is exact enough
            for start in range(binade, end, CHUNK):
                x = floats(start, min(start + CHUNK, end))
                wide = x.astype(np.float64)
                yield x, np.array([wide + np.sin(wide) ** 2, 1 + np.sin(2 * wide)])
            continue
        for low, high, centre, scale, polynomials in pieces(case, binade, end):
            for start in range(low, high, CHUNK):
                x = floats(start, min(start + CHUNK, high))
                for polynomial, out in zip(polynomials, true, strict=True):
                    interpolate(x, centre, scale, np.atleast_1d(polynomial), out[: len(x)])
                yield x, true[:, : len(x)]


def pytorch(case: Case) -> Callable[[Array], list[Array]] | None:
    f = getattr(torch.nn.functional, case.name, None)
    if f is None or case.name in GATED:
        return None
    parameters = {name: torch.tensor([each]) if name == "weight" else each for name, each in case.parameters.items()}
    ones = torch.ones(CHUNK)

    def evaluate(x: Array) -> list[Array]:
        leaf = torch.from_numpy(x).requires_grad_()
        y = f(leaf, **parameters)
        return [y.detach().numpy(), torch.autograd.grad(y, leaf, ones[: len(x)])[0].numpy()]

    return evaluate


def fingerprint(case: Case, precision: str = "default") -> str:
    """Changes whenever the arithmetic of the value or the slope does."""
    formula = case.function._formula
    op = formula.variant(formula.usual_selectors(case.parameters), precision).op
    programs = [program_for(each, FLOAT32, (FLOAT32,)) for each in (op, partials(op, (0,), 1))]
    text = "\n".join(listing(dict(zip("ab", each.general, strict=False))) for each in programs)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def is_near_the_clip(case: Case, x: Array) -> Array | None:
    """The gradient stops where the rounded output reaches clip, so that kink is placed only as well as this."""
    if clip := case.parameters.get("clip"):
        kink = case.parameters["alpha"] * np.log(np.expm1(clip / case.parameters["alpha"]))
        if x[0] - 1e-5 < kink < x[-1] + 1e-5:
            return np.abs(x - kink) <= 4 * np.spacing(x)
    return None


def sweep(case: Case, with_pytorch: bool) -> dict[str, Any]:
    torch.set_num_threads(1)
    nonlin.set_num_threads(1)
    libraries = {"nonlin": lambda x: [case.evaluate(x, order) for order in (0, 1)], "pytorch": pytorch(case)}
    libraries = {name: each for name, each in libraries.items() if each and (with_pytorch or name == "nonlin")}
    worst = {name: [{"ulp": -1.0, "x": ""}, {"ulp": -1.0, "x": ""}] for name in libraries}
    plain, count = np.full(CHUNK, TINY, np.float32), 0
    for x, true in truths(case):
        count += len(x)
        floors = [plain[: len(x)]] * 2
        if 0.01 < abs(x[0]) < (np.inf if case.name == "snake" else 13):
            floors = [np.where(case.near_a_zero(x, order), 0.25, TINY).astype(np.float32) for order in (0, 1)]
        if (near := is_near_the_clip(case, x)) is not None:
            floors[1] = np.where(near, np.float32(1e38), floors[1])
        for name, evaluate in libraries.items():
            for record, *operands in zip(worst[name], evaluate(x), true, floors, strict=True):
                found = largest_error(*operands)
                if not found <= record["ulp"] and not np.isnan(record["ulp"]):
                    record.update(ulp=found, x=float(x[position_of_largest(*operands)]).hex())
    for record in (record for records in worst.values() for record in records):
        record["ulp"] = None if np.isnan(record["ulp"]) else round(record["ulp"], 4)
    return {"inputs": count, "program": fingerprint(case), **worst}


def cell(record: dict[str, Any] | None) -> str:
    if record is None:
        return "| "
    ulp, x = record["ulp"], np.float32(float.fromhex(record["x"]))
    shown = "NaN" if ulp is None else f"{ulp:.2f}" if ulp < 1000 else f"{ulp:.1e}"
    return "0 | " if ulp is not None and ulp < 0.005 else f"{shown} | {x!s}"


def table(results: dict[str, Any]) -> str:
    lines = [
        "| Function | Value | at x | PyTorch | at x | Derivative | at x | PyTorch | at x |",
        "|---|" + "--:|" * 8,
    ]
    for case in CASES:
        if found := results["cases"].get(str(case)):
            cells = [
                cell(each[order]) for order in (0, 1) for each in (found["nonlin"], found.get("pytorch", [None] * 2))
            ]
            given = ", ".join(f"{name}={value!r}" for name, value in case.parameters.items())
            lines.append(f"| {case.name}{f' ({given})' if given else ''} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"PyTorch {results['pytorch']}, on {results['instruction_set']}."])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--jobs", type=int, default=nonlin.get_num_threads())
    args = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"cases": {}}
    results |= {"pytorch": torch.__version__, "instruction_set": torch.backends.cpu.get_cpu_capability()}
    stale = [case for case in CASES if results["cases"].get(str(case), {}).get("program") != fingerprint(case)]
    chosen = [case for case in CASES if case.name in args.names] if args.names else stale
    unmeasured = ["pytorch" not in results["cases"].get(str(case), {}) for case in chosen]
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        for case, found in zip(chosen, pool.map(sweep, chosen, unmeasured), strict=True):
            results["cases"].setdefault(str(case), {}).update(found)
            RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
            print(case, *(record["ulp"] for record in found["nonlin"]), flush=True)
    replace_section(ROOT / "docs/accuracy.md", "sweep", table(results))
    beyond = [
        str(case)
        for case in CASES
        for order, record in enumerate(results["cases"].get(str(case), {}).get("nonlin", []))
        if record["ulp"] is None or record["ulp"] > case.bound(order) + 0.001
    ]
    if beyond:
        print("beyond the contract's bounds:", *beyond)
    return bool(beyond)


if __name__ == "__main__":
    sys.exit(main())
