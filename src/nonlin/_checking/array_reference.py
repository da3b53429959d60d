"""A traced formula on NumPy arrays of mpmath's numbers, and its gradients.

Shapes are NumPy's own, so nothing here depends on frames. No derivative rule or declared slope is used either: the
gradient is carried back through differences of each step's value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from nonlin._checking.reference import CONDITIONS, FUNCTIONS, constant, context
from nonlin._frontends.numpy_library import numpy_dtype
from nonlin._ir.expr import Expr
from nonlin._ir.primitives import CHANNELS
from nonlin._ir.reductions import ONWARD
from nonlin._ir.walk import ANNOTATIONS, MARKS, topological
from nonlin._kernels.dtypes import BY_NAME

_PRECISION, _STEP = 256, 2.0**-64
# Differences would lose a small term beside a large one, and cost more.
_SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda a, b: (1, 1), "sub": lambda a, b: (1, -1), "neg": lambda a: (-1,), "mul": lambda a, b: (b, a),
    "fma": lambda a, b, c: (b, a, 1), "stored": lambda a: (1,), "floor": lambda a: (0,), "round": lambda a: (0,),
}  # fmt: skip


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _times(a: Any, b: Any) -> Any:
    """A zero wins, as on a flat piece."""
    return _each(lambda a, b: a * b if a and b else 0, a, b)


def _sum(array: Any, axes: Sequence[int]) -> Any:
    return np.asarray(array.sum(tuple(axes), keepdims=True), object)


def _summed_to(array: Any, shape: tuple[int, ...]) -> Any:
    array = np.broadcast_to(array, np.broadcast_shapes(array.shape, shape))
    padded = (1,) * (array.ndim - len(shape)) + shape
    return _sum(array, [axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)


def _axes(dims: Sequence[Any], rank: int) -> list[int]:
    named = [dim if dim >= 0 else dim + rank for dim in dims if dim != ONWARD]
    return [axis for axis in (*named, *(range(named[-1] + 1, rank) if ONWARD in dims else ())) if 0 <= axis < rank]


class _Runs:
    """The elements that a reduction takes together."""

    def __init__(self, shape: tuple[int, ...], dims: Sequence[Any], groups: int | None) -> None:
        self.whole, self.cut, self.axes = shape, shape, _axes(dims, len(shape))
        self.result = tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))
        self._spread = self.result
        if groups is not None and self.axes:
            k, kept = self.axes[0], self.result
            self.cut = (*shape[:k], groups, shape[k] // groups, *shape[k + 1 :])
            self._spread = (*kept[:k], *self.cut[k : k + 2], *kept[k + 1 :])
            self.result = (*kept[:k], shape[k], *kept[k + 1 :])
            self.axes = [axis + (axis >= k) for axis in self.axes]
        self.count = prod(self.cut[axis] for axis in self.axes)

    def sum(self, array: Any) -> Any:
        return self._as_result(_sum(np.broadcast_to(array, self.whole).reshape(self.cut), self.axes))

    def largest(self, array: Any) -> Any:
        larger = np.frompyfunc(lambda a, b: a if a != a or a > b else b, 2, 1)
        array = array.reshape(self.cut)
        for axis in self.axes:
            array = larger.reduce(array, axis, keepdims=True)
        return self._as_result(array)

    def gathered(self, gradient: Any) -> Any:
        """What each term gets of the result's gradient."""
        return self._as_result(_sum(gradient.reshape(self._spread), self.axes))

    def _as_result(self, array: Any) -> Any:
        return np.broadcast_to(array, self._spread).reshape(self.result)


def _sources(expr: Expr) -> Sequence[Expr]:
    return expr.args[:1] if expr.op in ANNOTATIONS and expr.op != "surrogate" else expr.args


class ArrayEvaluation:
    """Every value of a formula at `inputs`, for results of `dtype`. Near another evaluation, `held`, a surrogate moves
    from its value there as its twin does."""

    def __init__(
        self, roots: Sequence[Expr], inputs: Mapping[Expr, Any], dtype: Any, held: ArrayEvaluation | None = None
    ) -> None:
        self.mp, self._dtype, self._held = context(_PRECISION), dtype, held
        self.values = {leaf: _each(self.mp.mpf, np.asarray(value, object)) for leaf, value in inputs.items()}
        self.steps = [expr for expr in topological(roots, _sources) if expr not in inputs]
        self._slopes: dict[Expr, Sequence[Any]] = {}
        self.reduced: set[int] = set()  # axes, from the end
        for expr in self.steps:
            self.values[expr] = np.asarray(self._value(expr, [self.values[arg] for arg in _sources(expr)]), object)

    def _apply(self, op: str, *args: Any) -> Any:
        return self.mp.nan if any(map(self.mp.isnan, args)) else self.mp.mpf(FUNCTIONS[op](self.mp, *args))

    def _value(self, expr: Expr, args: list[Any]) -> Any:
        mp, op, attr = self.mp, expr.op, expr.attr
        match op:
            case "const":
                return constant(mp, attr)
            case "truth":
                return attr
            case "half":
                return np.split(args[0], 2, attr[1])[attr[0]]
            case "select":
                return np.where(args[0].astype(bool), args[1], args[2])
            case "sum" | "amax" | "count":
                runs = _Runs(args[0].shape, *attr)
                self.reduced.update(axis - args[0].ndim for axis in _axes(attr[0], args[0].ndim))
                return mp.mpf(runs.count) if op == "count" else (runs.sum if op == "sum" else runs.largest)(args[0])
            case "squeezed":
                return args[0].squeeze(tuple(_axes(attr, args[0].ndim)))
            case "per_channel" | "surrogate" if op == "per_channel" or attr == CHANNELS:
                return args[0].reshape(-1, *[1] * (args[-1].ndim - 2)) if args[0].ndim == 1 else args[0]
            case "surrogate" if self._held is not None:
                return self._held.values[expr] + (args[1] - self._held.values[expr.args[1]])
            case "stored" if expr.args[0].op == "const":  # by which a formula tells its dtype
                return mp.mpf(float(np.float64(args[0]).astype(numpy_dtype(BY_NAME[attr]) if attr else self._dtype)))
        if op in ANNOTATIONS or op in MARKS:
            return np.broadcast_to(args[0], np.broadcast_shapes(*(arg.shape for arg in args)))
        return _each(CONDITIONS[op] if op in CONDITIONS else partial(self._apply, op), *args)

    def _difference(self, op: str, position: int, *args: Any) -> Any:
        if self.mp.isinf(at := args[position]):
            return 0
        step = (abs(at) or 1) * _STEP
        below, above = (self._apply(op, *args[:position], at + k * step, *args[position + 1 :]) for k in (-1, 1))
        return (above - below) / (2 * step)

    def _slopes_of(self, expr: Expr) -> Sequence[Any]:
        """Along each argument of an element-wise step."""
        args = [self.values[arg] for arg in expr.args]
        if expr.op == "select":
            return 0, args[0], _each(CONDITIONS["not"], args[0])
        if expr.op in _SLOPES:
            return _SLOPES[expr.op](*args)
        return [
            0 if arg.op == "const" else _each(partial(self._difference, expr.op, position), *args)
            for position, arg in enumerate(expr.args)
        ]

    def _carried(self, expr: Expr, g: Any, unsigned: bool) -> Sequence[tuple[Expr, Any]]:
        """What the step's arguments get of its gradient."""
        first, x = expr.args[0], self.values[expr.args[0]]
        match expr.op:
            case "count":
                return []
            case "half":
                return [(first, np.concatenate([g, np.zeros_like(g)][:: 1 - 2 * expr.attr[0]], expr.attr[1]))]
            case "sum":
                return [(first, _Runs(x.shape, *expr.attr).gathered(g))]
            case "amax":
                runs, ties = _Runs(x.shape, *expr.attr), _each(lambda a, b: self.mp.mpf(a == b), x, self.values[expr])
                share = _each(lambda tie, count: tie / count if count else self.mp.nan, ties, runs.sum(ties))
                return [(first, _times(runs.gathered(g), share))]
            case "squeezed" | "per_channel" | "surrogate" if expr.op != "surrogate" or expr.attr == CHANNELS:
                return [(first, g.reshape(x.shape))]
            case "surrogate":
                return [(expr.args[1], g)]
        if expr.op in ANNOTATIONS or expr.op in MARKS:
            return [(first, g)]
        if expr not in self._slopes:
            self._slopes[expr] = self._slopes_of(expr)
        pairs = zip(expr.args, self._slopes[expr], strict=True)
        return [(arg, _times(g, abs(slope) if unsigned else slope)) for arg, slope in pairs if arg.op != "const"]

    def gradients(self, seeds: Sequence[tuple[Expr, Any]], wrt: Sequence[Expr], *, unsigned: bool = False) -> list[Any]:
        """`seeds` are results with their gradients. `unsigned` gives the size of the terms that each is a sum of."""
        found: dict[Expr, Any] = {}

        def add(pairs: Sequence[tuple[Expr, Any]]) -> None:
            for expr, g in pairs:
                found[expr] = np.asarray(found.get(expr, 0) + _summed_to(g, self.values[expr].shape), object)

        add([(root, _each(self.mp.mpf, np.asarray(abs(g) if unsigned else g, object))) for root, g in seeds])
        for expr in reversed(self.steps):
            if expr in found and expr.args and not expr.is_condition:
                add(self._carried(expr, found[expr], unsigned))
        return [found.get(leaf, np.zeros(self.values[leaf].shape, object)) for leaf in wrt]
