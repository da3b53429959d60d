"""PyTorch's dtypes and operations, as the backends name them."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._backends.portable.library import Library, upper_half_mask
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import NUMBER, Operand
from nonlin._kernels.op import Op

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
TORCH_DTYPES[dtypes.MASK] = torch.uint8


def element_type(op: Op, position: int, dtype: torch.dtype) -> DType:
    """Positions past the op's inputs are outs. Integer tensors are refused unless the op keeps them integer."""
    if position < len(op.inputs) and op.inputs[position].is_condition:
        return dtypes.MASK
    found = DTYPES.get(dtype)
    if found is not None and (found.kind == "float" or (op.integers and found in dtypes.INTEGERS)):
        return found
    name = op.names[position] if position < len(op.inputs) else "out"
    accepted = f"{dtypes.ACCEPTED}, or an integer one" if op.integers else dtypes.ACCEPTED
    raise TypeError(f"{op.name}: {name} must have dtype {accepted}, got {dtype}")


def operand_of(op: Op, position: int, value: Any) -> Operand:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, Operand) else NUMBER
    dtype = element_type(op, position, value.dtype)
    return Operand(dtype, tuple(value.shape), tuple(stride * dtype.size for stride in value.stride()))


class TorchLibrary(Library):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch)
        self._device = device

    def dtype_of(self, array: Any) -> DType:
        return DTYPES[array.dtype]

    def cast(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(TORCH_DTYPES[dtype])
        return torch.full((), value, dtype=torch.float64, device=self._device).to(TORCH_DTYPES[dtype])

    def truncate(self, array: Any) -> Any:
        words = array.view(torch.int32 if array.itemsize == 4 else torch.int64)
        return (words & upper_half_mask(array.itemsize)).view(array.dtype)

    def function(self, name: str) -> Any:
        return getattr(torch, name)

    def halves(self, array: Any, axis: int) -> Sequence[Any]:
        half = array.shape[axis] // 2
        return array.narrow(axis, 0, half), array.narrow(axis, half, half)


CPU_LIBRARY = TorchLibrary(torch.device("cpu"))
