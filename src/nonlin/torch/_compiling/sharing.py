"""Equal calls on the same operands are made once."""

from __future__ import annotations

from collections.abc import Hashable

from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.editing import Editor


def share_results(editor: Editor) -> None:
    storages, ends, known = editor.storages, _ends(editor), dict[Hashable, Node]()
    for node in editor.calls():
        written = [*node.all_input_nodes[:1]] if nodes.out_of_place(node) else []
        if any(storage.is_foreign for storage in storages.behind([*written, *nodes.updated(node)])):
            known.clear()  # any other argument of the graph may share that memory
        if written or nodes.tensor(node) is None or storages.is_view(node) or not storages[node].is_private():
            continue
        # Sharing a node of autograd's graph must not make the second of two backward passes find it freed.
        saves = nodes.value(node).requires_grad and nodes.name(node) != "to"
        call = node.target, repr(node.args), repr(node.kwargs)
        key = *call, editor.section[node], ends.get(node, 0) if saves else None
        if key in known and _can_serve(editor, known[key], node):
            storages[known[key]].is_kept |= storages[node].is_kept
            editor.merge(node, known[key])
        else:
            known[key] = node


def _can_serve(editor: Editor, first: Node, second: Node) -> bool:
    """It pays if both would be written out, and the first has to last until the second anyway."""
    storages, member = editor.storages, editor.member(first)
    if (
        member is None
        or member.draws
        or not all(each.is_unwritten() for each in storages.behind(first.all_input_nodes))
    ):
        return False
    if any(all(map(editor.member, storages[each].readers)) for each in (first, second)):
        return False
    last = max(map(editor.position.__getitem__, storages[first].readers))
    return storages[first].is_kept or last > editor.position[second]


def _ends(editor: Editor) -> dict[Node, int]:
    """For each node a bit for each shown tensor from which a backward pass would reach it."""
    ends: dict[Node, int] = {}
    for number, node in enumerate(reversed(editor.graph.nodes)):
        ends[node] = 0
        if nodes.is_recorded(node):
            for user in node.users:
                ends[node] |= ends[user] if nodes.is_understood(user) else 1 << number
    return ends
