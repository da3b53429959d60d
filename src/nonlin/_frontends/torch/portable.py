"""Run an op with PyTorch's own operations, for the devices and tensor subclasses that have no compiled kernel."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np
import torch

from nonlin._backends.portable import Library, evaluate
from nonlin._backends.portable.library import upper_half_mask
from nonlin._frontends.torch import devices, private, shapes
from nonlin._frontends.torch.context import PLAIN_TYPES, is_distributed
from nonlin._frontends.torch.library import DTYPES, TORCH_DTYPES, device_of, operand_of, shape_of
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import model_for
from nonlin._kernels.op import Op

Tensor = torch.Tensor


class TorchLibrary(Library):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch)
        self._device = device

    def dtype_of(self, array: Any) -> DType:
        return DTYPES[array.dtype]

    def cast(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, Tensor):
            return value if value.dtype is TORCH_DTYPES[dtype] else value.to(TORCH_DTYPES[dtype])
        if dtype is dtypes.FLOAT32:  # torch.full refuses a number that rounds to inf, and some devices lack float64
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        return torch.full((), value, dtype=TORCH_DTYPES[dtype], device=self._device)

    def truncate(self, array: Any) -> Any:
        words = array.view(torch.int32 if array.itemsize == 4 else torch.int64)
        return (words & upper_half_mask(array.itemsize)).view(array.dtype)

    def function(self, name: str) -> Any:
        return getattr(torch, name)

    def broadcast_shape(self, op: Op, args: Sequence[Any]) -> Any:
        return shapes.broadcast_shape(op, args)

    def halves(self, array: Any, axis: int) -> Sequence[Any]:
        half = array.shape[axis] // 2
        return array.narrow(axis, 0, half), array.narrow(axis, half, half)

    def join(self, pieces: Sequence[Any], axis: int) -> Any:
        return torch.cat(list(pieces), axis)

    def broadcast(self, array: Any, shape: tuple[Any, ...]) -> Any:
        return array if shapes.same(shape_of(array), shape) else array.expand(shape)

    def sum_like(self, array: Any, model: Any) -> Any:
        return array if shapes.same(shape_of(array), shape_of(model)) else array.sum_to_size(shape_of(model))

    def size_as(self, size: Any, dtype: DType) -> Any:
        return torch.scalar_tensor(size, dtype=TORCH_DTYPES[dtype], device=self._device)

    def permute(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(axes)

    def total(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.sum(axes, keepdim=True)

    def peak(self, array: Any, axes: tuple[int, ...]) -> Any:
        if any(shapes.surely(shape_of(array)[axis] == 0) for axis in axes):
            return self.total(array, axes) - inf
        return array.amax(axes, keepdim=True)

    def kept(self, statistic: Any) -> Any:
        try:
            return super().kept(statistic)
        except (TypeError, RuntimeError):  # as MPS and some of Intel's GPUs refuse float64
            return statistic

    def indices(self, count: int) -> Any:
        return torch.arange(count, device=self._device)


CPU_LIBRARY = TorchLibrary(torch.device("cpu"))


def serves(args: Sequence[Any]) -> bool:
    """Whether no kernel will get these."""
    others = [arg for arg in args if isinstance(arg, Tensor) and type(arg) not in PLAIN_TYPES]
    is_opaque = not all(private.is_symbolic(each) or is_distributed(each) for each in others)
    return is_opaque or devices.serving(args[0]) is None


def with_boolean_masks(op: Op, args: Sequence[Any]) -> list[Any]:
    """The arguments, with a kernel's mask of bits as booleans of the broadcast shape."""

    def unpacked(bits: Tensor) -> Tensor:
        shape = shapes.broadcast_shape(op, args)
        order = shapes.axis_order(operand_of(op, 0, args[0]), len(shape))
        flat = (bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).view(-1)[: prod(shape)]
        return flat.bool().view([shape[axis] for axis in order]).permute([*map(order.index, range(len(shape)))])

    pairs = zip(op.inputs, args, strict=True)
    return [unpacked(arg) if each.is_condition and arg.dtype is torch.uint8 else arg for each, arg in pairs]


def _packed(mask: Tensor, order: list[int]) -> Tensor:
    flat = mask.permute(order).reshape(-1).to(torch.uint8)
    octets = torch.nn.functional.pad(flat, (0, -flat.shape[0] % 8)).view(-1, 8)
    return (octets << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(1, dtype=torch.uint8)


def run(op: Op, args: Sequence[Any]) -> list[Tensor]:
    """The results are laid out as a kernel's are, and share no memory with the arguments or with each other."""
    operands = [operand_of(op, position, arg) for position, arg in enumerate(args)]
    values, results = evaluate(op, with_boolean_masks(op, args), TorchLibrary(device_of(args))), []
    for index, (value, output) in enumerate(zip(values, op.outputs, strict=True)):
        order = shapes.axis_order(model_for(op, index, operands), value.ndim)
        if output.is_condition:
            results.append(_packed(value, order))
        else:
            # The last copy makes it a tensor of its own: autograd does not let a Function's view be changed in place.
            dense = value.permute(order).contiguous().permute([*map(order.index, range(value.ndim))])
            results.append(dense.clone())
    return results
