"""Run a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nonlin._kernels.fusion import FUSED, Pass, Spec, passes
from nonlin.graph import _devices as devices
from nonlin.graph._devices import Device
from nonlin.graph._node import Constant, Node, Source, as_nodes, ordered


class _Plan(NamedTuple):
    key: tuple[Any, ...]
    passes: list[Pass[Node]]
    last_reads: list[list[Node]]  # for each pass, the values that can be freed after it
    listing: tuple[tuple[Node, ...], ...]


class Executor:
    """Evaluates `nodes`. Those without a `ctx` run on this one, or else where the fed values are."""

    def __init__(self, nodes: Sequence[Node] | Node, ctx: Any = None) -> None:
        self._single = isinstance(nodes, Node)
        self.nodes, self.ctx = as_nodes("Executor", nodes), devices.checked_ctx(ctx)
        self._order = ordered(self.nodes)
        self._sources = [node for node in self._order if isinstance(node, Source)]
        self._placed = [node for node in self._order if not isinstance(node, Source)]
        self._plan: _Plan | None = None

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
        results, seen = [], set[Node](self._sources)
        for node, value in zip(self.nodes, self._run(feed_dict or {}, stream_handle), strict=True):
            results.append(value != 0 if node._is_condition else devices.copied(value) if node in seen else value)
            seen.add(node)
        return results[0] if self._single else results

    def _run(self, feed: Mapping[Any, Any], stream_handle: Any, out: Sequence[Any] = ()) -> list[Any]:
        values = self._fed(feed)
        fed = devices.device_of([*values.values(), *out])
        key = (fed, self.ctx, *[node.ctx for node in self._placed], *[(v.shape, v.dtype) for v in values.values()])
        plan = self._plan
        if plan is None or plan.key != key:
            plan = self._plan = self._planned(key, values, fed)
        for step, finished in zip(plan.passes, plan.last_reads, strict=True):
            with devices.running_on(step.device, stream_handle):
                values.update(zip(step.results, _perform(step, values, stream_handle, out), strict=True))
            for node in finished:
                del values[node]
        return [values[node] for node in self.nodes]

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

    def _planned(self, key: tuple[Any, ...], values: Mapping[Node, Any], fed: Device) -> _Plan:
        specs = {node: devices.spec_of(value, f"{node.name}: the value") for node, value in values.items()}
        for node in self._placed:
            specs[node] = node._infer([specs[each] for each in node.inputs])
        where = {node: devices.device_for(self.ctx if node.ctx is None else node.ctx, fed) for node in self._placed}
        steps = passes(self.nodes, {node: node._step(specs, where[node]) for node in self._placed}, specs)
        last = {arg: index for index, step in enumerate(steps) for arg in step.args if isinstance(arg, Node)}
        last_reads: list[list[Node]] = [[] for _ in steps]
        for node in last.keys() - self.nodes:
            last_reads[last[node]].append(node)
        return _Plan(key, steps, last_reads, tuple(step.results for step in steps))


def _perform(step: Pass[Node], values: Mapping[Node, Any], stream_handle: Any, out: Sequence[Any]) -> Sequence[Any]:
    args = [
        devices.moved(values[arg], step.device) if isinstance(arg, Node)
        else devices.outline(arg, step.device) if isinstance(arg, Spec)
        else arg
        for arg in step.args
    ]  # fmt: skip
    if step.op is not None:
        args = [devices.widened(arg, step.loop.dtype) for arg in args]
        try:
            return devices.frontend_for(step.device).apply(step.op, args, out)
        except ValueError as error:
            names = ", ".join(node.name for node in step.results)
            raise ValueError(f"{names}: {str(error).removeprefix(f'{FUSED}: ')}") from None
    result = devices.empty(step.loop, step.device)
    step.results[0].compute(args, result, stream_handle)
    return [result]
