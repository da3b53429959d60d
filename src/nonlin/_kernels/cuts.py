"""The cheapest set of nodes that stands between some expressions and their inputs."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Sequence

from nonlin._ir.expr import Expr
from nonlin._ir.walk import topological

_SOURCE, _SINK = -1, -2


def minimum_cut(roots: Sequence[Expr], cost: Callable[[Expr], float], given: Container[Expr]) -> list[Expr] | None:
    """Nodes from which `roots` can be computed. Of the cheapest such sets it is the one nearest to the inputs.
    The nodes that are `given` count as inputs.

    A node that cannot be kept costs inf, and if every set has one there is no cut. This is Edmonds and Karp's maximum
    flow, with node k as an edge of that capacity from vertex 2k to vertex 2k + 1.
    """
    nodes = topological(roots, lambda expr: () if expr in given else expr.args)
    number = {expr: 2 * k for k, expr in enumerate(nodes)}
    room: dict[int, dict[int, float]] = defaultdict(dict)

    def connect(tail: int, head: int, capacity: float = math.inf) -> None:
        room[tail][head], room[head][tail] = capacity, 0

    for expr, vertex in number.items():
        connect(vertex, vertex + 1, cost(expr))
        for tail in (
            [_SOURCE] if expr.op in ("var", "flag") or expr in given else [number[arg] + 1 for arg in expr.args]
        ):
            connect(tail, vertex)
    for root in roots:
        connect(number[root] + 1, _SINK)

    while _SINK in (parents := _reached(room)):
        path, head = [], _SINK
        while head != _SOURCE:
            path.append((parents[head], head))
            head = parents[head]
        if (flow := min(room[tail][head] for tail, head in path)) == math.inf:
            return None
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow
    cut = {expr for expr, vertex in number.items() if vertex in parents and vertex + 1 not in parents}
    return [expr for expr in topological(roots, lambda expr: () if expr in cut else expr.args) if expr in cut]


def _reached(room: dict[int, dict[int, float]]) -> dict[int, int]:
    """Each vertex to which more could flow, with the one before it on a shortest path."""
    parents, queue = {_SOURCE: _SOURCE}, deque([_SOURCE])
    while queue and _SINK not in parents:
        tail = queue.popleft()
        for head, capacity in room[tail].items():
            if capacity and head not in parents:
                parents[head] = tail
                queue.append(head)
    return parents
