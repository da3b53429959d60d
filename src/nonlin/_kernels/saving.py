"""What the backward pass reads: the input, the output or a mask of one bit an element."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from nonlin._ir.derivative import derivative
from nonlin._ir.expr import FALSE, TRUE, Expr, flag, select, variable
from nonlin._ir.primitives import declared, stop
from nonlin._ir.text import inline
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import inputs_of, substitute, topological, transform
from nonlin._kernels.op import Op, derived, vjp

Save: TypeAlias = Literal["input", "output", "mask"]

OUTPUT, MASK = variable("y[0]"), flag("mask[0]")


class Scheme(NamedTuple):
    """`backward` takes the activation's inputs, then the output or the mask if one is kept, then the gradient.

    With a mask, `forward` returns it after the output.
    """

    save: Save
    forward: Op
    backward: Op


def _with_slopes(op: Op, kept: Expr, slopes: dict[Expr, Expr], wrt: tuple[int, ...]) -> Op:
    """The backward op of `op`, given its slopes in terms of the new input `kept`."""
    return vjp(op.with_inputs([(kept, None)], outputs=(declared(stop(0), *slopes.items()),)), wrt)


def _from_output(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    result = op.outputs[0]
    if result.op != "from_output":
        return None
    y, when, *pairs = result.args
    slopes = dict(zip(pairs[::2], substitute(pairs[1::2], {y: OUTPUT}), strict=True))
    available = {OUTPUT, *(op.inputs[position] for position in op.parameters)}
    wanted = [op.inputs[position] for position in wrt]
    if not all(each in slopes and available.issuperset(inputs_of([slopes[each]])) for each in wanted):
        return None
    message = f"the output determines the gradient only when {inline(when)}"
    needs = () if when is TRUE else (Requirement(when, message),)
    backward = _with_slopes(op, OUTPUT, {each: slopes[each] for each in wanted}, wrt)
    return Scheme("output", op, replace(backward, requirements=needs))


def _from_mask(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible when the slope along x is one of two values that depend on parameters alone."""
    if wrt != (0,) or op.axes[0] is not None:
        return None
    x, parameters = op.inputs[0], {op.inputs[position] for position in op.parameters}
    slope = derivative(op.outputs[0], x)

    def is_piece(expr: Expr) -> bool:
        return parameters.issuperset(inputs_of([expr]))

    def arms(expr: Expr) -> Sequence[Expr]:
        return expr.args[1:] if expr.op == "select" and not is_piece(expr) else ()

    pieces = [expr for expr in topological([slope], arms) if not arms(expr)]
    if len(pieces) != 2 or not all(map(is_piece, pieces)):
        return None

    def in_first_piece(expr: Expr, below: list[Expr]) -> Expr:
        return select(expr.args[0], *below) if below else TRUE if expr is pieces[0] else FALSE

    forward = replace(op, outputs=(*op.outputs, *transform([slope], in_first_piece, arms)), like=(None, None))
    return Scheme("mask", forward, _with_slopes(op, MASK, {x: select(MASK, *pieces)}, wrt))


@derived
def schemes(op: Op, wrt: tuple[int, ...]) -> dict[str, Scheme]:
    """The ways to get the gradients `wrt` of an activation, by what they keep."""
    found = (Scheme("input", op, vjp(op, wrt)), _from_output(op, wrt), _from_mask(op, wrt))
    return {scheme.save: scheme for scheme in found if scheme is not None}


def required_scheme(op: Op, wrt: tuple[int, ...], save: str) -> Scheme:
    available = schemes(op, wrt)
    if save not in available:
        wanted = ", ".join(op.names[position] for position in wrt)
        raise ValueError(
            f"{op.name}: the {save} does not determine the gradient of {wanted}; "
            f"it can be computed with save={' or '.join(map(repr, available))}"
        )
    return available[save]
