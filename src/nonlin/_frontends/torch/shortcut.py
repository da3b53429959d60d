"""The shortest way, for plain CPU tensors in layouts seen before. For `leaky_relu(x, 0.2)` it reads, with real names:

    if <PyTorch is watching> or x.is_nested: return long_way(x, slope)
    address = x.data_ptr()
    for check, mode, run in known.get(x.nbytes, ()):
        if check(x) and (mode is None or mode is is_grad_enabled()): return run(x, slope, address)
    return learn(x, slope)

The check is Dynamo's. In one call it compares the type, dtype, device, layout and requires_grad, and the dispatch keys
of the tensor and of the thread. It aborts on a tensor without strides, which is either nested or has no address.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C import _increment_version, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad

from nonlin._backends.cpu.availability import can_compile
from nonlin._backends.cpu.native import launcher
from nonlin._frontends.base import Function, Site
from nonlin._frontends.plans import remember_in
from nonlin._frontends.shortcuts import Arrays, Lines, add_run, answer, listed, subjects
from nonlin._frontends.torch import autograd, cpu, execute, keeping
from nonlin._frontends.torch.context import PLAIN_TYPES, is_intercepted, is_plain
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor
_MOST = 16  # entries for one size, which differ in shape, dtype, requires_grad, autocast and the like


def shortcut(site: Site, long_way: Function) -> Function:
    op, arrays = site.op, site.arrays
    # The values on which the call's validity may depend, or whether the output determines the gradient.
    deciding = subjects(site)
    if "output" in (site.save, op.save) and site.is_activation:
        deciding = [position for position in site.inputs[1:] if position < len(site.kinds)]
    if any(site.kinds[position] not in PLAIN_TYPES or position in deciding for position in arrays):
        return long_way
    return _dispatcher(site, deciding, long_way)


def _dispatcher(site: Site, deciding: Sequence[int], long_way: Function) -> Function:
    known: dict[Any, list[tuple[Any, ...]]] = {}
    arrays = site.arrays

    def learn(key: Any, *values: Any) -> Any:
        tensors, records = [values[position] for position in arrays], bool(autograd.needing_grad(values))
        if not tensors[0].is_cpu or (records and (site.out or not site.is_activation)):
            return long_way(*values)
        result = long_way(*values)
        if can_compile() and not is_intercepted() and all(each.is_cpu and is_plain(each) for each in tensors):
            args = site.arguments(values)
            run = _recording_run(site, values, args, long_way) if records else _plain_run(site, values, args)
            if run is not None:
                depends_on_mode = any(isinstance(each, Tensor) and each.requires_grad for each in values)
                entry = (*map(_check, tensors), is_grad_enabled() if depends_on_mode else None, run)
                remember_in(known, key, [entry, *known.get(key, ())][:_MOST])
        return result

    lines = Lines(site.names)
    given, name = listed(site.names), lines.name
    watched = f"{name(_len_torch_dispatch_stack)}() or {name(forward_ad)}._current_level >= 0"
    nested = " or ".join(f"v{k}.is_nested" for k in arrays)
    key = f"v{arrays[0]}.nbytes" + "".join(f", v{k}" for k in deciding)  # torch.jit.trace would record numel()
    checks = " and ".join(f"check{k}(v{k})" for k in arrays)
    lines.add(
        f"if {watched} or {name(execute)}.FORCE_GPU_BACKEND or {nested}:",
        f"    return {name(long_way)}({given})",
        "try:",
        f"    stored = {' and '.join(f'(a{k} := v{k}.data_ptr())' for k in arrays)}",
        "except RuntimeError:",
        "    stored = False",
        "if not stored:",
        f"    return {name(long_way)}({given})",
        f"for {listed(f'check{k}' for k in arrays)}mode, run in {name(known)}.get(key := ({key}), ()):",
        f"    if {checks} and (mode is None or mode is {name(is_grad_enabled)}()):",
        f"        return run({given}{listed(f'a{k}' for k in arrays)})",
        f"return {name(learn)}(key, {given})",
    )
    return lines.function()


def _check(tensor: Tensor) -> Callable[[Tensor], bool]:
    return torch._C._dynamo.guards.TensorGuards(*[tensor], dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _lines(site: Site) -> Lines:
    return Lines([*site.names, *(f"a{position}" for position in site.arrays)])


def _add_run(lines: Lines, site: Site, op: Op, values: Sequence[Any], args: Sequence[Any]) -> int | None:
    """As `add_run`, or None if one launch is not enough."""
    plan = cpu.launch_for(op, args, [values[position] for position in site.out]).plan
    if plan.slabs:
        return None
    return add_run(lines, Arrays(launcher(), cpu.TEAM, cpu.allocator, "a{}", "r{}.data_ptr()"), site, op, plan, values)


def _plain_run(site: Site, values: Sequence[Any], args: Sequence[Any]) -> Function | None:
    lines = _lines(site)
    if (fresh := _add_run(lines, site, site.op, values, args)) is None:
        return None
    if site.out:
        lines.add(f"{lines.name(_increment_version)}(({listed(f'v{position}' for position in site.out)}))")
    lines.add(f"return {answer(site, fresh)}")
    return lines.function()


class _Recording(NamedTuple):
    backward: Function  # of the gradient, the caller's numbers and the saved tensors
    gradients: int
    stand_in: Any  # x's layout, if x is not kept


def _recording_run(site: Site, values: Sequence[Any], args: Sequence[Any], long_way: Function) -> Function | None:
    wrt = autograd.needing_grad(args)
    scheme = keeping.scheme_for(site.op, args, wrt, site.save, False)
    stand_ins, lines = keeping.stand_ins(scheme, args), _lines(site)
    lines.add(
        f"if {lines.name(OBSERVER.get)}() is not None:", f"    return {lines.name(long_way)}({listed(site.names)})"
    )
    if _add_run(lines, site, scheme.forward, values, args) is None:
        return None
    given = [k for k, position in enumerate(site.inputs) if position < len(site.kinds) and k not in stand_ins]
    numbers = [k for k in given if not isinstance(args[k], Tensor)]
    tensors = [k for k in given if isinstance(args[k], Tensor)]
    backward = _backward_site(site, scheme, [stand_ins.get(k, arg) for k, arg in enumerate(args)], numbers, tensors)
    recording = _Recording(_dispatcher(backward, (), partial(_gradients, backward)), len(wrt), stand_ins.get(0))

    def named(inputs: Sequence[int]) -> str:
        return listed(f"v{site.inputs[k]}" for k in inputs)

    kept, results = {"input": ("", "r0"), "output": ("r0,", "r0"), "mask": ("r1, anchor", "(r0, anchor)")}[scheme.save]
    call = f"{lines.name(recording)}, ({named(numbers)}), ({named(tensors)}{kept}), {results}"
    if scheme.save == "mask":
        lines.add(f"anchor = {lines.name(cpu.no_elements)}()")
    lines.add(f"return {lines.name(_record)}({named(wrt)}({call})){'[0]' if scheme.save == 'mask' else ''}")
    return lines.function()


def _backward_site(site: Site, scheme: Scheme, args: Sequence[Any], numbers: list[int], tensors: list[int]) -> Site:
    """Its values are g, the numbers, the tensors, and what the scheme keeps. The op's other inputs are constants."""
    kept = {"input": 0, "output": 1, "mask": 2}[scheme.save]
    kinds = (Tensor, *[float] * len(numbers), *[Tensor] * (len(tensors) + kept))
    constant = [k for k in range(len(args)) if k not in numbers and k not in tensors]
    positions = {k: 1 + index for index, k in enumerate(numbers + tensors)}
    positions |= {k: len(kinds) + index for index, k in enumerate(constant)}
    inputs = (*(positions[k] for k in range(len(args))), *([len(kinds) - kept] if kept else []), 0)
    channelwise = tuple(k for k in site.channelwise if k in tensors)
    constants = tuple(args[k] for k in constant)
    return Site(site.frontend, scheme.backward, kinds, constants, inputs, channelwise=channelwise, several=True)


def _gradients(site: Site, *values: Any) -> Sequence[Tensor]:
    """The long way. A last value that the op does not read is the anchor."""
    anchors = () if len(values) - 1 in site.inputs else values[-1:]
    found = autograd.apply(site.op, site.arguments(values), anchors)
    return [
        gradient.reshape(values[site.inputs[like]].shape) if like in site.channelwise else gradient
        for gradient, like in zip(found, site.op.like, strict=True)
    ]


class Activate(torch.autograd.Function):
    """`autograd.Activate`, for results that have been computed already. Takes the tensors that need gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors_and_call: Any) -> Any:
        ctx.recording, ctx.numbers, ctx.to_save, results = tensors_and_call[-1]
        ctx.materialize_grads = False
        return results

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, anchored: Tensor | None = None) -> tuple[Tensor | None, ...]:
        backward, gradients, stand_in = ctx.recording
        if g is None:
            return autograd.through_anchor(stand_in, anchored), *[None] * gradients
        return *backward(g, *ctx.numbers, *ctx.saved_tensors), None


_record = autograd.direct(Activate)
