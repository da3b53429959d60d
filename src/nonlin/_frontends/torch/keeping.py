"""What autograd keeps of a call."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.torch import checks
from nonlin._frontends.torch.context import is_distributed
from nonlin._frontends.torch.library import operand_of
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme, required_scheme, schemes


def _default(op: Op, args: Sequence[Any], wrt: tuple[int, ...], inplace: bool) -> Scheme:
    """The smallest that gives the same bits as keeping the input. In place, the input would have to be copied."""
    available = schemes(op, wrt)
    preferred = [op.save, "mask"]
    if inplace:
        preferred = [op.save, "output", "mask"] if args[0]._is_view() else [op.save, "mask", "output"]
    for save in preferred:
        if save in available:
            backward = available[save].backward
            if checks.can_read(backward, args) and not checks.violation(backward, args):
                return available[save]
    return available["input"]


def scheme_for(op: Op, args: Sequence[Any], wrt: tuple[int, ...], save: str | None, inplace: bool) -> Scheme:
    if save is None:
        scheme = _default(op, args, wrt, inplace)
    else:
        scheme = required_scheme(op, wrt, save)
        checks.parameters(scheme.backward, args)
    # A mask has no placements to line a gradient up with. The input gives the same bits.
    return schemes(op, wrt)["input"] if scheme.save == "mask" and any(map(is_distributed, args)) else scheme


def stand_ins(scheme: Scheme, args: Sequence[Any]) -> dict[int, Any]:
    """By position, the layouts that are kept in place of the tensors which the backward pass does not read."""
    if scheme.save == "input":
        return {}
    unread = [k for k, arg in enumerate(args) if isinstance(arg, torch.Tensor) and k not in scheme.backward.used]
    return {position: operand_of(scheme.forward, position, args[position]) for position in unread}
