"""What a call does beside computing its results: it draws random numbers, and it updates running statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nonlin._definition.formula import Variant
from nonlin._frontends.base import Frontend
from nonlin._ir import primitives
from nonlin._ir.expr import FALSE, ZERO, Expr
from nonlin._ir.walk import inputs_of, substitute
from nonlin._kernels.op import Op, derived


@derived
def _serves_below_zero(op: Op, position: int) -> bool:
    """Whether only elements whose first argument is at most 0 read this input, as with rrelu's slopes."""
    return op.inputs[position] not in set(inputs_of(substitute(op.outputs, {op.inputs[0] <= 0: FALSE})))


def _draw_positions(variant: Variant) -> range:
    return range(len(variant.op.inputs) - len(variant.draws), len(variant.op.inputs))


def is_seeded(variant: Variant, frontend: Frontend, args: Sequence[Any]) -> bool:
    """Whether the kernel draws. Otherwise the array library does, as it must for rrelu to have PyTorch's slopes."""
    op, arguments = variant.op, set(variant.op.inputs[: _draw_positions(variant).start])
    for bounds in variant.draws:
        if not all(bound.op == "const" or bound in arguments for bound in bounds):
            raise TypeError(f"{op.name}: the bounds of m.uniform must be numbers or arguments, got expressions")
    return not all(_serves_below_zero(op, k) for k in _draw_positions(variant)) and frontend.can_seed(op, args)


@derived
def with_updates(op: Op, updates: tuple[tuple[int, Expr], ...]) -> Op:
    """The new value of each of those inputs is a further output."""
    added = tuple(primitives.stop(value) for _, value in updates)
    return (
        replace(op, outputs=op.outputs + added, like=(*op.like, *(position for position, _ in updates)))
        if added
        else op
    )


@derived
def _zeros(op: Op, count: int, position: int) -> Op:
    """Zeros in the shape of the input at `position`, from the first `count` inputs."""
    assert op.frame is not None
    frame = op.frame._replace(inputs=op.frame.inputs[:count], outputs=(op.frame.inputs[position],))
    return Op(op.name, op.inputs[:count], (ZERO,), (None,), op.axes[:count], frame=frame)


class Effects(NamedTuple):
    """It holds no array, so a route may keep it."""

    frontend: Frontend
    variant: Variant
    op: Op
    is_seeded: bool

    def run(self, given: Sequence[Any], out: Sequence[Any], save: str | None, inplace: bool) -> Any:
        """The formula's results. Nothing is updated unless all else has succeeded."""
        frontend, op, args, updates = self.frontend, self.op, list(given), self.variant.updates
        if len({id(given[position]) for position, _ in updates}) < len(updates):
            names = " and ".join(op.names[position] for position, _ in updates)
            raise ValueError(f"{op.name}: {names} are updated in place, so each must be an array of its own")
        for position, _ in updates:  # autodiff may keep what the op is given
            args[position] = frontend.before_update(given[position], f"{op.name}: {op.names[position]}")
        if self.variant.draws:
            args += [frontend.seed(args)] if self.is_seeded else self._draws(args)
        count = len(self.variant.op.outputs)
        if out:
            results = frontend.apply(op, args, [*out, *(frontend.before_update(given[k], "") for k, _ in updates)])
        else:
            results = frontend.activate(op, args, save, inplace)
        if updates:
            frontend.update_all([given[position] for position, _ in updates], results[count:])
        return results[:count]

    def _draws(self, args: Sequence[Any]) -> list[Any]:
        from nonlin._frontends import requirements  # it imports a backend, which `import nonlin` does without

        op, draws = self.variant.op, []
        known: dict[Expr, Any] = dict(zip(op.inputs, args, strict=False))
        requirements.check(op, args, wide=True, library=None)
        for position, bounds in enumerate(self.variant.draws, len(args)):
            low, high = (known[bound] if bound in known else float(bound.attr) for bound in bounds)
            draw = self.frontend.negative_slopes if _serves_below_zero(op, position) else self.frontend.uniform
            draws.append(draw(op, self._model(args, position), low, high))
        return draws

    def _model(self, args: Sequence[Any], position: int) -> Any:
        """An array with the shape of a draw."""
        if (frame := self.op.frame) is None:
            return args[0]
        for arg, view, packed in zip(args, frame.inputs, self.op.axes, strict=False):
            if view == frame.inputs[position] and packed is None and not isinstance(arg, int | float):
                return arg
        return self.frontend.apply(_zeros(self.op, len(args), position), args)[0]
