"""Run an op on plain CUDA or ROCm tensors, below autograd. CPU tensors run in Triton's interpreter."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from nonlin._backends.gpu.plan import Plan
from nonlin._backends.gpu.source import Source
from nonlin._frontends.plans import remember
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor


@cache
def _has_triton(on_device: bool) -> bool:
    try:
        importlib.import_module("triton")
        compiler = importlib.import_module("nonlin._backends.gpu.compiler")
        if on_device:
            compiler.check_toolchain()
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        reason = "is not installed (it is the extra nonlin[triton])" if missing else f"cannot start ({error!r})"
        warnings.warn(f"nonlin: Triton {reason}, so GPU tensors use PyTorch's own operations, unfused", stacklevel=2)
        return False
    return True


def accepts(tensor: Tensor) -> bool:
    """Whether `run` can take tensors on this one's device. Warns once if only Triton is lacking."""
    return (tensor.is_cuda or tensor.is_cpu) and _has_triton(tensor.is_cuda)


class _Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index if device.type == "cuda" else None

    def allocator(self, result: Operand) -> Callable[[], Tensor]:
        strides = [stride // result.dtype.size for stride in result.strides]
        return partial(torch.empty_strided, result.shape, strides, dtype=TORCH_DTYPES[result.dtype], device=self.device)

    def scratch(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float64, device=self.device)

    def launcher(self, source: Source, aligned: tuple[bool, ...], programs: int) -> Callable[..., None]:
        if self.index is None:
            from nonlin._backends.gpu import interpreter

            return interpreter.launcher(source, aligned, programs)
        from nonlin._backends.gpu import compiler

        return compiler.launcher(source, aligned, programs, self.index)

    def run(self, plan: Plan, values: Sequence[Any]) -> None:
        """On PyTorch's current stream for this device. Triton loads and launches on the current device."""
        if self.index is None:
            plan.run(values, self, 0)
        elif self.index == torch.cuda.current_device():
            plan.run(values, self, torch._C._cuda_getCurrentRawStream(self.index))
        else:
            with torch.cuda.device(self.index):
                plan.run(values, self, torch._C._cuda_getCurrentRawStream(self.index))


def _prepare(op: Op, args: Sequence[Any], out: Sequence[Tensor]) -> tuple[Plan, _Device, list[Callable[[], Tensor]]]:
    devices = dict.fromkeys(each.device for each in (*args, *out) if isinstance(each, Tensor))
    if len(devices) != 1:  # a kernel gets bare addresses, so nothing later would notice
        raise ValueError(f"{op.name}: tensors must be on one device, got {', '.join(map(str, devices))}")
    operands = [operand_of(op, position, value) for position, value in enumerate((*args, *out))]
    plan, device = Plan(op, operands[: len(args)], operands[len(args) :]), _Device(*devices)
    return plan, device, [*map(device.allocator, plan.results[len(out) :])]


def run(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """`out` stands for the first results. The caller bumps its versions. Nothing here waits for the device."""
    key = tuple([(a.dtype, a.shape, a.stride(), a.device) if isinstance(a, Tensor) else a if type(a) is Operand else 0
                 for a in (*args, *out)])  # fmt: skip
    plan, device, allocators = op.plans.get(key) or remember(op, key, _prepare(op, args, out))
    results = [*out, *[allocate() for allocate in allocators]]
    values = [a.data_ptr() if isinstance(a, Tensor) else 0 if type(a) is Operand else a for a in (*args, *results)]
    if out:
        plan.aliasing.check(values)
    for index in plan.zeros:
        results[index].detach().zero_()
    device.run(plan, values)
    return results
