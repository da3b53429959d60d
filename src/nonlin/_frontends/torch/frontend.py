"""A call on tensors: check it, and decide what autograd keeps of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from nonlin._frontends.base import Frontend, Function, Site
from nonlin._frontends.torch import autograd, batching, checks, eager, keeping, nested, shortcut
from nonlin._frontends.torch.context import is_exporting, is_plain
from nonlin._frontends.torch.execute import copied, execute, spared
from nonlin._frontends.torch.library import element_type, shape_of
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor


def _is_transformed(args: Sequence[Any]) -> bool:
    """Whether more than reverse-mode autograd may follow the call, so that only `autograd.apply` can make it."""
    return (
        torch._C._are_functorch_transforms_active()
        or autograd.may_have_tangents()
        or is_exporting()
        or any(map(batching.is_legacy, args))
    )


def _is_nested(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, Tensor) and arg.is_nested for arg in args)


def _write(op: Op, args: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
    checks.writable(op, out)
    if _is_transformed(args):
        return copied(op, args, autograd.apply(op, spared(args, out)), out)
    execute(op, args, out)
    torch.autograd.graph.increment_version(out)
    return out


def _record(op: Op, args: Sequence[Any], scheme: Scheme, inplace: bool) -> Tensor:
    x = args[0]
    if not inplace:
        compute = partial(execute, scheme.forward, args)
        return autograd.record(scheme, args, keeping.stand_ins(scheme, args), compute, False)
    checks.writable(op, [x])
    checks.rebasable(op, x)
    others = [arg.clone() if _starts_at(arg, x) else arg for arg in args[1:]]
    if not is_plain(x):  # a compiler or a subclass has to see the write
        return copied(op, args, [_record(op, [x.clone(), *others], scheme, False)], [x])[0]
    args = [x, *others]
    stand_ins = {0: x.clone()} if scheme.save == "input" else keeping.stand_ins(scheme, args)
    return autograd.record(scheme, args, stand_ins, partial(execute, scheme.forward, args, [x]), True)


def _starts_at(arg: Any, x: Tensor) -> bool:
    return arg is x or (isinstance(arg, Tensor) and is_plain(arg) and is_plain(x) and arg.data_ptr() == x.data_ptr())


class TorchFrontend(Frontend):
    name = "PyTorch tensors"

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        if not isinstance(value, int | float | list | tuple | np.generic):
            raise TypeError(f"{label} must be a tensor or a number, as others are tensors, got {type(value).__name__}")
        try:
            return torch.tensor(value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{label} must be a list of numbers with a regular shape: {error}") from None

    def shape(self, array: Any) -> tuple[int, ...]:
        return shape_of(array)

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Any]:
        checks.tensors(op, args, out)
        if _is_nested((*args, *out)):
            if out:
                raise TypeError(f"{op.name}: out cannot be used with nested tensors")
            return nested.mapped(op, args, lambda dense: self.apply(op, dense))
        checks.parameters(op, args)
        if not out:
            return autograd.apply(op, args)
        if autograd.needing_grad((*args, *out)):
            raise ValueError(
                f"{op.name}: out cannot be used while autograd records, got a tensor that requires grad; "
                "call it under torch.no_grad(), or without out"
            )
        return _write(op, args, out)

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Any:
        checks.tensors(op, args)
        if _is_nested(args):
            dense = [args[0].clone(), *args[1:]] if inplace and autograd.needing_grad(args) else args
            (y,) = nested.mapped(op, dense, lambda each: [self.activate(op, each, save)])
            return args[0].copy_(y) if inplace else y
        checks.parameters(op, args)
        args = autograd.alive(args)
        wrt = autograd.needing_grad(args)
        if wrt and not _is_transformed(args):
            return _record(op, args, keeping.scheme_for(op, args, wrt, save, inplace), inplace)
        return (_write(op, args, args[:1]) if inplace else autograd.apply(op, args))[0]

    def prepare(self, op: Op, kinds: Sequence[type], save: str | None, inplace: bool) -> Function:
        return eager.prepare(op, kinds, save, inplace, super().prepare(op, kinds, save, inplace))

    def shortcut(self, site: Site, long_way: Function) -> Function:
        return shortcut.shortcut(site, long_way)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        element_type(op, 0, x.dtype)
        numbers = not (isinstance(low, Tensor) or isinstance(high, Tensor))
        if not (numbers and is_plain(x)) or _is_transformed([x]):
            return low + (high - low) * torch.rand_like(x)
        # PyTorch's own op draws only for the elements that are not positive. This way one seed gives the same slopes.
        source = x.detach().to(torch.float32 if x.dtype is torch.float16 and x.is_cpu else x.dtype)
        slopes = torch.empty(x.shape, dtype=source.dtype, device=x.device)
        torch.ops.aten.rrelu_with_noise(source, slopes, low, high, True)
        return slopes


FRONTEND = TorchFrontend()
