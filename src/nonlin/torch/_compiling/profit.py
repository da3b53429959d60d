"""A group's kernel, if it pays in time or in memory. `patch` goes by the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from nonlin._frontends.torch import shapes
from nonlin._frontends.torch.library import DTYPES
from nonlin._kernels.layout import NUMBER, Operand
from nonlin.torch._compiling import nodes, running
from nonlin.torch._compiling.keeping import Held, Keeping
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.partition import Group
from nonlin.torch._compiling.rounding import is_whole, rounded
from nonlin.torch._compiling.running import Runner, runner_of
from nonlin.torch._compiling.stretches import stretch_of

AMPLE = 4  # times the smallest stretch. A recipe, or a lone call that autograd records, costs about that much more.
_SMALL = "its tensors are too small for a kernel to pay"
_ALONE = "it stands alone, and PyTorch's own kernel is as fast"
# Alone, a call pays only if PyTorch takes several passes for it, or is slow to compute it.
_SLOW_ALONE = frozenset({
    "batch_norm", "celu", "dropout", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish", "instance_norm",
    "layer_norm", "log_sigmoid", "log_softmax", "logsumexp", "mish", "normalize", "prelu", "rms_norm", "selu",
    "silu", "softmax", "softmin", "softplus", "softsign", "tanh", "tanhshrink",
})  # fmt: skip


class Kernel(NamedTuple):
    runner: Runner
    held: Held | None  # if autograd records it
    examples: list[Operand]  # the lead and the inputs


def is_small(node: Node, times: int = 1) -> bool:
    """In every call. A size that is a symbol may be large in the next."""
    return all(isinstance(size, int) for size in nodes.shape(node)) and nodes.elements(node) < times * running.SMALLEST


def whole_of(group: Group) -> Node:
    return next(each for each in (*group.members, *group.inputs) if is_whole(each, group))


def kernel_for(
    group: Group, members: Mapping[Node, Member], roles: Keeping, eager: int, precision: str
) -> Kernel | str:
    """Or else why not. `eager` is the bytes that the original calls would keep, beyond what is held anyway."""
    inputs, outputs, whole = group.inputs, group.outputs, whole_of(group)
    if not outputs or is_small(whole):
        return _SMALL if outputs else "nothing reads its result"
    if not (working := [each for each in group.members if not members[each].is_free]):
        return _ALONE
    stretch = stretch_of(group.members, inputs, outputs, rounded(group, members))
    examples = [_example(each) for each in (whole, *inputs)]
    order = tuple(shapes.axis_order(examples[0], len(examples[0].shape)))
    wrt = tuple(k for k, each in enumerate(inputs, 1) if getattr(nodes.value(each), "requires_grad", False))
    try:
        runner = runner_of(stretch, roles, [each.shape for each in examples], order, precision)
        held = runner.kept(wrt) if any(map(nodes.is_recorded, outputs)) else None
    except (TypeError, ValueError) as error:
        return f"one kernel cannot hold these calls: {str(error).partition(': ')[2] or error}"
    saving = eager - held.size * nodes.elements(whole) if held else 0
    if saving < -nodes.nbytes(whole) / 8:
        return "fused, it would keep more for the backward pass"
    if saving < nodes.nbytes(whole) / 2 and len(working) == 1 and not nodes.name(working[0]).startswith("nonlin."):
        is_product = nodes.name(working[0]) == "mul" and sum(nodes.tensor(each) is not None for each in inputs) > 1
        if not (is_product or nodes.name(working[0]) in _SLOW_ALONE):
            return _ALONE
        if held and is_small(whole, AMPLE):
            return _SMALL
    return Kernel(runner, held, examples)


def _example(node: Node) -> Operand:
    """Its sizes and strides in the call that is being compiled."""
    if not isinstance(x := nodes.value(node), torch.Tensor):
        return NUMBER
    return Operand(DTYPES[x.dtype], tuple(map(nodes.hint, x.shape)), tuple(map(nodes.hint, x.stride())))
