"""What a cut has to determine: the slopes of an op's values, with or without a frame."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from nonlin._ir import primitives
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import FALSE, TRUE, ZERO, Expr, node, select
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import (
    evaluated_arguments,
    inputs_of,
    rebuild,
    substitute,
    topological,
    transform,
)
from nonlin._kernels.cuts import minimum_cut
from nonlin._kernels.linear import Linear
from nonlin._kernels.op import Op, derived

_MEAN = ["loop_sum", "loop_count"]


class Slopes:
    """Those of an op's values along the inputs `wrt`. With `by_outputs`, an output that has slopes in terms of itself
    takes those, from its twin."""

    sums: Sequence[Expr] = ()

    def __init__(self, op: Op, wrt: tuple[int, ...], by_outputs: bool) -> None:
        self.pieces = [piece for position in dict.fromkeys(wrt) for piece in op.pieces(position)]
        twins = _twins(op.outputs) if by_outputs else {}
        bare = _bare([*op.outputs, *twins.values()], [op.inputs[position] for position in wrt])
        self.outputs = bare[: len(op.outputs)]
        self.twins = {bare[index]: twin for index, twin in zip(twins, bare[len(op.outputs) :], strict=True)}
        self._fixed = {op.inputs[position] for position in op.parameters if position not in wrt}
        self._known: dict[Expr, list[Expr]] = {}

    def of(self, value: Expr) -> list[Expr]:
        if value not in self._known:
            root = self.twins.get(value, value)
            self._known[value] = [self._on_one_condition(derivative(root, piece)) for piece in self.pieces]
        return self._known[value]

    def stand_in(self, value: Expr, kept: Mapping[Expr, Expr]) -> Expr:
        """Something with the value's derivatives, in terms of what is kept."""
        return with_slopes(zip(self.pieces, substitute(self.of(value), kept), strict=True))

    def _on_one_condition(self, slope: Expr) -> Expr:
        """A slope that is one of two things needs one mask, however many tests choose between them."""

        def arms(expr: Expr) -> Sequence[Expr]:
            return expr.args[1:] if expr.op == "select" and not self._fixed.issuperset(inputs_of([expr])) else ()

        def in_first(expr: Expr, below: list[Expr]) -> Expr:
            return select(expr.args[0], *below) if below else TRUE if expr is ends[0] else FALSE

        ends = [expr for expr in topological([slope], arms) if not arms(expr)]
        return select(*transform([slope], in_first, arms), *ends) if len(ends) == 2 else slope

    def under(self, cut: Sequence[Expr]) -> list[Expr]:
        """What the first derivatives compute from a cut, in order."""
        roots, ends = [slope for y in self.outputs for slope in self.of(y)], set(cut)
        order = topological(roots, lambda expr: () if expr in ends else evaluated_arguments(expr))
        return [expr for expr in order if expr not in ends]

    def cut(
        self, cost: Callable[[Expr], float], given: Container[Expr] = (), wanted: Sequence[Expr] = ()
    ) -> tuple[Expr, ...] | None:
        """It determines the slopes of the outputs and of its own intermediate values, and what is `wanted`."""
        values = dict.fromkeys(self.outputs)
        while (
            cut := minimum_cut([*(s for value in values for s in self.of(value)), *wanted], cost, given)
        ) is not None:
            if not (added := [expr for expr in cut if is_intermediate(expr) and expr not in values]):
                return tuple(cut)
            values |= dict.fromkeys(added)
        return None


class _Links(Slopes):
    """With a frame, a value's slopes are those of all the links through which its tangent passes."""

    def __init__(self, op: Op, wrt: tuple[int, ...], by_outputs: bool) -> None:
        super().__init__(op, wrt, by_outputs)
        self._spans, values = op.spans, topological(self.outputs, evaluated_arguments)
        held = {expr for expr in values if expr.op in ("stop", "surrogate") and expr.args[0].op in FOLDS}
        # A mean goes before its sum, which would overflow under a hook that packs into float16.
        held |= {expr for expr in values if expr.op == "div" and [arg.op for arg in expr.args] == _MEAN}
        self.sums = [expr for expr in values if expr.op in FOLDS or expr in held]
        self._links: dict[Expr, Linear] = {}

    def _linear(self, value: Expr) -> Linear:
        if value not in self._links:
            self._links[value] = Linear([value], self.pieces, self._spans)
        return self._links[value]

    def of(self, value: Expr) -> list[Expr]:
        linear = self._linear(value := self.twins.get(value, value))
        return [link.slope for expr in linear.under(value) for link in linear.links[expr]]

    def stand_in(self, value: Expr, kept: Mapping[Expr, Expr]) -> Expr:
        linear, made = self._linear(value := self.twins.get(value, value)), {piece: piece for piece in self.pieces}
        for expr in linear.under(value):
            if expr not in made:
                links = linear.links[expr]
                slopes = substitute([link.slope for link in links], kept)
                made[expr] = with_slopes(zip((made[link.below] for link in links), slopes, strict=True))
                if expr.op in FOLDS:
                    made[expr] = node("loop_sum", (made[expr],), expr.attr)
        return made.get(value, ZERO)


def slopes_of(op: Op, wrt: tuple[int, ...], by_outputs: bool = False) -> Slopes:
    return _slopes(op, wrt, by_outputs and bool(_twins(op.outputs)))


@derived
def _slopes(op: Op, wrt: tuple[int, ...], by_outputs: bool) -> Slopes:
    return (Slopes if op.frame is None else _Links)(op, wrt, by_outputs)


def _twins(outputs: Sequence[Expr]) -> dict[int, Expr]:
    """By index, for each rounded output that declares slopes in terms of its value: something with those slopes."""
    twins = {}
    for index, output in enumerate(outputs):
        rounded = output.args[0] if output.op == "typed" else output
        if rounded.op == "stored" and rounded.args[0].op == "from_output":
            y, when, *pairs = rounded.args[0].args
            if when is TRUE:
                pairs = substitute(pairs, {y: rounded})
                twins[index] = with_slopes(zip(pairs[::2], pairs[1::2], strict=True))
    return twins


def with_slopes(slopes: Iterable[tuple[Expr, Expr]]) -> Expr:
    return primitives.sloped(ZERO, *slopes)


def is_intermediate(expr: Expr) -> bool:
    return bool(expr.args) and not expr.is_condition


def _bare(outputs: Sequence[Expr], moving: Sequence[Expr]) -> list[Expr]:
    """Without the declarations that no derivative along `moving` reads, which would only keep their inputs alive."""
    moved = set(moving)

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        is_still = moved.isdisjoint(args)
        if expr.op in ("from_output", "typed") or primitives.is_along_channels(expr):
            return args[0]
        if is_still and expr.op in ("stop", "declared", "surrogate"):
            return args[0]
        rebuilt = rebuild(expr, args)
        if not is_still:
            moved.add(rebuilt)
        return rebuilt

    return transform(outputs, visit)
