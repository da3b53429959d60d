"""Write src/nonlin/_numerics/coefficients.py: minimax approximations, one for each function and precision.

Each is the lowest degree that meets its precision's error budget. Coefficients are rounded to the compute type one
at a time, lowest order first, and the rest are adjusted so that they absorb the rounding.

    python tools/fit_coefficients.py
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path

import mpmath as mp

from nonlin._numerics.composite import CDF_REACH, ERFINV_REACH
from nonlin._numerics.logistic import TANH_REACH
from nonlin._numerics.normal import ERF_REACH

mp.mp.dps = 80
Real = mp.mpf
TARGET = Path(__file__).parents[1] / "src/nonlin/_numerics/coefficients.py"
GRID_POINTS = 400

# Precision: (significand bits of its compute type, log2 of the relative error that an approximation may add).
# A narrow result may be 0.01 ULP further off than its own rounding: 2^-14.6, 2^-17.6 and 2^-30.6 of its value.
# The fast tier's 10^-5 is 2^-16.6, which has to do for two or three primitives.
BUDGETS = {
    "bfloat16": (24, -15.3),
    "float16": (24, -18.3),
    "fast": (24, -18.3),
    "float32": (24, -24.7),
    "high": (53, -33.0),
    "float64": (53, -54.0),
}


@dataclass(frozen=True)
class Problem:
    """Approximate `target` on `interval`; `weight` turns its error into the relative error of the whole function."""

    name: str
    about: str
    interval: Callable[[str], tuple[Real, Real]]
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    at_zero: float | None = None  # given for a ratio of polynomials, which is exact there
    precisions: tuple[str, ...] = tuple(BUDGETS)
    fast_budget: float | None = None  # in place of the usual one


def odd_series(name: str, about: str, f: Callable[[Real], Real], reach: Real) -> Problem:
    """f(x) = x + x³·P(x²) for |x| ≤ reach."""
    return Problem(
        name,
        about,
        lambda _: (0, reach**2),
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / f(mp.sqrt(z)),
    )


def relative(name: str, about: str, f: Callable[[Real], Real], low: Real, high: Real) -> Problem:
    return Problem(name, about, lambda _: (low, high), f, lambda x: 1 / f(x))


def mills(a: Real) -> Real:
    return mp.ncdf(-a) * mp.exp(a * a / 2)


CDF_SLACK = 2 ** BUDGETS["fast"][1]


@cache
def normal_roots(t: Real) -> list[Real]:
    """The least and the greatest P(t) that keep within the budget. An eighth power is too curved for a weight."""
    bounds = (max(mp.ncdf(-t) + sign * CDF_SLACK / max(1, t), 0) for sign in (-1, 1))
    return [mp.root(bound, 8) / (CDF_REACH - t) for bound in bounds]


@cache
def erfinv_gain(w: Real) -> Real:
    """erfinv(x) over its first term, at w = −ln(1 − x²)."""
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / (mp.sqrt(mp.pi) / 2 * x)


HALF_LN2 = mp.log(2) / 2 + 0.0001  # the margin is for the rounding of log2(e), which picks n
PROBLEMS = [
    Problem(
        "EXP",
        "exp(r) = 1 + r·P(r), |r| ≤ ln(2)/2",
        lambda _: (-HALF_LN2, HALF_LN2),
        lambda r: mp.expm1(r) / r,
        lambda r: abs(r) / mp.exp(r),
        precisions=("bfloat16", "float16", "fast", "high"),  # the others build exp on expm1, which rounds better
    ),
    Problem(
        "EXPM1",
        "expm1(r) = r + r²·P(r), |r| ≤ ln(2)/2",
        lambda _: (-HALF_LN2, HALF_LN2),
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
    ),
    relative("EXPM1_EXCESS", "expm1(x) − x = x²·P(x), |x| ≤ 1", lambda x: (mp.expm1(x) - x) / x**2, -1, 1),
    Problem(
        "LOG1P",
        "log1p(e) = e + e²·P(e), 0 ≤ e ≤ 1",
        lambda _: (0, 1),
        lambda e: (mp.log1p(e) - e) / e**2,
        lambda e: e**2 / mp.log1p(e),
    ),
    replace(
        odd_series("ATANH", "atanh(s) = s + s³·P(s²), |s| ≤ 3 − 2√2", mp.atanh, 3 - 2 * mp.sqrt(2)),
        fast_budget=-24.7,  # a power multiplies the error by its logarithm
    ),
    Problem(
        "COTH",
        "r·coth(r/2) = P(r²), |r| ≤ ln(2)/2",
        lambda _: (0, HALF_LN2**2),
        lambda z: z**0.5 * mp.coth(z**0.5 / 2),
        lambda z: mp.tanh(z**0.5 / 2) / z**0.5,
        precisions=("fast",),
    ),
    relative("TANHSHRINK", "x − tanh(x) = x³·P(x²), |x| ≤ 1", lambda z: (1 - mp.tanh(z**0.5) / z**0.5) / z, 0, 1),
    Problem(
        "TANH",
        "tanh(x) = x·P(x²)/Q(x²), from 0 to where it rounds to 1",
        lambda precision: (0, TANH_REACH[precision] ** 2),
        lambda z: mp.tanh(z**0.5) / z**0.5,
        lambda z: z**0.5 / mp.tanh(z**0.5),
        at_zero=1,
        precisions=tuple(TANH_REACH),
    ),
    Problem(
        "ERF",
        "erf(a) = 1 − exp(−a·P(a)), from 0 to where it rounds to 1",
        lambda precision: (0, ERF_REACH[precision]),
        lambda a: -mp.log(mp.erfc(a)) / a,
        lambda a: a * mp.erfc(a) / mp.erf(a) * (1 + a**4),  # the last factor keeps 1 − erf(a) good for a few digits
        precisions=tuple(ERF_REACH),
    ),
    Problem(
        "NORMAL_TAIL",
        "Φ(−a) = exp(−a²/2)·P(a)/Q(a), from 0 to where a·Φ(−a) underflows",
        lambda precision: (0, {"float16": 6.5, "float64": 38.5}.get(precision, 14)),
        mills,
        lambda a: 1 / mills(a),
        at_zero=0.5,
    ),
    Problem(
        "NORMAL_ROOT",
        "Φ(−t) = ((reach − t)·P(t))⁸. The error is that of Φ and of t·Φ, and is absolute",
        lambda _: (0, CDF_REACH),
        lambda t: mp.fsum(normal_roots(t)) / 2,
        lambda t: 2 * CDF_SLACK / (normal_roots(t)[1] - normal_roots(t)[0]),
        precisions=("fast",),
    ),
    Problem(
        "ERFINV",
        "erfinv(x) = √π/2·x·(1 + π/12·w·P(w)/Q(w)) with w = −ln(1 − x²), for every float below 1",
        lambda precision: (0, ERFINV_REACH[precision]),
        lambda w: (erfinv_gain(w) - 1) / (mp.pi / 12 * w),
        lambda w: mp.pi / 12 * w / erfinv_gain(w),
        at_zero=1,
        precisions=tuple(ERFINV_REACH),
    ),
    odd_series("SIN", "sin(r) = r + r³·P(r²), |r| ≤ 0.56π", mp.sin, 0.56 * mp.pi),
    Problem(
        "SIN_SQUARED",
        "sin²(r) = r² + r⁴·P(r²), |r| ≤ 0.28π",
        lambda _: (0, (0.28 * mp.pi) ** 2),
        lambda z: (mp.sin(z**0.5) ** 2 - z) / z**2,
        lambda z: z**2 / mp.sin(z**0.5) ** 2,
    ),
    odd_series("ATAN", "atan(t) = t + t³·P(t²), |t| ≤ 1", mp.atan, Real(1)),
]


class Remez:
    """The exchange algorithm on a fixed grid. A fit is P's coefficients, then Q's after its leading 1."""

    def __init__(self, problem: Problem, precision: str) -> None:
        low, high = map(Real, problem.interval(precision))
        unit = [(1 - mp.cospi(Real(2 * i + 1) / (2 * GRID_POINTS))) / 2 for i in range(GRID_POINTS)]
        if problem.at_zero:  # the error oscillates evenly in a/(a + 3), not in a
            self.grid = [3 * t / (1 - t) for t in (u * high / (high + 3) for u in unit)]
        else:
            self.grid = [low + u * (high - low) for u in unit]
        self.target = [problem.target(x) for x in self.grid]
        self.weight = [problem.weight(x) for x in self.grid]

    def errors(self, fit: list[Real], terms: int) -> list[Real]:
        p, q = fit[:terms][::-1], [*fit[terms:][::-1], 1]
        return [
            (mp.polyval(p, x) / mp.polyval(q, x) - f) * w
            for x, f, w in zip(self.grid, self.target, self.weight, strict=True)
        ]

    def level(self, points: list[int], terms: int, size: int, fixed: dict[int, Real]) -> list[Real]:
        """The fit whose error has one magnitude and alternating signs at `points`."""
        free = [k for k in range(size) if k not in fixed]
        fit = [Real(0)] * size
        for _ in range(1 if size == terms else 4):  # with a denominator the system is linearised, so iterate
            rows, sides = [], []
            for turn, i in enumerate(points):
                x, f = self.grid[i], self.target[i]
                basis = [x**k for k in range(terms)] + [-f * x ** (k + 1) for k in range(size - terms)]
                ripple = (-1) ** turn * mp.polyval([*fit[terms:][::-1], 1], x) / self.weight[i]
                rows.append([basis[k] for k in free] + [ripple])
                sides.append(f - sum(basis[k] * value for k, value in fixed.items()))
            solved = fixed | dict(zip(free, mp.lu_solve(mp.matrix(rows), mp.matrix(sides)), strict=False))
            fit = [solved[k] for k in range(size)]
        return fit

    def fit(self, terms: int, size: int, fixed: dict[int, Real]) -> tuple[Real, list[Real]]:
        """The least worst-case error, and the fit that has it."""
        count = size - len(fixed) + 1
        points = [(2 * k + 1) * GRID_POINTS // (2 * count + 1) + 1 for k in range(count)]
        best: tuple[Real, list[Real]] = (mp.inf, [])
        for _ in range(8):
            fit = self.level(points, terms, size, fixed)
            errors = self.errors(fit, terms)
            best = min(best, (max(map(abs, errors)), fit))
            peaks = alternating_peaks(errors, count)
            if len(peaks) < count or peaks == points:
                break
            points = peaks
        return best

    def rounded(self, fit: list[Real], terms: int, order: list[int], bits: int) -> list[Real]:
        """Round the coefficients in `order`. Those still to come move, by least squares, to cancel each rounding."""
        fit, effects = list(fit), []
        for x, f, w in zip(self.grid, self.target, self.weight, strict=True):
            scale = w / mp.polyval([*fit[terms:][::-1], 1], x)
            effects.append([scale * (x**k if k < terms else -f * x ** (k - terms + 1)) for k in order])
        gram = mp.matrix(effects).T * mp.matrix(effects)
        for turn, k in enumerate(order):
            with mp.workprec(bits):
                nearest = +fit[k]
            lost, fit[k] = fit[k] - nearest, nearest
            if turn + 1 < len(order):
                shares = mp.lu_solve(gram[turn + 1 :, turn + 1 :], gram[turn + 1 :, turn])
                for other, share in zip(order[turn + 1 :], shares, strict=True):
                    fit[other] += lost * share
        return fit


def alternating_peaks(errors: list[Real], count: int) -> list[int]:
    def height(i: int) -> Real:
        return abs(errors[i])

    peaks = [max(run, key=height) for _, run in groupby(range(len(errors)), key=lambda i: errors[i] > 0)]
    while len(peaks) > count:
        peaks.pop(0 if height(peaks[0]) < height(peaks[-1]) else -1)
    return peaks


def shapes(problem: Problem) -> Iterator[tuple[int, int]]:
    """(terms of P, unknowns in all), cheapest first. Q is a degree above P, as the targets decay."""
    return ((terms, 2 * terms if problem.at_zero else terms) for terms in range(2, 30))


def solve(problem: Problem, precision: str) -> tuple[Real, list[float], list[float]]:
    bits, budget = BUDGETS[precision]
    budget = (precision == "fast" and problem.fast_budget) or budget
    remez = Remez(problem, precision)
    start = {0: Real(problem.at_zero)} if problem.at_zero else {}
    terms, size = next(shape for shape in shapes(problem) if remez.fit(*shape, start)[0] <= 2**budget)
    order = sorted(set(range(size)) - set(start), key=lambda k: k if k < terms else k - terms + 1.5)
    fit = remez.rounded(remez.fit(terms, size, start)[1], terms, order, bits)
    return max(map(abs, remez.errors(fit, terms))), [*map(float, fit[:terms])], [1.0, *map(float, fit[terms:])]


def table(name: str, rows: list[tuple[str, Real, list[float]]]) -> Iterator[str]:
    yield f"{name} = {{"
    for precision, error, values in rows:
        yield f'    "{precision}": (  # relative error 2^{float(mp.log(error, 2)):.1f}'
        for start in range(0, len(values), 4):
            yield "        " + " ".join(f"{value!r}," for value in values[start : start + 4])
        yield "    ),"
    yield "}"


def main() -> None:
    lines = ['"""Minimax coefficients, lowest order first. Written by tools/fit_coefficients.py; do not edit."""']
    lines += ["", "# fmt: off"]
    for problem in PROBLEMS:
        fits = {precision: solve(problem, precision) for precision in problem.precisions}
        lines += ["", f"# {problem.about}"]
        lines += table(problem.name, [(precision, error, p) for precision, (error, p, _) in fits.items()])
        if problem.at_zero:
            lines += table(f"{problem.name}_DIVISOR", [(name, error, q) for name, (error, _, q) in fits.items()])
        print(problem.name, *(f"{name}: {len(p)} terms" for name, (_, p, _) in fits.items()), sep="  ", flush=True)
    TARGET.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
