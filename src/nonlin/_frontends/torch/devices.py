"""Where kernels run: how results are allocated there, and how a plan is launched."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from nonlin._backends.cpu.availability import can_compile
from nonlin._backends.cpu.native import launcher
from nonlin._backends.cpu.pages import WORTH_ASKING, ask_for_huge_pages
from nonlin._backends.cpu.plan import Plan
from nonlin._backends.cpu.threads import OpenMP
from nonlin._frontends.shortcuts import Lines, add_launch, listed
from nonlin._frontends.torch import guards, private
from nonlin._frontends.torch.library import TORCH_DTYPES
from nonlin._kernels.layout import Operand

Tensor = torch.Tensor
_interpreting = False


def _layout(result: Operand) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return result.shape, tuple([stride // result.dtype.size for stride in result.strides]), TORCH_DTYPES[result.dtype]


class Cpu:
    """Kernels run on PyTorch's own threads."""

    plan = Plan

    def __init__(self) -> None:
        self._team = OpenMP(private.library, torch.get_num_threads)

    def allocator(self, result: Operand) -> Callable[[], Tensor]:
        allocate, size = partial(private.empty_on_cpu, *_layout(result)), result.size * result.dtype.size

        def allocate_large() -> Tensor:
            tensor = allocate()
            ask_for_huge_pages(tensor.data_ptr(), size)
            return tensor

        return allocate if size < WORTH_ASKING else allocate_large

    def add_launch(self, lines: Lines, plan: Any, words: Sequence[str], results: Sequence[str]) -> None:
        if plan.slabs:
            lines.add(f"{lines.name(plan.run)}(({listed(words)}), {lines.name(self._team)})")
        else:
            add_launch(lines, launcher(), self._team, plan, words)


class Gpu:
    """A CUDA or ROCm device, or the CPU under Triton's interpreter. Nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index if device.type == "cuda" else None
        self.plan = _backend("plan").plan_for
        self._stream = None if self._index is None else partial(private.current_stream(self._index), self._index)

    def allocator(self, result: Operand) -> Callable[[], Tensor]:
        shape, strides, dtype = _layout(result)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self._device)

    def add_launch(self, lines: Lines, plan: Any, words: Sequence[str], results: Sequence[str]) -> None:
        lines.add(*(f"{results[index]}.detach().zero_()" for index in plan.zeros))
        lines.add(f"{lines.name(self.run)}({lines.name(plan)}, ({listed(words)}))")

    def run(self, plan: Any, values: Sequence[Any]) -> None:
        """On PyTorch's current stream for this device. Triton loads and launches on the current device."""
        if self._stream is None:
            plan.run(values, self, 0)
        elif self._index == torch.cuda.current_device():
            plan.run(values, self, self._stream())
        else:
            with torch.cuda.device(self._index):
                plan.run(values, self, self._stream())

    def scratch(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float64, device=self._device)

    def launcher(self, source: Any, aligned: tuple[bool, ...], programs: int) -> Any:
        if self._index is None:
            return _backend("interpreter").launcher(source, aligned, programs)
        return _backend("compiler").launcher(source, aligned, programs, self._index)


def _backend(name: str) -> Any:
    """Programs without a GPU never load these."""
    return importlib.import_module(f"nonlin._backends.gpu.{name}")


@cache
def _gpu(device: torch.device) -> Gpu | None:
    """Triton may serve one of a machine's GPUs and not another. It warns once for each that it cannot."""
    try:
        importlib.import_module("triton")
        if device.type == "cuda":
            with torch.cuda.device(device.index):
                _backend("compiler").check_toolchain()
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        reason = "is not installed (it is the extra nonlin[triton])" if missing else f"cannot start ({error!r})"
        warnings.warn(f"nonlin: Triton {reason}, so tensors on {device} use PyTorch's own operations", stacklevel=2)
        return None
    return Gpu(device)


_CPU = Cpu()


def serving(tensor: Tensor) -> Cpu | Gpu | None:
    """What runs kernels where this tensor is, if anything does."""
    if tensor.is_cpu and not _interpreting:
        return _CPU if can_compile() else None
    return _gpu(tensor.device) if tensor.is_cuda or tensor.is_cpu else None


@contextmanager
def interpreting() -> Iterator[None]:
    """Within this block CPU tensors go to the GPU backend, in Triton's interpreter, on every thread."""
    global _interpreting
    before, _interpreting = _interpreting, True
    guards.forget()
    try:
        yield
    finally:
        _interpreting = before
        guards.forget()
