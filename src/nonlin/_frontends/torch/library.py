"""PyTorch's dtypes and layouts, as the backends name them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.framing import SEED
from nonlin._kernels.layout import NUMBER, Operand, check_boolean, result_type
from nonlin._kernels.op import Op

Tensor = torch.Tensor
TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
TORCH_DTYPES[dtypes.MASK] = torch.uint8


def element_type(op: Op, position: int, dtype: torch.dtype) -> DType:
    """Positions past the op's inputs are outs. Integer tensors are refused unless the op keeps them integer."""
    if position < len(op.inputs) and op.inputs[position].is_condition:
        if dtype not in (torch.uint8, torch.bool):
            raise TypeError(f"{op.name}: a saved mask must come back from a hook as torch.uint8, got {dtype}")
        return dtypes.MASK
    found = DTYPES.get(dtype)
    is_boolean = found is dtypes.BOOL and (position > 0 or (not op.reals and 0 in op.booleans))
    is_seed = dtype is torch.int64 and position < len(op.inputs) and op.inputs[position] is SEED
    if found is not None and (
        found.kind == "float" or is_boolean or is_seed or (op.integers and found in dtypes.INTEGERS)
    ):
        check_boolean(op, position, found)
        return found
    name = op.names[position] if position < len(op.inputs) else "out"
    accepted = f"{dtypes.ACCEPTED}, or an integer one" if op.integers else dtypes.ACCEPTED
    raise TypeError(f"{op.name}: {name} must have dtype {accepted}, got {dtype}")


def operand_of(op: Op, position: int, value: Any) -> Operand:
    if not isinstance(value, Tensor):
        return value if isinstance(value, Operand) else NUMBER
    dtype = element_type(op, position, value.dtype)
    return Operand(dtype, tuple(value.shape), tuple([stride * dtype.size for stride in value.stride()]))


class _TracedShape(tuple[int, ...]):
    """It is no key, since a trace has to serve other sizes than a call that was prepared for these."""

    __hash__ = None  # type: ignore[assignment]


def shape_of(value: Any) -> tuple[Any, ...]:
    """Under torch.jit.trace each size would be a traced tensor, which warns when it is compared."""
    shape = tuple(getattr(value, "shape", ()))
    return _TracedShape(map(operator.index, shape)) if shape and isinstance(shape[0], Tensor) else shape


def device_of(args: Sequence[Any]) -> torch.device:
    """A 0-d CPU tensor may stand beside the tensors of any device."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device


def number_as_tensor(op: Op, args: Sequence[Any], position: int) -> Tensor:
    """A Python number in the type in which it is used, which is also that of its gradient."""
    compute = dtypes.compute_type(result_type(op, operand_of(op, 0, args[0]).dtype), op.precision)
    return torch.tensor(args[position], dtype=TORCH_DTYPES[compute], device=device_of(args))
