"""Recording within the dispatcher: for a traced graph, and for torch.func, which comes by once for each level."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from nonlin._frontends.base import Frontend, Function, Site
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch import batching, dispatcher, private
from nonlin._frontends.torch.context import may_have_tangents, needing_grad
from nonlin._frontends.torch.guards import event_name
from nonlin._frontends.torch.recording import METHODS, Gradients, Kept, Record
from nonlin._kernels.op import Op, derived

Tensor = torch.Tensor


class _NoLevels(NotImplementedError):
    """An autograd kernel cannot record for one level of torch.func."""


def call(frontend: Frontend, op: Op, args: Sequence[Any]) -> Sequence[Tensor]:
    """Under torch.func. Where the operator cannot be differentiated there, a Function in its public form can."""
    try:
        return dispatcher.call(op, args)
    except _NoLevels:
        pass
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    results: Sequence[Tensor] = _at_all_levels(event_name(op))(*tensors, _Call(frontend, op, args))
    return results


@derived
def _record(op: Op, frontend: Frontend, kinds: tuple[type, ...], wrt: tuple[int, ...]) -> Record:
    """Any op keeps its inputs here, and every tensor is an argument of the Function."""
    return Record(frontend, Site.in_order(op, kinds), Kept(wrt, for_tangents=True))


def _signature(args: Sequence[Any]) -> tuple[tuple[type, ...], tuple[int, ...]]:
    """Not `needing_grad`, since `setup_context` runs with grad mode off."""
    wrt = tuple(k for k, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad)
    return tuple(map(type, args)), wrt


@derived
def _recorded(op: Op, record: Record, levels: private.Levels | None) -> Function:
    """It takes the op's inputs, then a function that gives the results."""
    lines, results = Lines([*(f"v{k}" for k in range(len(op.inputs))), "below"]), [f"r{k}" for k in range(len(op.like))]
    lines.add(f"{listed(results)}= below()")
    return record.function(lines, results, (), levels and _at_one_level(event_name(op), levels))


def autograd_kernel(frontend: Frontend, keys: Any, *arguments: Any) -> Sequence[Tensor]:
    below = partial(dispatcher.RUN.redispatch, keys.remove(keys.highestPriorityTypeId()), *arguments)
    if not (needing_grad(arguments[1]) or may_have_tangents()):
        return list(below())
    (op, args), levels = dispatcher.unflatten(*arguments), None
    if private.is_transforming():
        if (levels := private.levels()) is None:
            raise _NoLevels(f"{op.name}: with this PyTorch, torch.func can differentiate a function but not its trace")
        below = partial(_below, levels, torch.is_grad_enabled(), levels.has_forward_mode(), below)
    return list(_recorded(op, _record(op, frontend, *_signature(args)), levels)(*args, below))


def _below(levels: private.Levels, reverse: bool, forward: bool, redispatch: Function) -> Any:
    """A Function turns both modes off, but the levels below have to go on recording."""
    with torch.set_grad_enabled(reverse), levels.forward_mode(forward):
        return redispatch()


@lru_cache(maxsize=256)
def _at_one_level(name: str, levels: private.Levels) -> private.Apply:
    def jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
        """PyTorch turns forward mode off here, and jacfwd of jacfwd would then see a constant. Turn it on again, with
        this level's own tangents set aside."""
        record: Record = ctx.record
        with levels.forward_mode(True):
            return record.jvp(ctx.others, [*map(_primal, ctx.saved_tensors)], tuple(map(_primal, tangents)))

    return levels.function(name, {**METHODS, "jvp": jvp})


def _primal(tensor: Any) -> Any:
    return tensor if tensor is None or batching.is_legacy(tensor) else forward_ad.unpack_dual(tensor).primal


class _Call:
    """All of a call but its tensors, in a form that torch.func does not take apart."""

    def __init__(self, frontend: Frontend, op: Op, args: Sequence[Any]) -> None:
        self.frontend, self.op = frontend, op
        self._others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def placed(self, tensors: Sequence[Any], blank: bool = False) -> tuple[Any, ...]:
        """Something for each tensor, in its place among the other arguments or among Nones."""
        each = iter(tensors)
        return tuple(next(each) if other is None else None if blank else other for other in self._others)


@lru_cache(maxsize=256)
def _at_all_levels(name: str) -> private.Apply:
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(dispatcher.call(inputs[-1].op, inputs[-1].placed(inputs)))

    def setup_context(ctx: Any, inputs: Sequence[Any], _: Any) -> None:
        made, args = inputs[-1], inputs[-1].placed(inputs)
        ctx.record = _record(made.op, made.frontend, *_signature(args))
        ctx.others = [arg for arg in args if not isinstance(arg, Tensor)]
        ctx.save_for_backward(*inputs[:-1])
        ctx.save_for_forward(*inputs[:-1])
        ctx.set_materialize_grads(False)

    def vmap(_: Any, dims: Sequence[int | None], *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        made: _Call = inputs[-1]
        run = partial(call, made.frontend)
        return tuple(batching.batched(made.op, made.placed(inputs), made.placed(dims, blank=True), run)), 0

    methods: private.Methods = {**METHODS, "forward": forward, "setup_context": setup_context, "vmap": vmap}
    apply: private.Apply = private.subclass(torch.autograd.Function, name, methods).apply
    return apply
