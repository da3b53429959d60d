"""A call on tensors: check it once, and prepare it for the calls like it that follow."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from nonlin._frontends.base import Frontend, Function, Site, keeps_integers, led_by_floats
from nonlin._frontends.shortcuts import Lines, answer, listed
from nonlin._frontends.torch import batching, checks, dispatcher, export, keeping, nested, private, shapes, transforms
from nonlin._frontends.torch.context import (
    PLAIN_TYPES,
    are_plain,
    is_distributed,
    is_exporting,
    is_plain,
    may_have_tangents,
    needing_grad,
)
from nonlin._frontends.torch.execute import copied, distributed, execute, spared
from nonlin._frontends.torch.guards import Decision, Prepared, named, with_addresses
from nonlin._frontends.torch.launching import add_kernel
from nonlin._frontends.torch.library import device_of, element_type, shape_of
from nonlin._frontends.torch.recording import ANCHOR, Kept, record_of
from nonlin._kernels.dtypes import FLOAT32
from nonlin._kernels.integers import needs_an_array
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, derived
from nonlin._kernels.saving import Scheme

Tensor = torch.Tensor


@derived
def _route(op: Op, site: Site) -> Function:
    return Prepared(site, _check).call


@derived
def _route_in_order(op: Op, kinds: tuple[type, ...], anchors: int) -> Function:
    return _route(op, Site.in_order(op, kinds, anchors))


@derived
def _activation_route(op: Op, kinds: tuple[type, ...], save: str | None, inplace: bool) -> Function:
    return _route(op, Site.in_order(op, kinds)._replace(out=(0,) * inplace, is_activation=True, save=save))


def _check(prepared: Prepared, values: Sequence[Any]) -> Any:
    """Any call that nothing has been prepared for. One on plain tensors that nobody is watching is prepared here."""
    site, op = prepared.site, prepared.site.op
    checks.tensors(op, FRONTEND.arguments(site._replace(channelwise=()), values), site.targets(values))
    if _has_large_ints(site, values):
        return _with_ints_as_tensors(site, values)
    is_ordinary = not (private.is_intercepted() or may_have_tangents()) and are_plain(values)
    is_reshaped = site.channelwise and not (is_ordinary and (site.is_activation or not needing_grad(values)))
    if is_reshaped or values[site.inputs[0]].dtype is torch.bool:
        (op, args), anchors = led_by_floats(op, FRONTEND.arguments(site, values)), [values[k] for k in site.anchors]
        if op is not site.op and site.is_activation and site.out:
            raise TypeError(f"{op.name}: inplace=True cannot write floats into a tensor of dtype bool")
        if is_reshaped or op is not site.op:  # in plain sight of autograd
            if site.is_activation:
                return FRONTEND.answer(site, values, FRONTEND.activate(op, args, site.save, bool(site.out)))
            return FRONTEND.answer(site, values, FRONTEND.apply(op, args, site.targets(values), anchors))
    if not is_ordinary or (site.is_activation and site.out and len(op.outputs) > 1 and needing_grad(values)):
        return _unusual(site, values)
    if site.is_activation and site.out and needing_grad(values) and _shares_with_x(site, values):
        return prepared.call(*_apart_from_x(site, values))

    decide = partial(_decide, site, cuts={})
    kept = decide(values)
    run, kinds, in_place = _prepare(site, values, kept, True), keeping.deciding(site, kept), bool(kept and site.out)
    kinds += [int] * bool(site.ints and keeps_integers(op, values[site.inputs[0]]))
    by_numbers = not (in_place or any(issubclass(kind, Tensor) for kind in kinds))

    def outcome(values: Sequence[Any]) -> object:
        return _has_large_ints(site, values) or decide(values)

    prepared.add(values, run, Decision(outcome, kept, by_numbers) if kinds or in_place else None)
    values = with_addresses(site, values)
    return named(op, run, *values) if private.is_profiling() and not (kept or site.is_inner) else run(*values)


def _has_large_ints(site: Site, values: Sequence[Any]) -> bool:
    has_any = site.op.integers and any(map(needs_an_array, (*values, *site.constants)))
    return has_any and keeps_integers(site.op, values[site.inputs[0]])


def _with_ints_as_tensors(site: Site, values: Sequence[Any]) -> Any:
    op, args = site.op, FRONTEND.arguments(site, values)
    checks.parameters(op, args)  # which it could not do with tensors on a device
    for k, arg in enumerate(args):
        if needs_an_array(arg):
            args[k] = torch.full((), arg, dtype=torch.int64 if arg < 2**63 else torch.uint64, device=args[0].device)
    return FRONTEND.answer(site, values, FRONTEND.apply(op, args, [values[position] for position in site.out]))


def _decide(site: Site, values: Sequence[Any], cuts: dict[tuple[int, ...], Scheme]) -> Kept | None:
    """Check all but the layouts, and say what autograd is to keep, if it records. `cuts` is for these layouts."""
    op, args, out = site.op, FRONTEND.arguments(site, values), [values[position] for position in site.out]
    checks.parameters(op, args)
    checks.writable(op, out)
    if not (needing_grad(values) and op.reals):
        return None
    if site.is_activation:
        if out and _shares_with_x(site, values):
            return None  # which differs from what was prepared
        is_view = bool(out) and checks.is_rebasable_view(op, out[0])
        if (wrt := needing_grad(args)) not in cuts:
            cuts[wrt] = keeping.smallest(site, values, args, wrt)
        return keeping.kept_of(site, args, wrt, is_view, cuts[wrt])
    checks.unrecorded(op, out)
    return Kept(needing_grad(args))


def _prepare(site: Site, values: Sequence[Any], kept: Kept | None, plain: bool) -> Function:
    """The call as a function of values like these, and if they are plain of their addresses."""
    lines, args = Lines([*site.names, *site.addresses] if plain else site.names), FRONTEND.arguments(site, values)
    forward = site._replace(op=kept.scheme.forward) if kept and kept.scheme else site
    anchors = [ANCHOR] if kept and kept.anchored else []
    results = add_kernel(lines, forward, values, args, anchors) if plain else None
    if results is None:
        results = [f"r{k}" for k in range(len(forward.op.like) + len(anchors))]
        lines.add(f"{listed(results)}= {lines.name(partial(_indirectly, forward, anchors))}({listed(site.names)})")
    if kept:
        return record_of(site.op, FRONTEND, site, kept).function(lines, results, args)
    return lines.returning(answer(site, results))


def _indirectly(site: Site, anchors: Sequence[Any], *values: Any) -> Sequence[Tensor]:
    results = execute(site.op, args := FRONTEND.arguments(site, values), [values[k] for k in site.out])
    results = FRONTEND.answer(site._replace(several=True), values, results)
    return [*results, *[args[0].new_empty(0, dtype=torch.float32) for _ in anchors]]


def _unusual(site: Site, values: Sequence[Any]) -> Any:
    """On tensors that are not plain, or while PyTorch is watching."""
    values = values if private.is_transforming() else [*map(_alive, values)]
    args, out = FRONTEND.arguments(site, values), [values[position] for position in site.out]
    if any(isinstance(value, Tensor) and value.is_nested for value in values):
        return FRONTEND.answer(site, values, _nested(site, args, out))
    if private.is_transforming() or may_have_tangents() or is_exporting() or any(map(batching.is_legacy, args)):
        return _transformed(site, values, args, out)
    if site.is_activation and out and needing_grad(values):
        values = _apart_from_x(site, values)
        # A compiler or a subclass has to see the write, and a Function that writes into a view has no other output.
        if not is_plain(out[0]) or len(site.op.outputs) > 1:
            checks.writable(site.op, out)
            checks.is_rebasable_view(site.op, out[0])
            results = FRONTEND.activate(site.op, spared(FRONTEND.arguments(site, values), out), site.save)
            return FRONTEND.answer(site, values, copied(site.op, args, results, out))
    return _prepare(site, values, _decide(site, values, {}), False)(*values)


def _transformed(site: Site, values: Sequence[Any], args: Sequence[Any], out: Sequence[Tensor]) -> Any:
    """More than reverse-mode autograd may follow the call, so the inputs are kept, and no kernel writes into `out`."""
    op, is_recorded = site.op, bool(needing_grad(values))
    checks.parameters(op, args)
    checks.writable(op, out)
    checks.unrecorded(op, site.targets(values) if is_recorded else ())
    if out:
        results: Sequence[Tensor] = copied(op, args, FRONTEND.apply(op, spared(args, out)), out)
    elif private.is_transforming():
        results = transforms.call(FRONTEND, op, args)
    elif any(map(batching.is_legacy, args)):
        results = batching.legacy(op, args, partial(FRONTEND.apply, anchors=[values[k] for k in site.anchors]))
    else:  # torch.jit.trace would record a Function as a call to Python
        records = (is_recorded or may_have_tangents()) and not torch.jit.is_tracing()
        kept = Kept(needing_grad(args), for_tangents=may_have_tangents()) if records else None
        return _prepare(site, values, kept, False)(*values)
    return FRONTEND.answer(site, values, results)


def _nested(site: Site, args: Sequence[Any], out: Sequence[Tensor]) -> Sequence[Tensor]:
    op = site.op
    if not site.is_activation:
        if out:
            raise TypeError(f"{op.name}: out cannot be used with nested tensors")
        return nested.mapped(op, args, partial(FRONTEND.apply, op))
    dense = spared(args, out) if needing_grad(args) else args
    y, *others = nested.mapped(op, dense, lambda each: FRONTEND.activate(op, each, site.save))
    return [out[0].copy_(y) if out else y, *others]


def _alive(value: Any) -> Any:
    """Without the wrapper of a torch.func transform that has ended, which any operation takes off."""
    is_wrapped = type(value) is Tensor and torch.func.debug_unwrap(value, recurse=False) is not value
    return value.view_as(value) if is_wrapped and not private.has_memory(value) else value


def _shares_with_x(site: Site, values: Sequence[Any]) -> list[int]:
    """The other tensors that start where x does. Autograd would keep them, and an in-place call changes them."""
    x, others = values[site.out[0]], [(position, values[position]) for position in site.arrays[1:]]
    return [k for k, each in others if each is x or (are_plain((each, x)) and each.data_ptr() == x.data_ptr())]


def _apart_from_x(site: Site, values: Sequence[Any]) -> list[Any]:
    shared = _shares_with_x(site, values)
    return [value.clone() if position in shared else value for position, value in enumerate(values)]


def _holds_a_gradient(value: Any) -> bool:
    """Whether a nested list has a tensor whose gradient or tangent a copy of the list would lose."""
    if isinstance(value, Tensor):
        return bool(needing_grad([value])) or (may_have_tangents() and unpack_dual(value).tangent is not None)
    is_mixed = isinstance(value, list | tuple) and not {float, int}.issuperset(map(type, value))
    return is_mixed and any(map(_holds_a_gradient, value))


class TorchFrontend(Frontend):
    name = "PyTorch tensors"
    has_frames = True
    shape_key = attrgetter("shape")

    def adopt(self, value: Any, like: Any, label: str) -> Any:
        if not isinstance(value, int | float | list | tuple | np.generic):
            raise TypeError(f"{label} must be a tensor or a number, as others are tensors, got {type(value).__name__}")
        if _holds_a_gradient(value):
            raise TypeError(
                f"{label} must be a tensor or a list of numbers, got a list that holds a tensor that requires grad; "
                "use torch.stack"
            )
        try:
            return torch.tensor(value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{label} must be a list of numbers with a regular shape: {error}") from None

    def shape(self, array: Any) -> tuple[int, ...]:
        return nested.known_shape(array) if isinstance(array, Tensor) and array.is_nested else shape_of(array)

    def prepare(self, site: Site) -> Function:
        return _route(site.op, site)

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = (), anchors: Sequence[Any] = ()) -> Sequence[Any]:
        values = (*args, *out, *anchors)
        results: Sequence[Any] = _route_in_order(op, tuple(map(type, values)), len(anchors))(*values)
        return results

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Sequence[Any]:
        results: Sequence[Any] = _activation_route(op, tuple(map(type, args)), save, inplace)(*args)
        return results

    def unstack(self, array: Any) -> Sequence[Any]:
        return list(array.unbind())

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return torch.stack([*entries])

    def frame_shapes(self, args: Sequence[Any]) -> Sequence[Sequence[Any]]:
        found = super().frame_shapes(args)
        return export.free_to_grow(found) if torch.jit.is_tracing() else found

    def is_one(self, size: Any) -> bool:
        return shapes.surely(size == 1)

    def can_seed(self, op: Op, args: Sequence[Any]) -> bool:
        """The shards of a DTensor would all draw alike, and an exported program has no kernels."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        are_dense = all(
            (type(each) in PLAIN_TYPES or private.is_symbolic(each)) and not each.is_nested for each in tensors
        )
        return are_dense and not (is_exporting() or keeps_integers(op, args[0]))

    def seed(self, args: Sequence[Any]) -> Any:
        return torch.randint(2**63 - 1, (), device=device_of(args))

    def axis_order(self, array: Any) -> Sequence[int]:
        return shapes.axis_order(Operand(FLOAT32, tuple(array.shape), array.stride()), array.ndim)

    def layout(self, array: Any) -> Any:
        return array.shape, array.stride(), is_exporting()

    def before_update(self, array: Any, label: str) -> Any:
        if not isinstance(array, Tensor) or not array.is_floating_point() or array.requires_grad:
            raise TypeError(f"{label} is updated in place, so it must be a tensor of floats that needs no gradient")
        checks.updatable(array, label)
        return array.clone()

    def update_all(self, arrays: Sequence[Any], values: Sequence[Any]) -> None:
        if private.is_transforming():  # which may refuse any of the writes, so each is first made with the old values
            for array, value in zip(arrays, values, strict=True):
                array.copy_(torch.where(torch.zeros_like(value, dtype=torch.bool), value.detach(), array))
        for array, value in zip(arrays, values, strict=True):
            array.copy_(value.detach())

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        element_type(op, 0, x.dtype)
        draw = distributed().uniform if is_distributed(x) else torch.rand_like
        return low + (high - low) * draw(x, dtype=torch.promote_types(x.dtype, torch.float32))

    def negative_slopes(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        element_type(op, 0, x.dtype)
        numbers = not (isinstance(low, Tensor) or isinstance(high, Tensor))
        if not (numbers and is_plain(x)) or private.is_transforming() or may_have_tangents() or is_exporting():
            return self.uniform(op, x, low, high)
        # PyTorch's own op draws only for the elements that are not positive. This way one seed gives the same slopes.
        source = x.detach().to(torch.float32 if x.dtype is torch.float16 and x.is_cpu else x.dtype)
        slopes = torch.empty(x.shape, dtype=source.dtype, device=x.device)
        torch.ops.aten.rrelu_with_noise(source, slopes, low, high, True)
        return slopes


FRONTEND = TorchFrontend()
dispatcher.LIBRARY.impl("run", partial(transforms.autograd_kernel, FRONTEND), "Autograd", with_keyset=True)
