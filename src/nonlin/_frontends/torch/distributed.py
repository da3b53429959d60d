"""DTensors: each rank runs the op on its own shard, and the result is placed as the first input is."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from nonlin._frontends.torch import private, shapes
from nonlin._frontends.torch.library import operand_of, shape_of
from nonlin._kernels.frames import Frame, View, span_of
from nonlin._kernels.layout import Operand, model_for
from nonlin._kernels.op import Op
from nonlin._kernels.sharding import summed_outputs

Tensor = torch.Tensor
_SHARDS = {Shard: lambda _, axis: Shard(axis), **private.other_shards()}  # each with its like along another axis


class _Split(NamedTuple):
    """What one axis of the mesh divides."""

    loop: int
    placement: Any
    summed: Container[int]  # of the outputs that do not run along the loop, those that each rank has a term of


def _frame(op: Op, args: Sequence[Any], whole: Sequence[int], results: Sequence[Sequence[int]]) -> Frame:
    """Without one of its own, an op has a loop for each axis of the broadcast shape."""

    def view(shape: Sequence[int]) -> View:
        return tuple((k,) if size == whole[k] else () for k, size in enumerate(shape, len(whole) - len(shape)))

    return op.frame or Frame(tuple(view(shape_of(arg)) for arg in args), tuple(map(view, results)))


def _split(op: Op, placement: Any, view: View, packed: set[int]) -> _Split | None:
    """None for what is gathered first. A function of a sum is no sum of functions, and a shard may lack a part of a
    row, of a group or of a packed axis."""
    if type(placement) not in _SHARDS or len(loops := view[placement.dim]) != 1 or loops[0] in packed:
        return None
    summed = range(len(op.outputs)) if op.frame is None else summed_outputs(op, loops[0])
    return None if summed is None else _Split(loops[0], placement, summed)


def _placement(split: _Split | None, view: View, output: int | None = None) -> Placement:
    if split is None:
        return Replicate()
    if (split.loop,) not in view:
        return Partial() if output in split.summed else Replicate()
    placement: Placement = _SHARDS[type(split.placement)](split.placement, view.index((split.loop,)))
    return placement


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def _lead(op: Op, args: Sequence[Any]) -> int:
    """The position of the argument whose placements the others take."""
    positions = [k for k, arg in enumerate(args) if isinstance(arg, DTensor)]
    if (frame := op.frame) is not None:
        return max(positions, key=lambda k: len(span_of(frame.inputs[k])))
    is_from_output = isinstance(args[0], Operand)  # which was kept in x's place, and comes before its gradient
    return len(args) - 2 if is_from_output and len(args) - 2 in positions else positions[0]


def _packed_loops(op: Op, frame: Frame, rank: int) -> set[int]:
    axes = [(axis, view) for axis, view in zip(op.axes, frame.inputs, strict=True) if axis is not None]
    if op.frame is None:
        return {rank - len(view) + axis % len(view) for axis, view in axes}
    return {loop for axis, view in axes for loop in view[axis]}


def run(op: Op, args: Sequence[Any], run_locally: Callable[[Op, Sequence[Any]], Sequence[Tensor]]) -> list[Tensor]:
    lead, whole = _lead(op, args), shapes.broadcast_shape(op, args)
    fulls = [shapes.result_shape(op, index, args, whole) for index in range(len(op.outputs))]
    mesh, frame = args[lead].device_mesh, _frame(op, args, whole, fulls)
    packed = _packed_loops(op, frame, len(whole))
    splits = [_split(op, placement, frame.inputs[lead], packed) for placement in args[lead].placements]

    def local(name: str, arg: Any, view: View) -> Any:
        if isinstance(arg, DTensor) and arg.device_mesh == mesh:
            return arg.redistribute(mesh, [_placement(split, view) for split in splits]).to_local()
        if isinstance(arg, Tensor) and (arg.ndim or isinstance(arg, DTensor)):
            raise TypeError(
                f"{op.name}: {name} must be a DTensor on the mesh of the others, or 0-d, "
                f"got {type(arg).__name__} of shape {tuple(arg.shape)}"
            )
        return arg

    shards = [*map(local, op.names, args, frame.inputs)]
    sizes: dict[tuple[int, ...], int] = {
        (split.loop,): shards[lead].shape[split.placement.dim] for split in splits if split
    }
    for position, (arg, view) in enumerate(zip(args, frame.inputs, strict=True)):
        if isinstance(arg, Operand):
            shape = tuple(sizes.get(axis, size) for axis, size in zip(view, arg.shape, strict=True))
            shards[position] = arg._replace(shape=shape)

    operands, results = [operand_of(op, k, arg) for k, arg in enumerate(args)], list[Tensor]()
    for index, (shard, like, full) in enumerate(zip(run_locally(op, shards), op.like, fulls, strict=True)):
        view, position = frame.outputs[index], like or 0
        placements = [_placement(split, view, index) for split in splits]
        strides = _dense_strides(full, shapes.axis_order(model_for(op, index, operands), len(full)))
        result = DTensor.from_local(shard, mesh, placements, shape=torch.Size(full), stride=strides)
        if like is not None and isinstance(args[like], Tensor) and not isinstance(args[like], DTensor):
            results.append(result.full_tensor())
        elif op.frame is None or view == frame.inputs[position]:
            results.append(_resharded(result, args[position]))
        else:
            results.append(result)
    return results


def _resharded(result: DTensor, model: Any) -> DTensor:
    """Shard again what had to be gathered, which takes no communication."""
    if not isinstance(model, DTensor) or model.ndim != result.ndim:
        return result
    pairs = zip(result.placements, model.placements, strict=True)
    placements = tuple(wanted if own.is_replicate() and isinstance(wanted, Shard) else own for own, wanted in pairs)
    return result if placements == result.placements else result.redistribute(placements=placements)


def uniform(x: DTensor, dtype: torch.dtype) -> Tensor:
    """Only on an accelerator does PyTorch give each shard its own part of the stream. On the CPU, ranks that were
    seeded alike would draw alike, so each draws for the whole tensor and keeps its part."""
    if x.device.type != "cpu":
        return torch.rand_like(x, dtype=dtype)
    mesh, draws = x.device_mesh, torch.rand(x.shape, dtype=dtype, device=x.device)
    return _resharded(DTensor.from_local(draws, mesh, [Replicate()] * mesh.ndim), x)
