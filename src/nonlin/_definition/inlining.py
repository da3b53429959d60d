"""An activation that is called inside another formula, where it has to mean what it does outside."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nonlin._definition.formula import Formula, Variant
from nonlin._frontends.base import Frontend
from nonlin._ir import primitives, tracing
from nonlin._ir.expr import Expr, covering, real
from nonlin._ir.primitives import is_along_channels
from nonlin._ir.reductions import drawn_like
from nonlin._ir.walk import evaluated_arguments, inputs_of, rebuilt_whole, substitute, topological, transform
from nonlin._kernels.framing import has_own_shapes, is_shape_aware
from nonlin._kernels.fusion import applied
from nonlin._kernels.op import Op, derived

Positions = tuple[int, ...]
Uses = tuple[list[tuple[Positions, Positions]], Positions]


def inlined(formula: Formula, variant: Variant, args: Sequence[Any]) -> list[Expr]:
    """The trace is on variables of its own, so that what it declares about one argument cannot touch another that
    happens to be built from it."""
    op = variant.op
    given = dict(zip(op.inputs, map(real, args), strict=False))
    for name, each in zip(op.names, op.inputs, strict=True):
        if name.partition("[")[0] in formula.channelwise and each in given and given[each].op != "const":
            given[each] = primitives.along_channels(given[each], given[op.inputs[0]])
    marked = {expr.args[0] for expr in topological(op.outputs) if expr.op == "drawn_like"} if variant.draws else ()
    for draw, bounds in zip(op.inputs[len(given) :], variant.draws, strict=True):
        given[draw] = primitives.uniform(*substitute(bounds, given))
        if draw not in marked and not tracing.current(formula.name).has_shape_of_first(x := given[op.inputs[0]]):
            given[draw] = drawn_like(given[draw], x)
    results, requirements = applied(op, given)
    if is_shape_aware(op):  # a constant may simplify away what gives a sum its terms
        results = transform(op.outputs, lambda expr, args: given[expr] if expr in given else rebuilt_whole(expr, args))
    for position, value in variant.updates:
        tracing.update(given[op.inputs[position]], *substitute([value], given))
    for requirement in requirements:
        tracing.require(*requirement)
    operands = () if has_own_shapes(op) else [given[each] for each in op.inputs[: len(args)]]
    for index, result in enumerate(results):
        results[index] = covering(result if index in op.reals else result.args[0] != 0, *operands)
        if index not in op.reals:
            tracing.current(formula.name).translated.add(results[index])
    return results


@derived
def marked_for_channels(op: Op, positions: Positions) -> Op:
    """The op's own channelwise inputs as an inlined call has them, which is how a frame learns of them."""
    marks = {op.inputs[k]: primitives.along_channels(op.inputs[k], op.inputs[0]) for k in positions}
    return replace(op, outputs=tuple(substitute(op.outputs, marks))) if marks else op


@derived
def channel_uses(op: Op) -> Uses:
    """For each channelwise parameter of an inlined call, the inputs behind it and behind that call's x. Then the inputs
    that are read in any other way."""

    def behind(leaves: Sequence[Expr]) -> Positions:
        read = set(topological(leaves))
        return tuple(position for position, each in enumerate(op.inputs) if each in read)

    marks = filter(is_along_channels, topological(op.outputs, evaluated_arguments))
    uses = [(behind(inputs_of(mark.args[:1])), behind(inputs_of(mark.args[2:]))) for mark in marks]
    outside = topological(op.outputs, lambda expr: () if is_along_channels(expr) else evaluated_arguments(expr))
    return uses, behind([expr for expr in outside if expr.op in ("var", "half")])


def _shape(value: Any) -> Any:
    """None for a graph node or a Dataset."""
    return () if isinstance(value, int | float) else getattr(value, "shape", None)


def _channel_rank(found: Uses, k: int, label: str, shapes: Sequence[Any]) -> int | None:
    """The rank of the x that input k is to go with, or None if it is not known. At 2 the input stays as it is."""
    (uses, others), ranks = found, [None if shape is None else len(shape) for shape in shapes]
    if ranks[k] not in (1, None) or (ranks[k] and shapes[k][0] == 1):
        return 2

    def behind(positions: Positions) -> list[int | None]:
        return [ranks[each if each < len(ranks) else 0] for each in positions]  # a draw has the first input's shape

    targets: set[int | None] = {2} if k in others else set()
    for weights, models in uses:
        if k in weights:
            known = [rank for rank in behind(models) if rank is not None]
            rank = max([2, *known]) if len(known) == len(models) else None
            targets.add(rank if all(each in (0, 1, None) for each in behind(weights)) else 2)
    if len(targets) > 1 and None not in targets:
        raise ValueError(
            f"{label} is 1-D, and would run along axis 1 in a call inside the formula but along another axis "
            "elsewhere; give it the shape in which it is to broadcast"
        )
    return max(targets, key=lambda each: each is None, default=2)


def shaped_for_channels(op: Op, frontend: Frontend, args: Sequence[Any]) -> list[Any]:
    """The op's inputs, with each 1-D one that an inlined call takes as channelwise shaped to run along axis 1."""
    shaped, shapes = list(args), [*map(_shape, args)]
    for k, name in enumerate(op.names[: len(args)]):
        label = f"{op.name}: {name}"
        rule = partial(_channel_rank, channel_uses(op), k, label)
        if (rank := rule(shapes)) is None:
            shaped[k] = frontend.along_unknown_channels(args, k, label, rule)
        elif rank > 2:
            shaped[k] = frontend.reshape(args[k], (-1, *[1] * (rank - 2)))
    return shaped
