"""Choose the backend for an op's tensors, below autograd."""

import importlib
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch

from nonlin._backends.cpu.availability import can_compile
from nonlin._frontends.torch import checks, cpu, dispatcher, export, portable, shapes
from nonlin._frontends.torch.context import (
    PLAIN_TYPES,
    SYMBOLIC_TYPES,
    is_distributed,
    is_exporting,
    is_intercepted,
    is_plain,
    never_compiled,
)
from nonlin._frontends.torch.library import device_of, operand_of
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.op import Op

Tensor = torch.Tensor
_DISPATCHED_TYPES = PLAIN_TYPES | SYMBOLIC_TYPES

FORCE_GPU_BACKEND = False  # offer CPU tensors to the GPU backend too, for Triton's interpreter


@cache
def _sibling(name: str) -> ModuleType:
    """A module that is slow to import, and that most programs do without."""
    return importlib.import_module(f"{__package__}.{name}")


@never_compiled
def execute(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """The op's results. `out` stands for the first ones, and the caller bumps its versions."""
    intercepted = is_intercepted()
    if not intercepted:
        results = on_ordinary_tensors(op, args, out)
        if results is not None:
            return results
        args = [*map(_resolved, args)]
        if all(is_plain(each) for each in (*args, *out) if isinstance(each, Tensor)):
            return on_plain_tensors(op, args, out)
    if out:
        return copied(op, args, execute(op, spared(args, out) if intercepted else args), out)
    if any(map(is_distributed, args)):
        return list(_sibling("distributed").run(op, args, execute))
    if is_exporting():
        return export.run(op, args)
    if all(type(arg) in _DISPATCHED_TYPES for arg in args if isinstance(arg, Tensor)):
        return dispatcher.call(op, args)
    return portable.run(op, args)


def spared(args: Sequence[Any], out: Sequence[Tensor]) -> list[Any]:
    """With copies of the arguments that are about to be overwritten, for whatever records the op and keeps them."""
    return [arg.clone() if any(arg is each for each in out) else arg for arg in args]


def copied(op: Op, args: Sequence[Any], results: Sequence[Tensor], out: Sequence[Tensor]) -> list[Tensor]:
    """Write results that were computed apart, under the rules for a kernel's `out`."""
    for target, result in zip(out, results, strict=False):
        shapes.check_out(op, target, result)
    values = (*args, *out)
    if not torch._C._is_tracing() and all(is_plain(each) for each in values if isinstance(each, Tensor)):
        aliasing = Aliasing(op, [operand_of(op, position, each) for position, each in enumerate(values)])
        aliasing.check([each.data_ptr() if isinstance(each, Tensor) else 0 for each in values])
    for target, result in zip(out, results, strict=False):
        target.copy_(result)
    return [*out, *results[len(out) :]]


def _resolved(arg: Any) -> Any:
    return arg.resolve_neg() if type(arg) is Tensor and arg.is_neg() else arg


def on_ordinary_tensors(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor] | None:
    """The results, if one quick look shows that the tensors are plain."""
    described = cpu.describe((*args, *out) if out else args)
    if described is None:
        return None
    results = None if FORCE_GPU_BACKEND else cpu.run_again(op, *described, out)
    return on_plain_tensors(op, args, out) if results is None else results


def on_plain_tensors(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    device = device_of(args)
    if device.type != "cpu":
        args = [arg.to(device, non_blocking=True) if isinstance(arg, Tensor) and arg.is_cpu else arg for arg in args]
    # Under vmap a mask has been unpacked, and no kernel reads booleans.
    if not any(each.is_condition and arg.dtype is torch.bool for each, arg in zip(op.inputs, args, strict=True)):
        if device.type == "cuda" or FORCE_GPU_BACKEND:
            gpu = _sibling("gpu")
            if gpu.accepts(next(arg for arg in args if isinstance(arg, Tensor))):
                return list(gpu.run(op, args, out))
        elif device.type == "cpu" and can_compile():
            return cpu.run(op, args, out)
    return copied(op, args, portable.run(op, args), out)


def _kernel(*arguments: Any) -> Sequence[Tensor]:
    """The operator on any device. Here the parameters that a tracer or a transform had hidden can be checked."""
    op, args = dispatcher.unflatten(*arguments)
    checks.parameters(op, args)
    results = on_ordinary_tensors(op, args)
    if results is not None:
        return results
    if all(is_plain(arg) for arg in args if isinstance(arg, Tensor)):
        return on_plain_tensors(op, args)
    return portable.run(op, args)


dispatcher.LIBRARY.impl("run", _kernel, "CompositeExplicitAutograd")
