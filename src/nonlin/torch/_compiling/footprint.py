"""The bytes that are alive at each moment of a step, estimated from the sizes in the call that is being compiled.

A step of n calls has 2n moments: each call, and then the backward pass of each in reverse. What an operation allocates
for its own use is not known, and neither is what the caller holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.storages import Storage, Storages

SUMS = frozenset({"add", "sub", "iadd", "isub", "add_", "sub_"})
# They hand their gradient on as it is, or a view of it.
_PASSING = frozenset({"add", "iadd", "add_", "clone", "contiguous"})
# Storages tell what autograd keeps, and these which call it is kept for.
_KEEPING_NOTHING = SUMS | {"cat", "clone", "contiguous", "flatten", "mean", "neg", "reshape", "stack", "sum", "to"}
_KEEPING_RESULTS = frozenset({
    "exp", "log_softmax", "reciprocal", "relu", "rsqrt", "scaled_dot_product_attention", "sigmoid", "softmax", "sqrt",
    "tanh",
})  # fmt: skip
# Their one number holds on to the memory of all the terms that it is the mean of.
_SHRUNK = frozenset({"binary_cross_entropy", "mse_loss", "smooth_l1_loss", "soft_margin_loss"})


class Call(NamedTuple):
    """One node, or those of a kernel, which holds all its inputs and outputs at once and nothing in between."""

    members: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    kept: Sequence[Storage] = ()  # for its backward pass
    hidden: int = 0  # the bytes that it keeps besides
    repeated: Sequence[Storage] = ()  # its results that have recipes
    sources: Sequence[Storage] = ()  # what those read
    overwritten: Sequence[Storage] = ()  # whose memory its result takes over
    is_kernel: bool = False


@dataclass(eq=False)
class _Buffer:
    size: int
    first: int  # moment
    last: int


def _size(x: Tensor) -> int:
    """A nested tensor's sizes are no numbers. No kernel takes one, so it weighs the same in any plan."""
    return 0 if x.is_nested else nodes.size_of(x)


def _bytes(node: Node) -> int:
    return sum(map(_size, nodes.tensors_in(nodes.value(node))))


def _writes(node: Node) -> bool:
    return nodes.is_understood(node) and nodes.out_of_place(node) is not None


def as_in_eager(node: Node, storages: Storages) -> Call:
    name, is_view = nodes.name(node), storages.is_view(node)
    is_in_place = not is_view and _writes(node)
    keeps = nodes.is_recorded(node) and not is_view and name not in _KEEPING_NOTHING
    near = [*node.all_input_nodes, *[node] * (is_in_place or name in _KEEPING_RESULTS)]
    kept = [each for each in storages.behind(near) if keeps and each.is_kept]
    overwritten = storages.behind(node.all_input_nodes[:is_in_place])
    return Call([node], node.all_input_nodes, [node], kept, storages.hidden[node], overwritten=overwritten)


class Footprint:
    def __init__(self, calls: Sequence[Call], storages: Storages) -> None:
        self._calls, self._storages, self._end = calls, storages, 2 * len(calls) - 1
        self._recomputed: dict[int, list[_Buffer]] = defaultdict(list)  # by the position of the call that made it
        changes = [0] * (self._end + 2)
        for each in (*self._values(), *self._gradients()):
            changes[each.first] += each.size
            changes[each.last + 1] -= each.size
        self._sizes = [*accumulate(changes[:-1])]
        self.forward, self.backward = self._sizes[: len(calls)], self._sizes[len(calls) :][::-1]  # by position

    def recomputed_in(self, position: int) -> list[int]:
        """The calls whose results have been computed again, and are alive, in the backward pass of this one."""
        moment = self._end - position
        return [k for k, made in self._recomputed.items() if any(each.first <= moment <= each.last for each in made)]

    def _values(self) -> Iterator[_Buffer]:
        storages, made = self._storages, dict[Storage, _Buffer]()
        needed: defaultdict[Storage, list[int]] = defaultdict(list)  # the moments of the backward pass that read it
        for now, call in enumerate(self._calls):
            for storage in storages.behind(call.inputs):
                if storage in made:
                    is_returned = call.members[0].op == "output"
                    made[storage].last = self._end if is_returned else now - (storage in call.overwritten)
            for node in (each for each in call.outputs if each.op.startswith("call")):
                for storage, x in zip(storages.behind([node]), nodes.tensors_in(nodes.value(node)), strict=False):
                    if storage not in made and storage.nodes[0].op.startswith("call"):
                        size = _bytes(node.all_input_nodes[0]) if nodes.name(node) in _SHRUNK else _size(x)
                        made[storage] = _Buffer(size, now, now)
            for storage in call.kept:
                needed[storage].append(self._end - now)
            yield _Buffer(call.hidden, now, self._end - now)
        for position, call in reversed([*enumerate(self._calls)]):
            for storage in call.repeated:
                if moments := needed.pop(storage, None):
                    self._recomputed[position].append(again := _Buffer(made[storage].size, min(moments), max(moments)))
                    for source in call.sources:
                        needed[source].append(again.first)
                    yield again
        for storage, buffer in made.items():
            buffer.last = max([buffer.last, *needed[storage]])
            yield buffer

    def _gradients(self) -> Iterator[_Buffer]:
        waiting: dict[Node, list[_Buffer]] = {}  # a tuple has several
        seen: set[_Buffer] = set()
        for now, call in enumerate(reversed(self._calls), len(self._calls)):
            if call.members[0].op in ("placeholder", "get_attr"):
                continue
            own = {node: waiting.pop(node) for node in call.outputs if node in waiting}
            touched = [each for given in own.values() for each in given]
            for node in reversed(call.members):
                if node in own or node.op == "output":
                    _add(own, self._passed_back(node, own.pop(node, []), now), now)
            for node, given in own.items():
                touched += [*given, *waiting.get(node, ())]
            _add(waiting, own, now + 1)
            for each in touched:
                each.last = now
            seen.update(touched)
        for each in (each for given in waiting.values() for each in given):
            each.last = self._end
            seen.add(each)
        return iter(seen)

    def _passed_back(self, node: Node, given: list[_Buffer], now: int) -> dict[Node, list[_Buffer]]:
        is_view = self._storages.is_view(node) and not _writes(node)
        passes = len(given) == 1 and (is_view or nodes.name(node) in _PASSING)
        return {
            arg: given
            if passes and (nodes.tensor(arg) is None or _bytes(arg) == _bytes(node))
            else [_Buffer(_bytes(arg), now, now)]
            for arg in filter(nodes.is_recorded, node.all_input_nodes)
        }


def _add(gradients: dict[Node, list[_Buffer]], more: Mapping[Node, list[_Buffer]], now: int) -> None:
    for node, given in more.items():
        if node in gradients and nodes.tensor(node) is not None:
            gradients[node] = [_Buffer(_bytes(node), now, now)]
        else:
            gradients[node] = [*gradients.get(node, ()), *given]
