"""DTensors: each rank runs the op on its own shard, and the result is placed as the first input is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from nonlin._frontends.torch import private, shapes
from nonlin._frontends.torch.library import operand_of, shape_of
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor
Split = tuple[int, Any] | None  # an axis counted from the end, and the placement that shards it
_SHARDS = {Shard: lambda _, axis: Shard(axis), **private.other_shards()}  # each with its like along another axis


def _split(placement: Any, shape: Sequence[int], whole: Sequence[int], packed: set[int]) -> Split:
    """A function of a sum is no sum of functions, and a shard of a packed axis lacks its other half: both are
    gathered first."""
    if type(placement) not in _SHARDS:
        return None
    axis = placement.dim % len(shape) - len(shape)
    return None if axis in packed or shape[axis] != whole[axis] else (axis, placement)


def _placement(split: Split, shape: Sequence[int], whole: Sequence[int], broadcast: Placement) -> Placement:
    """That of a tensor of this shape. `broadcast` is for one that does not run along the sharded axis."""
    if split is None:
        return Replicate()
    axis, model = split
    if -axis > len(shape) or shape[axis] != whole[axis]:
        return broadcast
    placement: Placement = _SHARDS[type(model)](model, len(shape) + axis)
    return placement


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def run(op: Op, args: Sequence[Any], run_locally: Callable[[Op, Sequence[Any]], Sequence[Tensor]]) -> list[Tensor]:
    lead = next(arg for arg in args if isinstance(arg, DTensor))
    if isinstance(args[0], Operand):  # the output was kept in x's place, and comes before its gradient
        lead = args[-2] if isinstance(args[-2], DTensor) else lead
    mesh, whole = lead.device_mesh, shapes.broadcast_shape(op, args)
    ranks = [len(shape_of(arg)) for arg in args]
    packed = {axis % rank - rank for axis, rank in zip(op.axes, ranks, strict=True) if axis is not None}
    splits = [_split(placement, lead.shape, whole, packed) for placement in lead.placements]

    def local(name: str, arg: Any) -> Any:
        if isinstance(arg, DTensor) and arg.device_mesh == mesh:
            placements = [_placement(split, arg.shape, whole, Replicate()) for split in splits]
            return arg.redistribute(mesh, placements).to_local()
        if isinstance(arg, Tensor) and (arg.ndim or isinstance(arg, DTensor)):
            raise TypeError(
                f"{op.name}: {name} must be a DTensor on the mesh of the others, or 0-d, "
                f"got {type(arg).__name__} of shape {tuple(arg.shape)}"
            )
        return arg

    shards = [*map(local, op.names, args)]
    sizes = next(shard for shard, arg in zip(shards, args, strict=True) if arg is lead).shape
    for position, arg in enumerate(args):
        if isinstance(arg, Operand):
            shape = list(arg.shape)
            for axis, _ in filter(None, splits):
                if -axis <= len(shape) and arg.shape[axis] == whole[axis]:
                    shape[axis] = sizes[axis]
            shards[position] = arg._replace(shape=tuple(shape))

    results: list[Tensor] = []
    for index, (shard, like) in enumerate(zip(run_locally(op, shards), op.like, strict=True)):
        full, model = shapes.result_shape(op, index, args, whole), args[like or 0]
        placements = [_placement(split, full, whole, Partial()) for split in splits]
        strides = _dense_strides(full, shapes.axis_order(operand_of(op, like or 0, model), len(full)))
        result = DTensor.from_local(shard, mesh, placements, shape=torch.Size(full), stride=strides)
        if like is not None and isinstance(model, Tensor) and not isinstance(model, DTensor):
            results.append(result.full_tensor())
        else:
            results.append(_resharded(result, model))
    return results


def _resharded(result: DTensor, model: Any) -> DTensor:
    """Shard again what had to be gathered, which takes no communication."""
    if not isinstance(model, DTensor) or model.ndim != result.ndim:
        return result
    pairs = zip(result.placements, model.placements, strict=True)
    placements = tuple(wanted if own.is_replicate() and isinstance(wanted, Shard) else own for own, wanted in pairs)
    return result if placements == result.placements else result.redistribute(placements=placements)
