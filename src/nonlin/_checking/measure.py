"""One sweep of a kernel against mpmath, and what went wrong where."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nonlin._checking.errors import as_floats, compute_range, near_a_zero, ulps, unit
from nonlin._checking.reference import Evaluation, evaluate
from nonlin._checking.report import Finding, Measurement
from nonlin._checking.subject import Subject
from nonlin._ir.expr import Expr, label
from nonlin._ir.text import inline
from nonlin._ir.walk import topological

_PERIODIC = ("sin", "cos", "sin_squared")


class Sweep:
    """Every quantity at the inputs `x`. `errors` has a row of ULP for each, and NaN where none can be given."""

    def __init__(self, subject: Subject, varied: Expr, x: Any) -> None:
        self.subject, self.varied, self.dtype, self.x = subject, varied, x.dtype, x.astype(np.float64)
        self.point, self.range = subject.rounded_point(x.dtype), compute_range(x.dtype)
        self.got = subject.computed(varied, x, self.point)
        self.exact = [self._exactly(each) for each in self.x.tolist()]
        self._neighbours: dict[int, list[Evaluation]] = {}
        self.true, self.errors = zip(*map(self._measured, range(len(subject.roots))), strict=True)

    def _exactly(self, x: float) -> Evaluation:
        return evaluate(self.subject.roots, {**self.point, self.varied: x})

    def _measured(self, index: int) -> tuple[Any, Any]:
        root, got = self.subject.roots[index], self.got[index]
        true, residue = as_floats([each[root] for each in self.exact])
        errors = ulps(got, true, self.dtype, residue)

        def in_float64(x: Any) -> Any:
            return self.subject.computed(self.varied, x, self.point)[index]

        (small,) = np.nonzero((errors > 0.5) & (np.abs(true) < 0.25))
        small = small[near_a_zero(in_float64, self.x[small], origin=self.subject.quantities[index].order > 1)]
        errors[small] *= unit(np.abs(true[small]), self.dtype) / unit(0.25, self.dtype)

        # Beyond this a sine is only bounded.
        reach = 2.0**21 if self.range.bits == 32 else 2.0**44
        phases = [expr.args[0] for expr in topological([root]) if expr.op in _PERIODIC]
        lost = [any(abs(each.values.get(phase, 0)) > reach for phase in phases) for each in self.exact]
        errors[((np.isnan(true) | lost) & np.isfinite(got)) | (lost & np.isinf(got))] = np.nan
        return true, errors

    def _is_sensitive(self, index: int, k: int) -> bool:
        """Whether a change in the input's last few bits moves the true value as far as the kernel is off."""
        if k not in self._neighbours:
            shifts = [1 + steps * float(self.range.eps) for steps in (-4, 4)]
            self._neighbours[k] = [self._exactly(self.exact[k].values[self.varied] * each) for each in shifts]
        root = self.subject.roots[index]
        true = self.exact[k][root]
        return any(abs(float(self.got[index][k]) - true) <= 2 * abs(each[root] - true) for each in self._neighbours[k])

    def _diagnosis(self, index: int, k: int) -> tuple[str, str]:
        """The kind of fault, and the step of the formula that causes it."""
        root, exact, got = self.subject.roots[index], self.exact[k], self.got[index][k]
        steps = [expr for expr in topological([root], exact.needs) if expr.args and not expr.is_condition]
        largest, least = float(self.range.max), float(self.range.smallest_normal)
        cancelling = max(
            steps, key=lambda expr: exact.lost[expr] - max(exact.lost[arg] for arg in exact.needs(expr)), default=root
        )
        causes = [
            *(("nan", "is undefined", expr) for expr in steps if exact.mp.isnan(exact[expr])),
            *(("overflow", "overflows", expr) for expr in steps if abs(exact[expr]) > largest),
            *([("cancellation", "cancels", cancelling)] if exact.lost[root] > 3 else []),
            *(("underflow", "underflows", expr) for expr in steps if 0 < abs(exact[expr]) < least),
        ]
        kind, cause = next(((kind, f"{inline(expr, 3)} {verb}") for kind, verb, expr in causes), ("error", ""))
        return "nan" if np.isnan(got) else "overflow" if np.isinf(got) else kind, cause

    def judged(self, index: int, tolerance: float) -> tuple[Measurement | None, list[Finding]]:
        """The worst error, and the inputs at which it is above `tolerance`, by kind."""
        errors, got = self.errors[index].copy(), self.got[index]
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for k in np.nonzero(errors > tolerance)[0].tolist():
            if np.isfinite(got[k]) and self._is_sensitive(index, k):
                groups["sensitivity"][k], errors[k] = "the input's last bits move the true value as much", np.nan
            else:
                kind, groups[kind][k] = self._diagnosis(index, k)
        findings = [self._finding(index, kind, causes) for kind, causes in groups.items()]
        if np.isnan(errors).all():
            return None, findings
        worst, name = np.nanargmax(errors), self.subject.quantities[index].name
        return Measurement(
            self.dtype.name, name, float(errors[worst]), label(self.varied), float(self.x[worst])
        ), findings

    def _finding(self, index: int, kind: str, causes: dict[int, str]) -> Finding:
        got, true = self.got[index], self.true[index]
        # A result so small that its own square underflows does no harm by being inexact.
        floor = float(self.range.smallest_normal) ** 0.5
        harmful = [k for k in causes if not (abs(got[k]) < floor and abs(true[k]) < floor)]
        k = min(harmful or causes, key=lambda k: (-min(self.errors[index][k], 1e4), abs(np.log(abs(self.x[k]) or 1))))
        name, digits = label(self.varied), 9 if self.dtype.itemsize < 8 else 17
        example = f"at {name} = {self.x[k]:.{digits}g} it is {got[k]:.{digits}g}"
        example += "" if np.isnan(true[k]) else f", not {true[k]:.{digits}g}"
        return Finding(
            kind, self.dtype.name, self.subject.quantities[index].name, tuple(self.x[list(causes)].tolist()),
            f"{name} {', '.join(self._stretches(list(causes)))}; {example}{'; ' + causes[k] if causes[k] else ''}",
            is_fault=bool(harmful) and kind != "sensitivity",
        )  # fmt: skip

    def _stretches(self, positions: list[int]) -> Iterator[str]:
        """The span of the inputs on each side of 0."""
        x = self.x[positions]
        for side in (x[x < 0], x[x == 0], x[x > 0]):
            if len(side):
                yield f"in [{side[0]:.4g}, {side[-1]:.4g}]" if len(side) > 1 else f"= {side[0]:.4g}"
