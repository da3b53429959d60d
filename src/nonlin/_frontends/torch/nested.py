"""Nested tensors, as an activation of the dense tensors inside them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nonlin._frontends.torch import private
from nonlin._kernels.frames import Frame, span_of
from nonlin._kernels.op import Op
from nonlin._kernels.sharding import is_independent

Tensor = torch.Tensor


def known_shape(x: Tensor) -> tuple[Any, ...]:
    """With None for the ragged size."""
    if x.layout is not torch.jagged:
        raise TypeError("nonlin: this function needs a shape, which a nested tensor has only with layout=torch.jagged")
    ragged = _ragged_axis(x)
    return tuple(None if axis == ragged else size for axis, size in enumerate(x.shape))


def _ragged_axis(x: Tensor) -> int:
    return next(axis for axis, size in enumerate(x.shape) if axis and not isinstance(size, int))


def _check_frame(op: Op, frame: Frame, nested: Sequence[bool], ragged: int) -> None:
    leading = frame.inputs[0][: ragged + 1]
    loops = span_of((leading[0], leading[-1]))
    if not (
        all(is_independent(op, loop) for loop in loops)
        and all(view[: ragged + 1] == leading for view in frame.outputs)
        and all(each or loops.isdisjoint(span_of(view)) for each, view in zip(nested, frame.inputs, strict=True))
    ):
        raise ValueError(f"{op.name}: a nested tensor cannot be reduced along its batch or its ragged axis")


def mapped(op: Op, args: Sequence[Any], run: Callable[[Sequence[Any]], Sequence[Tensor]]) -> list[Tensor]:
    """Other arguments are nested like the first, or broadcast with the axes that follow its ragged one."""
    x = args[0]
    nested = [isinstance(arg, Tensor) and arg.is_nested for arg in args]
    if not nested[0] or any(axis is not None and axis >= 0 for axis in op.axes):
        raise TypeError(f"{op.name}: with nested tensors, {op.names[0]} must be one, and dim must count from the end")
    if x.layout is torch.jagged:
        ragged = _ragged_axis(x)
        regular = x.ndim - 1 - ragged
        for name, arg, is_nested, axis in zip(op.names, args, nested, op.axes, strict=True):
            fits = arg.shape[: ragged + 1] == x.shape[: ragged + 1] if is_nested else getattr(arg, "ndim", 0) <= regular
            if not fits or -(axis or 0) > regular:
                raise ValueError(
                    f"{op.name}: {name} must be ragged as {op.names[0]} is, and neither split nor broadcast along "
                    f"that axis, got shape {tuple(arg.shape)}"
                )
        dense = [arg.values() if is_nested else arg for arg, is_nested in zip(args, nested, strict=True)]
        if op.frame is None:
            results = run(dense)
        else:  # as a batch of one long sequence
            _check_frame(op, op.frame, nested, ragged)
            results = run([arg[None] if is_nested else arg for arg, is_nested in zip(dense, nested, strict=True)])
            results = [result.squeeze(0) for result in results]
        bounds = private.known_lengths()(x)
        return [
            torch.nested.nested_tensor_from_jagged(result, x.offsets(), x.lengths(), ragged, **bounds)
            if like is None or nested[like]
            else result
            for result, like in zip(results, op.like, strict=True)
        ]
    columns = [arg.unbind() if is_nested else [arg] * x.size(0) for arg, is_nested in zip(args, nested, strict=True)]
    found = zip(*map(run, zip(*columns, strict=True)), strict=True)
    return [
        torch.nested.as_nested_tensor(list(pieces)) if like is None or nested[like] else torch.stack(pieces).sum(0)
        for pieces, like in zip(found, op.like, strict=True)
    ]
