"""An activation at chosen parameters, as a function of real numbers."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nonlin._checking.errors import compute_range
from nonlin._checking.shapes import options, traced
from nonlin._definition import Activation
from nonlin._definition.formula import MISSING
from nonlin._definition.vectors import entries_of
from nonlin._frontends.numpy import FRONTEND
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import Expr, label, variable
from nonlin._ir.walk import substitute, values_only
from nonlin._kernels.op import Op, on_reals

_AT_ONCE = 64  # quantities in one kernel


class Quantity(NamedTuple):
    """The value, or the derivative of `parent` along an input."""

    name: str
    expr: Expr
    order: int = 0
    parent: Expr | None = None
    along: Expr | None = None


class Subject:
    """One data input is varied at a time, with the others at 1. So is a parameter that has no default or example.

    The halves of a packed input count as two, x1 and x2, and a random slope stands at the middle of its range. The
    quantities of a tuple's first result come first.
    """

    def __init__(self, f: Activation, parameters: Mapping[str, Any], order: int = 1) -> None:
        formula = f._formula
        variant, given = traced(formula, parameters)
        op, data, draws = on_reals(variant.op), variant.data, variant.draws
        for name in (formula.names[position] for position, _ in variant.vectors):
            entries = entries_of(np.asarray(given[name]).tolist(), f"{formula.name}: {name}")
            given |= {f"{name}[{index}]": each for index, each in enumerate(entries)}
        self.name = formula.name

        inputs = op.inputs[: len(op.inputs) - len(draws)]
        means = {leaf: (low + high) / 2 for leaf, (low, high) in zip(op.inputs[len(inputs) :], draws, strict=True)}
        halves = [] if op.axes[0] is None else op.pieces(0)
        unpacked = {half: variable(f"{op.names[0]}{k + 1}") for k, half in enumerate(halves)}
        self.results = substitute(op.outputs, means | unpacked)
        self.data = [*unpacked.values(), *inputs[bool(halves) : len(data)]]
        self.point = dict.fromkeys(self.data, 1.0)
        for leaf in inputs[bool(halves) :]:
            value = 1.0 if given[label(leaf)] is MISSING or given[label(leaf)] is None else given[label(leaf)]
            if not isinstance(value, Real):
                raise TypeError(f"{self.name}: is checked at a number for {label(leaf)}, got {type(value).__name__}")
            self.point[leaf] = float(value)
        self.parameters = {leaf: self.point[leaf] for leaf in inputs[len(data) :]}
        self.settings = {label(leaf): value for leaf, value in self.parameters.items()} | options(formula, parameters)

        self.quantities = []
        for index, result in enumerate(self.results):
            of = f" of y[{index}]" if variant.several else ""
            self.quantities.append(Quantity(f"value{of}", result))
            for leaf in self.point:
                slope, name = derivative(result, leaf), label(leaf)
                self.quantities.append(Quantity(f"d/d{name}{of}", slope, 1, result, leaf))
                if leaf not in self.parameters and order > 1:
                    self.quantities.append(Quantity(f"d²/d{name}²{of}", derivative(slope, leaf), 2, slope, leaf))
        self.quantities = [each for each in self.quantities if each.order <= order]
        self.roots = values_only([each.expr for each in self.quantities])
        self.requirements = op.requirements
        self._ops = [
            Op(
                self.name,
                tuple(self.point),
                roots,
                (None,) * len(roots),
                (None,) * len(self.point),
                requirements=op.requirements,
            )
            for roots in (tuple(self.roots[k : k + _AT_ONCE]) for k in range(0, len(self.roots), _AT_ONCE))
        ]

    def rounded_point(self, dtype: np.dtype[Any]) -> dict[Expr, float]:
        """The inputs as a kernel for `dtype` sees them."""
        compute = compute_range(dtype).dtype.type
        with np.errstate(over="ignore"):
            return {
                leaf: float((dtype.type if leaf not in self.parameters else compute)(v))
                for leaf, v in self.point.items()
            }

    def computed(self, varied: Expr, x: Any, point: Mapping[Expr, float]) -> Sequence[Any]:
        """Each quantity from a kernel for x's dtype, widened to float64."""
        args = [
            x if leaf is varied else np.full(x.shape, value, x.dtype) if leaf not in self.parameters else value
            for leaf, value in point.items()
        ]
        return [result.astype(np.float64) for op in self._ops for result in FRONTEND.apply(op, args)]
