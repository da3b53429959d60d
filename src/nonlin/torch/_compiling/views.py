"""Take a view out from between two members, which it would keep apart.

An element-wise call can be made in any arrangement of its axes: f(a, b) is back(f(forth(a), forth(b))). So the members
on one side of the view are made in the axes of the other side, and that view cancels. No call changes its place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.editing import Editor, called, is_pointwise, require, share_memory, strides, substituted

_PERMUTING = frozenset({"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t"})
_REGROUPING = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})


class _Permutation(NamedTuple):
    order: tuple[int, ...]

    @property
    def inverse(self) -> _Permutation:
        return _Permutation(tuple(map(self.order.index, range(len(self.order)))))

    def __call__(self, x: Any, shape: nodes.Shape) -> Any:
        missing = len(self.order) - len(shape)
        return (x[(None,) * missing] if missing else x).permute(self.order)


class _Regrouping(NamedTuple):
    """The same elements in the same order."""

    old: Sequence[Any]
    new: Sequence[Any]

    @property
    def inverse(self) -> _Regrouping:
        return _Regrouping(self.new, self.old)

    def __call__(self, x: Any, shape: nodes.Shape) -> Any:
        """Of the axes that are merged, an operand has to run along all or none."""
        shape, sizes = (1,) * (len(self.old) - len(shape)) + shape, [1] * len(self.new)
        for old, new in self._runs():
            is_spanned = {shape[axis] != 1 for axis in old}
            require(len(is_spanned) == 1)
            for axis in new if True in is_spanned else ():
                sizes[axis] = self.new[axis]
        return x.reshape(sizes)

    def _runs(self) -> Iterator[tuple[list[int], list[int]]]:
        """The shortest runs of old and of new axes that hold the same elements.

        The symbols have to prove that for all runs but one, for which it then follows.
        """
        sides, doubts = (self.old, self.new), 0
        left = [[axis for axis, size in enumerate(side) if nodes.symbol(size) != 1] for side in sides]
        while any(left):
            runs, counts = (list[int](), list[int]()), [1, 1]
            while not runs[0] or nodes.hint(counts[0]) != nodes.hint(counts[1]):
                k = int(nodes.hint(counts[1]) < nodes.hint(counts[0]))
                require(left[k])
                runs[k].append(left[k].pop(0))
                counts[k] *= sides[k][runs[k][-1]]
            doubts += nodes.symbol(counts[0]) != nodes.symbol(counts[1])
            require(doubts <= 1)
            yield runs


_Axes = _Permutation | _Regrouping


def move_views(editor: Editor) -> None:
    """Up where that is possible, and else down. Of several views in a row, each move brings the next one into reach."""
    for view in editor.calls():
        if (axes := _between_members(editor, view)) and editor.member(source := _source(view)):
            with editor.attempt(view):
                require(nodes.shape(source) == editor.member(source).domain)  # type: ignore[union-attr]
                _remake(editor, _neighbours(editor, [source]), axes, view)
    for view in reversed([*editor.calls()]):
        if view in editor.position and (axes := _between_members(editor, view)):
            with editor.attempt(view):
                _remake(editor, _neighbours(editor, _continuing(editor, view)), axes.inverse, view)


def _source(view: Node) -> Node:
    return view.all_input_nodes[0]


def _axes(editor: Editor, node: Node) -> _Axes | None:
    """For a view that has each element of its source once."""
    name, x, y = nodes.name(node), nodes.tensor(node.args[0] if node.args else None), nodes.tensor(node)
    if x is None or y is None or not (x.ndim and y.ndim and x.dtype is y.dtype and node.op.startswith("call")):
        return None
    if not (nodes.is_understood(node) and editor.storages.is_view(node)):
        return None
    if name in _REGROUPING or (name == "getitem" and _only_adds_axes(node.args[1])):
        return _Regrouping(x.shape, y.shape)
    if (name in _PERMUTING or (node.args[1] if name == "getattr" else name) == "mT") and len(node.all_input_nodes) == 1:
        numbered = torch.empty(tuple(range(x.ndim)), device="meta")
        return _Permutation(tuple(nodes.function(node)(numbered, *node.args[1:], **node.kwargs).shape))
    return None


def _only_adds_axes(index: Any) -> bool:
    return all(each in (None, ..., slice(None)) for each in (index if isinstance(index, tuple) else [index]))


def _between_members(editor: Editor, view: Node) -> _Axes | None:
    if not (editor.is_large(view) and (axes := _axes(editor, view)) and editor.storages[view].is_private()):
        return None
    producer = editor.storages[view].nodes[0]
    if not editor.member(producer) or editor.member(view) or nodes.elements(view) != nodes.elements(producer):
        return None

    def leads_on(node: Node) -> bool:
        readers = _continuing(editor, node)
        return any(_can_join(editor, producer, each) for each in readers) or any(
            leads_on(user) for user in node.users if _axes(editor, user)
        )

    return axes if leads_on(view) else None


def _continuing(editor: Editor, node: Node) -> list[Node]:
    """The members that read it, and run over the same elements."""
    return [user for user in node.users if (found := editor.member(user)) and found.domain == nodes.shape(node)]


def _can_join(editor: Editor, producer: Node, reader: Node) -> bool:
    """Whether the first could wait for the second, since nothing else needs its value sooner."""
    storage, position = editor.storages[producer], editor.position
    if editor.section[producer] != editor.section[reader] or storage.is_shown:
        return False
    return all(editor.member(each) or position[each] >= position[reader] for each in storage.readers)


def _neighbours(editor: Editor, seeds: Sequence[Node]) -> list[Node]:
    """The members of their shape that would be in one stretch with these, all of which has to be element-wise."""
    require(seeds)
    found, shape = [*seeds], nodes.shape(seeds[0])
    for node in found:
        require(is_pointwise(node))
        earlier = [arg for arg in node.all_input_nodes if editor.member(arg) and _can_join(editor, arg, node)]
        later = [user for user in _continuing(editor, node) if _can_join(editor, node, user)]
        found += [each for each in (*earlier, *later) if each not in found]
    return sorted((node for node in found if nodes.shape(node) == shape), key=editor.position.__getitem__)


def _remake(editor: Editor, members: Sequence[Node], axes: _Axes, view: Node) -> None:
    """In these axes, which are the view's if it reads one of them, and else those of its source."""
    is_upward = _source(view) in members
    require(not (is_upward and any(user in members for user in view.users)))  # as in h + h.t()
    examples = {node: _viewed(editor, axes, node) for node in members}
    operands: dict[Node, dict[Node, Node]] = {}
    for node in members:
        require(editor.storages[node].is_private())
        editor.before(node)
        outer = [arg for arg in node.all_input_nodes if arg not in members and _has_axes(arg)]
        require(all(editor.storages[arg].is_unwritten() for arg in outer))
        operands[node] = {arg: _source(view) if arg is view else _operand(editor, axes, arg) for arg in outer}
        again = called(node.target, *substituted(node, examples | operands[node]))
        require(strides(again) == strides(examples[node]))

    readings = {}
    for node in members:
        for user in [user for user in node.users if user not in members and user is not view]:
            editor.before(user)
            readings[user, node] = _reading(editor, axes.inverse, node, examples[node])

    for (user, node), reading in readings.items():
        user.replace_input_with(node, reading)
    for node in members:
        node.args, node.kwargs = substituted(node, operands[node])
        editor.changed(node, examples[node])
    if is_upward or not view.users:
        editor.replace(view, _source(view))


def _has_axes(node: Node) -> bool:
    return nodes.tensor(node) is not None and bool(nodes.shape(node))


def _viewed(editor: Editor, axes: _Axes, node: Node) -> Any:
    require(editor.is_large(node, 0))
    require(share_memory(example := axes(nodes.value(node), nodes.shape(node)), nodes.value(node)))
    return example


def _operand(editor: Editor, axes: _Axes, node: Node) -> Node:
    _viewed(editor, axes, node)
    new: Node = axes(editor[node], nodes.shape(node)).node
    return new


def _reading(editor: Editor, back: _Axes, node: Node, example: Any) -> Node:
    """The member as it is now, once it has that other value."""
    present = nodes.value(node)
    editor.changed(node, example)
    try:
        return _operand(editor, back, node)
    finally:
        editor.changed(node, present)
