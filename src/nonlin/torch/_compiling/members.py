"""The nodes that a stretch can hold, and for any other the reason, in a user's words."""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from nonlin._definition.compiling import activation_behind
from nonlin._frontends.torch import devices, private
from nonlin._ir.walk import topological
from nonlin._kernels.framing import has_own_shapes
from nonlin._operations import calls
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.storages import Storages
from nonlin.torch._compiling.stretches import Stretch, pure_call, stretch_of

_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool})
_JUMPS = frozenset({"floor", "round", "mod", "amax"})  # and every condition


class Member(NamedTuple):
    domain: nodes.Shape  # the elements that it runs over
    kind: Hashable  # its device, and whether it computes in float64
    reduces: bool  # and then its first argument has the domain's shape
    draws: bool
    jumps: bool  # its value or its slope does, so rounding an operand otherwise would matter
    is_free: bool  # it computes nothing

    def takes(self, shape: nodes.Shape, model: Member) -> bool:
        """Whether it can read a value of this shape within a stretch that has the domain and the kind of `model`."""
        if self.kind != model.kind:
            return False
        if self.reduces:
            return shape == model.domain == self.domain
        if self.domain == model.domain:
            return len(shape) in (0, len(self.domain))
        return shape == self.domain and not self.draws  # arithmetic on a statistic


class _Facts(NamedTuple):
    reduces: bool
    draws: bool
    jumps: bool


@cache
def _facts(alone: Stretch) -> _Facts | str:
    try:
        variant = alone.variant
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        return re.sub(r"^([\w+.]+: )+", "", str(error)).replace("a formula", "a kernel")
    exprs = topological(variant.op.outputs)
    if any(axis is not None for axis in variant.op.axes) or variant.vectors:
        return "it takes a tensor apart"
    if any((low.attr, high.attr) != (0, 1) for low, high in variant.draws):
        return "its random numbers have to be PyTorch's"
    jumps = any(expr.is_condition or expr.op in _JUMPS for expr in exprs)
    return _Facts(has_own_shapes(variant.op), bool(variant.draws), jumps)


def _unsuited(node: Node) -> str | None:
    """What a kernel could not read or write."""
    for each in (node, *node.all_input_nodes):
        x = nodes.value(each)
        if type(x) in (torch.SymInt, torch.SymFloat, int, float) and each is not node:
            continue
        if not isinstance(x, torch.Tensor):
            return "it gives no single tensor" if each is node else f"it takes a {type(x).__name__}"
        if x.dtype not in _DTYPES:
            return f"it works on {x.dtype}"
        if not (private.is_symbolic(x) or type(x) is torch.Tensor) or x.layout is not torch.strided or x.is_nested:
            return "it works on a tensor subclass, or a sparse or nested tensor"
        if nodes.elements(each) == 0:
            return "a tensor is empty"
    return None


def _is_in_table(called: Any) -> bool:
    return called is None or calls.torch_entry(called) is not None


def _own_call(node: Node) -> str | None:
    _, method, _, kwargs = node.args
    options: Any = kwargs
    if method != "__call__" or any(options.get(name) is not None for name in ("save", "precision")):
        return "it is given options of its own, so it runs its own kernel"
    return None


def member(node: Node, storages: Storages, *, dropout: bool) -> Member | str:
    if isinstance(found := taken_alone(node, dropout=dropout), str):
        return found
    if not devices.serving(y := nodes.value(node)):
        return f"nonlin has no kernels for {y.device}"
    if storages.is_view(node) and nodes.out_of_place(node):
        return "it overwrites a tensor that is visible elsewhere"
    if storages.is_view(node) and not storages[node].is_private():
        return "it gives a view of a tensor that is visible elsewhere"
    return found


def taken_alone(node: Node, *, dropout: bool) -> Member | str:
    """Whatever its device, and whatever memory its tensors share."""
    if not nodes.is_understood(node):
        return "nonlin does not know it, so nothing is fused across it"
    if activation_behind(node.target, node.args) is not None:
        if reason := _own_call(node):
            return reason
    elif not node.args and calls.torch_entry(nodes.function(node)) and "input" in node.kwargs:
        return "its tensor is passed by keyword"
    elif not (node.args and nodes.tensor(node) is not None and _is_in_table(pure_call(node)[0])):
        return "it has no element-wise form"
    if reason := _unsuited(node):
        return reason
    operands = nodes.operands(node)
    floats = [x for x in map(nodes.value, (node, *operands)) if x.is_floating_point()]
    widths = {x.dtype is torch.float64 for x in [x for x in floats if x.ndim] or floats}
    if len(widths) > 1 or not operands:
        return "it mixes float64 with other types" if operands else "it makes a new tensor"
    if len(statistics := nodes.updated(node)) > len({*statistics}):
        return "its running mean and variance are one tensor"
    if isinstance(facts := _facts(stretch_of([node], node.all_input_nodes, [node])), str):
        return facts
    if facts.draws and not dropout:
        return "the option dropout=False keeps its random numbers as they were"
    kind = nodes.value(node).device, True in widths
    is_free = pure_call(node)[0] is None or nodes.name(node) == "detach"
    return Member(nodes.shape(operands[0] if facts.reduces else node), kind, *facts, is_free)
