"""Nested tensors, as an activation of the dense tensors inside them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nonlin._frontends.torch import private
from nonlin._kernels.op import Op

Tensor = torch.Tensor


def mapped(op: Op, args: Sequence[Any], run: Callable[[Sequence[Any]], Sequence[Tensor]]) -> list[Tensor]:
    """Other arguments are nested like the first, or broadcast with the axes that follow its ragged one."""
    x = args[0]
    nested = [isinstance(arg, Tensor) and arg.is_nested for arg in args]
    if not nested[0] or any(axis is not None and axis >= 0 for axis in op.axes):
        raise TypeError(f"{op.name}: with nested tensors, {op.names[0]} must be one, and dim must count from the end")
    if x.layout is torch.jagged:
        ragged = next(axis for axis, size in enumerate(x.shape) if axis and not isinstance(size, int))
        regular = x.ndim - 1 - ragged
        for name, arg, is_nested, axis in zip(op.names, args, nested, op.axes, strict=True):
            fits = arg.shape[: ragged + 1] == x.shape[: ragged + 1] if is_nested else getattr(arg, "ndim", 0) <= regular
            if not fits or -(axis or 0) > regular:
                raise ValueError(
                    f"{op.name}: {name} must be ragged as {op.names[0]} is, and neither split nor broadcast along "
                    f"that axis, got shape {tuple(arg.shape)}"
                )
        results = run([arg.values() if is_nested else arg for arg, is_nested in zip(args, nested, strict=True)])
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
