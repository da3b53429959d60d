"""Which tensors of a graph share memory, which may change before the backward pass, and which autograd keeps.

Dynamo has run the graph on fake tensors, and those still have their storages, versions and grad_fns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from nonlin._frontends.torch.private import Captured
from nonlin.torch._compiling import nodes

# With other strides, or another p, these give their argument's memory where the fake tensors have had a copy.
_MAY_SHARE = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})


class Refused(Exception):
    """The graph is to run as it is, for this reason."""


@dataclass(eq=False)
class Storage:
    """The memory behind some nodes. An in-place call that nothing else can see counts as making a new one."""

    nodes: list[Node] = field(default_factory=list)
    writers: list[Node] = field(default_factory=list)  # those that may change it
    is_foreign: bool = False  # it came from outside, or from a call that is not understood
    is_shown: bool = False  # it goes outside, or to such a call, which may hook it, keep it or change it
    is_kept: bool = False  # by eager autograd, which then forbids writing to it
    is_parameter: bool = False

    def is_private(self, members: Collection[Node] = ()) -> bool:
        """Whether it stays as it is, if these nodes are fused."""
        return not (self.is_foreign or self.is_shown) and self.is_unwritten(members)

    def is_unwritten(self, members: Collection[Node] = ()) -> bool:
        return all(writer in members for writer in self.writers)

    @property
    def readers(self) -> list[Node]:
        return [user for node in self.nodes for user in node.users if user not in self.nodes]


def _key(x: Tensor) -> Any:
    try:
        return StorageWeakRef(x.untyped_storage())
    except RuntimeError:  # as for a sparse tensor
        return id(x)


class Storages:
    """Those of a graph, which must not have been reordered since Dynamo ran it."""

    def __init__(self, graph: Graph, captured: Captured) -> None:
        if reshaping := next(filter(nodes.reshapes_in_place, graph.nodes), None):
            raise Refused(f"{nodes.name(reshaping)} changes a tensor's shape in place")
        self._of: dict[Node, list[Storage]] = {}
        self._current: dict[Any, Storage] = {}  # by the fake storage
        self._rearranged: set[Any] = set()  # fake copies with other strides than the views that they stand for
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self.hidden: defaultdict[Node, int] = defaultdict(int)  # bytes that a node keeps, of tensors that no node has
        written = {
            _key(x) for node in graph.nodes for x in nodes.tensors_in(nodes.value(node)) if captured.is_written(x)
        }
        self._last_use, self._mode_set_at = {}, -1
        for node in graph.nodes:
            for arg in node.all_input_nodes:
                self._last_use[arg] = self._order[node]
        for node in graph.nodes:
            self._add(node, written)
        self._find_kept(graph, captured)

    def __getitem__(self, node: Node) -> Storage:
        """That of a node which is one tensor."""
        return self._of[node][0]

    def behind(self, given: Iterable[Node]) -> list[Storage]:
        return [storage for node in given for storage in self._of.get(node, ())]

    def add(self, node: Node, like: Node | None = None) -> None:
        """For a node that a rewrite has made: a view of `like`, or else a new tensor."""
        self._of[node] = [Storage() if like is None else self[like]]
        self[node].nodes.append(node)

    def remove(self, node: Node) -> None:
        for storage in self._of.pop(node):
            storage.nodes.remove(node)
            storage.writers = [writer for writer in storage.writers if writer is not node]

    def is_view(self, node: Node) -> bool:
        """Whether it has no memory of its own."""
        own = self._of.get(node, ())
        return all(storage.nodes[0] is not node for storage in own)

    def _add(self, node: Node, written: set[Any]) -> None:
        is_understood, read = nodes.is_understood(node), self.behind(node.all_input_nodes)
        for storage in self.behind(nodes.updated(node)):
            storage.writers.append(node)
        if not is_understood:
            if nodes.name(node).endswith(("set_grad_enabled", "inference_mode")):
                self._mode_set_at = self._order[node]
            for arg in node.all_input_nodes:
                is_written = node.op != "output" and any(_key(x) in written for x in nodes.tensors_in(nodes.value(arg)))
                for storage in self._of[arg]:
                    storage.is_shown = True
                    storage.writers += [node] * is_written
        results = [*nodes.tensors_in(nodes.value(node))] if node.op != "output" else []
        if is_understood and nodes.out_of_place(node):
            target = self[node.args[0]]  # type: ignore[index]
            target.writers.append(node)
            if self._makes_anew(node, target, read):
                self._current = {key: each for key, each in self._current.items() if each is not target}
        elif results and read and is_understood and self._may_share(node, written):
            self._current[key := _key(results[0])] = read[0]
            if _may_be_idle(node) and _strides(results[0]) != _strides(nodes.value(node.args[0])):
                self._rearranged.add(key)  # its readers may keep copies, as group_norm does of what is not dense
        self._of[node] = [self._current.setdefault(_key(x), Storage()) for x in results]
        for storage, x in zip(self._of[node], results, strict=True):
            storage.nodes.append(node)
            storage.is_foreign |= node.op in ("placeholder", "get_attr") or not is_understood
            storage.is_parameter |= isinstance(x, torch.nn.Parameter)

    def _makes_anew(self, node: Node, target: Storage, read: list[Storage]) -> bool:
        """Whether nothing can tell this in-place call from one that gives a new tensor. A tensor keeps its grad_fn
        through an idle dropout and under no_grad, and so stays the one that its earlier readers have read."""
        is_last = all(self._last_use.get(each, 0) <= self._order[node] for each in target.nodes)
        is_alone = sum(storage is target for storage in read) == 1
        may_be_unrecorded = nodes.value(node).requires_grad and self._order[target.nodes[0]] < self._mode_set_at
        is_seen = target.is_foreign or target.is_shown or may_be_unrecorded or _may_be_idle(node)
        return is_last and is_alone and not is_seen

    def _may_share(self, node: Node, written: set[Any]) -> bool:
        """Only a write can tell a copy from a view."""
        if not isinstance(first := node.args[0] if node.args else None, Node) or (x := nodes.tensor(first)) is None:
            return False
        if node.target is torch.nn.functional.dropout and nodes.dropout_is_idle(node):
            return True
        may_share = nodes.name(node) in _MAY_SHARE or _may_be_idle(node)
        return may_share and not written.isdisjoint((_key(x), _key(nodes.value(node))))

    def _find_kept(self, graph: Graph, captured: Captured) -> None:
        """A tensor that is changed in place has only its latest grad_fn, so that is booked to the latest node."""
        latest = {id(x): node for node in graph.nodes for x in nodes.tensors_in(nodes.value(node))}
        shown = [node for node in graph.nodes if any(map(_shows_history, self._of[node]))]
        # The steps behind a result that nothing reads are dropped, and what they have saved with them.
        unseen = _steps_behind(x for node in shown for x in nodes.tensors_in(nodes.value(node)))
        for node in graph.nodes:
            own = [
                x for x in nodes.tensors_in(nodes.value(node)) if latest[id(x)] is node or not captured.is_written(x)
            ]
            steps = _steps_behind(own, unseen)
            unseen -= steps
            for step in () if node.op == "placeholder" else steps:
                try:
                    saved = captured.saved(step)
                except RuntimeError:
                    raise Refused(
                        "it overwrites a tensor that autograd has saved, so its backward pass fails"
                    ) from None
                for x in saved:
                    if (storage := self._current.get(_key(x))) is not None and _key(x) not in self._rearranged:
                        storage.is_kept = True
                    else:
                        self.hidden[node] += nodes.size_of(x)
        for node in graph.nodes:
            if "data" in nodes.name(node) and not nodes.is_understood(node) and self.is_view(node):
                for storage in self._of[node]:  # saving x.data does not forbid writing to x
                    storage.is_kept = False


def _strides(x: Tensor) -> list[int]:
    return [*map(nodes.hint, x.stride())]


def _shows_history(storage: Storage) -> bool:
    """Not if only a detached tensor gets out."""
    given = (node for node in storage.nodes if not all(map(nodes.is_understood, node.users)))
    return storage.is_foreign or any(map(nodes.is_recorded, given))


def _may_be_idle(node: Node) -> bool:
    """Whether it is a dropout that may return its argument."""
    is_busy = node.target is torch.nn.functional.dropout and nodes.dropout_is_idle(node) is False
    return "dropout" in nodes.name(node) and not is_busy


def _steps_behind(tensors: Iterable[Tensor], among: Collection[Any] | None = None) -> set[Any]:
    """Their grad_fns, and those that these lead to."""
    found, waiting = set[Any](), list[Any]()
    for x in tensors:
        with suppress(RuntimeError):  # a view that was made under no_grad, and then written to, refuses to tell
            waiting.append(x.grad_fn)
    while waiting:
        if (step := waiting.pop()) is not None and step not in found and (among is None or step in among):
            found.add(step)
            waiting += [following for following, _ in step.next_functions]
    return found
