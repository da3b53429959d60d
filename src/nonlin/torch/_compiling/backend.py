"""From Dynamo's graph to a function with the same results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from nonlin._frontends.torch import private
from nonlin._frontends.torch.recording import OBSERVER
from nonlin.torch._compiling import nodes, regions, tidying
from nonlin.torch._compiling.members import Member, member
from nonlin.torch._compiling.options import Options, options_of
from nonlin.torch._compiling.partition import partition
from nonlin.torch._compiling.planning import Fused, Left, plan
from nonlin.torch._compiling.storages import Refused
from nonlin.torch._recipes import Ledger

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
    precision  "high" computes in float64
    """
    return compiled(graph, options_of(options)).forward


def compiled(module: GraphModule, options: Options) -> Compiled:
    inner: list[Fused | Left] = []

    def compile_body(body: GraphModule) -> Function:
        forward, planned = compiled(body, options)
        inner.extend(planned)
        return forward

    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    regions.restore_checkpoints(module, graph, compile_body)
    try:
        planned = _planned(graph, options)
    except Refused as reason:
        planned = [Left(node, f"this whole graph is left, since {reason}") for node in graph.nodes]
    return Compiled(GraphModule(module, _assembled(planned)).forward, planned + inner)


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


def _assembled(planned: Sequence[Fused | Left]) -> Graph:
    graph, new, ledger = Graph(), dict[Node, Node](), None
    for each in planned:
        is_booked = each.uses_ledger or (isinstance(each, Left) and each.is_repeated)
        if is_booked and ledger is None:
            ledger = graph.call_function(_new_ledger)
        if isinstance(each, Fused):
            call, inputs = each.runner.call, [new[node] for node in each.group.inputs]
            fused = graph.call_function(_named(call, each.uses_ledger), (*[ledger] * each.uses_ledger, *inputs))
            new |= {
                node: graph.call_function(operator.getitem, (fused, k)) for k, node in enumerate(each.group.outputs)
            }
            continue
        if each.node.op == "output" and ledger is not None:
            graph.call_method("close", (ledger,))
        new[each.node] = copy = graph.node_copy(each.node, new.__getitem__)
        copy.meta = {}
        if is_booked:
            wrapper = _repeated if each.is_repeated else _saving
            copy.op, copy.target, copy.args = "call_function", wrapper(_callable(each.node)), (ledger, *copy.args)
    return graph


def _callable(node: Node) -> Function:
    called: Function = nodes.function(node)
    if node.op == "call_method":  # which a subclass may have overridden
        name = str(node.target)
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    return called


def _new_ledger() -> Ledger:
    return Ledger()


def _named(call: Function, uses_ledger: bool) -> Function:
    def stretch(ledger: Ledger, *inputs: Any) -> Any:
        with ledger as is_on:
            token = OBSERVER.set(ledger.add if is_on else None)
            try:
                return call(*inputs)
            finally:
                OBSERVER.reset(token)

    return stretch if uses_ledger else call


def _saving(function: Function) -> Function:
    def saving(ledger: Ledger, /, *args: Any, **kwargs: Any) -> Any:
        with ledger:
            return function(*args, **kwargs)

    return saving


def _repeated(function: Function) -> Function:
    def repeated(ledger: Ledger, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        y = function(x, *args, **kwargs)
        if not private.is_intercepted() and type(y) is torch.Tensor and y.data_ptr() != x.data_ptr():
            dtype = y.dtype  # which autocast may have had a say in
            ledger.add(lambda x: function(x, *args, **kwargs).to(dtype), [x], y)
        return y

    return repeated
