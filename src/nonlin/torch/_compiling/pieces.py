"""Tensors that are taken apart, as before a gate or a rotation."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.editing import GATES, Editor, is_pointwise, require, strides, substituted


class _Piece(NamedTuple):
    node: Node
    axis: int
    start: Any


def join_slices(editor: Editor) -> None:
    """Slices that together cover a tensor become one split. The gradient of each would be an array of zeros with a part
    filled in, and those would then be added up. That of a split is one concatenation."""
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
    whole, given = node.args
    index: tuple[Any, ...] = given if isinstance(given, tuple) else (given,)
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


def raise_splits(editor: Editor) -> None:
    """A split between members goes before the first: (x + bias).chunk(2) becomes a sum for each chunk of x."""
    waiting = [node for node in editor.calls() if nodes.name(node) in ("chunk", "split") and node.args]
    for split in waiting:
        if isinstance(whole := split.args[0], Node) and editor.is_large(whole) and editor.member(whole):
            with editor.attempt(whole):
                waiting.append(_raised(editor, split, whole))


def _raised(editor: Editor, split: Node, whole: Node) -> Node:
    """The new split of the large operand. Two such would each need their gradient concatenated."""
    storages, shape, axis = editor.storages, nodes.shape(whole), nodes.argument(split, 2, "dim", 0)
    require(is_pointwise(whole) and storages[whole].is_private() and [*whole.users] == [split] and type(axis) is int)
    pieces = [*split.users]
    require(pieces and all(each.target is operator.getitem and type(each.args[1]) is int for each in pieces))
    readers = [reader for piece in pieces for reader in piece.users]
    require(all(editor.member(each) and (is_pointwise(each) or nodes.name(each) in GATES) for each in readers))
    require(all(editor.section[each] == editor.section[whole] for each in (*pieces, *readers)))

    axis = axis % len(shape) - len(shape)
    operands = nodes.operands(whole)
    large = [arg for arg in operands if nodes.shape(arg) == shape]
    require(len(large) == 1 and all(editor.is_large(arg, 0) and storages[arg].is_unwritten() for arg in operands))
    lengths = [each.shape[axis] for each in nodes.value(split)]
    along = [arg for arg in operands if len(nodes.shape(arg)) >= -axis and nodes.shape(arg)[axis] != 1]
    require(large[0] in along and all(nodes.hint(length) > 1 for length in lengths))
    splits = {arg: editor[arg].split(lengths, axis) for arg in along}
    parts = [{arg: splits[arg][piece.args[1]].node for arg in along} for piece in pieces]
    new = [editor.create_node(whole.op, whole.target, *substituted(whole, own)) for own in parts]
    for piece, node in zip(pieces, new, strict=True):
        x, y = nodes.value(piece), nodes.value(node)
        require(x.dtype is y.dtype and _order(x) == _order(y))

    for piece, node in zip(pieces, new, strict=True):
        storages[node].is_kept = storages[whole].is_kept
        editor.replace(piece, node)
    editor.replace(split, None)
    editor.replace(whole, None)
    raised: Node = splits[large[0]].node
    return raised


def _order(x: Tensor) -> list[int]:
    own = strides(x)
    return sorted(range(len(own)), key=own.__getitem__)
