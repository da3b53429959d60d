"""The cut of an op within a program, whose neighbours may keep its inputs and outputs too.

An output that a later operation would keep is one more thing that the cut has to determine. Either the cut holds that
output, which then serves the op's own slopes for free, or it holds what the output can be computed from again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin._ir.expr import Expr
from nonlin._ir.walk import evaluated_arguments, inputs_of, topological
from nonlin._kernels.dtypes import DType
from nonlin._kernels.op import Op, derived
from nonlin._kernels.prices import Prices, Weight
from nonlin._kernels.saving import Scheme, scheme_of
from nonlin._kernels.slopes import Slopes, slopes_of

_AT_HAND = 0.99  # an output goes before an input of its size, since it need not be computed again
_SLIGHT = 0.25  # bytes an element


class Use(NamedTuple):
    """What the program does with an output."""

    size: float  # what keeping it costs: 0 if it is held anyway, and inf if it may change before the backward pass
    is_wanted: bool = False  # a later operation keeps it, or else a way to compute it


class Shared(NamedTuple):
    scheme: Scheme
    size: float  # of all that is kept, wanted outputs included
    repeated: tuple[int, ...]  # the outputs that can be computed again from what is kept or costs next to nothing


@derived
def shared(
    op: Op, wrt: tuple[int, ...], weights: tuple[Weight, ...], uses: tuple[Use, ...], result: DType,
    shares: tuple[float, ...], large: frozenset[int],
) -> Shared:  # fmt: skip
    """`uses` has one for each of the first outputs, and `large` the positions of the inputs of the result's size."""
    options = [slopes_of(op, wrt, by_outputs) for by_outputs in (False, True)]
    cuts = (_Cut(op, wrt, each, Prices(op, each, weights, result, shares), uses, large) for each in options)
    return min((each.shared() for each in cuts if each.has_its_outputs), key=lambda each: each.size)


class _Cut:
    def __init__(
        self, op: Op, wrt: tuple[int, ...], slopes: Slopes, prices: Prices, uses: Sequence[Use], large: frozenset[int]
    ) -> None:
        self._op, self._wrt, self._slopes, self._prices = op, wrt, slopes, prices
        self._outputs = {k: slopes.outputs[k] for k in op.reals if k < len(uses) and slopes.outputs[k].args}
        self._as_is = {y: k for k, y in self._outputs.items() if uses[k].size < math.inf}
        self._sizes = {y: _AT_HAND * uses[k].size for y, k in self._as_is.items()}
        self._given = prices.sums | _joins(slopes.outputs, {op.inputs[position] for position in large})
        cut = slopes.cut(self._cost, self._given, [y for k, y in self._outputs.items() if uses[k].is_wanted])
        assert cut is not None
        self._cut = cut
        self.has_its_outputs = set(cut).issuperset(slopes.twins)  # from an input, slopes are better taken as they were

    def _cost(self, expr: Expr) -> float:
        return self._sizes[expr] if expr in self._sizes else self._prices.cost(expr)

    def _is_determined(self, y: Expr) -> bool:
        ends = {*self._cut}
        below = topological([y], lambda expr: () if expr in ends else evaluated_arguments(expr))
        sources = (expr for expr in below if expr not in ends and (expr.op == "var" or expr in self._given))
        # An output that is made of numbers alone has no array to say where it would be computed.
        reads_arrays = not self._prices.arrays.isdisjoint(topological([y], evaluated_arguments))
        return (
            y not in ends and reads_arrays and all(expr.op == "var" and self._cost(expr) <= _SLIGHT for expr in sources)
        )

    def shared(self) -> Shared:
        """What only a later operation needs is left for that to keep."""
        ends, repeated = {*self._cut}, {k: y for k, y in self._outputs.items() if self._is_determined(y)}
        read = self._slopes.cut(
            lambda expr: 1 if expr in ends or expr.op == "var" else math.inf, ends, [*repeated.values()]
        )
        assert read is not None
        cut, types = self._prices.with_masks(read), self._prices.types
        as_is = tuple(self._as_is[expr] for expr in cut if expr in self._as_is)
        added = tuple(expr for expr in cut if expr not in self._as_is)
        scheme = scheme_of(self._op, self._slopes, added, tuple(types[e] for e in added if e in types), as_is)
        size = sum(self._sizes.get(expr, self._prices.size(expr)) for expr in self._cut)
        return Shared(scheme, size, tuple(repeated))


def _joins(outputs: Sequence[Expr], large: set[Expr]) -> set[Expr]:
    """The rounded sums of two streams, as where a residual is added. They are never computed again, since the sums of a
    deep network would then form one chain."""

    def is_join(expr: Expr) -> bool:
        if expr.op != "stored" or expr.args[0].op not in ("add", "sub"):
            return False
        first, second = (large.intersection(inputs_of([term])) for term in expr.args[0].args)
        return bool(first and second and first != second)

    return set(filter(is_join, topological(outputs, evaluated_arguments)))
