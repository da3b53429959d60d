"""Calls that the operation table lacks, written with calls that it has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from nonlin._frontends.torch import devices
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.editing import GATES, Editor, called, is_pointwise, require, strides, substituted

_SHORTEST = 32  # with fewer rows or classes, the numbers that are kept for each would count
_MOST_CLASSES = 2**24  # float32 holds every whole number up to this
_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "truediv"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


def unmask(editor: Editor) -> None:
    for node in editor.calls():
        rewrite = _REWRITES.get(nodes.name(node))
        if rewrite and node.args and editor.is_large(node, 0) and any(map(editor.is_large, node.all_input_nodes)):
            with editor.attempt(node):
                rewrite(editor, node)


def _global_pool(editor: Editor, node: Node) -> None:
    """A mean, which the stretch before it can take along."""
    x, y, rank = node.all_input_nodes[0], nodes.value(node), int(nodes.name(node)[-2])
    require(nodes.shape(node)[-rank:] == (1,) * rank and y.dtype is nodes.value(x).dtype and y.ndim == rank + 2)
    require(len(node.all_input_nodes) == 1 and editor.member(x) and not editor.storages[x].is_shown)
    require((storage := editor.storages[node]).is_private())
    axes = tuple(range(2, y.ndim))
    if nodes.hint(y.stride(-1)) == 1:
        mean = editor[x].mean(axes, keepdim=True)
    else:  # strides of axes of size 1 are what tells a convolution that it is in channels_last
        mean = editor[x].mean(axes)[(slice(None), *[None] * rank)].movedim(-1, 1)
    require([*map(nodes.hint, nodes.value(mean.node).stride())] == [*map(nodes.hint, y.stride())])
    editor.storages[mean.node].is_kept = storage.is_kept
    editor.replace(node, mean.node)


def _cross_entropy(editor: Editor, node: Node) -> None:
    """The backward pass of nll_loss fills an array of the logits' size with zeros. So a stretch picks each row's term,
    and nll_loss gets only those. It still weighs them, and still refuses a target that is out of range."""
    require(node.target is functional.cross_entropy)
    given = inspect.signature(functional.cross_entropy).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    x, target, weight, size_average, ignored, reduce, reduction, smoothing = given.args
    require(weight is size_average is reduce is None and smoothing == 0 and type(ignored) is int)
    require(editor.is_large(x, 16) and len(nodes.shape(x)) == 2 and editor.is_large(target, 0))
    logits, loss, count = nodes.value(x), nodes.value(node), nodes.shape(x)[1]
    require(isinstance(count, int) and count <= _MOST_CLASSES and min(map(nodes.hint, logits.shape)) >= _SHORTEST)
    require(nodes.value(target).dtype is torch.int64)
    require(loss.requires_grad and devices.serving(logits) and strides(logits)[-1] == 1)

    exact, target = torch.promote_types(loss.dtype, torch.float32), editor[target]
    is_counted = (target >= 0) & (target < count) & (target != ignored)
    column = target.masked_fill(is_counted, int(ignored == 0))
    classes, wanted = editor.call(torch.arange, count, dtype=exact, device=logits.device), target.to(exact)[:, None]
    logs = (editor[x] if logits.dtype is loss.dtype else editor[x].to(loss.dtype)).log_softmax(1)
    is_wanted = classes == wanted
    terms = torch.where(is_wanted, logs, 0.0).sum(1, keepdim=True).expand(-1, 2)
    new = editor.call(functional.nll_loss, terms, column, ignore_index=ignored, reduction=reduction).node
    require(nodes.value(new).dtype is loss.dtype)
    for each in (logs, is_wanted, column):
        editor.storages[each.node].is_kept = True
    editor.take_over(node, new)


def _halves(editor: Editor, node: Node, x: Any, axis: Any) -> tuple[Any, Any]:
    """Their gradients then have to be concatenated, which pays only if a neighbour joins the stretch."""
    require(isinstance(x, Node) and editor.is_large(x, 2) and editor.storages[x].is_unwritten() and type(axis) is int)
    require(devices.serving(nodes.value(x)) and nodes.value(x).dtype is nodes.value(node).dtype)
    is_continued = not editor.storages[node].is_shown and any(map(editor.member, node.users))
    require(is_continued or (editor.member(x) and is_pointwise(x) and editor.storages[x].is_private()))
    halves = editor[x].split([nodes.value(node).shape[axis]] * 2, axis)
    return halves[0], halves[1]


def _glu(editor: Editor, node: Node) -> None:
    up, gate = _halves(editor, node, node.args[0], nodes.argument(node, 1, "dim", -1))
    share = gate.sigmoid()
    new = (up * share).node
    require(strides(nodes.value(new)) == strides(nodes.value(node)))
    editor.storages[share.node].is_kept = nodes.value(node).requires_grad
    editor.take_over(node, new)


def _packed_gate(editor: Editor, node: Node) -> None:
    """One of nonlin's own, which also takes its two halves apart."""
    given: Any = node.args
    handle, method, args, kwargs = given
    require(method == "__call__" and len(args) == 1 and {*kwargs} <= {"approximate"})
    node.args = handle, method, tuple(half.node for half in _halves(editor, node, args[0], -1)), kwargs
    editor.changed(node)


def _integer_operands(editor: Editor, node: Node) -> None:
    """The cast that PyTorch makes of a small operand, such as a mask, becomes a node."""
    operands = nodes.operands(node)
    whole = [arg for arg in operands if nodes.value(arg).dtype in _INTEGERS]
    require(len(operands) == 2 and len(whole) == 1 and not nodes.out_of_place(node))
    (integers,), (floats,) = whole, (arg for arg in operands if arg not in whole)
    require(nodes.value(floats).is_floating_point() and nodes.shape(integers) and editor.is_large(integers, 0))
    require(8 * nodes.elements(integers) <= nodes.elements(floats))
    require(editor.member(floats) or any(map(editor.member, node.users)))
    cast = editor[integers].to(nodes.value(floats).dtype).node
    args, kwargs = substituted(node, {integers: cast})
    y = called(node.target, args, kwargs)
    require(y.dtype is nodes.value(node).dtype and strides(y) == strides(nodes.value(node)))
    editor.storages[cast].is_kept = editor.storages[integers].is_kept
    node.args, node.kwargs = args, kwargs
    editor.changed(node)


_REWRITES: dict[str, Callable[[Editor, Node], Any]] = {
    "cross_entropy": _cross_entropy,
    "glu": _glu,
    **dict.fromkeys(GATES, _packed_gate),
    **{f"adaptive_avg_pool{rank}d": _global_pool for rank in (1, 2, 3)},
    **dict.fromkeys(_ARITHMETIC | _COMPARISONS, _integer_operands),
}
