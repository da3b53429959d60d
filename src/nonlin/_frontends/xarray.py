"""xarray objects: arguments align by dimension name and by label, and the data goes to its own front end."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._frontends.immutable import as_numpy
from nonlin._frontends.labels import Named, Owners, half_shape, order_of
from nonlin._kernels.frames import Frame
from nonlin._kernels.op import Op


def _is_labelled(value: Any) -> bool:
    return isinstance(value, xr.DataArray | xr.Variable)


def _reordered(array: Any, indexes: Any, label: str) -> Any:
    """`array` with its labels in the order of `indexes`."""
    own = getattr(array, "indexes", {})
    shared = [dim for dim in array.dims if dim in own and dim in indexes]
    orders = {dim: order_of(own[dim], indexes[dim], label, repr(dim)) for dim in shared}
    moved = {dim: order for dim, order in orders.items() if order is not None}
    return array.isel(moved) if moved else array


class _Frame:
    """The dimensions and labels over which an op runs. A packed input gives those of its first half."""

    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.sizes: dict[Hashable, int] = {}
        self.indexes: dict[Hashable, Any] = {}
        self.members: list[Any] = []
        for name, arg, axis in zip(op.names, args, op.axes, strict=True):
            if _is_labelled(arg):
                label = f"{op.name}: {name}"
                self._include(_reordered(arg if axis is None else _first_half(op, arg), self.indexes, label), label)
        self.lead = self.members[0]
        # The kernel gets other dimensions ahead of the input's, so that a packed axis and a plain array line up.
        self.dims = (*(dim for dim in self.sizes if dim not in self.lead.dims), *self.lead.dims)

    def _include(self, array: Any, label: str) -> None:
        for dim, size in array.sizes.items():
            if self.sizes.setdefault(dim, size) != size:
                raise ValueError(f"{label} must have size {self.sizes[dim]} along {dim!r}, got {size}")
        self.indexes = dict(getattr(array, "indexes", {})) | self.indexes
        self.members.append(array)

    def data(self, array: Any, label: str) -> Any:
        """The data of an argument, with an axis for each of the frame's dimensions from its first one on."""
        ordered = _reordered(array, self.indexes, label).transpose(*self.own(array))
        dims = self.spanned(array)
        return ordered.data if len(dims) == array.ndim else ordered.data[self._at(array, None)]

    def own(self, array: Any) -> list[Hashable]:
        return [dim for dim in self.dims if dim in array.dims]

    def spanned(self, array: Any) -> tuple[Hashable, ...]:
        return self.dims[min(map(self.dims.index, array.dims), default=len(self.dims)) :]

    def _at(self, array: Any, missing: int | None) -> tuple[Any, ...]:
        return tuple(slice(None) if dim in array.dims else missing for dim in self.spanned(array))

    def gradient(self, data: Any, model: Any, label: str, *, packed: bool) -> Any:
        """The inverse of `data`."""
        aligned = (model if packed else _reordered(model, self.indexes, label)).transpose(*self.own(model))
        result = _with_data(aligned, data if data.ndim == model.ndim else data[self._at(model, 0)])
        return _reordered(result, getattr(model, "indexes", {}), label).transpose(*model.dims)

    def result(self, data: Any, packed: Any, label: str) -> Any:
        """An array over the whole frame, or with the labels of the `packed` input in place of its half's."""
        members = self.members if packed is None else [packed, *self.members[1:]]
        sizes = self.sizes | dict(members[0].sizes)
        if tuple(data.shape) != tuple(sizes[dim] for dim in self.dims) and not np.isnan(data.shape).any():
            raise ValueError(f"{label} must fit the dimensions {sizes}, got one that broadcasts to shape {data.shape}")
        variable = xr.Variable(self.dims, data, dict(self.lead.attrs)).transpose(*self.sizes)
        return _with_coords(variable, members, lambda coord: all(sizes[dim] == coord.sizes[dim] for dim in coord.dims))


def _with_coords(variable: Any, members: Sequence[Any], fits: Callable[[Any], bool]) -> Any:
    """With the first name among the members, and the coordinates that fit."""
    arrays = [each for each in members if isinstance(each, xr.DataArray)]
    if not arrays:
        return variable
    result = xr.DataArray(variable, name=arrays[0].name)
    for each in arrays:
        unwanted = [name for name, coord in each.coords.items() if name in result.coords or not fits(coord)]
        result = result.assign_coords(each.drop_vars(unwanted).coords)
    return result


def _first_half(op: Op, packed: Any) -> Any:
    return packed[tuple(map(slice, half_shape(op, packed.shape)))]


def _with_data(model: Any, data: Any) -> Any:
    """Without the encoding, whose scale and offset were chosen to store other values."""
    return model.copy(deep=False, data=data).drop_encoding()


class _Positions:
    """For an op with a frame, whose axes meet by position. Their names and labels then have to agree."""

    def __init__(self, op: Op, frame: Frame, args: Sequence[Any]) -> None:
        labelled = [position for position, arg in enumerate(args) if _is_labelled(arg)]
        self.op, self.args, self.owners = op, args, Owners(frame, labelled)
        self.names = {loops: args[position].dims[number] for loops, (position, number) in self.owners.items()}
        self.pieces = [_first_half(op, arg) if k == 0 and k in labelled else arg for k, arg in enumerate(args)]
        self.indexes: dict[Hashable, Any] = {}
        for k in labelled:
            wanted = tuple(self.names[loops] for loops in frame.inputs[k])
            if args[k].dims != wanted or len({*self.names.values()}) < len(self.names):
                raise ValueError(
                    f"{op.name}: axes meet by position in a formula with reductions or dropout, so their names must "
                    f"too, got {' and '.join(f'{op.names[j]} with {args[j].dims}' for j in labelled)}"
                )
            self.indexes = dict(getattr(self.pieces[k], "indexes", {})) | self.indexes
        self.members = [self.aligned(self.pieces[k], op.names[k]) for k in labelled]

    def aligned(self, array: Any, name: str) -> Any:
        return _reordered(array, self.indexes, f"{self.op.name}: {name}")

    def data(self, position: int) -> Any:
        arg, is_packed = self.args[position], self.op.axes[position] is not None
        return (arg if is_packed else self.aligned(arg, self.op.names[position])).data if _is_labelled(arg) else arg

    def result(self, index: int, data: Any) -> Any:
        """A reduced axis that stays has its name and no labels."""
        op, lead, view = self.op, self.members[0], self.owners.frame.outputs[index]
        if (like := op.like[index]) is not None:
            if not _is_labelled(model := self.args[like]):
                return data if data.ndim else xr.DataArray(data)
            result = _with_data(model if op.axes[like] is not None else self.aligned(model, op.names[like]), data)
            return _reordered(result, getattr(model, "indexes", {}), op.name)
        dims = [self.names.get(loops) for loops in view]
        if len(view) == lead.ndim:
            dims = [dim if loops else own for dim, own, loops in zip(dims, lead.dims, view, strict=True)]
        if None in dims or len({*dims}) < len(dims):
            raise ValueError(f"{op.name}: an axis of a result of shape {data.shape} has no name; pass the arrays' data")
        variable, labelled = xr.Variable(dims, data, dict(lead.attrs)), {self.names.get(loops) for loops in view}
        return _with_coords(variable, self.members, lambda coord: labelled.issuperset(coord.dims))


class XarrayFrontend(Frontend):
    name = "xarray objects"
    has_frames = True

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        if isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ())):
            return value
        return as_numpy(value, label, self)

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        if any(isinstance(arg, xr.Dataset) for arg in args):
            return self._each_variable(op, args, out)
        if op.frame is not None:
            return self._by_position(op, _Positions(op, op.frame, args), out)
        frame, labels = _Frame(op, args), [f"{op.name}: {name}" for name in op.names]
        data = [
            arg if not _is_labelled(arg) else frame.data(arg, label) if axis is None else arg.data
            for arg, label, axis in zip(args, labels, op.axes, strict=True)
        ]
        frontend, data = registry.resolve(op, data)
        values = frontend.apply(op, data, [self._target(op, frame, index, each) for index, each in enumerate(out)])
        if out:
            return out
        results = []
        for value, output, like in zip(values, op.outputs, op.like, strict=True):
            if like is None:
                packed = args[0] if output.op == "join" else None
                results.append(frame.result(value, packed, f"{op.name}: an array without labels"))
            elif _is_labelled(args[like]):
                results.append(frame.gradient(value, args[like], labels[like], packed=output.op == "join"))
            else:
                results.append(value if value.ndim else xr.DataArray(value))
        return results

    def _by_position(self, op: Op, positions: _Positions, out: Sequence[Any]) -> Sequence[Any]:
        frontend, data = registry.resolve(op, [*map(positions.data, range(len(op.inputs)))])
        if not out:
            return [positions.result(*each) for each in enumerate(frontend.apply(op, data))]
        for target, view in zip(out, positions.owners.frame.outputs, strict=False):
            if _is_labelled(target):
                named = all(
                    positions.names.get(loops, dim) == dim for loops, dim in zip(view, target.dims, strict=False)
                )
                if not named or positions.aligned(target, "out") is not target:
                    raise ValueError(f"{op.name}: out must have the result's dimensions and labels in the same order")
                target.data = target.data  # as in `_target`
        frontend.apply(op, data, [each.data if _is_labelled(each) else each for each in out])
        return out

    def _target(self, op: Op, frame: _Frame, index: int, out: Any) -> Any:
        if not _is_labelled(out):
            return out
        if not set(out.dims) <= set(frame.dims):
            raise ValueError(f"{op.name}: out must have dimensions among {frame.dims}, got {out.dims}")
        out.data = out.data  # what was opened lazily from a file has to be loaded, or a copy would be written to
        if op.output_axis(index) is not None:
            return out.transpose(*frame.own(out)).data
        if _reordered(out, frame.indexes, f"{op.name}: out") is not out:
            raise ValueError(f"{op.name}: out must have the input's labels in the same order, got another order")
        return frame.data(out, f"{op.name}: out")

    def _each_variable(self, op: Op, args: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        datasets = [each for each in (*args, *out) if isinstance(each, xr.Dataset)]
        names = list(datasets[0].data_vars)
        for each in datasets:
            if set(each.data_vars) != set(names):
                raise ValueError(f"{op.name}: every Dataset must have the variables {names}, got {[*each.data_vars]}")
        if not all(isinstance(each, xr.Dataset) for each in out):
            raise TypeError(f"{op.name}: out must be a Dataset, as an argument is, got {type(out[0]).__name__}")
        for name in names[1:] if out else ():  # a bad call writes nothing, so later variables are tried on copies first
            _check_writable(op, _picked(out, name))
            self.apply(op, _picked(args, name), [each.copy() for each in _picked(out, name)])
        found = {name: self.apply(op, _picked(args, name), _picked(out, name)) for name in names}
        if out:
            return out
        results = []
        for index, like in enumerate(op.like):
            variables = {name: each[index] for name, each in found.items()}
            if like is not None and not isinstance(args[like], xr.Dataset):  # one parameter has served them all
                results.append(sum(variables.values()))
            else:
                result, coords = xr.Dataset(variables, attrs=dict(datasets[0].attrs)), datasets[0].coords
                results.append(result.assign_coords({k: v for k, v in coords.items() if k not in result.coords}))
        return results

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        if isinstance(x, xr.Dataset):
            return xr.Dataset({k: self.uniform(op, *_picked((x, low, high), k)) for k in x.data_vars})
        data = x.data if _is_labelled(x) else x
        draws = registry.frontend_of(data, f"{op.name}: {op.names[0]}").uniform(op, data, 0.0, 1.0)
        return low + (high - low) * (_with_data(x, draws) if _is_labelled(x) else draws)

    def shape(self, array: Any) -> tuple[Any, ...]:
        if isinstance(array, xr.Dataset):
            raise TypeError(
                "a formula with reductions or dropout numbers its axes, and a Dataset has none; use its map"
            )
        sizes = [None if math.isnan(size) else size for size in array.shape]
        return tuple(Named(1) if size == 1 and _is_labelled(array) else size for size in sizes)

    def is_one(self, size: Any) -> bool:
        return size == 1 and not isinstance(size, Named)

    def length(self, array: Any) -> int | None:
        return None if isinstance(array, xr.Dataset) else super().length(array)

    def unstack(self, array: Any) -> Sequence[Any]:
        first = array.dims[0]
        along = [name for name, each in getattr(array, "coords", {}).items() if first in each.dims]
        return [*(array.drop_vars(along) if along else array)]

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        data = [each.data if _is_labelled(each) else each for each in entries]
        stacked = registry.frontend_of(data[0], "a gradient").stack(data, model)
        return _with_data(model, stacked) if _is_labelled(model) else stacked

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array if isinstance(array, xr.DataArray | xr.Variable | xr.Dataset) else array.reshape(shape)

    def along_channels(self, array: Any, x: Any, label: str) -> Any:
        if isinstance(array, xr.DataArray | xr.Variable | xr.Dataset) or array.ndim != 1:
            return array
        if isinstance(x, xr.Dataset):
            raise TypeError(f"{label} must be a DataArray beside a Dataset, which has no axis 1, got a 1-D array")
        return super().along_channels(array, x, label)


def _check_writable(op: Op, out: Sequence[Any]) -> None:
    if any(isinstance(each.data, np.ndarray) and not each.data.flags.writeable for each in out):
        raise ValueError(f"{op.name}: out must be writable, got a read-only array")


def _picked(values: Sequence[Any], name: Hashable) -> list[Any]:
    return [each[name] if isinstance(each, xr.Dataset) else each for each in values]


FRONTEND = XarrayFrontend()
