"""The shortest way, for the commonest call: one plain CPU tensor and some numbers, in a layout seen before.

A small kernel takes less time than ten lines of Python, so this spells out, with no loops, what `eager` and `autograd`
do for any call. It decides nothing: a first call, and anything out of the ordinary, goes to them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _increment_version, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad

from nonlin._backends.cpu.availability import can_compile
from nonlin._frontends.plans import remember_in
from nonlin._frontends.torch import autograd, cpu, execute, keeping
from nonlin._frontends.torch.context import is_intercepted, is_plain
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor
Known = dict[Any, list[tuple[Any, ...]]]  # under a cheap key, entries that each start with an exact check
_MOST = 8  # entries under one key, which differ in dtype, requires_grad, autocast and the like


class _Recording(NamedTuple):
    scheme: Scheme
    stand_in: Any  # x's layout, or None if x is kept
    allocate_mask: Callable[[], Tensor] | None
    backward: Known


def _learnable(*tensors: Tensor) -> bool:
    return not is_intercepted() and all(each.is_cpu and is_plain(each) for each in tensors) and can_compile()


def _learn(known: Known, key: Any, tensors: Sequence[Tensor], *entry: Any) -> None:
    """The check is Dynamo's. In one call it compares types, dtypes, devices, layouts, requires_grad, and the dispatch
    keys of the tensors and of the thread. It aborts on a tensor without strides, so keys are made of those."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    remember_in(known, key, [(guards.check, *entry), *known.get(key, ())][:_MOST])


def prepare(op: Op, save: str | None, inplace: bool, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    known: Known = {}
    guarded = bool(op.requirements) or "output" in (save, op.save)  # whether the numbers may decide anything

    def learn(key: Any, x: Tensor, *numbers: Any) -> Any:
        args = x, *numbers
        wrt, result = autograd.needing_grad(args), otherwise(*args)
        if _learnable(x):
            scheme = keeping.scheme_for(op, args, wrt, save, False) if wrt else None
            _, start, pack, allocators = cpu.launch_for(scheme.forward if scheme else op, args, [x] if inplace else [])
            allocate, allocate_mask, *_ = *allocators, None, None
            recording = scheme and _Recording(scheme, keeping.stand_ins(scheme, args).get(0), allocate_mask, {})
            _learn(known, key, [x], start, pack, allocate, recording)
        return result

    def call(x: Tensor, *numbers: Any) -> Any:
        records = x.requires_grad and is_grad_enabled()
        if not x.is_cpu or _len_torch_dispatch_stack() or forward_ad._current_level >= 0 or execute.FORCE_GPU_BACKEND:
            return otherwise(x, *numbers)
        try:
            key, source = (x.stride(), x.numel(), records, guarded and numbers), x.data_ptr()
        except RuntimeError:  # a tensor without strides or storage
            source = 0
        if not source or (inplace and records):
            return otherwise(x, *numbers)
        for check, start, pack, allocate, recording in known.get(key, ()):  # noqa: B007
            if check(x):
                break
        else:
            return learn(key, x, *numbers)

        if inplace:
            start(pack(source, *numbers, source))
            _increment_version((x,))
            return x
        y = allocate()
        if recording is None:
            if numbers:
                start(pack(source, *numbers, y.data_ptr()))
            else:
                start(pack(source, y.data_ptr()))
            return y
        scheme, stand_in, allocate_mask, _ = recording
        if allocate_mask is None:
            start(pack(source, *numbers, y.data_ptr()))
            y = _record(x, (recording, numbers, (x if stand_in is None else y,), y))
        else:
            mask, anchor = allocate_mask(), cpu.no_elements()
            start(pack(source, *numbers, y.data_ptr(), mask.data_ptr()))
            y = _record(x, (recording, numbers, (mask, anchor), (y, anchor)))[0]
        if (observer := OBSERVER.get()) is not None:
            observer(scheme, (x, *numbers), y)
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
        (scheme, stand_in, _, known), numbers = ctx.recording, ctx.numbers
        if g is None:
            return autograd.through_anchor(stand_in, anchored), None
        saved = ctx.saved_tensors
        kept, key = saved[0], None
        if not (
            is_grad_enabled()
            or _len_torch_dispatch_stack()
            or forward_ad._current_level >= 0
            or execute.FORCE_GPU_BACKEND
        ):
            try:
                source, gradient = kept.data_ptr(), g.data_ptr()
                key = source and gradient and (kept.stride(), g.stride())
            except RuntimeError:
                pass
        for check, start, pack, allocate in known.get(key, ()):
            if check(kept, g):
                dx = allocate()
                if stand_in is None:
                    start(pack(source, *numbers, gradient, dx.data_ptr()))
                else:
                    start(pack(0, *numbers, source, gradient, dx.data_ptr()))
                return dx, None

        op, args = scheme.backward, (kept, *numbers, g) if stand_in is None else (stand_in, *numbers, kept, g)
        if key and _learnable(kept, g):
            _, start, pack, (allocate,) = cpu.launch_for(op, args)
            _learn(known, key, [kept, g], start, pack, allocate)
        return autograd.apply(op, args, saved[1:])[0], None


_record = autograd.direct(Activate)
