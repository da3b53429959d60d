"""Which groups are worth fusing, what each keeps for the backward pass, and which tensors have recipes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from nonlin._frontends.torch import shapes
from nonlin._kernels.layout import NUMBER, Operand
from nonlin.torch._compiling import nodes, running
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.options import Options
from nonlin.torch._compiling.partition import Group
from nonlin.torch._compiling.running import Keeping, Role, Runner, runner_of
from nonlin.torch._compiling.storages import Storage, Storages
from nonlin.torch._compiling.stretches import stretch_of

_DEEPEST = 3  # recipes that have to run, one after another, for one tensor
_ALONE = "it stands alone, and PyTorch's own kernel is as fast"
_SUMS = frozenset({"add", "sub", "iadd", "isub", "add_", "sub_"})
# Alone, a call pays only if PyTorch takes several passes for it, or is slow to compute it.
_SLOW_ALONE = frozenset({
    "batch_norm", "celu", "dropout", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish", "instance_norm",
    "layer_norm", "log_sigmoid", "log_softmax", "logsumexp", "mish", "normalize", "prelu", "rms_norm", "selu",
    "silu", "softmax", "softmin", "softplus", "softsign", "tanh", "tanhshrink",
})  # fmt: skip
# They copy one tensor, so running them again costs little.
_COPIES = frozenset({"to", "pad", "reshape", "flatten", "contiguous", "clone", "repeat", "repeat_interleave", "roll"})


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
    planner, planned = _Planner(members, storages, options), list[Fused | Left]()
    for each in schedule:
        if isinstance(each, Node):
            planned.append(planner.left(each, None))
        elif isinstance(outcome := planner.fused(each), Fused):
            planned.append(outcome)
        else:
            planned += [planner.left(node, outcome) for node in each.members]
    return planned


class _Planner:
    """It goes through the graph in order, so it knows what has become of each tensor that a group reads."""

    def __init__(self, members: Mapping[Node, Member], storages: Storages, options: Options) -> None:
        self._members, self._storages, self._options = members, storages, options
        self._held: set[Storage] = set()
        self._depths: dict[Storage, int] = {}  # of those that have recipes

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

    def left(self, node: Node, reason: str | None) -> Left:
        read = self._storages.behind(node.all_input_nodes)
        if self._is_worth_repeating(node):
            self._depths[self._storages[node]] = self._depth(node.all_input_nodes) + 1
            self._held.update(read)
            return Left(node, reason, is_repeated=True)
        is_recorded = any(x.requires_grad for x in nodes.tensors_in(nodes.value(node)))
        may_save = is_recorded and nodes.is_understood(node) and not self._storages.is_view(node)
        return Left(node, reason, may_save and any(each in self._depths and each.is_kept for each in read))

    def _is_worth_repeating(self, node: Node) -> bool:
        if not (self._options.recompute and nodes.name(node) in _COPIES and nodes.is_understood(node)):
            return False
        source, *others = [arg for arg in node.all_input_nodes if nodes.tensor(arg) is not None]
        if others or self._storages.is_view(node) or nodes.value(node).device != nodes.value(source).device:
            return False
        own, read = self._storages[node], self._storages[source]
        if (
            not (own.is_kept and own.is_private() and nodes.elements(node) >= running.SMALLEST)
            or self._depth([source]) >= _DEEPEST
        ):
            return False
        is_smaller = nodes.nbytes(read.nodes[0]) <= 0.75 * nodes.nbytes(node)
        return self._may_keep(read, ()) and (is_smaller or self._is_free(read, [node]))

    def fused(self, group: Group) -> Fused | str:
        inputs, outputs, storages = group.inputs, group.outputs, self._storages
        whole = next(each for each in (*group.members, *inputs) if _has_shape(each, group.model.domain))
        if reason := self._unprofitable(group, whole):
            return reason
        stretch = stretch_of(group.members, inputs, outputs, self._rounded(group))
        may_repeat = self._options.recompute and self._depth(inputs) < _DEEPEST
        keeping = Keeping(
            tuple(self._as_input(each, group.members) for each in inputs),
            tuple(self._as_output(each, group.members, may_repeat) for each in outputs),
            may_repeat,
        )
        examples = [_example(each) for each in (whole, *inputs)]
        order = tuple(shapes.axis_order(examples[0], len(examples[0].shape)))
        wrt = tuple(k for k, each in enumerate(inputs, 1) if getattr(nodes.value(each), "requires_grad", False))
        try:
            runner = runner_of(stretch, keeping, [each.shape for each in examples], order, self._options.is_high)
            is_recorded = any(nodes.value(each).requires_grad for each in outputs)
            kept = runner.kept(wrt) if is_recorded else None
        except (TypeError, ValueError) as error:
            return f"one kernel cannot hold these calls: {str(error).partition(': ')[2] or error}"
        saving = self._eager_bytes(group, keeping) - kept.size * nodes.elements(whole) if kept else 0
        if saving < -nodes.nbytes(whole) / 8:
            return "fused, it would keep more for the backward pass"
        if saving < nodes.nbytes(whole) / 2 and not self._is_faster(group):
            return _ALONE
        if kept is None:
            return Fused(group, runner, False)
        self._held.update(storages.behind(inputs[k] for k in kept.inputs))
        self._held.update(storages[outputs[k]] for k in kept.outputs)
        repeated = [storages[outputs[k]] for k in kept.repeated]
        self._depths |= dict.fromkeys(repeated, self._depth(inputs) + 1)
        return Fused(group, runner, bool(repeated or self._depth(inputs)))

    def _unprofitable(self, group: Group, whole: Node) -> str | None:
        if not group.outputs:
            return "nothing reads its result"
        if all(isinstance(size, int) for size in group.model.domain) and nodes.elements(whole) < running.SMALLEST:
            return "its tensors are too small for a kernel to pay"
        return _ALONE if all(self._members[each].is_free for each in group.members) else None

    def _is_faster(self, group: Group) -> bool:
        first, *others = [each for each in group.members if not self._members[each].is_free]
        name, operands = nodes.name(first), self._storages.behind(group.inputs)
        return (
            bool(others) or name in _SLOW_ALONE or name.startswith("nonlin.") or (name == "mul" and len(operands) > 1)
        )

    def _rounded(self, group: Group) -> set[Node]:
        """The sums of two streams, where a cut may go. In 16 bits, also all that leads up to a jump."""
        rounded: set[Node] = set()
        exact: set[Node] = set()
        for node in reversed(group.members):
            if self._members[node].jumps or node in exact:
                exact.update(node.all_input_nodes)
            streams = [arg for arg in node.all_input_nodes if _has_shape(arg, group.model.domain)]
            is_join = nodes.name(node) in _SUMS and len(streams) == 2 and self._are_apart(streams[0], streams[1], group)
            if is_join or (node in exact and nodes.value(node).element_size() == 2):
                rounded.add(node)
        return rounded

    @staticmethod
    def _are_apart(a: Node, b: Node, group: Group) -> bool:
        def sources(node: Node) -> set[Node]:
            found = {node}
            for each in reversed(group.members):
                found.update(each.all_input_nodes if each in found else ())
            return {each for each in found.difference(group.members) if _has_shape(each, group.model.domain)}

        return sources(a) != sources(b)

    def _as_input(self, node: Node, members: Sequence[Node]) -> Role:
        if nodes.tensor(node) is None:
            return Role.FREE
        storage = self._storages[node]
        if not self._may_keep(storage, members):
            return Role.FORBIDDEN
        return Role.FREE if self._is_free(storage, members) else Role.PRIVATE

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


def _has_shape(node: Node, shape: nodes.Shape) -> bool:
    return nodes.tensor(node) is not None and nodes.shape(node) == shape


def _example(node: Node) -> Operand:
    """Its sizes and strides in the call that is being compiled."""
    if not isinstance(x := nodes.value(node), torch.Tensor):
        return NUMBER
    return NUMBER._replace(shape=tuple(map(nodes.hint, x.shape)), strides=tuple(map(nodes.hint, x.stride())))
