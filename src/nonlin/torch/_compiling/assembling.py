"""From a plan to a graph. Each run of it has one ledger of recipes, which is open around the calls that need it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from nonlin._frontends.torch.recording import OBSERVER
from nonlin.torch._compiling import nodes, running
from nonlin.torch._compiling.planning import Fused, Left
from nonlin.torch._recipes import SHUT, Ledger

Function = Callable[..., Any]


def assembled(planned: Sequence[Fused | Left]) -> Graph:
    graph, new, ledger = Graph(), dict[Node, Node](), None
    for each in planned:
        if (booked := _booked(each)) and ledger is None:
            ledger = graph.call_function(_new_ledger)
        if isinstance(each, Fused):
            inputs = [new[node] for node in each.group.inputs]
            call = graph.call_function(booked or each.runner.call, (ledger, *inputs) if booked else (*inputs,))
            new |= {node: graph.call_function(operator.getitem, (call, k)) for k, node in enumerate(each.group.outputs)}
            continue
        if each.node.op == "output" and ledger is not None:
            graph.call_method("close", (ledger,))
        new[each.node] = copy = graph.node_copy(each.node, new.__getitem__)
        copy.meta = {}
        if booked:
            copy.op, copy.target, copy.args = "call_function", booked, (ledger, *copy.args)
    return graph


def _new_ledger() -> Ledger:
    return Ledger()


def _booked(call: Fused | Left) -> Function | None:
    """The call as a function of the ledger and its own arguments, if it needs that."""
    if isinstance(call, Fused):
        return _observed(call.runner.call) if call.uses_ledger else None
    if call.is_repeated:
        return _repeated(_callable(call.node))
    return _saving(_callable(call.node)) if call.uses_ledger else None


def _callable(node: Node) -> Function:
    called: Function = nodes.function(node)
    if node.op == "call_method":  # which a subclass may have overridden
        name = str(node.target)
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    return called


def _observed(call: Function) -> Function:
    """A stretch tells of the recipes for its outputs."""

    def observed(ledger: Ledger, *inputs: Any) -> Any:
        token = OBSERVER.set(ledger)
        try:
            with SHUT if ledger.can_stay_shut(inputs) else ledger:
                return call(*inputs)
        finally:
            OBSERVER.reset(token)

    return observed


def _saving(function: Function) -> Function:
    def saving(ledger: Ledger, /, *args: Any, **kwargs: Any) -> Any:
        with ledger:
            return function(*args, **kwargs)

    return saving


def _repeated(function: Function) -> Function:
    """A copy is its own recipe."""

    def repeated(ledger: Ledger, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        y = function(x, *args, **kwargs)
        if not running.is_watched() and type(y) is torch.Tensor and y.data_ptr() != x.data_ptr():
            dtype = y.dtype  # which autocast may have had a say in
            ledger.add(lambda x: function(x, *args, **kwargs).to(dtype), [x], y)
        return y

    return repeated
