"""From Dynamo's graph to a function with the same results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from nonlin._frontends.torch import private
from nonlin.torch._compiling import regions, tidying
from nonlin.torch._compiling.assembling import assembled
from nonlin.torch._compiling.members import Member, member
from nonlin.torch._compiling.options import Options, options_of
from nonlin.torch._compiling.partition import partition
from nonlin.torch._compiling.planning import Fused, Left, plan
from nonlin.torch._compiling.storages import Refused

Function = Callable[..., Any]


class Compiled(NamedTuple):
    forward: Function
    planned: list[Fused | Left]  # each call of the graph and of those within it; a left one has its reason


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    """For `torch.compile(model, backend="nonlin")`. All that lies between two heavy operations becomes one kernel.

    The options are
    recompute  False keeps the tensors that could be computed again in the backward pass
    dropout    False leaves dropout to PyTorch, and so to its stream of random numbers
    precision  "fast" or "high", as in a call of an activation

    The modes of torch.compile are Inductor's, so any but "default" is refused.
    """
    if mode not in (None, "default"):
        raise ValueError(f"nonlin: the backend has no mode but 'default', got {mode!r}")
    return compiled(graph, options_of(options)).forward


def compiled(module: GraphModule, options: Options) -> Compiled:
    """A reentrant checkpoint runs its function without gradients and then with them. Those are two graphs, whose plans
    may differ, and only PyTorch's own dropout is sure to give both the same masks."""
    may_be_reentrant = private.may_be_reentrant()
    if may_be_reentrant():
        return _compiled(module, options._replace(dropout=False))
    fused, planned = _compiled(module, options)
    if not any(isinstance(each, Fused) and each.runner.stretch.variant.draws for each in planned):
        return Compiled(fused, planned)
    unfused = _unfused(module)
    return Compiled(lambda *inputs: (unfused if may_be_reentrant() else fused)(*inputs), planned)


def _compiled(module: GraphModule, options: Options) -> Compiled:
    inner: list[Fused | Left] = []

    def compile_body(body: GraphModule) -> Function:
        forward, planned = _compiled(body, options)
        inner.extend(planned)
        return forward

    graph = _restored(module, compile_body)
    try:
        planned = _planned(graph, options)
    except Refused as reason:
        planned = [Left(node, f"this whole graph is left, since {reason}") for node in graph.nodes]
    return Compiled(GraphModule(module, assembled(planned)).forward, planned + inner)


def _unfused(module: GraphModule) -> Function:
    return GraphModule(module, _restored(module, _unfused)).forward


def _restored(module: GraphModule, compile_body: Callable[[GraphModule], Function]) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    regions.restore(module, graph, compile_body)
    return graph


def _planned(graph: Graph, options: Options) -> list[Fused | Left]:
    if (captured := private.captured()) is None:
        raise Refused("nonlin cannot tell what this version of PyTorch saves")
    if any(node.op == "placeholder" and "example_value" not in node.meta for node in graph.nodes):
        raise Refused("it did not come from torch.compile")
    storages = tidying.tidy(graph, captured)
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    found = {node: member(node, storages, dropout=options.dropout) for node in calls}
    members = {node: each for node, each in found.items() if isinstance(each, Member)}
    planned = plan(partition(graph, members, storages), members, storages, options)
    reasons = {node: each for node, each in found.items() if isinstance(each, str) and not storages.is_view(node)}
    return [
        each._replace(reason=reasons[each.node]) if isinstance(each, Left) and each.node in reasons else each
        for each in planned
    ]
