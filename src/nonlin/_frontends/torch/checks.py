"""What makes a call on tensors a bad one. All of it is found before anything is written."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends import requirements
from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import are_plain
from nonlin._frontends.torch.library import device_of, element_type
from nonlin._frontends.torch.portable import CPU_LIBRARY
from nonlin._kernels import dtypes
from nonlin._kernels.op import Op

Tensor = torch.Tensor


def can_read(op: Op, args: Sequence[Any]) -> bool:
    """Whether the values that the op's requirements are about are at hand. A device's would have to be waited for."""
    tensors = [args[k] for k in requirements.subjects(op) if isinstance(args[k], Tensor)]
    return not tensors or (all(each.is_cpu for each in tensors) and are_plain(tensors) and not private.is_intercepted())


def memory(op: Op, *tensors: Tensor) -> None:
    """For plain tensors. PyTorch's own operations crash on a view whose storage has been freed."""
    if any(each.numel() and not each.untyped_storage().nbytes() for each in tensors):
        raise ValueError(f"{op.name}: a tensor must have memory for its elements, got one whose storage is empty")


def violation(op: Op, args: Sequence[Any]) -> str | None:
    """The requirement that the parameters break, as far as they can be read."""
    if not op.requirements:
        return None
    args, is_readable = list(args), can_read(op, args)
    for position in requirements.subjects(op):
        if isinstance(args[position], Tensor):
            element_type(op, position, args[position].dtype)
            args[position] = args[position].detach()
            if is_readable:
                memory(op, args[position])
    wide = args[0].dtype in (torch.float64, dtypes.FLOAT64)
    return requirements.violation(op, args, wide, CPU_LIBRARY if is_readable else None)


def parameters(op: Op, args: Sequence[Any]) -> None:
    if message := violation(op, args):
        raise ValueError(message)


def tensors(op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> None:
    for tensor in out:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op.name}: out must be a tensor, as the input is, got {type(tensor).__name__}")
    elsewhere = False
    for position, value in enumerate((*args, *out)):
        if isinstance(value, Tensor):
            if value.layout is not torch.strided and not value.is_nested:
                raise TypeError(f"{op.name}: {_name(op, position)} must be a dense tensor, got {value.layout}")
            elsewhere = elsewhere or not value.is_cpu
    if elsewhere and len(args) + len(out) > 1:
        device = device_of((*args, *out))
        for position, value in enumerate((*args, *out)):
            if isinstance(value, Tensor) and value.device != device:
                is_scalar = position < len(args) and value.is_cpu and not value.ndim
                if not is_scalar or position == 0:
                    raise ValueError(
                        f"{op.name}: {_name(op, position)} must be on the device of the others, {device}, "
                        f"got {value.device}"
                    )


def _name(op: Op, position: int) -> str:
    return op.names[position] if position < len(op.names) else "out"


def writable(op: Op, out: Sequence[Tensor]) -> None:
    if any(tensor.is_inference() for tensor in out) and not torch.is_inference_mode_enabled():
        raise ValueError(f"{op.name}: out must be a normal tensor outside inference_mode, got an inference tensor")


def updatable(tensor: Tensor, label: str) -> None:
    """PyTorch would refuse these too, but by then it has written this tensor or another."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{label} is updated in place, so outside inference_mode it cannot be an inference tensor")
    if not tensor.is_contiguous() and 0 in tensor.stride():
        raise ValueError(f"{label} is updated in place, so it must not overlap itself, got strides {tensor.stride()}")


def unrecorded(op: Op, out: Sequence[Tensor]) -> None:
    """For a call that autograd would record."""
    if out:
        raise ValueError(
            f"{op.name}: out cannot be used while autograd records, got a tensor that requires grad; "
            "call it under torch.no_grad(), or without out"
        )


def is_rebasable_view(op: Op, x: Tensor) -> bool:
    """Whether x is a view, if autograd lets it be changed in place. Its own checks come after the write."""
    if (is_view := private.is_writable_view(x)) is None:
        raise ValueError(
            f"{op.name}: inplace=True needs a tensor that may be changed, got a leaf that requires grad, a view of "
            "one, or a view that autograd cannot rebase, such as one from chunk or unbind"
        )
    return is_view
