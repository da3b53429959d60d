"""vmap: the batch becomes one more broadcast axis of the same op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor

from nonlin._frontends.torch import dispatcher, shapes
from nonlin._frontends.torch.library import number_as_tensor, shape_of
from nonlin._frontends.torch.portable import with_boolean_masks
from nonlin._kernels import layout
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor
Run = Callable[[Op, Sequence[Any]], Sequence[Tensor]]


def _batched(op: Op, args: Sequence[Any], dims: Sequence[int | None], run: Run) -> list[Tensor]:
    """`dims` has the batch axis of each argument that has one. Every result has its own first."""
    if any(output.is_condition for output in op.outputs):
        raise ValueError(
            f"{op.name}: a graph that was traced with a mask cannot be vmapped; trace it with save='input'"
        )
    size = next(arg.shape[dim] for arg, dim in zip(args, dims, strict=True) if dim is not None)
    args = [arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)]
    samples = [
        arg if dim is None else Operand(layout.NUMBER.dtype, shape_of(arg)[1:])
        for arg, dim in zip(args, dims, strict=True)
    ]
    rank = len(shapes.broadcast_shape(op, samples))
    # A packed axis keeps its number if the batch is added at the end from which it is not counted.
    last = any(axis is not None and axis >= 0 for axis in op.axes)

    def widened(position: int, arg: Any) -> Any:
        if position in op.like and not isinstance(arg, Tensor | Operand):
            arg = number_as_tensor(op, args, position)  # each sample has its own gradient
        shape = shape_of(samples[position])
        padding = () if last else (1,) * (rank - len(shape))
        if isinstance(arg, Operand):
            if last:
                return Operand(arg.dtype, (*shape, size), (*arg.strides, 0))
            return Operand(arg.dtype, (size, *padding, *shape), (0, *padding, *arg.strides))
        if not isinstance(arg, Tensor):
            return arg
        arg = arg.expand(size, *shape) if dims[position] is None else arg
        return arg.movedim(0, -1) if last else arg[(slice(None), *[None] * len(padding))]

    if any(each.is_condition for each in op.inputs):
        unbatched = with_boolean_masks(op, samples)
        args = [new if each.is_condition else old for each, old, new in zip(op.inputs, args, unbatched, strict=True)]
        samples = unbatched
    results = run(op, [widened(position, arg) for position, arg in enumerate(args)])
    if last:
        return [result.movedim(-1, 0) for result in results]
    return [
        result if like is None else result.squeeze(tuple(range(1, 1 + rank - len(shape_of(samples[like])))))
        for result, like in zip(results, op.like, strict=True)
    ]


def _vmap_rule(
    info: Any, in_dims: Sequence[Any], name: str, tensors: Sequence[Tensor], *others: Any
) -> tuple[list[Tensor], list[int]]:
    op, args = dispatcher.unflatten(name, tensors, *others)
    dims = iter(in_dims[1])
    results = _batched(op, args, [next(dims) if isinstance(arg, Tensor) else None for arg in args], dispatcher.call)
    return results, [0] * len(results)


torch.library.register_vmap(dispatcher.RUN, _vmap_rule, lib=dispatcher.LIBRARY)


def is_legacy(value: Any) -> bool:
    """Whether it is batched by the older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` use."""
    return isinstance(value, Tensor) and is_legacy_batchedtensor(value)


def _levels(tensor: Tensor) -> list[int]:
    """Nothing reports them, but removing a level that a tensor lacks adds an axis of the size that is asked for."""
    levels, level = [], 0
    while is_legacy(tensor):
        level += 1
        if (peeled := torch._remove_batch_dim(tensor, level, 1, 0)).shape == torch._remove_batch_dim(
            tensor, level, 2, 0
        ).shape:
            tensor = peeled
            levels.append(level)
    return levels


def legacy(op: Op, args: Sequence[Any], run: Run) -> list[Tensor]:
    """Unwraps the innermost batch. Autograd records below those wrappers, and would lose a node put on one of them."""
    levels = [_levels(arg) if is_legacy(arg) else [] for arg in args]
    level = max(each[-1] for each in levels if each)
    dims = [0 if level in each else None for each in levels]
    bare = [
        arg if dim is None else torch._remove_batch_dim(arg, level, 1, 0) for arg, dim in zip(args, dims, strict=True)
    ]
    return [torch._add_batch_dim(result, 0, level) for result in _batched(op, bare, dims, run)]
