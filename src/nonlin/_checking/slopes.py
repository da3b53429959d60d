"""Derivatives, declared ones above all, against differences of the value in mpmath."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nonlin._checking.reference import evaluate
from nonlin._checking.report import Finding
from nonlin._checking.subject import Quantity, Subject
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import Expr, label, variable
from nonlin._ir.walk import ANNOTATIONS, evaluated_arguments, rebuild, transform, values_only

_STEP = 2.0**-32
_MAGNITUDES = (0.0131, 0.117, 0.373, 0.619, 0.887, 1.231, 1.773, 2.417, 3.391, 4.703, 6.911, 11.37, 23.71)


def _intended(root: Expr) -> tuple[Expr, dict[Expr, Expr]]:
    """The function whose derivative is meant: each surrogate becomes its twin plus an offset, which is held fixed."""
    offsets: dict[Expr, Expr] = {}

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "surrogate":
            offset = variable(f"offset[{len(offsets)}]")
            (offsets[offset],) = values_only([expr.args[0] - expr.args[1]])
            return args[0] + offset
        return args[0] if expr.op in ANNOTATIONS else rebuild(expr, args) if args else expr

    def children(expr: Expr) -> Sequence[Expr]:
        return expr.args[1:] if expr.op == "surrogate" else evaluated_arguments(expr)

    return transform([root], visit, children)[0], offsets


def _points(subject: Subject, domain: tuple[float, float]) -> Iterator[dict[Expr, float]]:
    """At the parameters, and at others nearby: a slope that forgets a factor is right while that factor is 1."""
    moved = {leaf: (value or 0.5) * (1.1 + 0.07 * k) for k, (leaf, value) in enumerate(subject.point.items())}
    conditions = values_only([each.condition for each in subject.requirements])
    allowed = all(evaluate([each], moved)[each] for each in conditions)
    inputs = [x for x in (*_MAGNITUDES, *np.negative(_MAGNITUDES).tolist()) if domain[0] < x < domain[1]]
    for point in (subject.point, moved) if allowed else (subject.point,):
        for varied in subject.data:
            yield from ({**point, varied: x} for x in inputs)


def _outside(slope: Any, *bounds: Any) -> bool:
    """A constant that was typed with seven digits still passes."""
    margin = 1e-6 * abs(slope) + 1e-9
    return bool(slope < min(bounds) - margin or slope > max(bounds) + margin)


def _against_differences(quantity: Quantity, points: Sequence[Mapping[Expr, float]]) -> Iterator[tuple[Any, ...]]:
    assert quantity.parent is not None and quantity.along is not None
    (slope,), (function, offsets) = values_only([quantity.expr]), _intended(quantity.parent)
    for point in points:
        here = evaluate([slope, *offsets.values()], point)
        held = {**point, **{leaf: here[offset] for leaf, offset in offsets.items()}}
        centre = here.values[quantity.along]
        below, at, above = (
            evaluate([function], {**held, quantity.along: centre + k * _STEP})[function] for k in (-1, 0, 1)
        )
        if _outside(here[slope], (at - below) / _STEP, (above - at) / _STEP):  # at a kink, any slope between is right
            yield point, here[slope], (above - below) / (2 * _STEP)


def _from_output(subject: Subject, along: Expr, slope: Expr, points: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    roots = values_only([subject.results[0].args[1], slope, derivative(subject.results[0], along)])
    for point in points:
        here = evaluate(roots, point)
        if here[roots[0]] and _outside(here[roots[1]], here[roots[2]]):
            yield point, here[roots[1]], here[roots[2]]


def _finding(subject: Subject, name: str, wrong: Sequence[tuple[Any, ...]], advice: str) -> Finding:
    point, declared, true = wrong[0]
    at = ", ".join(f"{label(leaf)} = {value:.4g}" for leaf, value in point.items())
    detail = f"at {at} it is {float(declared):.7g}, but the value's slope is {float(true):.7g}; {advice}"
    return Finding("gradient", "any dtype", name, tuple(each[0][subject.data[0]] for each in wrong), detail, True)


def wrong_slopes(subject: Subject, domain: tuple[float, float]) -> Iterator[Finding]:
    points = list(_points(subject, domain))
    for quantity in subject.quantities:
        if quantity.order and (wrong := list(_against_differences(quantity, points))):
            yield _finding(subject, quantity.name, wrong, "if that is meant, declare it with m.surrogate")
    pairs = subject.results[0].args[2:] if [each.op for each in subject.results] == ["from_output"] else ()
    for along, slope in zip(pairs[::2], pairs[1::2], strict=True):
        if along in subject.point and (wrong := list(_from_output(subject, along, slope, points))):
            yield _finding(subject, f"d/d{label(along)} from the output", wrong, "see its m.from_output")
