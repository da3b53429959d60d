"""The short way for an activation that `shortcut` leaves: on a GPU, recorded in place, or with an array to check.

The first call of each kind goes the long way, through every check, and leaves what it found here. Whatever is out of
the ordinary always goes the long way.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C import is_grad_enabled
from torch.autograd import forward_ad

from nonlin._backends.cpu.availability import can_compile
from nonlin._frontends import requirements
from nonlin._frontends.base import Function
from nonlin._frontends.plans import remember_in
from nonlin._frontends.torch import autograd, checks, cpu, execute, keeping
from nonlin._frontends.torch.context import PLAIN_TYPES, is_intercepted
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme, schemes

Tensor = torch.Tensor


class _Learned(NamedTuple):
    forward: Op
    launch: cpu.Launch | None  # None on another backend
    scheme: Scheme | None  # None if autograd does not record
    stand_ins: dict[int, Any]


def prepare(op: Op, kinds: Sequence[type], save: str | None, inplace: bool, long_way: Function) -> Function:
    tensors = [position for position, kind in enumerate(kinds) if issubclass(kind, Tensor)]
    if not all(kinds[position] in PLAIN_TYPES for position in tensors):
        return long_way
    if len(tensors) > 1 and (inplace or "output" in (save, op.save)):  # the others' values or addresses may matter
        return long_way
    return _repeating(op, tensors, save, inplace, long_way)


def _repeating(op: Op, tensors: Sequence[int], save: str | None, inplace: bool, long_way: Function) -> Function:
    learned: dict[tuple[Any, ...], _Learned] = {}
    # The parameters on which the call's validity or its scheme may depend. Numbers are part of the key.
    from_output = schemes(op, (0,)).get("output") if inplace or "output" in (save, op.save) else None
    deciding = {*requirements.subjects(op), *(requirements.subjects(from_output.backward) if from_output else ())}
    numbers, must_check = [k for k in deciding if k not in tensors], not deciding.isdisjoint(tensors)

    def learn(key: tuple[Any, ...], args: Sequence[Any]) -> Any:
        wrt, out = autograd.needing_grad(args), args[:1] if inplace else ()
        result = long_way(*args)
        scheme = keeping.scheme_for(op, args, wrt, save, inplace) if wrt else None
        forward, on_cpu = scheme.forward if scheme else op, all(args[k].is_cpu for k in tensors) and can_compile()
        launch = cpu.launch_for(forward, args, out) if on_cpu else None
        remember_in(learned, key, _Learned(forward, launch, scheme, keeping.stand_ins(scheme, args) if scheme else {}))
        return result

    def call(*args: Any) -> Any:
        if is_intercepted() or forward_ad._current_level >= 0 or (described := cpu.describe(args)) is None:
            return long_way(*args)
        layouts, words = described
        for position in numbers:
            layouts.append(args[position])
        if is_grad_enabled():
            for position in tensors:
                layouts.append(args[position].requires_grad)
        if inplace:
            layouts += None, args[0]._is_view()
        if (found := learned.get(key := tuple(layouts))) is None:
            return learn(key, args)
        if must_check:
            checks.parameters(op, args)

        forward, launch, scheme, stand_ins = found
        x, out = args[0], []
        if inplace:
            out.append(x)
            words.append(words[0])
            if x.is_inference():
                checks.writable(op, out)
        compute: Callable[[], Sequence[Tensor]]
        if launch is None or execute.FORCE_GPU_BACKEND:
            compute = partial(execute.on_plain_tensors, forward, args, out)
        else:
            compute = partial(launch.run, words, out)
        if scheme is None:
            y = compute()[0]
            if inplace:
                torch._C._increment_version((x,))
            return y
        if inplace:
            checks.rebasable(op, x)
            if scheme.save == "input":
                stand_ins = {0: x.clone()}
        return autograd.record(scheme, args, stand_ins, compute, inplace)

    return call
