"""The check of a formula with reductions: whole arrays against mpmath, in ULP of each row's largest result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from nonlin._checking.array_reference import ArrayEvaluation
from nonlin._checking.errors import compute_range, tolerance_in, unit
from nonlin._checking.report import Finding, Measurement
from nonlin._checking.shapes import Shaped
from nonlin._frontends.numpy import FRONTEND
from nonlin._frontends.numpy_library import numpy_dtype
from nonlin._ir.expr import Expr, label
from nonlin._ir.text import inline
from nonlin._ir.walk import topological, values_only
from nonlin._kernels.dtypes import BY_NAME
from nonlin._kernels.frames import shape_in
from nonlin._kernels.op import vjp
from nonlin._kernels.saving import required_preset

_FLOAT64 = np.dtype(np.float64)
# Of the data: (mean, deviation). Squares of the third overflow float16, and its exponentials every type.
_CASES = {
    "ordinary data": (0, 2),
    "data with a large mean": (1e4, 1),
    "large data": (0, 400),
    "small data": (0, 2e-3),
}
_STEP = 2.0**-40  # for second derivatives
_NEGLIGIBLE = 1e-40  # what the reference's differences cannot resolve
_WRONG_SLOPE = 1e-6  # a constant that was typed with seven digits is only inexact


def _floats(array: Any) -> Any:
    return np.asarray(array, object).astype(np.float64)


def _into(x: Any, domain: tuple[float, float]) -> Any:
    """What lies outside is reflected in."""
    low, high = domain
    return np.where(x < low, low + (low - x) % (high - low), np.where(x > high, high - (x - high) % (high - low), x))


class _Subject:
    """The ops, and the quantities that they compute: results, gradients, and the data's gradients along a direction."""

    def __init__(self, shaped: Shaped, order: int, given: Mapping[str, Any]) -> None:
        self.shaped, self.given, self.op = shaped, given, shaped.framed()
        variant, op, count = shaped.variant, self.op, len(shaped.variant.op.outputs)
        updated = [position for position, _ in variant.updates]
        self.reals = tuple(index for index in op.reals if index < count)
        fixed = {*op.booleans, *updated}
        self.wrt = tuple(k for k in range(len(shaped.leaves)) if k not in fixed and order and self.reals)
        self.bent = tuple(k for k in self.wrt if k in variant.data and order > 1)
        self.names = [f"value of y[{index}]" if variant.several else "value" for index in range(count)]
        self.names += [f"new {op.names[k]}" for k in updated]
        self.names += [*(f"d/d{op.names[k]}" for k in self.wrt), *(f"d²/d{op.names[k]}²" for k in self.bent)]
        casts = [expr.attr for expr in topological(op.outputs) if expr.op == "stored" and expr.attr]
        self.casts = [numpy_dtype(BY_NAME[name]) for name in casts]

    def inputs(self, dtype: Any, case: str, domain: tuple[float, float], moved: bool) -> dict[Expr, Any]:
        """Numbers are arrays of no axes, so that they have gradients."""
        shaped, rng, (mean, deviation) = self.shaped, np.random.default_rng(0), _CASES[case]
        mean = min(mean, 1 / (8 * float(ml_dtypes.finfo(dtype).eps)))  # or no deviation would be left
        found = {}
        for position, (leaf, shape) in enumerate(shaped.shapes.items()):
            value = shaped.values.get(leaf, 1.0)
            if position in self.op.booleans:
                value = value if leaf in shaped.values else np.indices(shape).sum(0) % 3 == 1
                found[leaf] = np.broadcast_to(value, shape).astype(bool)
                continue
            if leaf in shaped.data and leaf not in shaped.values:
                value = _into(rng.normal(mean, deviation, shape), domain)
            elif moved and not shape:
                value = (value or 0.5) * (1.1 + 0.07 * position)
            elif shape and not np.ndim(value) and label(leaf) not in self.given:
                value = value * rng.uniform(0.5, 1.5, shape)
            is_number = not shape and leaf not in shaped.data
            found[leaf] = np.broadcast_to(value, shape).astype(compute_range(dtype).dtype if is_number else dtype)
        return found | self._draws(found, rng, dtype)

    def _draws(self, inputs: Mapping[Expr, Any], rng: np.random.Generator, dtype: Any) -> dict[Expr, Any]:
        frame, draws = self.op.frame, self.shaped.variant.draws
        assert frame is not None
        sizes, found = frame.sizes([*self.shaped.halved(), *[()] * len(draws)]), {}
        for position, bounds in enumerate(draws, len(inputs)):
            evaluation = ArrayEvaluation(bounds, inputs, dtype)
            low, high = (_floats(evaluation.values[each]) for each in bounds)
            found[self.op.inputs[position]] = low + (high - low) * rng.random(shape_in(frame.inputs[position], sizes))
        return {leaf: np.asarray(each).astype(dtype) for leaf, each in found.items()}


class _Trial:
    """Every quantity on one set of inputs."""

    def __init__(self, subject: _Subject, inputs: Mapping[Expr, Any], dtype: Any, case: str) -> None:
        self.subject, self.inputs, self.dtype, self.case = subject, inputs, dtype, case
        op, args, rng = subject.op, [*inputs.values()], np.random.default_rng(1)
        self.got = [*FRONTEND.apply(op, args)]
        self.g = [np.asarray(rng.normal(size=self.got[k].shape)).astype(self.got[k].dtype) for k in subject.reals]
        self.directions = [np.asarray(rng.normal(size=args[k].shape)).astype(dtype) for k in subject.bent]
        if subject.wrt:
            self.got += FRONTEND.apply(vjp(op, subject.wrt, subject.reals), [*args, *self.g])
        if subject.bent:
            twice = vjp(vjp(op, subject.bent, subject.reals), subject.bent, tuple(range(len(subject.bent))))
            self.got += FRONTEND.apply(twice, [*args, *self.g, *self.directions])
        self.exact = self._evaluated({leaf: each.astype(np.float64) for leaf, each in inputs.items()})
        self.true = self._quantities(self.exact)
        self.eps = max(float(ml_dtypes.finfo(each).eps) for each in (compute_range(dtype).dtype, *subject.casts))

    def _evaluated(self, inputs: Mapping[Expr, Any], held: ArrayEvaluation | None = None) -> ArrayEvaluation:
        return ArrayEvaluation(self.subject.shaped.op.outputs, inputs, self.dtype, held)

    def _gradients(self, evaluation: ArrayEvaluation, wrt: Sequence[int], unsigned: bool = False) -> list[Any]:
        op = self.subject.shaped.op
        seeds = [(op.outputs[k], g.astype(np.float64)) for k, g in zip(self.subject.reals, self.g, strict=True)]
        return evaluation.gradients(seeds, [op.inputs[k] for k in wrt], unsigned=unsigned) if wrt else []

    def _quantities(self, evaluation: ArrayEvaluation) -> list[Any]:
        op, bent = self.subject.shaped.op, self.subject.bent
        found = [*(evaluation.values[each] for each in op.outputs), *self._gradients(evaluation, self.subject.wrt)]
        if bent:
            point, ends = {leaf: evaluation.values[leaf] for leaf in self.inputs}, []
            for step in (-_STEP, _STEP):
                moves = zip((op.inputs[k] for k in bent), self.directions, strict=True)
                near = point | {leaf: point[leaf] + step * each.astype(np.float64) for leaf, each in moves}
                ends.append(self._gradients(self._evaluated(near, evaluation), bent))
            found += [(above - below) / (2 * _STEP) for below, above in zip(*ends, strict=True)]
        return [np.asarray(true, object).reshape(got.shape) for true, got in zip(found, self.got, strict=True)]

    def _of_row(self, array: Any) -> Any:
        """The largest finite magnitude in each row, or in all of an array that has no rows."""
        has_rows = array.ndim == next(iter(self.inputs.values())).ndim
        axes = tuple(axis for axis in self.exact.reduced if -axis <= array.ndim) if has_rows else None
        return np.where(np.isfinite(array), np.abs(array), 0).max(axes, keepdims=True, initial=0)

    @cached_property
    def _noise(self) -> list[Any]:
        """How far the inputs' last few bits move each quantity, and the rounding of the terms of a gradient."""
        rng, noise = np.random.default_rng(2), [np.zeros(each.shape) for each in self.got]
        for _ in range(2):
            near = {
                leaf: self.exact.values[leaf] * (1 + 4 * self.eps * rng.choice([-1, 0, 1], each.shape))
                for leaf, each in self.inputs.items()
            }
            moved = zip(noise, self._quantities(self._evaluated(near)), self.true, strict=True)
            noise = [np.fmax(most, np.abs(_floats(a - b))) for most, a, b in moved]
        terms = dict(zip(self.subject.wrt, self._gradients(self.exact, self.subject.wrt, unsigned=True), strict=True))
        for index, position in enumerate((*self.subject.wrt, *self.subject.bent), len(self.subject.op.outputs)):
            noise[index] = np.fmax(noise[index], 2 * self.eps * _floats(terms[position]))
        return [*map(self._of_row, noise)]

    def gaps(self, index: int, got: Any) -> Any:
        """Distances from the true values: inf for a NaN, and NaN for a number where there is no true value."""
        true, wide = _floats(self.true[index]), got.astype(np.float64)
        gaps = np.abs(_floats(self.true[index] - wide.astype(object)))
        gaps = np.where(np.isinf(wide), np.where(true.astype(got.dtype) == got, 0, np.inf), gaps)
        floor = max(float(compute_range(self.dtype).smallest_normal) ** 0.5, _NEGLIGIBLE)
        return np.where(np.isnan(wide), np.inf, np.where(gaps < floor, 0, gaps))

    def is_wrong(self, index: int, got: Any) -> Any:
        """Where a float64 gradient is further off than rounding explains."""
        gaps = self.gaps(index, got)
        wrong = np.isfinite(gaps) & (gaps > _WRONG_SLOPE * self._of_row(_floats(self.true[index])))
        return wrong & (gaps > 2 * self._noise[index]) if wrong.any() else wrong

    def judged(self, index: int, tolerance: float) -> tuple[Measurement | None, Finding | None]:
        got, name = self.got[index], self.subject.names[index]
        types = (self.dtype, *self.subject.casts, *([] if got.dtype == bool else [got.dtype]))
        coarsest = max(types, key=lambda each: float(ml_dtypes.finfo(each).eps))
        gaps = self.gaps(index, got)
        errors = np.array(gaps / unit(self._of_row(_floats(self.true[index])), coarsest))
        finding = None
        if (beyond := errors > tolerance_in(coarsest, tolerance)).any():
            excused = beyond & (gaps <= 2 * self._noise[index])
            if (faulty := beyond & ~excused).any():
                finding = self.finding(index, got, np.where(faulty, errors, 0), *self._diagnosis(got[faulty]))
            else:
                cause = "the last bits of the inputs or of its terms move the true value as much"
                finding = self.finding(index, got, np.where(beyond, errors, 0), "sensitivity", cause)
            errors[excused] = np.nan
        if np.isnan(errors).all():
            return None, finding
        worst = int(np.nanargmax(errors))
        at = float(self._x(got).flat[worst])
        return Measurement(self.dtype.name, name, float(errors.flat[worst]), self.subject.op.names[0], at), finding

    def _x(self, result: Any) -> Any:
        """The first argument at each element of a result. For one of another shape, its largest element stands in."""
        x = next(iter(self.inputs.values())).astype(np.float64)
        return x if x.shape == result.shape else np.full(result.shape, x.flat[np.abs(x).argmax()])

    def _diagnosis(self, wrong: Any) -> tuple[str, str]:
        """The kind of fault, and the step of the formula that causes it."""
        steps = [expr for expr in self.exact.steps if expr.args and not expr.is_condition]
        sizes = {expr: np.abs(_floats(value)) for expr, value in self.exact.values.items()}
        largest = float(compute_range(self.dtype).max)
        lost = {
            expr: np.median(np.fmax(sizes[expr.args[0]] / sizes[expr], 0))
            for expr in steps
            if expr.op in ("add", "sub")
        }
        causes = [
            *(("nan", "is undefined", expr) for expr in steps if np.isnan(sizes[expr]).any()),
            *(("overflow", "overflows", expr) for expr in steps if (sizes[expr] > largest).any()),
            *(("cancellation", "cancels", expr) for expr in sorted(lost, key=lambda k: -lost[k]) if lost[expr] > 8),
        ]
        kind, cause = next(((kind, f"{inline(_bare(expr), 4)} {verb}") for kind, verb, expr in causes), ("error", ""))
        wide = wrong.astype(np.float64)
        return "nan" if np.isnan(wide).any() else "overflow" if np.isinf(wide).any() else kind, cause

    def finding(self, index: int, got: Any, errors: Any, kind: str, cause: str) -> Finding:
        k, digits = int(np.argmax(errors)), 9 if self.dtype.itemsize < 8 else 17
        place, true = [*map(int, np.unravel_index(k, got.shape))], _floats(self.true[index]).flat[k]
        example = f"{f'at {place} ' if place else ''}it is {float(got.flat[k]):.{digits}g}"
        example += "" if np.isnan(true) else f", not {true:.{digits}g}"
        detail = f"on {self.case}, {self.subject.shaped}; {example}{'; ' + cause if cause else ''}"
        inputs = tuple(np.unique(self._x(got)[errors > 0]).tolist())
        return Finding(kind, self.dtype.name, self.subject.names[index], inputs, detail, kind != "sensitivity")

    def wrong_slopes(self) -> Iterator[Finding]:
        subject, first = self.subject, len(self.subject.op.outputs)
        advice = "the value has another slope: if that is meant, declare it with m.surrogate"
        for index in range(first, len(self.got)):
            if (wrong := self.is_wrong(index, self.got[index])).any():
                yield self.finding(index, self.got[index], wrong, "gradient", advice)
        if subject.wrt[:1] == (0,) and subject.op.outputs[0].op == "from_output" and first == 1:
            try:
                backward = required_preset(subject.op, (0,), "output").backward((0,))
            except ValueError:  # the output does not determine it
                return
            y, others = self.got[0], [*self.inputs.values()][1:]
            (got,) = FRONTEND.apply(backward, [y, *others, y, *self.g])
            if (wrong := self.is_wrong(first, got)).any():
                found = self.finding(first, got, wrong, "gradient", "see its m.from_output")
                yield found._replace(quantity=f"{found.quantity} from the output")


def _bare(expr: Expr) -> Expr:
    return values_only([expr])[0]


def _wrong_slopes(subject: _Subject, case: str, domain: tuple[float, float]) -> list[Finding]:
    """At the parameters, and at others nearby: a slope that forgets a factor is right while that factor is 1."""
    found: dict[str, Finding] = {}
    conditions = [each.condition for each in subject.op.requirements]
    for moved in (False, True) if subject.wrt and () in subject.shaped.shapes.values() else (False,):
        inputs = subject.inputs(_FLOAT64, "ordinary data", domain, moved)
        if not moved or all(ArrayEvaluation([each], inputs, _FLOAT64).values[each].all() for each in conditions):
            for each in _Trial(subject, inputs, _FLOAT64, case + " and other parameters" * moved).wrong_slopes():
                found.setdefault(each.quantity, each._replace(dtype="any dtype"))
    return [*found.values()]


def measured(
    shaped: Shaped, given: Mapping[str, Any], dtypes: Sequence[Any], order: int, domain: tuple[float, float],
    tolerance: float,
) -> tuple[list[Measurement], list[Finding]]:  # fmt: skip
    """Each trial's worst errors, the first fault of each kind in each quantity, and one note a dtype."""
    subject, is_given = _Subject(shaped, order, given), shaped.leaves[0] in shaped.values
    cases = {"ordinary data": "the data given"} if is_given else {case: case for case in _CASES}
    slopes = _wrong_slopes(subject, cases["ordinary data"], domain) if subject.wrt else []
    errors, findings = [], dict[Any, Finding]()
    for dtype in dtypes:
        for case, told in cases.items():
            trial = _Trial(subject, subject.inputs(dtype, case, domain, False), dtype, told)
            for index, name in enumerate(subject.names):
                error, finding = trial.judged(index, tolerance)
                errors += [error] if error else []
                if finding and all(each.quantity != name for each in slopes):
                    findings.setdefault(finding[: 3 if finding.is_fault else 2], finding)
    return errors, [*findings.values(), *slopes]
