"""Which groups are worth fusing, what each keeps for the backward pass, and which tensors have recipes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from nonlin._kernels import layout
from nonlin._kernels.layout import NUMBER, Operand
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.footprint import Call, as_in_eager
from nonlin.torch._compiling.keeping import Held, Keeping, Role
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.options import Options
from nonlin.torch._compiling.partition import Group, partition
from nonlin.torch._compiling.peaks import Ceiling
from nonlin.torch._compiling.profit import AMPLE, is_small, kernel_for, whole_of
from nonlin.torch._compiling.running import Runner
from nonlin.torch._compiling.storages import Storage, Storages

_DEEPEST = 3  # recipes that have to run, one after another, for one tensor
_HIGHER = "fused, it would take more memory at the step's peak"
_ROUNDS = 8  # of taking groups out to lower the peak, after which a graph is left as it is


class Fused(NamedTuple):
    group: Group
    runner: Runner
    uses_ledger: bool


class Left(NamedTuple):
    node: Node
    reason: str | None = None  # why its group was not fused
    uses_ledger: bool = False  # it may save a tensor that has a recipe
    is_repeated: bool = False  # it is its own result's recipe


def plan(
    schedule: Sequence[Node | Group], members: Mapping[Node, Member], storages: Storages, options: Options
) -> list[Fused | Left]:
    """Members that would lift the peak go back to their own places in the graph, and the rest are grouped anew."""
    output = schedule[-1]
    assert isinstance(output, Node)
    ceiling, banned = Ceiling([*output.graph.nodes], storages), dict[Node, str]()
    for _ in range(_ROUNDS):
        planner = _Planner(members, storages, options, banned)
        for each in schedule:
            planner.add(each)
        if (breakers := ceiling.breakers(planner.calls)) is None:
            return planner.planned
        if not (blamed := {node for call in breakers for node in call.members}.difference(banned)):
            break
        reasons = {each.node: each.reason for each in planner.planned if isinstance(each, Left)}
        banned |= {node: reasons.get(node) or _HIGHER for node in blamed}
        members = {node: each for node, each in members.items() if node not in banned}
        schedule = partition(output.graph, members, storages)
    return [Left(node, banned.get(node, _HIGHER if node in members else None)) for node in output.graph.nodes]


class _Planner:
    """It goes through the graph in order, so it knows what has become of each tensor that a group reads."""

    def __init__(
        self, members: Mapping[Node, Member], storages: Storages, options: Options, banned: Mapping[Node, str]
    ) -> None:
        self._members, self._storages, self._options, self._banned = members, storages, options, banned
        self._held: set[Storage] = set()
        self._depths: dict[Storage, int] = {}  # of those that have recipes
        self.planned: list[Fused | Left] = []
        self.calls: list[Call] = []  # the same, as they take memory

    def add(self, item: Node | Group) -> None:
        if isinstance(item, Node):
            self._leave(item, self._banned.get(item))
        elif reason := self._fuse(item):
            for node in item.members:
                self._leave(node, reason)

    def _note(self, planned: Fused | Left, call: Call) -> None:
        self.planned.append(planned)
        self.calls.append(call)
        self._held.update(call.sources)
        self._depths |= dict.fromkeys(call.repeated, self._depth(call.inputs) + 1)

    def _depth(self, given: Sequence[Node]) -> int:
        return max((self._depths.get(storage, 0) for storage in self._storages.behind(given)), default=0)

    def _is_free(self, storage: Storage, members: Sequence[Node]) -> bool:
        """Whether keeping it takes no more memory. What eager autograd keeps for another reader is taken to be held."""
        if storage.is_parameter or storage in self._held or storage in self._depths:
            return True
        return storage.is_kept and any(each not in members and each not in self._members for each in storage.readers)

    def _may_keep(self, storage: Storage, members: Sequence[Node]) -> bool:
        """Keeping a tensor forbids writing to it. So one that others can reach is kept only if eager keeps it."""
        return storage.is_private(members) or (storage.is_kept and storage.is_unwritten(members))

    def _leave(self, node: Node, reason: str | None) -> None:
        call, read = as_in_eager(node, self._storages), self._storages.behind(node.all_input_nodes)
        if node not in self._banned and self._is_worth_repeating(node):
            self._note(
                Left(node, reason, is_repeated=True), call._replace(repeated=[self._storages[node]], sources=read)
            )
            return
        may_save = nodes.is_recorded(node) and nodes.is_understood(node) and not self._storages.is_view(node)
        self._note(Left(node, reason, may_save and any(each in self._depths and each.is_kept for each in read)), call)

    def _is_worth_repeating(self, node: Node) -> bool:
        if not (self._options.recompute and nodes.name(node) in nodes.COPIES and nodes.is_understood(node)):
            return False
        source, *others = nodes.operands(node)
        if others or self._storages.is_view(node) or nodes.value(node).device != nodes.value(source).device:
            return False
        own, read = self._storages[node], self._storages[source]
        if not (own.is_kept and own.is_private()) or is_small(node, AMPLE) or self._depth([source]) >= _DEEPEST:
            return False
        is_smaller = nodes.nbytes(read.nodes[0]) <= 0.75 * nodes.nbytes(node)
        return self._may_keep(read, ()) and (is_smaller or self._is_free(read, [node]))

    def _fuse(self, group: Group) -> str | None:
        """Or else say why not."""
        inputs, outputs = group.inputs, group.outputs
        may_repeat = self._options.recompute and self._depth(inputs) < _DEEPEST and not is_small(whole_of(group), AMPLE)
        keeping = Keeping(
            tuple(self._as_input(each, group.members) for each in inputs),
            tuple(self._as_output(each, group.members, may_repeat) for each in outputs),
            may_repeat,
            tuple(k for k, each in enumerate(inputs) if self._is_spent(each, group)),
        )
        found = kernel_for(group, self._members, keeping, self._eager_bytes(group, keeping), self._options.precision)
        if isinstance(found, str):
            return found
        runner, kept, examples = found
        call = Call(group.members, inputs, outputs, is_kernel=True)
        if kept is not None:
            call = self._with_kept(call, kept, examples)
        self._note(Fused(group, runner, kept is not None and bool(call.repeated or self._depth(inputs))), call)
        return None

    def _with_kept(self, call: Call, held: Held, examples: Sequence[Operand]) -> Call:
        storages, scheme = self._storages, held.kept.scheme
        assert scheme is not None
        kept = storages.behind([*(call.inputs[k] for k in held.inputs), *(call.outputs[k] for k in held.outputs)])
        results = layout.results_of(scheme.forward, [*examples, NUMBER][: len(scheme.forward.inputs)])
        hidden = [results[k] for k in scheme.results if k >= len(call.outputs)] + [examples[k + 1] for k in held.copied]
        repeated = [storages[call.outputs[k]] for k in held.repeated]
        size = sum(each.size * each.dtype.size for each in hidden)
        return call._replace(kept=kept, hidden=size, repeated=repeated, sources=kept)

    def _as_input(self, node: Node, members: Sequence[Node]) -> Role:
        if nodes.tensor(node) is None:
            return Role.FREE
        storage = self._storages[node]
        if not self._may_keep(storage, members):
            return Role.FORBIDDEN
        return Role.FREE if self._is_free(storage, members) or self._is_fork(storage, members) else Role.PRIVATE

    def _is_spent(self, node: Node, group: Group) -> bool:
        """Whether it is the whole of a new tensor, which only this group reads, and only through this node."""
        if nodes.tensor(node) is None or not (storage := self._storages[node]).is_private(group.members):
            return False
        is_new = nodes.name(storage.nodes[0]) in nodes.PRODUCTS and nodes.nbytes(storage.nodes[0]) == nodes.nbytes(node)
        is_alone = self._storages.behind(group.inputs).count(storage) == 1
        own = {*group.members, *(each for each in storage.nodes if self._storages.is_view(each))}
        return is_new and is_alone and all(own.issuperset(each.users) for each in storage.nodes)

    def _is_fork(self, storage: Storage, members: Sequence[Node]) -> bool:
        """Whether another group makes a kept tensor of it too, so that keeping it once serves both."""
        others = [each for each in storage.readers if each in self._members and each not in members]
        made = [self._storages[each] for each in others if nodes.nbytes(each) >= nodes.nbytes(storage.nodes[0])]
        return self._options.recompute and storage.is_kept and any(each.is_kept and each.is_private() for each in made)

    def _as_output(self, node: Node, members: Sequence[Node], may_repeat: bool) -> Role:
        storage = self._storages[node]
        if not self._may_keep(storage, members):
            return Role.FORBIDDEN
        if not storage.is_kept:
            return Role.PRIVATE
        return Role.WANTED if may_repeat and storage.is_private(members) else Role.FREE

    def _eager_bytes(self, group: Group, keeping: Keeping) -> int:
        """What the original calls would keep, and their readers of their results, beyond what is held anyway."""
        roles = zip((*group.inputs, *group.outputs), (*keeping.inputs, *keeping.outputs), strict=True)
        free, storages = {node for node, role in roles if role is Role.FREE}, self._storages
        own = {storages[each]: each for each in group.members}.values()
        visible = [each for each in (*group.inputs, *own) if each not in free and storages[each].is_kept]
        return sum(map(nodes.nbytes, visible)) + sum(storages.hidden[each] for each in group.members)
