"""Gather the members of a graph into groups, and say where each group runs.

Nodes are taken in order. A group stays open, and its members wait, until something needs one of their values or might
change what they read. So no node moves up, and none moves across one that is not understood.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.storages import Storage, Storages

_MOST_MEMBERS = 64
_MOST_INPUTS = 24
_MOST_REDUCTIONS = 4  # each is a pass or two over a block, in both directions


@dataclass(eq=False)
class Group:
    model: Member  # its domain and its kind are the group's
    members: list[Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        own = set(self.members)
        return [*dict.fromkeys(arg for node in self.members for arg in node.all_input_nodes if arg not in own)]

    @property
    def outputs(self) -> list[Node]:
        own = set(self.members)
        return [node for node in self.members if not own.issuperset(node.users)]


def fits(members: Sequence[Member], inputs: int) -> bool:
    """Whether one kernel can hold so much."""
    reductions = sum(each.reduces for each in members)
    return len(members) <= _MOST_MEMBERS and inputs <= _MOST_INPUTS and reductions <= _MOST_REDUCTIONS


def partition(graph: Graph, members: Mapping[Node, Member], storages: Storages) -> list[Node | Group]:
    """What to run, in order."""
    state = _Partition(graph, members, storages)
    for node in graph.nodes:
        state.add(node)
    return state.schedule


class _Partition:
    def __init__(self, graph: Graph, members: Mapping[Node, Member], storages: Storages) -> None:
        self._members, self._storages = members, storages
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._open: dict[Node, Group] = {}
        self.schedule: list[Node | Group] = []

    def _groups(self, among: Iterable[Node] | None = None) -> list[Group]:
        return [
            *dict.fromkeys(self._open[node] for node in (self._open if among is None else among) if node in self._open)
        ]

    def _close(self, groups: Iterable[Group]) -> None:
        for group in [*groups]:
            self.schedule.append(group)
            for node in group.members:
                del self._open[node]

    def add(self, node: Node) -> None:
        if not nodes.is_understood(node):
            self._close(self._groups())
        joined = self._joined(node) if node in self._members else []
        self._close(group for group in self._groups(node.all_input_nodes) if group not in joined)
        self._close(group for group in self._groups() if self._conflicts(group, node, group in joined))
        joined = [group for group in joined if group.members[0] in self._open]
        if joined or self._can_start(node):
            earlier = sorted((each for group in joined for each in group.members), key=self._order.__getitem__)
            group = Group(joined[0].model if joined else self._members[node], [*earlier, node])
            self._open |= dict.fromkeys(group.members, group)
            return
        if not self._storages.is_view(node):
            self._close(group for group in self._groups() if self._holds_more(group, node))
        self.schedule.append(node)

    def _can_start(self, node: Node) -> bool:
        return node in self._members and not self._storages.is_view(node)

    def _joined(self, node: Node) -> list[Group]:
        """The open groups that it makes one of."""
        joined: list[Group] = []
        for group in self._groups(node.all_input_nodes):
            args = [arg for arg in node.all_input_nodes if self._open.get(arg) is group]
            is_alike = not joined or (joined[0].model.domain == group.model.domain == self._members[node].domain)
            if is_alike and all(self._can_pass(arg, node, group) for arg in args) and self._fit([*joined, group], node):
                joined.append(group)
        return joined

    def _can_pass(self, arg: Node, node: Node, group: Group) -> bool:
        """A value that is shown stays a tensor on the way to its readers, since its gradient may be asked for."""
        return not self._storages[arg].is_shown and self._members[node].takes(nodes.shape(arg), group.model)

    def _fit(self, groups: list[Group], node: Node) -> bool:
        whole = Group(groups[0].model, [*(each for group in groups for each in group.members), node])
        return fits([self._members[each] for each in whole.members], len(whole.inputs))

    def _conflicts(self, group: Group, node: Node, is_joined: bool) -> bool:
        """Whether one of them writes what the other reads. Within a group, what is overwritten is made anew."""
        storages, updated = self._storages, self._storages.behind(nodes.updated(node))
        own_updates = storages.behind(each for member in group.members for each in nodes.updated(member))
        read = storages.behind(node.all_input_nodes)
        if not set(own_updates).isdisjoint(read):
            return True
        targets = storages.behind(node.args[:1]) if nodes.out_of_place(node) and not is_joined else []  # type: ignore[arg-type]
        if not (targets or updated):
            return False
        inputs = storages.behind(group.inputs)
        return not set(inputs).isdisjoint(updated) or any(_may_overlap(a, b) for a in targets for b in inputs)

    def _holds_more(self, group: Group, node: Node) -> bool:
        """Whether waiting keeps more memory alive than running would."""
        now, storages = self._order[node], self._storages

        def is_read_later(storage: Storage) -> bool:
            return storage.is_foreign or any(self._order.get(reader, now) >= now for reader in storage.readers)

        held = {storages[each] for each in group.inputs if nodes.tensor(each) is not None}
        waiting = sum(nodes.nbytes(storage.nodes[0]) for storage in held if not is_read_later(storage))
        return waiting > 1.1 * sum(map(nodes.nbytes, group.outputs))


def _may_overlap(a: Storage, b: Storage) -> bool:
    """Dynamo does not guard against two inputs that come to share memory."""
    if a is b or not (a.is_foreign and b.is_foreign):
        return a is b
    first, second = (next(nodes.tensors_in(nodes.value(each.nodes[0]))) for each in (a, b))
    return first.dtype is second.dtype
