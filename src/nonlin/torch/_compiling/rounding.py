"""The values within a stretch that are rounded to their dtypes, as in eager code. Others stay in the compute type."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.footprint import SUMS
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.partition import Group


def rounded(group: Group, members: Mapping[Node, Member]) -> set[Node]:
    """The sums of two streams, where a cut may go. In 16 bits, also all that leads up to a jump."""
    found: set[Node] = set()
    exact: set[Node] = set()
    for node in reversed(group.members):
        if members[node].jumps or node in exact:
            exact.update(node.all_input_nodes)
        if _is_join(node, group) or (node in exact and nodes.value(node).element_size() == 2):
            found.add(node)
    return found


def is_whole(node: Node, group: Group) -> bool:
    """Whether it has a number for each element that the group runs over."""
    return nodes.tensor(node) is not None and nodes.shape(node) == group.model.domain


def _is_join(node: Node, group: Group) -> bool:
    terms = [arg for arg in node.all_input_nodes if is_whole(arg, group)]
    return nodes.name(node) in SUMS and len(terms) == 2 and _sources(terms[0], group) != _sources(terms[1], group)


def _sources(node: Node, group: Group) -> set[Node]:
    found = {node}
    for each in reversed(group.members):
        found.update(each.all_input_nodes if each in found else ())
    return {each for each in found.difference(group.members) if is_whole(each, group)}
