"""pandas objects: arguments align by label, a Series with a DataFrame's columns, and missing values stay missing."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from nonlin._frontends import numpy
from nonlin._frontends.immutable import ImmutableFrontend, as_numpy
from nonlin._frontends.labels import Axis, Named, Owners, half_shape, order_of
from nonlin._frontends.numpy_library import element_type
from nonlin._frontends.numpy_subclasses import is_masked
from nonlin._kernels.frames import Frame
from nonlin._kernels.layout import broadcast_shape
from nonlin._kernels.op import Op

_NULLABLE = (pd.arrays.FloatingArray, pd.arrays.IntegerArray, pd.arrays.BooleanArray)


def _is_labelled(value: Any) -> bool:
    return isinstance(value, pd.Series | pd.DataFrame)


def _is_mixed(value: Any) -> bool:
    return isinstance(value, pd.DataFrame) and len(set(value.dtypes)) > 1


def _reordered(value: Any, axes: Sequence[Any], label: str) -> Any:
    """`value` with its labels in the order of the last of `axes`."""
    for axis, (own, wanted) in enumerate(zip(value.axes, axes[-value.ndim :], strict=True)):
        order = order_of(own, wanted, label, "the columns" if len(axes) - value.ndim + axis else "the index")
        value = value if order is None else value.take(order, axis)
    return value


def _array(value: Any, label: str) -> Any:
    """The values, without a copy where pandas allows. Those of a nullable dtype are a masked array."""
    kinds = set(value.dtypes) if value.ndim == 2 else {value.dtype}
    for kind in kinds:
        if not isinstance(kind, np.dtype) and kind.construct_array_type() not in _NULLABLE:
            raise TypeError(f"{label} must have a numeric NumPy dtype, or a nullable one such as Float32, got {kind}")
    stored = [getattr(kind, "numpy_dtype", kind) for kind in kinds] or [np.dtype(float)]
    for kind in stored:
        element_type(kind, label)
    dtype = reduce(np.promote_types, stored)
    if all(isinstance(kind, np.dtype) for kind in kinds):
        return value.to_numpy(dtype)
    return np.ma.MaskedArray(value.to_numpy(dtype, na_value=dtype.type(0)), value.isna().to_numpy())


def _column(values: Any) -> Any:
    if not is_masked(values):
        return values
    data = values.data.astype(np.float32) if values.itemsize == 2 and values.dtype.kind == "f" else values.data
    return _NULLABLE[{"f": 0, "b": 2}.get(data.dtype.kind, 1)](data, np.ma.getmaskarray(values))


def _from_columns(columns: Sequence[Any], index: Any, labels: Any) -> Any:
    frame = pd.DataFrame(dict(enumerate(map(_column, columns))), index=index, copy=False)
    frame.columns = labels
    return frame


def _labelled(values: Any, model: Any) -> Any:
    if model.ndim == 1:
        return pd.Series(_column(values), index=model.index, name=model.name, copy=False)
    if isinstance(values, list) or is_masked(values):
        return _from_columns(values if isinstance(values, list) else [*values.T], model.index, model.columns)
    return pd.DataFrame(values, index=model.index, columns=model.columns, copy=False)


def _arrays(op: Op, args: Sequence[Any]) -> list[Any]:
    pairs = zip(op.names, args, strict=True)
    return [_array(arg, f"{op.name}: {name}") if _is_labelled(arg) else arg for name, arg in pairs]


def _by_column(op: Op, args: Sequence[Any], shape: tuple[int, ...]) -> list[Sequence[Any]]:
    """The results for each column, computed in that column's own dtype."""

    def column(arg: Any, k: int) -> Any:
        if isinstance(arg, pd.DataFrame):
            return arg.iloc[:, k]
        if isinstance(arg, pd.Series):
            return arg.iloc[k : k + 1]
        return np.broadcast_to(arg, shape)[:, k] if isinstance(arg, np.ndarray) else arg

    return [numpy.FRONTEND.apply(op, _arrays(op, [column(arg, k) for arg in args])) for k in range(shape[1])]


def _in_frame(op: Op, frame: Frame, args: Sequence[Any]) -> list[Any]:
    """Axes meet by position, and their labels then have to agree. Columns of several dtypes are promoted to one."""
    labelled = [position for position, arg in enumerate(args) if _is_labelled(arg)]
    owners, aligned = Owners(frame, labelled), list(args)

    def labels(axis: Axis, size: int) -> Any:
        """The first half of a packed axis lends its own."""
        return args[axis.position].axes[axis.number][:size]

    for k in labelled:
        for number, loops in enumerate(frame.inputs[k] if op.axes[k] is None else ()):
            own, label = args[k].axes[number], f"{op.name}: {op.names[k]}"
            order = order_of(own, labels(owners[loops], len(own)), label, f"axis {owners[loops].number}")
            aligned[k] = aligned[k] if order is None else aligned[k].take(order, number)
    results = []
    for index, values in enumerate(numpy.FRONTEND.apply(op, _arrays(op, aligned))):
        like, axes = op.like[index], [*zip(owners.of_result(op, index), values.shape, strict=True)]
        if like in labelled:
            result = _labelled(values, aligned[like])
            results.append(result if op.axes[like] is not None else _reordered(result, args[like].axes, op.name))
        elif like is not None or not values.ndim:
            results.append(values[()])
        elif values.ndim > 2:
            raise ValueError(f"{op.name}: a pandas object has at most two axes, got a result of shape {values.shape}")
        else:
            found = [labels(axis, size) if axis else pd.RangeIndex(size) for axis, size in axes]
            name = args[labelled[0]].name if args[labelled[0]].ndim == 1 else None
            model = pd.DataFrame(False, *found) if found[1:] else pd.Series(False, *found, name=name)
            results.append(_labelled(values, model))
        if _is_labelled(results[-1]):
            results[-1].attrs = args[labelled[0] if like is None else like].attrs
    return results


class PandasFrontend(ImmutableFrontend):
    name = "pandas objects"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        return as_numpy(value, label, self)

    def compute(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.frame is not None:
            return _in_frame(op, op.frame, args)
        packed = op.axes[0] is not None and _is_labelled(args[0])
        pieces = [args[0].iloc[tuple(map(slice, half_shape(op, args[0].shape)))] if packed else args[0], *args[1:]]
        lead = max(filter(_is_labelled, pieces), key=np.ndim)
        aligned = [
            _reordered(arg, lead.axes, f"{op.name}: {name}") if _is_labelled(arg) and axis is None else arg
            for name, arg, axis in zip(op.names, args, op.axes, strict=True)
        ]
        shape = broadcast_shape(op, [*map(np.shape, aligned)])
        if shape != lead.shape:
            raise ValueError(
                f"{op.name}: an array without labels must fit shape {lead.shape}, got one that makes {shape}"
            )

        # The object whose labels each result takes.
        unlike = [args[0] if output.op == "join" else lead for output in op.outputs]
        models = [own if like is None else aligned[like] for own, like in zip(unlike, op.like, strict=True)]
        columnar = [op.axes[0] is None and _is_mixed(args[0]) and isinstance(each, pd.DataFrame) for each in models]
        columns = _by_column(op, aligned, shape) if any(columnar) else []
        whole = [] if all(columnar) else numpy.FRONTEND.apply(op, _arrays(op, aligned))
        results = []
        for index, (model, like) in enumerate(zip(models, op.like, strict=True)):
            result = [each[index] for each in columns] if columnar[index] else whole[index]
            if _is_labelled(model):
                result = _labelled(result, model)
                result.attrs = model.attrs
                result = result if like is None else _reordered(result, args[like].axes, op.name)
            results.append(result)
        return results

    def shape(self, array: Any) -> tuple[int, ...]:
        return tuple(map(Named, array.shape) if _is_labelled(array) else array.shape)

    def is_one(self, size: Any) -> bool:
        return size == 1 and not isinstance(size, Named)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        draws = numpy.FRONTEND.uniform(op, x, 0.0, 1.0)
        return low + (high - low) * (_labelled(draws, x) if _is_labelled(x) else draws)

    def unstack(self, array: Any) -> Sequence[Any]:
        """The rows of a DataFrame keep its columns' labels."""
        if array.ndim == 1:
            return super().unstack(_array(array, "a coefficient vector"))
        return [array.iloc[index] for index in range(len(array))]

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return _labelled(np.stack(entries), model) if _is_labelled(model) else np.stack(entries)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array if _is_labelled(array) else array.reshape(shape)

    def along_channels(self, array: Any, x: Any, label: str) -> Any:
        return array if _is_labelled(array) else super().along_channels(array, x, label)


FRONTEND = PandasFrontend()
