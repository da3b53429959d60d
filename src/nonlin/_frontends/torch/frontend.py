"""Check a call on tensors, and decide what autograd keeps of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nonlin._frontends import requirements
from nonlin._frontends.base import Frontend
from nonlin._frontends.torch import autograd
from nonlin._frontends.torch.execute import execute, is_plain
from nonlin._frontends.torch.library import CPU_LIBRARY, element_type
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme, required_scheme, schemes

Tensor = torch.Tensor


def _violation(op: Op, args: Sequence[Any]) -> str | None:
    if not op.requirements:
        return None
    tensors = [(position, arg) for position, arg in enumerate(args) if isinstance(arg, Tensor)]
    for position, tensor in tensors:
        element_type(op, position, tensor.dtype)
    readable = all(tensor.is_cpu and is_plain(tensor) for _, tensor in tensors)
    detached = [arg.detach() if isinstance(arg, Tensor) and k else arg for k, arg in enumerate(args)]
    return requirements.violation(op, detached, args[0].dtype is torch.float64, CPU_LIBRARY if readable else None)


def _check(op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> None:
    if len(args) > 1 or out:
        device = args[0].device
        for name, value in zip((*op.names, *["out"] * len(out)), (*args, *out), strict=True):
            if (
                isinstance(value, Tensor)
                and value.device != device
                and (name == "out" or value.ndim or not value.is_cpu)
            ):
                raise ValueError(f"{op.name}: {name} must be on {op.names[0]}'s device, {device}, got {value.device}")
    if message := _violation(op, args):
        raise ValueError(message)


def _write(op: Op, args: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
    if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in out):
        raise ValueError(f"{op.name}: out must be a normal tensor outside inference_mode, got an inference tensor")
    execute(op, args, out)
    torch.autograd.graph.increment_version(out)
    return out


def _default_scheme(op: Op, args: Sequence[Any], wrt: tuple[int, ...], inplace: bool) -> Scheme:
    """The smallest that gives the same bits as keeping the input. In place, the input would have to be copied."""
    available = schemes(op, wrt)
    preferred = [op.save, "mask"]
    if inplace:
        preferred = [op.save, "output", "mask"] if args[0]._is_view() else [op.save, "mask", "output"]
    for save in preferred:
        if save in available and not _violation(available[save].backward, args):
            return available[save]
    return available["input"]


def _check_in_place(op: Op, x: Tensor) -> None:
    """Autograd's own checks come after the write."""
    base = x._base if x._is_view() else x
    if base is not None and base.is_leaf and base.requires_grad:
        raise ValueError(f"{op.name}: inplace=True needs a tensor that may be changed, got a leaf that requires grad, "
                         "or a view of one")  # fmt: skip
    if x._is_view() and torch._C._autograd._get_creation_meta(x) != torch._C._autograd.CreationMeta.DEFAULT:
        raise ValueError(f"{op.name}: inplace=True needs a tensor that may be changed, got a view that autograd "
                         "cannot rebase, such as one from chunk or unbind")  # fmt: skip


class TorchFrontend(Frontend):
    name = "PyTorch tensors"

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        if not isinstance(value, int | float | list | tuple | np.generic):
            raise TypeError(f"{label} must be a tensor or a number, as others are tensors, got {type(value).__name__}")
        return torch.tensor(value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        for tensor in out:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{op.name}: out must be a tensor, as the input is, got {type(tensor).__name__}")
        _check(op, args, out)
        if not out:
            return autograd.apply(op, args)
        if autograd.needing_grad((*args, *out)):
            raise ValueError(
                f"{op.name}: out cannot be used while autograd records, got a tensor that requires grad; "
                "call it under torch.no_grad(), or without out"
            )
        return _write(op, args, out)

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Any:
        _check(op, args)
        wrt = autograd.needing_grad(args)
        if not wrt:
            return (_write(op, args, args[:1]) if inplace else execute(op, args))[0]
        if save is None:
            scheme = _default_scheme(op, args, wrt, inplace)
        else:
            scheme = required_scheme(op, wrt, save)
            if message := _violation(scheme.backward, args):
                raise ValueError(message)
        if inplace:
            _check_in_place(op, args[0])
            if scheme.save == "input":
                x = args[0]
                return x.copy_(autograd.Activate.apply(x.clone(), *args[1:], scheme, False))
        result = autograd.Activate.apply(*args, scheme, inplace)
        y = result[0] if type(result) is tuple else result
        if (observer := OBSERVER.get()) is not None:
            observer(scheme, args, y)
        return y

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        element_type(op, 0, x.dtype)
        if isinstance(low, Tensor) or isinstance(high, Tensor) or not is_plain(x):
            return low + (high - low) * torch.rand_like(x)
        # PyTorch's own op draws only for the elements that are not positive. This way one seed gives the same slopes.
        source = x.detach().to(torch.float32 if x.dtype is torch.float16 else x.dtype)
        slopes = torch.empty(x.shape, dtype=source.dtype, device=x.device)
        torch.ops.aten.rrelu_with_noise(source, slopes, low, high, True)
        return slopes


FRONTEND = TorchFrontend()
