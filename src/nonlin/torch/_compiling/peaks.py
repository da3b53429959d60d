"""The groups that would lift a step's peak above eager's, or leave more memory behind for the backward pass.

Fusing mostly lowers both. But a kernel holds all its inputs and outputs at once, where eager code may free one input
before it makes the next, or work in place. So does its backward pass with the gradients.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from torch.fx import Node

from nonlin.torch._compiling.footprint import Call, Footprint, as_in_eager
from nonlin.torch._compiling.storages import Storages

# A kernel keeps a row's statistics in float64, which is twice what PyTorch takes.
_STATISTICS = 1.01
_PAGE = 4096  # bytes


class Ceiling:
    """What a graph takes when it runs as it is."""

    def __init__(self, graph: Sequence[Node], storages: Storages) -> None:
        self._storages, self._order = storages, {node: position for position, node in enumerate(graph)}
        eager = Footprint([as_in_eager(node, storages) for node in graph], storages)
        # What follows the graph adds its gradients to the backward pass alone, so that has a limit of its own.
        sizes = max(*eager.forward, *eager.backward), eager.forward[-1], max(eager.backward)
        self._forward, self._saved, self._backward = (_STATISTICS * size + _PAGE for size in sizes)

    def breakers(self, calls: Sequence[Call]) -> list[Call] | None:
        """The calls that are to blame where these take more, which may be none of them. None if they fit."""
        planned = Footprint(calls, self._storages)
        high = {k for k, size in enumerate(planned.forward) if size > self._forward}
        high |= {k for k, size in enumerate(planned.backward) if size > self._backward}
        if not high and planned.forward[-1] <= self._saved:
            return None
        times = sorted(self._order[calls[k].members[-1]] for k in high)
        under_way = [call for k, call in enumerate(calls) if self._spans(calls, k, times)]
        repeated = [calls[k] for position in high for k in planned.recomputed_in(position)]
        return under_way or repeated or [call for call in calls if self._keeps_more(call)]

    def _spans(self, calls: Sequence[Call], position: int, times: Sequence[int]) -> bool:
        """Whether it departs from eager code at one of these times: its members are fused then, or still wait."""
        members, before = calls[position].members, calls[max(position - 1, 0)].members
        first, last = self._order[members[0]], max(self._order[members[-1]], self._order[before[-1]])
        is_as_in_eager = not calls[position].is_kernel and first == last
        return not is_as_in_eager and bisect_left(times, first) < bisect_left(times, last + 1)

    def _keeps_more(self, call: Call) -> bool:
        own = sum(self._storages.hidden[node] for node in call.members)
        return call.hidden > own or not all(each.is_kept or each.is_parameter for each in (*call.kept, *call.sources))
