"""What autograd keeps of a call."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from nonlin._frontends import requirements
from nonlin._frontends.base import Site
from nonlin._frontends.torch import checks, portable, shapes
from nonlin._frontends.torch.context import is_distributed
from nonlin._frontends.torch.library import operand_of
from nonlin._frontends.torch.recording import Kept
from nonlin._kernels import saving
from nonlin._kernels.dtypes import NUMBER
from nonlin._kernels.frames import View, span_of
from nonlin._kernels.op import Op
from nonlin._kernels.prices import Weight
from nonlin._kernels.saving import Scheme

_LEAST_SHARE = 12  # binary places; shares are powers of two, so that few sizes need a cut of their own


def smallest(site: Site, values: Sequence[Any], args: Sequence[Any], wrt: tuple[int, ...]) -> Scheme:
    """The cut for tensors of these shapes and dtypes. A broadcast Parameter is free, since its module holds it."""
    op, whole = site.op, shapes.broadcast_shape(site.op, args)
    weights, shares = [], _loop_shares(op, whole)
    for position, arg in enumerate(args):
        if not isinstance(arg, torch.Tensor):
            weights.append(Weight(NUMBER, 0))
            continue
        share = _share(arg, whole) if op.frame is None else _framed_share(arg, op.frame.inputs[position], shares)
        dtype, share = operand_of(op, position, arg).dtype, len(op.pieces(position)) * share
        is_free = share < 1 and isinstance(values[site.inputs[position]], torch.nn.Parameter)
        weights.append(Weight(dtype if arg.ndim else NUMBER, 0 if is_free else share * dtype.size))
    if op.frame is not None and portable.serves(args):  # it corrects a mean from the data, so a sum is not enough
        shares = (1,) * len(shares)
    return saving.smallest(op, wrt, tuple(weights), operand_of(op, 0, args[0]).dtype, shares)


def _places(size: Any) -> int:
    return max(size.bit_length() - 1, 0) if isinstance(size, int) else _LEAST_SHARE


def _loop_shares(op: Op, whole: Sequence[Any]) -> tuple[float, ...]:
    """An argument that is not read may have loops of its own, which count for nothing."""
    if op.frame is None:
        return ()
    read = {loop for position in op.used for loop in span_of(op.frame.inputs[position])}
    return tuple(0.5 ** min(_places(size), _LEAST_SHARE) if loop in read else 1 for loop, size in enumerate(whole))


def _framed_share(tensor: torch.Tensor, view: View, shares: Sequence[float]) -> float:
    stored = span_of(
        tuple(axis for axis, step in zip(view, tensor.stride(), strict=True) if not shapes.surely(step == 0))
    )
    return prod(share for loop, share in enumerate(shares) if loop not in stored)


def _share(tensor: torch.Tensor, whole: Sequence[Any]) -> float:
    """About how many elements it has in memory for each of the result's."""
    strides = (0,) * (len(whole) - tensor.ndim) + tensor.stride()
    moving = {axis for axis, size in enumerate(tensor.shape, len(whole) - tensor.ndim) if not shapes.surely(size == 1)}
    places = sum(_places(size) for k, size in enumerate(whole) if k not in moving or shapes.surely(strides[k] == 0))
    return 0.5 ** min(places, _LEAST_SHARE)


def _preferred(site: Site, wrt: tuple[int, ...], is_view: bool) -> list[Scheme]:
    """What goes before the smallest cut. In place, x would have to be copied, and a view can have no second output."""
    op = site.op
    if site.save is not None:
        return [saving.required_preset(op, wrt, site.save)]
    order = ("output", "mask", "input") if is_view else ("mask", "output") if site.out else ()
    return [scheme for save in (op.save, *order) if save and (scheme := saving.preset(op, wrt, save))]


def kept_of(site: Site, args: Sequence[Any], wrt: tuple[int, ...], is_view: bool, cut: Scheme) -> Kept:
    """For an activation. `is_view` says that it overwrites one."""
    op = site.op
    for scheme in (*_preferred(site, wrt, is_view), cut):
        if scheme.needs and site.save is not None:
            checks.parameters(scheme.needs, args)
        elif scheme.needs and (not checks.can_read(scheme.needs, args) or checks.violation(scheme.needs, args)):
            continue
        break
    if any(map(is_distributed, args)) and scheme.results != (0,):  # a layout has no placements to give to a gradient
        scheme = saving.everything(op)
    leads_back = scheme.inputs.issuperset(wrt) or any(index in scheme.forward.reals for index in scheme.results)
    return Kept(wrt, scheme, anchored=not (leads_back or is_view))


def deciding(site: Site, kept: Kept | None) -> list[type]:
    """The types of the caller's values on which the call's validity, or what is kept of it, depends."""
    candidates = _preferred(site, kept.wrt, False) if kept and kept.scheme else []
    ops = site.op, *(each.needs for each in candidates if each.needs)
    subjects = {k for op in ops for k in requirements.subjects(op)}
    return [site.kinds[site.inputs[k]] for k in subjects if site.inputs[k] < len(site.kinds)]
