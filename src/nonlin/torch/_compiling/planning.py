"""Which groups are worth fusing, what each keeps for the backward pass, and which tensors have recipes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from nonlin._frontends.torch import shapes
from nonlin._frontends.torch.library import DTYPES
from nonlin._kernels import layout
from nonlin._kernels.layout import NUMBER, Operand
from nonlin.torch._compiling import nodes, running
from nonlin.torch._compiling.footprint import Call, as_in_eager, is_recorded
from nonlin.torch._compiling.keeping import Held, Keeping, Role
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.options import Options
from nonlin.torch._compiling.partition import Group, partition
from nonlin.torch._compiling.peaks import Ceiling
from nonlin.torch._compiling.rounding import is_whole, rounded
from nonlin.torch._compiling.running import Runner, runner_of
from nonlin.torch._compiling.storages import Storage, Storages
from nonlin.torch._compiling.stretches import stretch_of

_DEEPEST = 3  # recipes that have to run, one after another, for one tensor
_AMPLE = 4  # times the smallest stretch. A recipe, or a lone call that autograd records, costs about that much more.
_SMALL = "its tensors are too small for a kernel to pay"
_ALONE = "it stands alone, and PyTorch's own kernel is as fast"
_HIGHER = "fused, it would take more memory at the step's peak"
_ROUNDS = 8  # of taking groups out to lower the peak, after which a graph is left as it is
# Alone, a call pays only if PyTorch takes several passes for it, or is slow to compute it.
_SLOW_ALONE = frozenset({
    "batch_norm", "celu", "dropout", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish", "instance_norm",
    "layer_norm", "log_sigmoid", "log_softmax", "logsumexp", "mish", "normalize", "prelu", "rms_norm", "selu",
    "silu", "softmax", "softmin", "softplus", "softsign", "tanh", "tanhshrink",
})  # fmt: skip
# They copy one tensor, so running them again costs little.
_COPIES = frozenset({"to", "pad", "reshape", "flatten", "contiguous", "clone", "repeat", "repeat_interleave", "roll"})
# Whatever their arguments' strides, they give new memory, and keep none of it.
_PRODUCTS = frozenset({
    "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "linear", "matmul", "mm",
})  # fmt: skip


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
        may_save = is_recorded(node) and nodes.is_understood(node) and not self._storages.is_view(node)
        self._note(Left(node, reason, may_save and any(each in self._depths and each.is_kept for each in read)), call)

    def _is_worth_repeating(self, node: Node) -> bool:
        if not (self._options.recompute and nodes.name(node) in _COPIES and nodes.is_understood(node)):
            return False
        source, *others = [arg for arg in node.all_input_nodes if nodes.tensor(arg) is not None]
        if others or self._storages.is_view(node) or nodes.value(node).device != nodes.value(source).device:
            return False
        own, read = self._storages[node], self._storages[source]
        if not (own.is_kept and own.is_private()) or _is_small(node, _AMPLE) or self._depth([source]) >= _DEEPEST:
            return False
        is_smaller = nodes.nbytes(read.nodes[0]) <= 0.75 * nodes.nbytes(node)
        return self._may_keep(read, ()) and (is_smaller or self._is_free(read, [node]))

    def _fuse(self, group: Group) -> str | None:
        """Or else say why not."""
        inputs, outputs = group.inputs, group.outputs
        whole = next(each for each in (*group.members, *inputs) if is_whole(each, group))
        if reason := self._unprofitable(group, whole):
            return reason
        stretch = stretch_of(group.members, inputs, outputs, rounded(group, self._members))
        may_repeat = self._options.recompute and self._depth(inputs) < _DEEPEST and not _is_small(whole, _AMPLE)
        keeping = Keeping(
            tuple(self._as_input(each, group.members) for each in inputs),
            tuple(self._as_output(each, group.members, may_repeat) for each in outputs),
            may_repeat,
            tuple(k for k, each in enumerate(inputs) if self._is_spent(each, group)),
        )
        examples = [_example(each) for each in (whole, *inputs)]
        order = tuple(shapes.axis_order(examples[0], len(examples[0].shape)))
        wrt = tuple(k for k, each in enumerate(inputs, 1) if getattr(nodes.value(each), "requires_grad", False))
        try:
            runner = runner_of(stretch, keeping, [each.shape for each in examples], order, self._options.is_high)
            kept = runner.kept(wrt) if any(map(is_recorded, outputs)) else None
        except (TypeError, ValueError) as error:
            return f"one kernel cannot hold these calls: {str(error).partition(': ')[2] or error}"
        saving = self._eager_bytes(group, keeping) - kept.size * nodes.elements(whole) if kept else 0
        if saving < -nodes.nbytes(whole) / 8:
            return "fused, it would keep more for the backward pass"
        if saving < nodes.nbytes(whole) / 2 and (reason := self._no_faster(group, whole, has_backward=bool(kept))):
            return reason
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

    def _unprofitable(self, group: Group, whole: Node) -> str | None:
        if not group.outputs:
            return "nothing reads its result"
        if _is_small(whole):
            return _SMALL
        return _ALONE if all(self._members[each].is_free for each in group.members) else None

    def _no_faster(self, group: Group, whole: Node, *, has_backward: bool) -> str | None:
        first, *others = [each for each in group.members if not self._members[each].is_free]
        if others or (name := nodes.name(first)).startswith("nonlin."):
            return None
        if not (name in _SLOW_ALONE or (name == "mul" and len(self._storages.behind(group.inputs)) > 1)):
            return _ALONE
        return _SMALL if has_backward and _is_small(whole, _AMPLE) else None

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
        is_new = nodes.name(storage.nodes[0]) in _PRODUCTS and nodes.nbytes(storage.nodes[0]) == nodes.nbytes(node)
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


def _is_small(node: Node, times: int = 1) -> bool:
    """In every call. A size that is a symbol may be large in the next."""
    return all(isinstance(size, int) for size in nodes.shape(node)) and nodes.elements(node) < times * running.SMALLEST


def _example(node: Node) -> Operand:
    """Its sizes and strides in the call that is being compiled."""
    if not isinstance(x := nodes.value(node), torch.Tensor):
        return NUMBER
    return Operand(DTYPES[x.dtype], tuple(map(nodes.hint, x.shape)), tuple(map(nodes.hint, x.stride())))
