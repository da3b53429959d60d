"""vmap: the batch becomes one more broadcast axis of the same op, or one more loop of its frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap
from typing import Any

import torch

from nonlin._frontends.torch import dispatcher, private, shapes
from nonlin._frontends.torch.library import number_as_tensor, shape_of
from nonlin._frontends.torch.portable import with_boolean_masks
from nonlin._ir.expr import Expr, node
from nonlin._ir.reductions import loop_random
from nonlin._ir.walk import transform
from nonlin._kernels.dtypes import NUMBER
from nonlin._kernels.frames import Frame, span_of
from nonlin._kernels.framing import SEED
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, derived

Tensor = torch.Tensor
Run = Callable[[Op, Sequence[Any]], Sequence[Tensor]]


@derived
def _counted_from_end(op: Op, rank: int) -> Op:
    """The op with its packed axis numbered so that a new first axis does not move it. `rank` is the first input's."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "half":
            return node("half", tuple(args), (expr.attr[0], expr.attr[1] - rank))
        return node(expr.op, tuple(args), expr.attr - rank if expr.op == "join" else expr.attr)

    axes = tuple(None if axis is None else axis - rank for axis in op.axes)
    return replace(op, outputs=tuple(transform(op.outputs, visit)), axes=axes)


@derived
def _with_batch_loop(op: Op, along: tuple[bool, ...], draws_differ: bool) -> Op:
    """It is the first axis of the inputs that run `along` it, and of every output."""
    assert op.frame is not None
    frame, loop = op.frame, op.frame.rank

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "loop_random" and draws_differ:
            return loop_random(args[0], expr.attr[0], (loop, *expr.attr[1]))
        return node(expr.op, tuple(args), expr.attr)

    inputs = tuple(((loop,), *view) if runs else view for view, runs in zip(frame.inputs, along, strict=True))
    frame = frame._replace(inputs=inputs, outputs=tuple(((loop,), *view) for view in frame.outputs))
    return replace(op, outputs=tuple(transform(op.outputs, visit)), frame=frame)


def _framed(op: Op, frame: Frame, args: list[Any], dims: Sequence[int | None], size: int) -> tuple[Op, list[Any]]:
    """A kernel takes one seed. Where each sample has its own, they take turns in the stream of the first's instead.

    Every input of the data's size runs along the batch, or it would count as a statistic and be rounded otherwise.
    """
    along, draws_differ = [dim is not None for dim in dims], False
    for k, (arg, view) in enumerate(zip(args, frame.inputs, strict=True)):
        if op.inputs[k] is SEED:
            args[k], along[k], draws_differ = arg[:1].sum() if along[k] else arg, False, along[k]
        elif not (along[k] or frame.is_small(span_of(view))):
            if isinstance(arg, Operand):
                args[k], along[k] = Operand(arg.dtype, (size, *arg.shape), (0, *arg.strides)), True
            elif isinstance(arg, Tensor):
                args[k], along[k] = arg.expand(size, *arg.shape), True
    return _with_batch_loop(op, tuple(along), draws_differ), args


def batched(op: Op, args: Sequence[Any], dims: Sequence[int | None], run: Run) -> list[Tensor]:
    """`dims` has the batch axis of each argument that has one. Every result has its own first."""
    if any(output.is_condition for output in op.outputs):
        raise ValueError(f"{op.name}: a graph that keeps a mask cannot be vmapped; trace it with save='input'")
    args = [arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)]
    size = next(arg.shape[0] for arg, dim in zip(args, dims, strict=True) if dim is not None)
    if op.frame is not None:
        return [*run(*_framed(op, op.frame, args, dims, size))]
    samples = [a if dim is None else Operand(NUMBER, shape_of(a)[1:]) for a, dim in zip(args, dims, strict=True)]
    rank, samples = len(shapes.broadcast_shape(op, samples)), with_boolean_masks(op, samples)

    def widened(position: int, sample: Any) -> Any:
        """The argument with the batch axis, then as many axes as any other has."""
        shape = shape_of(sample)
        padding = (1,) * (rank - len(shape))
        if dims[position] is not None:
            return args[position].view(size, *padding, *shape)
        if isinstance(sample, Operand):
            return Operand(sample.dtype, (size, *padding, *shape), (0, *padding, *sample.strides))
        if position in op.like and not isinstance(sample, Tensor):  # each sample has its own gradient of a number
            sample = number_as_tensor(op, args, position)
        return sample.expand(size, *padding, *shape) if isinstance(sample, Tensor) else sample

    wide = [*starmap(widened, enumerate(samples))]
    if op.axes[0] is not None and op.axes[0] >= 0:
        op = _counted_from_end(op, len(shape_of(samples[0])))
    results = run(op, wide)
    return [
        result if like is None else result.view(size, *shape_of(samples[like]))
        for result, like in zip(results, op.like, strict=True)
    ]


def _vmap_rule(
    info: Any, in_dims: Sequence[Any], name: str, tensors: Sequence[Tensor], *others: Any
) -> tuple[list[Tensor], list[int]]:
    op, args = dispatcher.unflatten(name, tensors, *others)
    dims = iter(in_dims[1])
    results = batched(op, args, [next(dims) if isinstance(arg, Tensor) else None for arg in args], dispatcher.call)
    return results, [0] * len(results)


torch.library.register_vmap(dispatcher.RUN, _vmap_rule, lib=dispatcher.LIBRARY)


def is_legacy(value: Any) -> bool:
    """Whether it is batched by the older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` use."""
    return isinstance(value, Tensor) and private.legacy_batches.holds(value)


def _levels(tensor: Tensor, remove: Callable[..., Tensor]) -> list[int]:
    """Nothing reports them, but removing a level that a tensor lacks adds an axis of the size that is asked for."""
    levels, level = [], 0
    while is_legacy(tensor):
        level += 1
        one, two = (remove(tensor, level, size, 0) for size in (1, 2))
        if one.shape == two.shape:
            tensor = one
            levels.append(level)
    return levels


def legacy(op: Op, args: Sequence[Any], run: Run) -> list[Tensor]:
    """Unwraps the innermost batch. Autograd records below those wrappers, and would lose a node put on one of them."""
    _, add, remove = private.legacy_batches
    if add is None or remove is None:
        name, tensors, *others = dispatcher.flatten(op, args)
        results = _for_each_sample(len(tensors), len(op.outputs))(*tensors, name, *others)
        return [results] if isinstance(results, Tensor) else [*results]
    levels = [_levels(arg, remove) if is_legacy(arg) else [] for arg in args]
    level = max(each[-1] for each in levels if each)
    dims = [0 if level in each else None for each in levels]
    bare = [arg if dim is None else remove(arg, level, 1, 0) for arg, dim in zip(args, dims, strict=True)]
    return [add(result, 0, level) for result in batched(op, bare, dims, run)]


@cache
def _for_each_sample(tensors: int, results: int) -> Any:
    """The operator without its lists of tensors, so that the older vmap loops over the batch by itself."""
    name, inputs = f"each_{tensors}_{results}", "".join(f"Tensor t{k}, " for k in range(tensors))
    outputs = ", ".join(["Tensor"] * results)
    dispatcher.LIBRARY.define(f"{name}({inputs}str name, float[] numbers, int[] layouts) -> ({outputs})")

    def one_sample(*args: Any) -> Any:
        found = dispatcher.RUN(args[tensors], args[:tensors], *args[tensors + 1 :])
        return tuple(found) if results > 1 else found[0]

    dispatcher.LIBRARY.impl(name, one_sample, "CompositeImplicitAutograd")
    return getattr(torch.ops.nonlin, name)
