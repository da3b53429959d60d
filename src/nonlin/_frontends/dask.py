"""Dask arrays: a lazy graph with one compiled kernel call for each chunk. What is reduced comes in one chunk."""

import math
import operator
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from io import BytesIO
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from nonlin._frontends.immutable import ImmutableFrontend, as_numpy, check_parameters
from nonlin._frontends.numpy import NumPyFrontend
from nonlin._frontends.numpy_library import element_type, numpy_dtype
from nonlin._frontends.numpy_subclasses import is_masked
from nonlin._ir.expr import variable
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import substitute, topological
from nonlin._kernels.frames import Frame, View, span_of
from nonlin._kernels.layout import NUMBER, Operand, broadcast_shape, result_type, results_of
from nonlin._kernels.op import Op, derived, parts

_UNKNOWN = -2  # stands for a size that Dask knows only once it computes; it is even, and equals no other


class _CallingThread:
    """Dask already has a task running on every core."""

    def assemble(self, wanted: int) -> tuple[int, int]:
        return 1, 0


_SERIAL = NumPyFrontend(_CallingThread())


@derived
def _pickled(op: Op, summed: tuple[int, ...]) -> bytes:
    """`op` with a float64 model for each output in `summed`, so that no sum is rounded until all chunks are in it."""
    models = {index: len(op.inputs) + k for k, index in enumerate(summed)}
    like = tuple(models.get(index, own) for index, own in enumerate(op.like))
    stream = BytesIO()
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.fast = True  # without the memo, the bytes do not depend on which equal objects are identical
    pickler.dump(op.with_inputs([(variable(f"sum[{index}]"), None) for index in summed], like=like))
    return stream.getvalue()


_unpickled = lru_cache(maxsize=256)(pickle.loads)  # so a worker compiles a kernel once


@dataclass(frozen=True)
class _Task:
    """Computes all the results of one chunk. It carries the traced op, so a worker needs none of the user's code."""

    op: bytes
    sums: tuple[int, ...]  # for each summed output, the position of the argument whose shape it has

    def __call__(self, *chunks: Any) -> Sequence[Any]:
        args = [np.asarray(chunk) if isinstance(chunk, np.generic) else chunk for chunk in chunks]
        rank, shapes = max(map(np.ndim, args)), [np.shape(args[position]) for position in self.sums]
        models = [np.broadcast_to(0.0, (1,) * (rank - len(shape)) + shape) for shape in shapes]
        return _SERIAL.apply(_unpickled(self.op), [*args, *models])

    def __dask_tokenize__(self) -> Any:
        return "nonlin", self.op, self.sums


@derived
def _unpacked(op: Op) -> Op:
    """The op on the two halves of its packed input, the second as its last input, with packed outputs in halves too."""
    first, second = (variable(f"{op.names[0]}[half {k}]") for k in range(2))
    pieces = [part for output in op.outputs for part in parts(output)]
    outputs = substitute(pieces, dict(zip(op.pieces(0), (first, second), strict=True)))
    like = [
        len(op.inputs) if half and own is not None else own
        for output, own in zip(op.outputs, op.like, strict=True)
        for half in range(len(parts(output)))
    ]
    inputs = (first, *op.inputs[1:], second)
    return replace(op, inputs=inputs, outputs=tuple(outputs), like=tuple(like), axes=(None,) * len(inputs))


def _operand(value: Any, label: str) -> Operand:
    if isinstance(value, int | float):
        return NUMBER
    if isinstance(value, da.Array) and not isinstance(value._meta, np.ndarray):
        raise TypeError(f"{label} must have NumPy arrays as its chunks, got {type(value._meta).__name__}")
    shape = tuple(_UNKNOWN if math.isnan(size) else size for size in value.shape)
    return Operand(element_type(value.dtype, label), shape, (0,) * len(shape))


def _operands(op: Op, args: Sequence[Any]) -> list[Operand]:
    return [_operand(arg, f"{op.name}: {name}") for name, arg in zip(op.names, args, strict=True)]


def _allocator(args: Sequence[Any]) -> Any:
    return np.ma.empty if any(is_masked(getattr(arg, "_meta", None)) for arg in args) else np.empty


def _in_halves(op: Op, args: Sequence[Any], axis: int) -> list[Any]:
    """The two halves of an element are in different chunks unless the packed axis is whole."""
    x = args[0]
    if math.isnan(x.shape[axis]):
        raise ValueError(f"{op.name}: {op.names[0]} must have a known size along axis {axis}; see compute_chunk_sizes")
    half, before, axis = x.shape[axis] // 2, (slice(None),) * (axis % x.ndim), axis % x.ndim - x.ndim
    pieces = iter(_by_chunk(_unpacked(op), [x[*before, :half], *args[1:], x[*before, half:]]))
    return [
        da.concatenate([next(pieces), next(pieces)], axis).rechunk({axis: x.chunks[axis]})
        if output.op == "join"
        else next(pieces)
        for output in op.outputs
    ]


def _by_chunk(op: Op, args: Sequence[Any]) -> list[Any]:
    operands = _operands(op, args)
    shape, layouts = broadcast_shape(op, [each.shape for each in operands]), results_of(op, operands)
    summed = {index: like for index, like in enumerate(op.like) if like is not None and layouts[index].shape != shape}
    task, axes = _Task(_pickled(op, tuple(summed)), tuple(summed.values())), tuple(range(len(shape)))
    empty = _allocator(args)

    def meta(dtype: Any) -> Any:
        return empty((0,) * len(shape), dtype)

    indexed = [each for a in args for each in (a, axes[len(axes) - a.ndim :] if isinstance(a, da.Array) else None)]
    blocks = da.blockwise(task, axes, *indexed, name=f"{op.name}-{tokenize(task, *args)}", meta=meta(object))
    results = []
    for index, layout in enumerate(layouts):
        dtype, extra = numpy_dtype(layout.dtype), len(shape) - len(layout.shape)
        if index in summed:
            over = tuple(axis for axis in axes if axis < extra or layout.shape[axis - extra] != shape[axis])
            chunks = [(1,) * len(sizes) if axis in over else sizes for axis, sizes in enumerate(blocks.chunks)]
            shares = blocks.map_blocks(operator.getitem, index, chunks=tuple(chunks), meta=meta(np.float64))
            results.append(shares.sum(over, keepdims=True).astype(dtype)[(0,) * extra])
        else:
            results.append(blocks.map_blocks(operator.getitem, index, meta=meta(dtype)))
    return results


def _whole_loops(op: Op, frame: Frame) -> set[int]:
    """Those of which a task needs all: what is reduced, counted, in groups or packed, and what a result lacks."""
    whole = {loop for expr in topological(op.outputs) if expr.op in (*FOLDS, "loop_count") for loop in expr.attr}
    whole.update(loop for view in frame.outputs for loop in set(range(frame.rank)) - span_of(view))
    for view, packed in zip(frame.inputs, op.axes, strict=True):
        whole.update(loop for axis in view if axis[1:] for loop in axis)
        whole.update(() if packed is None else view[packed])
    return whole


def _by_rows(op: Op, frame: Frame, args: Sequence[Any]) -> list[Any]:
    """For an op with a frame. Chunks that have to grow along some axes shrink along the others."""
    whole, layouts = _whole_loops(op, frame), results_of(op, _operands(op, args))
    loops = tuple(f"loop {loop}" for loop in range(frame.rank) if loop not in whole)

    def indices(view: View, owner: int) -> tuple[str, ...]:
        """An axis that is whole has an index of its own."""
        return tuple(f"{owner}.{k}" if whole >= {*axis} else f"loop {axis[0]}" for k, axis in enumerate(view))

    indexed: list[Any] = []
    for position, (arg, view) in enumerate(zip(args, frame.inputs, strict=True)):
        own = indices(view, position)
        if any(index not in loops and arg.numblocks[k] > 1 for k, index in enumerate(own)):
            arg = arg.rechunk(["auto" if index in loops and arg.size else -1 for index in own])
        indexed += (arg, own if isinstance(arg, da.Array) else None)
    task, empty = _Task(_pickled(op, ()), ()), _allocator(args)
    name, meta = f"{op.name}-{tokenize(task, *args)}", empty((0,) * len(loops), object)
    blocks = da.blockwise(task, loops, *indexed, name=name, meta=meta, concatenate=True)
    results = []
    for index, (view, layout) in enumerate(zip(frame.outputs, layouts, strict=True)):
        own, meta = indices(view, index), empty((0,) * len(view), numpy_dtype(layout.dtype))
        sizes = {k: size for k, size in zip(own, layout.shape, strict=True) if k not in loops}
        results.append(da.blockwise(operator.getitem, own, blocks, loops, index, None, new_axes=sizes, meta=meta))
    return results


class DaskFrontend(ImmutableFrontend):
    name = "Dask arrays"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        return as_numpy(value, label, self, keep_mask=True)

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        operands = _operands(op, args)
        for name, operand in zip(op.names, operands, strict=True):
            if op.frame is not None and _UNKNOWN in operand.shape:
                raise ValueError(f"{op.name}: {name} must have a known shape; see compute_chunk_sizes")
        broadcast_shape(op, [each.shape for each in operands])
        # A lazy or masked parameter is checked when its chunk is computed.
        check_parameters(op, args, result_type(op, operands[0].dtype), lambda a: a if type(a) is np.ndarray else None)
        args = [da.from_array(arg, chunks=-1, asarray=False) if isinstance(arg, np.ndarray) else arg for arg in args]
        if op.frame is not None:
            return _by_rows(op, op.frame, args)
        return _by_chunk(op, args) if op.axes[0] is None else _in_halves(op, args, op.axes[0])

    def shape(self, array: Any) -> tuple[Any, ...]:
        return tuple(None if math.isnan(size) else size for size in array.shape)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        if math.isnan(x.size):
            raise ValueError(f"{op.name}: {op.names[0]} must have a known shape to draw for; see compute_chunk_sizes")
        return low + (high - low) * da.random.random(x.shape, chunks=getattr(x, "chunks", -1))


FRONTEND = DaskFrontend()
