"""Eager autograd. A backward pass is itself an op, so it is differentiable in the same way, to any order."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.torch.execute import execute
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of
from nonlin._kernels.op import Op, vjp
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor


def needing_grad(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments whose gradients autograd would record."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([k for k, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad])


def _save(ctx: Any, args: Sequence[Any]) -> None:
    ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
    ctx.save_for_backward(*[arg for arg in args if isinstance(arg, Tensor)])
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if other is None else other for other in ctx.others]


def _spread(gradients: Sequence[Tensor], positions: Sequence[int], count: int) -> tuple[Tensor | None, ...]:
    spread: list[Tensor | None] = [None] * count
    for position, gradient in zip(positions, gradients, strict=True):
        spread[position] = gradient
    return tuple(spread)


def apply(op: Op, args: Sequence[Any]) -> Sequence[Tensor]:
    """The op's results, recorded if need be. Arguments past the op's inputs are anchors."""
    if needing_grad(args):
        results: Sequence[Tensor] = _Apply.apply(*args, op)
        return results
    return execute(op, args[: len(op.inputs)])


class _Apply(torch.autograd.Function):
    """Any op. It keeps all its inputs."""

    @staticmethod
    def forward(ctx: Any, *args_and_op: Any) -> tuple[Tensor, ...]:
        *args, ctx.op = args_and_op
        _save(ctx, args)
        return tuple(execute(ctx.op, args[: len(ctx.op.inputs)]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        args, count = _saved(ctx), len(ctx.op.inputs)
        inputs, anchors = args[:count], args[count:]
        wrt = tuple(k for k in range(count) if ctx.needs_input_grad[k])
        given = tuple(k for k, gradient in enumerate(gradients) if gradient is not None)
        if not given:
            return (None,) * (len(args) + 1)
        found = apply(vjp(ctx.op, wrt, given), [*inputs, *(gradients[k] for k in given), *anchors]) if wrt else ()
        return *_spread(found, wrt, count), *anchors, None


class Activate(torch.autograd.Function):
    """An activation, which keeps only what its scheme reads. Takes the op's inputs, the scheme, and `inplace`.

    A mask cuts the backward pass off from x, so that PyTorch would refuse to differentiate it along x, where its own
    ops give zeros. An empty second output, the anchor, is saved with the mask and leads back to x instead.
    """

    @staticmethod
    def forward(ctx: Any, *args_and_options: Any) -> Any:
        *args, scheme, inplace = args_and_options
        x, op, read = args[0], scheme.forward, scheme.backward.used
        # A view that is changed in place may have no other output beside it.
        anchors = [x.new_empty(0)] if scheme.save == "mask" and not (inplace and x._is_view()) else []
        y, *masks = execute(op, args, (x,) if inplace else ())
        if inplace:
            ctx.mark_dirty(x)
        if scheme.save != "input":
            args = [
                arg if k in read or not isinstance(arg, Tensor) else operand_of(op, k, arg)
                for k, arg in enumerate(args)
            ]
            args += masks or [y]
        ctx.scheme, ctx.device = scheme, x.device
        _save(ctx, args + anchors)
        return (y, *anchors) if anchors else y

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, anchored: Tensor | None = None) -> tuple[Tensor | None, ...]:
        scheme: Scheme = ctx.scheme
        op, count = scheme.backward, len(ctx.needs_input_grad)
        if g is None:
            return _spread([_zeros(ctx)], [0], count) if anchored is not None else (None,) * count
        args = _saved(ctx)
        args.insert(len(op.inputs) - 1, g)
        return _spread(apply(op, args), op.like, count)  # type: ignore[arg-type]


def _zeros(ctx: Any) -> Tensor:
    """x's gradient through the anchor."""
    x = ctx.others[0]
    return torch.zeros(x.shape, dtype=TORCH_DTYPES[x.dtype], device=ctx.device)
