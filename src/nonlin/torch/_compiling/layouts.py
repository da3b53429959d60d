"""The memory order that PyTorch gives a stretch's results, and the one in which its kernel walks.

The former differs by operation, device and version, and fake tensors do not always have it. So the original calls are
run once for each kind of layout among the inputs, and looked at.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nonlin._frontends.torch.library import TORCH_DTYPES, shape_of
from nonlin._kernels import dtypes
from nonlin._kernels.frames import shape_in
from nonlin._kernels.layout import Shape, broadcast_shape, dense
from nonlin._kernels.op import Op
from nonlin.torch._compiling.stretches import Stretch

Order = tuple[int, ...]  # axes, from the slowest in memory to the fastest

_known: WeakKeyDictionary[Stretch, dict[Any, list[Order] | None]] = WeakKeyDictionary()


def order_of(x: Tensor) -> Order:
    """An axis of size 1 has the stride of the one before it, or may have."""
    shape, strides = x.shape, x.stride()
    return tuple(sorted(range(x.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def is_dense(x: Tensor) -> bool:
    expected = dense(dtypes.BOOL, tuple(x.shape), order_of(x)).strides
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), expected, strict=True))


def lead_shape(op: Op, values: Sequence[Any]) -> Shape:
    """That of all the elements, for a stretch's op and its inputs."""
    shapes = [(), *map(shape_of, values)]
    if (frame := op.frame) is None:
        return broadcast_shape(op, shapes)
    others = frame._replace(inputs=((), *frame.inputs[1 : len(shapes)]))
    return shape_in(frame.inputs[0], others.sizes(shapes))


def lead_order(op: Op, whole: Shape, results: Sequence[Order], values: Sequence[Any]) -> Order:
    """The one that most of the large tensors have."""
    large = [order for k, order in enumerate(results) if op.frame is None or op.frame.outputs[k] == op.frame.inputs[0]]
    large += [order_of(x) for x in values if shape_of(x) == whole and 0 not in x.stride()]
    return max(large, key=large.count, default=tuple(range(len(whole))))


def _kind(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return type(x)
    trivial = tuple((size == 1, stride == 0) for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.device, order_of(x), trivial, is_dense(x)


def result_orders(stretch: Stretch, values: Sequence[Any], device: torch.device) -> list[Order] | None:
    """None unless the results are new and dense tensors of the dtypes that were expected."""
    known, key = _known.setdefault(stretch, {}), (*map(_kind, values), torch.is_autocast_enabled(device.type))
    if key not in known:
        known[key] = _observed(stretch, values, device)
    return known[key]


def _observed(stretch: Stretch, values: Sequence[Any], device: torch.device) -> list[Order] | None:
    others = [device] if device.type != "cpu" else []
    with torch.no_grad(), torch.random.fork_rng(others) if stretch.variant.draws else nullcontext():
        given = [_copy(x) if k in stretch.overwritten else x for k, x in enumerate(values)]
        results = stretch.original(*given)
    spared = [x for k, x in enumerate(given) if isinstance(x, Tensor) and k not in stretch.overwritten]
    places = [y.untyped_storage().data_ptr() for y in results]
    are_new = len({*places} - {x.untyped_storage().data_ptr() for x in spared}) == len(results)
    are_expected = [y.dtype for y in results] == [TORCH_DTYPES[each] for each in stretch.dtypes]
    return [*map(order_of, results)] if are_new and are_expected and all(map(is_dense, results)) else None


def _copy(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)
