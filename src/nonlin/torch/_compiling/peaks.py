"""The groups that would lift a step's peak above eager's, or leave more memory behind for the backward pass.

Fusing mostly lowers both. But a kernel holds all its inputs and outputs at once, where eager code may free one input
before it makes the next, or work in place. So does its backward pass with the gradients.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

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
        under_way = self._under_way(calls, sorted(high))
        repeated = [calls[k] for position in high for k in planned.recomputed_in(position)]
        return under_way or repeated or [call for call in calls if self._keeps_more(call)]

    def _under_way(self, calls: Sequence[Call], positions: Sequence[int]) -> list[Call]:
        """The kernels that run at one of these positions, and the calls that wait there but have run in eager code."""
        reached = [*accumulate((self._order[call.members[-1]] for call in calls), max)]  # the place in the graph
        high, found = [reached[k] for k in positions], []
        for call, last in zip(calls, reached, strict=True):
            first = self._order[call.members[0]]
            if (call.is_kernel or first < last) and bisect_left(high, first) < bisect_right(high, last):
                found.append(call)
        return found

    def _keeps_more(self, call: Call) -> bool:
        own = sum(self._storages.hidden[node] for node in call.members)
        return call.hidden > own or not all(each.is_kept or each.is_parameter for each in (*call.kept, *call.sources))
