"""Slices that together cover a tensor become one split.

The gradient of each slice is an array of zeros with a part filled in, and those are then added up. That of a split is
one concatenation.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.editing import Editor, require


class _Piece(NamedTuple):
    node: Node
    axis: int
    start: Any


def join_slices(editor: Editor) -> None:
    found: defaultdict[tuple[Any, ...], list[_Piece]] = defaultdict(list)
    for node in editor.calls():
        if node.target is operator.getitem and (piece := _piece(editor, node)):
            found[node.args[0], piece.axis, editor.section[node]].append(piece)
    for pieces in found.values():
        if len(pieces) > 1:
            with editor.attempt(pieces[0].node):
                _split(editor, pieces)


def _piece(editor: Editor, node: Node) -> _Piece | None:
    """For consecutive entries along one axis. A split's views cannot be written to, so nobody may try."""
    whole, index = node.args[0], node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not (isinstance(whole, Node) and editor.is_large(whole) and editor.is_large(node, 0)):
        return None
    storage = editor.storages[node]
    if storage.is_shown or not storage.is_unwritten() or nodes.value(node).grad_fn is None:
        return None
    if not all(each is ... or (isinstance(each, slice) and each.step in (None, 1)) for each in index):
        return None
    cuts = [(k, each) for k, each in enumerate(index) if each not in (..., slice(None))]
    if len(cuts) != 1:
        return None
    (position, cut), sizes = cuts[0], nodes.value(whole).shape
    axis = position + (len(sizes) - len(index)) * (... in index[:position])
    if nodes.tensor(cut.start) is not None:
        return None
    start = 0 if cut.start is None else nodes.value(cut.start)
    return _Piece(node, axis, start + sizes[axis] if nodes.hint(start) < 0 else start)


def _split(editor: Editor, pieces: Sequence[_Piece]) -> None:
    whole, axis = pieces[0].node.all_input_nodes[0], pieces[0].axis
    pieces, lengths = sorted(pieces, key=lambda piece: nodes.hint(piece.start)), list[Any]()
    for piece in pieces:
        require(nodes.symbol(piece.start) == nodes.symbol(sum(lengths)))
        lengths.append(nodes.value(piece.node).shape[axis])
    require(nodes.symbol(sum(lengths)) == nodes.shape(whole)[axis])
    split = editor[whole].split(lengths, axis)
    for piece, new in zip(pieces, [split[k].node for k in range(len(pieces))], strict=True):
        editor.replace(piece.node, new)
