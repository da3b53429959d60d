"""For a library that differentiates: tangents as sums of slope·tangent, which its autodiff cannot get wrong."""

from collections.abc import Mapping, Sequence

from nonlin._ir.derivative import derivative, split_flat
from nonlin._ir.expr import FALSE, TRUE, ZERO, Expr, select
from nonlin._ir.reductions import loop_sum
from nonlin._kernels.linear import Linear, Link, loops_of
from nonlin._kernels.op import Op, derived

Links = Mapping[Expr, Sequence[Link]]


@derived
def links(op: Op, roots: tuple[Expr, ...], leaves: tuple[Expr, ...]) -> Links:
    """Those of each node that moves with the leaves and is none of them, after those of the nodes below it."""
    if op.frame is None:
        found: Links = {root: [Link(leaf, derivative(root, leaf)) for leaf in leaves] for root in roots}
    else:
        found = Linear(roots, leaves, op.spans).links
    moving, ends = dict[Expr, Sequence[Link]](), set(leaves)
    for expr, own in found.items():
        live = [link for link in own if link.slope is not ZERO and (link.below in moving or link.below in ends)]
        if live and expr not in ends:
            moving[expr] = live
    return moving


@derived
def shielded_links(op: Op, roots: tuple[Expr, ...], leaves: tuple[Expr, ...], is_empty: bool) -> Links:
    """With slopes of 0 under a node that only flat pieces read, so that in reverse mode no NaN there meets their 0."""
    plain, dead, shielded = links(op, roots, leaves), dict.fromkeys(roots, FALSE), dict[Expr, list[Link]]()
    if op.frame is None:
        return plain
    for expr in reversed([*plain]):
        shielded[expr] = [Link(below, select(dead.get(expr, TRUE), 0, slope)) for below, slope in plain[expr]]
        for below, slope in shielded[expr]:
            flat, loops = split_flat(slope)[0], (op.spans[expr] | loops_of(expr)) - op.spans[below]
            if loops and (is_empty or flat is not FALSE):
                flat = loop_sum(select(flat, 0, 1), loops) == 0
            dead[below] = dead.get(below, TRUE) & flat
    return {expr: shielded[expr] for expr in plain}
