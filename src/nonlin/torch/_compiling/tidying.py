"""Rewrites that change nothing but rounding, and clear the way for fusion."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from nonlin._frontends.torch.private import Captured
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.disguises import unmask
from nonlin.torch._compiling.editing import Editor, is_evident, is_pointwise, made, replace
from nonlin.torch._compiling.pieces import join_slices, raise_splits
from nonlin.torch._compiling.sharing import share_results
from nonlin.torch._compiling.storages import Storages
from nonlin.torch._compiling.views import move_views

_LOWERED = nodes.PRODUCTS | {"scaled_dot_product_attention"}  # autocast gives these their operands in 16 bits


def tidy(graph: Graph, captured: Captured) -> Storages:
    _settle_numbers(graph)
    _follow_writes(graph)
    storages = Storages(graph, captured)
    _drop_identities(graph, storages)
    _show_autocasts(graph, storages)
    editor = Editor(graph, storages)
    for rewrite in (_drop_unread, unmask, join_slices, raise_splits, share_results, move_views):
        rewrite(editor)
    _equate_sizes(graph)
    return storages


def _settle_numbers(graph: Graph) -> None:
    """Numbers that Dynamo has guarded on become constants. Other sizes are read from the first tensor that has them, so
    that none has to be written out for its size."""
    known: dict[Hashable, Node | tuple[Node, int]] = {}
    for node in [*graph.nodes]:
        found = nodes.value(node)
        if isinstance(found, Tensor):
            for axis, size in enumerate(() if found.is_nested or _changes_shape(node) else nodes.shape(node)):
                known.setdefault(size, (node, axis))
        elif type(found) in (torch.SymInt, torch.SymFloat) and nodes.is_understood(node):
            expr, source = found.node.expr, known.setdefault(nodes.symbol(found), node)
            if node.op == "placeholder":
                known[nodes.symbol(found)] = node
            elif expr.is_number:
                replace(node, (int if type(found) is torch.SymInt else float)(expr))
            elif source is not node and type(found) is torch.SymInt:
                with graph.inserting_before(node):
                    replace(node, source if isinstance(source, Node) else made(graph, "size", source, found, node))
    for node in reversed(graph.nodes):
        is_size = isinstance(nodes.value(node), torch.Size | torch.SymInt) and nodes.name(node) in ("size", "getitem")
        if is_size and not node.users and node.op != "placeholder":
            graph.erase_node(node)


def _changes_shape(node: Node) -> bool:
    """As by unsqueeze_. Its fake value then has the shape that it ends with."""
    return any(not nodes.is_understood(user) and nodes.value(user) is nodes.value(node) for user in node.users)


def _follow_writes(graph: Graph) -> None:
    """What reads a tensor after an in-place call reads that call's result instead, which is the same object."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if nodes.is_understood(node) and nodes.out_of_place(node):
            target: Any = node.args[0]
            for user in [user for user in target.users if order[user] > order[node]]:
                user.replace_input_with(target, node)


def _drop_identities(graph: Graph, storages: Storages) -> None:
    """Calls that return their argument go, and any other change of dtype alone becomes x.to(dtype)."""
    for node in [*graph.nodes]:
        x, y = nodes.tensor(node.args[0] if node.args else None), nodes.tensor(node)
        if x is None or y is None or not nodes.is_understood(node):
            continue
        if node.target is functional.dropout and nodes.dropout_is_idle(node):
            storages.remove(node)
            replace(node, node.args[0])
        elif node.op == "call_method" and node.target in nodes.CASTS and _is_plain_cast(node, x, y):
            if x.dtype is y.dtype:
                storages.remove(node)
                replace(node, node.args[0])
            else:
                node.target, node.args, node.kwargs = "to", (node.args[0], y.dtype), {}


def _is_plain_cast(node: Node, x: Tensor, y: Tensor) -> bool:
    is_copied = any(each is True for each in node.args) or not {"dtype", "device", "non_blocking"} >= {*node.kwargs}
    return x.device == y.device and x.layout is y.layout and not is_copied


def _show_autocasts(graph: Graph, storages: Storages) -> None:
    """The cast that autocast makes of an activation becomes a node, so that it can be fused and have a recipe."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    for node in [*graph.nodes]:
        if not nodes.is_understood(node):
            casts.clear()
        if not (nodes.is_understood(node) and nodes.name(node) in _LOWERED):
            continue
        if (y := nodes.tensor(node)) is None or y.dtype not in (torch.float16, torch.bfloat16):
            continue
        operands = [arg for arg in node.args[:3] if isinstance(arg, Node) and nodes.tensor(arg) is not None]
        for arg in dict.fromkeys(operands):
            x, storage = nodes.value(arg), storages[arg]
            if x.dtype is not torch.float32 or storage.is_parameter or storage.writers:
                continue
            if (arg, y.dtype) not in casts:
                with graph.inserting_before(node):
                    casts[arg, y.dtype] = cast = made(graph, "to", (arg, y.dtype), x.to(y.dtype), node)
                storages.add(cast)
            is_needed = any(nodes.value(other).requires_grad for other in operands if other is not arg)
            storages[casts[arg, y.dtype]].is_kept |= y.requires_grad and (is_needed or "conv" in nodes.name(node))
            node.replace_input_with(arg, casts[arg, y.dtype])


def _drop_unread(editor: Editor) -> None:
    """Members that nothing reads would bring their operands, and those their axes, into a stretch."""
    for node in reversed([*editor.calls()]):
        if node.users or nodes.tensor(node) is None or nodes.out_of_place(node) or nodes.updated(node):
            continue
        if (found := editor.member(node)) and not found.draws:
            editor.replace(node, None)


def _equate_sizes(graph: Graph) -> None:
    """Sizes that broadcast against each other get one symbol, as the two chunks of an axis do. Dynamo has guarded on
    their being equal, but that does not always show in their expressions."""
    same: dict[Hashable, Hashable] = {}

    def root(size: Hashable) -> Hashable:
        return root(same[size]) if size in same else size

    tensors = {node: x for node in graph.nodes if (x := nodes.tensor(node)) is not None and not x.is_nested}
    for node in [
        node for node in tensors if node.op.startswith("call") and nodes.is_understood(node) and is_pointwise(node)
    ]:
        for x in [tensors[arg] for arg in node.all_input_nodes if arg in tensors and nodes.name(node) != "to"]:
            for pair in zip(reversed(x.shape), reversed(tensors[node].shape), strict=False):
                a, b = (root(nodes.symbol(size)) for size in pair)
                if a != b and not isinstance(a, int) and all(map(is_evident, pair)) and nodes.hint(pair[0]) > 1:
                    same[a] = b
    for node in tensors if same else ():
        node.meta["shape"] = tuple(map(root, nodes.shape(node)))
