"""The shortest way, for the commonest call: one plain CPU tensor and some numbers, in a layout seen before.

A small kernel takes less time than ten lines of Python, so this spells out, with no loops, what `eager` and `autograd`
do for any call. It decides nothing: a first call, and anything out of the ordinary, goes to them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import is_grad_enabled
from torch.autograd import forward_ad

from nonlin._backends.cpu.availability import can_compile
from nonlin._frontends.plans import remember_in
from nonlin._frontends.torch import autograd, cpu, execute, keeping
from nonlin._frontends.torch.context import PLAIN_TYPES, is_intercepted
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor


class _Recording(NamedTuple):
    scheme: Scheme
    stand_in: Any  # x's layout, or None if x is kept
    allocate_mask: Callable[[], Tensor] | None
    backward: dict[tuple[Any, ...], cpu.Launch]  # by the layouts of what is kept and of the gradient


def _address(tensor: Tensor) -> int:
    """0 unless a kernel may read the tensor."""
    try:
        if type(tensor) in PLAIN_TYPES and tensor.is_cpu and not (tensor.is_neg() or tensor._is_zerotensor()):
            return 0 if tensor.is_nested else tensor.data_ptr()
    except RuntimeError:  # it has no storage
        pass
    return 0


def prepare(op: Op, save: str | None, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    sites: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    guarded = bool(op.requirements) or "output" in (save, op.save)  # whether the numbers may decide anything

    def learn(key: tuple[Any, ...], args: Sequence[Any]) -> Any:
        result = otherwise(*args)
        if can_compile():
            scheme = keeping.scheme_for(op, args, (0,), save, False) if autograd.needing_grad(args) else None
            launch = cpu.launch_for(scheme.forward if scheme else op, args)
            allocate, allocate_mask, *_ = *launch.allocators, None
            recording = scheme and _Recording(scheme, keeping.stand_ins(scheme, args).get(0), allocate_mask, {})
            remember_in(sites, key, (allocate, launch.start, recording))
        return result

    def call(x: Tensor, *numbers: Any) -> Any:
        if is_intercepted() or forward_ad._current_level >= 0 or execute.FORCE_GPU_BACKEND or not (source := _address(x)):
            return otherwise(x, *numbers)
        key = x.dtype, x.shape, x.stride(), x.requires_grad and is_grad_enabled(), guarded and numbers
        if (site := sites.get(key)) is None:
            return learn(key, (x, *numbers))
        allocate, start, recording = site
        y = allocate()
        if recording is None:
            start((source, *numbers, y.data_ptr()))
            return y
        if recording.allocate_mask is None:
            start((source, *numbers, y.data_ptr()))
            y = _record(x, (recording, numbers, (x if recording.stand_in is None else y,), y))
        else:
            mask, anchor = recording.allocate_mask(), cpu.no_elements()
            start((source, *numbers, y.data_ptr(), mask.data_ptr()))
            y = _record(x, (recording, numbers, (mask, anchor), (y, anchor)))[0]
        if (observer := OBSERVER.get()) is not None:
            observer(recording.scheme, (x, *numbers), y)
        return y

    return call


class Activate(torch.autograd.Function):
    """`autograd.Activate`, for results that have been computed already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Any, ...]) -> Any:
        ctx.recording, ctx.numbers, ctx.to_save, results = call
        ctx.materialize_grads = False
        return results

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, anchored: Tensor | None = None) -> tuple[Tensor | None, None]:
        (scheme, stand_in, _, launches), numbers = ctx.recording, ctx.numbers
        if g is None:
            return autograd.through_anchor(stand_in, anchored), None
        kept, *anchors = ctx.saved_tensors
        args = (kept, *numbers, g) if stand_in is None else (stand_in, *numbers, kept, g)
        if (
            is_grad_enabled()
            or is_intercepted()
            or forward_ad._current_level >= 0
            or execute.FORCE_GPU_BACKEND
            or not ((source := _address(kept)) and (gradient := _address(g)))
        ):
            return autograd.apply(scheme.backward, args, anchors)[0], None
        key = kept.dtype, kept.shape, kept.stride(), g.dtype, g.shape, g.stride()
        launch = launches.get(key) or remember_in(launches, key, cpu.launch_for(scheme.backward, args))
        dx = launch.allocators[0]()
        if stand_in is None:
            launch.start((source, *numbers, gradient, dx.data_ptr()))
        else:
            launch.start((0, *numbers, source, gradient, dx.data_ptr()))
        return dx, None


_record = autograd.direct(Activate)
