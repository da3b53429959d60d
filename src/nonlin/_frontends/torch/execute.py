"""An op's results for any tensors, below autograd."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.base import Function, Site
from nonlin._frontends.shortcuts import Lines, answer
from nonlin._frontends.torch import checks, dispatcher, export, portable, private, shapes
from nonlin._frontends.torch.context import PLAIN_TYPES, are_plain, is_distributed, is_exporting
from nonlin._frontends.torch.guards import Prepared, named, with_addresses
from nonlin._frontends.torch.launching import add_kernel
from nonlin._frontends.torch.library import device_of, operand_of
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.op import Op, derived

Tensor = torch.Tensor


def execute(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """`out` stands for the first results."""
    intercepted = private.is_intercepted()
    if not intercepted:
        args = [arg.resolve_neg() if type(arg) is Tensor and arg.is_neg() else arg for arg in args]
        if are_plain((*args, *out)):
            return _directly(op, args, out)
    if out:
        return copied(op, args, execute(op, spared(args, out) if intercepted else args), out)
    if any(map(is_distributed, args)):
        return list(distributed().run(op, args, execute))
    if is_exporting():
        return export.run(op, args)
    if all(type(arg) in PLAIN_TYPES or private.is_symbolic(arg) for arg in args if isinstance(arg, Tensor)):
        return dispatcher.call(op, args)
    return portable.run(op, args)


def distributed() -> Any:
    """The module, which is slow to import, and which most programs do without."""
    return importlib.import_module(f"{__package__}.distributed")


def spared(args: Sequence[Any], out: Sequence[Tensor]) -> list[Any]:
    """With copies of the arguments that are about to be overwritten, for whatever records the op and keeps them."""
    return [arg.clone() if any(arg is each for each in out) else arg for arg in args]


def copied(op: Op, args: Sequence[Any], results: Sequence[Tensor], out: Sequence[Tensor]) -> list[Tensor]:
    """Write results that were computed apart, under the rules for a kernel's `out`."""
    for target, result in zip(out, results, strict=False):
        shapes.check_out(op, target, result)
    values = (*args, *out)
    if out and not torch.jit.is_tracing() and are_plain(values):
        aliasing = Aliasing(op, [operand_of(op, position, each) for position, each in enumerate(values)])
        aliasing.check([each.data_ptr() if isinstance(each, Tensor) else 0 for each in values])
    for target, result in zip(out, results, strict=False):
        target.copy_(result)
    return [*out, *results[len(out) :]]


def _directly(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """When all who were watching have seen the call."""
    results: Sequence[Tensor] = _route(op, tuple(map(type, (*args, *out))))(*args, *out)
    return results


@derived
def _route(op: Op, kinds: tuple[type, ...]) -> Function:
    return Prepared(Site.in_order(op, kinds)._replace(is_inner=True), _prepare, below_autograd=True).call


def _prepare(prepared: Prepared, values: Sequence[Any]) -> Any:
    site, op = prepared.site, prepared.site.op
    args, out = values[: len(op.inputs)], values[len(op.inputs) :]
    if are_plain(values):
        lines = Lines([*site.names, *site.addresses])
        if results := add_kernel(lines, site, values, args):
            run = lines.returning(answer(site, results))
            if not private.is_intercepted():
                prepared.add(values, run)
            return run(*with_addresses(site, values))
        if (device := device_of(args)).type != "cpu" and any(isinstance(a, Tensor) and a.is_cpu for a in args):
            return _directly(op, [a.to(device, non_blocking=True) if isinstance(a, Tensor) else a for a in args], out)
    return copied(op, args, portable.run(op, args), out)


def _kernel(*arguments: Any) -> Sequence[Tensor]:
    """The operator on any device. Here the parameters that a tracer or a transform had hidden can be checked."""
    op, args = dispatcher.unflatten(*arguments)
    checks.parameters(op, args)
    return [*(named(op, _directly, op, args) if private.is_profiling() else _directly(op, args))]


dispatcher.LIBRARY.impl("run", _kernel, "CompositeExplicitAutograd")
