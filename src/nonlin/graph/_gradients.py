"""Reverse-mode differentiation, node by node."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from nonlin.graph._node import Node, as_node, as_nodes, fitted, ones_like, ordered, sum_like, zeros_like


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
            found = fitted(node, found)
        for each, flow in zip(node.inputs, found, strict=True):
            if each in reached and not flow._is_zero:
                flows.setdefault(each, []).append(flow)
    return [totals[node] if node in totals else zeros_like(node) for node in wanted]
