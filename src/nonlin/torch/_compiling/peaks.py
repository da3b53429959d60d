"""The groups that would lift a step's peak above eager's, or leave more memory behind for the backward pass.

Fusing mostly lowers both. But a kernel holds all its inputs and outputs at once, where eager code may free one input
before it makes the next, or work in place. So does its backward pass with the gradients.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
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
        """The calls that are to blame where these take more, the likeliest kind alone. None if they fit."""
        planned = Footprint(calls, self._storages)
        forward = {k for k, size in enumerate(planned.forward) if size > self._forward}
        backward = {k for k, size in enumerate(planned.backward) if size > self._backward}
        if not (forward or backward) and planned.forward[-1] <= self._saved:
            return None
        return (
            self._waiting(calls, forward)
            or [calls[k] for k in (*forward, *backward) if calls[k].is_kernel]
            or [calls[k] for position in backward for k in planned.recomputed_in(position)]
            or self._waiting(calls, backward)
            or [call for call in calls if self._keeps_more(call)]
            or self._waiting(calls, {k - 1 for k in (*forward, *backward)})  # one that has waited is itself at the peak
        )

    def _waiting(self, calls: Sequence[Call], positions: Collection[int]) -> list[Call]:
        """The calls that have yet to run at one of these positions, where eager code has begun on them."""
        reached = [*accumulate((self._order[call.members[-1]] for call in calls), max)]  # the place in the graph
        latest = [*accumulate((k if k in positions else 0 for k in range(len(calls))), max)]
        pairs = zip(calls[1:], latest, strict=False)
        return [call for call, k in pairs if k and self._order[call.members[0]] < reached[k]]

    def _keeps_more(self, call: Call) -> bool:
        own = sum(self._storages.hidden[node] for node in call.members)
        return call.hidden > own or not all(each.is_kept or each.is_parameter for each in (*call.kept, *call.sources))
