"""Run a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nonlin.graph import _devices as devices
from nonlin.graph._node import Constant, Node, Source, as_nodes, ordered
from nonlin.graph._plan import Plan, planned


class Executor:
    """Evaluates `nodes`. Those without a `ctx` run on this one, or else where the fed values are."""

    def __init__(self, nodes: Sequence[Node] | Node, ctx: Any = None) -> None:
        self._single = isinstance(nodes, Node)
        self.nodes, self.ctx = as_nodes("Executor", nodes), devices.checked_ctx(ctx)
        order = ordered(self.nodes)
        self._sources = [node for node in order if isinstance(node, Source)]
        self._placed = [node for node in order if not isinstance(node, Source)]
        self._plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}

    @property
    def plan(self) -> tuple[tuple[Node, ...], ...]:
        """The nodes that each pass over memory stores, as planned for the shapes of the last run."""
        return () if self._plan is None else self._plan.listing

    def run(self, feed_dict: Mapping[Any, Any] | None = None, stream_handle: Any = None) -> Any:
        """A new array for each node, in a list unless the executor was given one bare node.

        `feed_dict` maps each placeholder, or its name, to a value. It may also override a variable.
        """
        values = self._fed(feed_dict or {})
        plan = self._plan = planned(self._plan, self.nodes, self._placed, self.ctx, values)
        results, seen = [], set[Node](self._sources)
        for node, value in zip(self.nodes, plan.run(values, stream_handle), strict=True):
            results.append(value != 0 if node._is_condition else devices.copied(value) if node in seen else value)
            seen.add(node)
        return results[0] if self._single else results

    def _fed(self, feed: Mapping[Any, Any]) -> dict[Node, Any]:
        for key in feed:
            if not isinstance(key, str | Source):
                raise ValueError(f"feed_dict: only placeholders and variables can be fed, got {key!r}")
        values: dict[Node, Any] = {}
        for node in self._sources:
            if node in feed or node.name in feed:
                values[node] = devices.as_array(feed[node if node in feed else node.name], f"{node.name}: the value")
            elif isinstance(node, Constant):
                values[node] = node.value
            else:
                raise ValueError(f"{node.name}: feed_dict has no value for this placeholder")
        return values
