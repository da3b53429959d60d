"""An activation that is called inside another formula, where it has to mean what it does outside."""

from collections.abc import Sequence
from typing import Any

from nonlin._definition.formula import Formula, Variant
from nonlin._frontends.base import Frontend
from nonlin._ir import primitives, tracing
from nonlin._ir.expr import Expr, real
from nonlin._ir.walk import evaluated_arguments, inputs_of, substitute, topological
from nonlin._kernels.fusion import applied
from nonlin._kernels.op import Op, derived

Positions = tuple[int, ...]


def inlined(formula: Formula, variant: Variant, args: Sequence[Any]) -> Expr:
    """The trace is on variables of its own, so that what it declares about one argument cannot touch another that
    happens to be built from it."""
    op = variant.op
    given = dict(zip(op.inputs, map(real, args), strict=False))
    for name, each in zip(op.names, op.inputs, strict=True):
        if name in formula.channelwise and each in given and given[each].op != "const":
            given[each] = primitives.along_channels(given[each], given[op.inputs[0]])
    for draw, bounds in zip(op.inputs[len(given) :], variant.draws, strict=True):
        given[draw] = primitives.uniform(*substitute(bounds, given))
    results, requirements = applied(op, given)
    for requirement in requirements:
        tracing.require(*requirement)
    return results[0]


def _is_marked(expr: Expr) -> bool:
    return expr.op == "surrogate" and expr.attr == primitives.CHANNELS


@derived
def channel_uses(op: Op) -> tuple[list[tuple[Positions, Positions]], Positions]:
    """For each channelwise parameter of an inlined call, the inputs behind it and behind that call's x. Then the inputs
    that are read in any other way."""

    def behind(leaves: Sequence[Expr]) -> Positions:
        read = set(topological(leaves))
        return tuple(position for position, each in enumerate(op.inputs) if each in read)

    marks = filter(_is_marked, topological(op.outputs, evaluated_arguments))
    uses = [(behind(inputs_of(mark.args[:1])), behind(inputs_of(mark.args[2:]))) for mark in marks]
    outside = topological(op.outputs, lambda expr: () if _is_marked(expr) else evaluated_arguments(expr))
    return uses, behind([expr for expr in outside if expr.op in ("var", "half")])


def _rank(value: Any) -> int | None:
    """None for a graph node or a Dataset."""
    return 0 if isinstance(value, int | float) else len(value.shape) if hasattr(value, "shape") else None


def shaped_for_channels(op: Op, frontend: Frontend, args: Sequence[Any]) -> list[Any]:
    """The op's inputs, with each 1-D one that an inlined call takes as channelwise shaped to run along axis 1."""
    (uses, others), shaped, ranks = channel_uses(op), list(args), [*map(_rank, args)]
    ranks += [ranks[0]] * (len(op.inputs) - len(args))  # the draws
    wanted: dict[int, set[int | None]] = {k: {2} for k in others}  # the ranks of the x that each input is to go with
    for weights, models in uses:
        known = [rank for k in models if (rank := ranks[k]) is not None]
        rank = max([2, *known]) if len(known) == len(models) else None
        is_vector = all(ranks[k] in (0, 1, None) for k in weights)
        for k in weights:
            wanted.setdefault(k, set()).add(rank if is_vector else 2)
    for k, targets in wanted.items():
        if k >= len(args) or ranks[k] not in (1, None) or targets == {2} or (ranks[k] and args[k].shape[0] == 1):
            continue
        label = f"{op.name}: {op.names[k]}"
        if len(targets) > 1 and None not in targets:
            raise ValueError(
                f"{label} is 1-D, and would run along axis 1 in a call inside the formula but along another axis "
                "elsewhere; give it the shape in which it is to broadcast"
            )
        rank = max(targets, key=lambda each: each is None)
        if rank is None:
            shaped[k] = frontend.along_channels(args[k], args[0], label)
        else:
            shaped[k] = frontend.reshape(args[k], (-1, *[1] * (rank - 2)))
    return shaped
