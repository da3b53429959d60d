"""Reverse-mode differentiation, node by node."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from nonlin.graph._node import Node, as_node, as_nodes, ordered
from nonlin.graph._operation import ones_like, sum_like, zeros_like
from nonlin.graph._rules import RULES, derived_rule


def _fitted(node: Node, found: Any) -> list[Node]:
    """What a user's rule returned, as a node in the shape of each input."""
    listed = list(found) if isinstance(found, list | tuple) else [found]
    if len(listed) != len(node.inputs):
        raise ValueError(f"{node.name}: its gradient must be a node for each of {node.inputs}, got {len(listed)}")
    return [
        zeros_like(model) if each is None or as_node(each)._is_zero else sum_like(as_node(each), model)
        for each, model in zip(listed, node.inputs, strict=True)
    ]


def input_gradients(node: Node, output_grad: Node) -> list[Node]:
    rule = RULES.get(node.op_name, derived_rule)
    return list(derived_rule(node, output_grad)) if rule is derived_rule else _fitted(node, rule(node, output_grad))


def gradients(output: Node, nodes: Sequence[Node] | Node, output_grad: Any = None) -> list[Node]:
    """For each of `nodes`, a node for the gradient of the sum of `output`, or of `output` times `output_grad`.

    Each has the shape of its node, summed back over the axes along which that was broadcast. It is zeros for a node
    that `output` does not depend on, and can be differentiated in turn.
    """
    (output,), wanted = as_nodes("gradients", [output]), as_nodes("gradients", nodes)
    order, reached = ordered([output]), set(wanted)
    for node in order:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)

    seed = ones_like(output) if output_grad is None else sum_like(as_node(output_grad), output)
    flows: dict[Node, list[Node]] = {output: [seed]}
    totals: dict[Node, Node] = {}
    for node in reversed(order):
        if node not in flows:
            continue
        totals[node] = reduce(operator.add, flows[node])
        if reached.isdisjoint(node.inputs):
            continue
        found = node.gradient(totals[node])
        if type(node).gradient is not Node.gradient:
            found = _fitted(node, found)
        for each, flow in zip(node.inputs, found, strict=True):
            if each in reached and not flow._is_zero:
                flows.setdefault(each, []).append(flow)
    return [totals[node] if node in totals else zeros_like(node) for node in wanted]
