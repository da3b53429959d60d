"""TensorFlow tensors: compiled kernels for eager tensors on the CPU, and the portable backend in graphs and elsewhere.

Either way a call is a `tf.custom_gradient` whose gradient is another such call, so every order has nonlin's rules.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf

from nonlin._backends.portable import Library, evaluate
from nonlin._backends.portable.library import shape_of, upper_half_mask
from nonlin._frontends import numpy
from nonlin._frontends.base import led_by_floats
from nonlin._frontends.immutable import ImmutableFrontend, as_tensor_data, check_parameters, tensor_type
from nonlin._frontends.numpy_library import NUMPY
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import shape_in
from nonlin._kernels.layout import broadcast_shape
from nonlin._kernels.op import Op, vjp


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


class TensorFlowLibrary(Library):
    """In a graph any size, and even the rank, may be unknown until it runs."""

    lacks = frozenset({"max"})  # under XLA

    def dtype_of(self, array: Any) -> DType:
        return dtypes.BY_NAME[array.dtype.name]

    def cast(self, value: Any, dtype: DType) -> Any:
        if tf.is_tensor(value):
            return tf.cast(value, dtype.name)
        with np.errstate(over="ignore"):
            return tf.constant(NUMPY.cast(value, dtype))

    def truncate(self, array: Any) -> Any:
        words = tf.bitcast(array, f"int{8 * array.dtype.size}")
        mask = tf.constant(upper_half_mask(array.dtype.size), words.dtype)
        return tf.bitcast(tf.bitwise.bitwise_and(words, mask), array.dtype)

    def function(self, name: str) -> Any:
        return tf.where if name == "where" else getattr(tf.math, "floormod" if name == "remainder" else name)

    def broadcast_shape(self, op: Op, args: Sequence[Any]) -> Any:
        """What is known of the shape while the graph is built, and the shape when it runs."""
        shapes = [tf.TensorShape([]) if _is_number(arg) else arg.shape for arg in args]
        if all(shape.is_fully_defined() for shape in shapes):
            whole = broadcast_shape(op, [tuple(shape) for shape in shapes])
            return tf.TensorShape(whole), whole
        pieces = [
            arg if axis is None else self.halves(arg, axis)[0]
            for arg, axis in zip(args, op.axes, strict=True)
            if not _is_number(arg)
        ]
        known = reduce(tf.broadcast_static_shape, [piece.shape for piece in pieces])
        return known, reduce(tf.broadcast_dynamic_shape, map(tf.shape, pieces))

    def halves(self, array: Any, axis: int) -> Sequence[Any]:
        return list(tf.split(array, 2, axis))

    def join(self, pieces: Sequence[Any], axis: int) -> Any:
        return tf.concat(pieces, axis)

    def broadcast(self, array: Any, shape: tuple[Any, ...]) -> Any:
        known, actual = shape
        if known.is_fully_defined() and array.shape == known:
            return array
        return tf.ensure_shape(tf.broadcast_to(array, actual), known)

    def sum_like(self, array: Any, model: Any) -> Any:
        if _is_number(model):
            return tf.reduce_sum(array)
        if model.shape.is_fully_defined() and array.shape == model.shape:
            return array
        _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(array), s1=tf.shape(model))
        return tf.ensure_shape(tf.reshape(tf.reduce_sum(array, axes), tf.shape(model)), model.shape)

    def loop_sizes(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        assert op.frame is not None
        return op.frame.sizes(self.piece_sizes(op, args))

    def sizes(self, array: Any) -> Sequence[Any]:
        known = shape_of(array)
        return [tf.shape(array, tf.int64)[axis] if size is None else size for axis, size in enumerate(known)]

    def expand(self, array: Any, shape: Sequence[Any]) -> Any:
        known = [size if isinstance(size, int) else None for size in shape]
        return array if array.shape.as_list() == known else tf.ensure_shape(tf.broadcast_to(array, shape), known)

    def total(self, array: Any, axes: tuple[int, ...]) -> Any:
        return tf.reduce_sum(array, axes, keepdims=True)

    def peak(self, array: Any, axes: tuple[int, ...]) -> Any:
        return tf.reduce_max(array, axes, keepdims=True)


TENSORFLOW = TensorFlowLibrary(tf)


def _on_host(tensor: Any) -> Any:
    """The tensor's own memory as a NumPy array, if it has a value and that is on the CPU."""
    if tf.is_symbolic_tensor(tensor) or tf.DeviceSpec.from_string(tensor.backing_device).device_type != "CPU":
        return None
    # The buffer protocol makes no copy, but has no code for bfloat16.
    return np.asarray(tensor.numpy() if tensor.dtype == tf.bfloat16 else memoryview(tensor))


def _portable(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Without the stop_gradient a tape would record every step, and keep its value."""
    return evaluate(op, [arg if _is_number(arg) else tf.stop_gradient(arg) for arg in args], TENSORFLOW)


def _values(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if not tf.executing_eagerly():
        # XLA fuses the steps. Unlike jit_compile, this gives up where shapes keep changing, or there is no XLA.
        with tf.xla.experimental.jit_scope():
            return _portable(op, args)
    arrays = [arg if _is_number(arg) else _on_host(arg) for arg in args]
    if any(array is None for array in arrays):
        return _portable(op, args)
    return [tf.convert_to_tensor(result) for result in numpy.FRONTEND.apply(op, arrays)]


def _differentiable(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    wrt = tuple(position for position, arg in enumerate(args) if not _is_number(arg) and arg.dtype.is_floating)
    if 0 not in wrt or not op.reals:
        return _values(op, args)

    def activation(*tensors: Any) -> tuple[Sequence[Any], Any]:
        watched = dict(zip(wrt, tensors, strict=True))
        inputs = [watched.get(position, arg) for position, arg in enumerate(args)]

        def gradient(*upstream: Any) -> Sequence[Any]:
            given = tuple(index for index in op.reals if upstream[index] is not None)
            dense = [tf.convert_to_tensor(upstream[index]) for index in given]  # a gather's gradient is sparse
            backward = vjp(op, wrt, given, given if len(given) > 1 else ())  # a result that is not used gets zeros
            return _differentiable(backward, [*inputs, *dense]) if given else [None] * len(wrt)

        return _values(op, inputs), gradient

    return list(tf.custom_gradient(activation)(*(args[position] for position in wrt)))


def _check_loops(op: Op, args: Sequence[Any]) -> None:
    """A size that is unknown has been taken not to be 1, so it must not turn out to need broadcasting."""
    if op.frame is None:
        return
    shapes = TENSORFLOW.piece_sizes(op, args)
    if all(isinstance(size, int) for shape in shapes for size in shape):
        broadcast_shape(op, [*map(shape_of, args)])
        return
    sizes = op.frame.sizes(shapes)
    for name, view, shape in zip(op.names, op.frame.inputs, shapes, strict=True):
        message = f"{op.name}: {name} must have the sizes of the others, since an unknown size is not broadcast"
        if view:
            expected = tf.cast(tf.stack(shape_in(view, sizes)), tf.int64)
            tf.debugging.assert_equal(tf.cast(tf.stack(shape), tf.int64), expected, message)


class TensorFlowFrontend(ImmutableFrontend):
    name = "TensorFlow tensors"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        return tf.convert_to_tensor(as_tensor_data(value, label, self, wide=like.dtype == tf.float64))

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        op, args = led_by_floats(op, [arg if _is_number(arg) else tf.convert_to_tensor(arg) for arg in args])
        result = tensor_type(op, [None if _is_number(arg) else arg.dtype.name for arg in args])
        check_parameters(op, args, result, _on_host)
        _check_loops(op, args)
        return _differentiable(op, args)

    def shape(self, array: Any) -> tuple[int, ...]:
        if array.shape.rank is None:
            raise TypeError("this formula needs the rank of each tensor, got one of unknown rank; see tf.ensure_shape")
        return tuple(array.shape)

    def length(self, array: Any) -> int | None:
        return super().length(array) if array.shape.rank else None

    def before_update(self, array: Any, label: str) -> Any:
        if not (isinstance(array, tf.Variable) and array.dtype.is_floating):
            raise TypeError(f"{label} is updated in place, so it must be a tf.Variable of floats")
        return tf.stop_gradient(array)

    def update(self, array: Any, value: Any) -> None:
        array.assign(value)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        dtype = dtypes.FLOAT64 if x.dtype == tf.float64 else dtypes.FLOAT32
        low, high = (TENSORFLOW.cast(bound, dtype) for bound in (low, high))
        return low + (high - low) * tf.random.uniform(tf.shape(x), dtype=dtype.name)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return tf.reshape(array, shape)

    def unstack(self, array: Any) -> Sequence[Any]:
        return list(tf.unstack(array))

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return tf.stack(entries)

    def along_channels(self, array: Any, x: Any, label: str) -> Any:
        if array.shape.rank is None or (array.shape.rank == 1 and x.shape.rank is None):
            raise ValueError(f"{label} runs along axis 1 if it is 1-D, so its rank and the input's must be known")
        if array.shape.rank == 1 and x.shape.rank > 1 and None in (array.shape[0], x.shape[1]):
            return tf.reshape(array, (-1, *[1] * (x.shape.rank - 2)))
        return super().along_channels(array, x, label)


FRONTEND = TensorFlowFrontend()
