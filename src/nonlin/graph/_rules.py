"""Gradient rules by op name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nonlin import math
from nonlin._catalog import catalog
from nonlin.graph._node import Node
from nonlin.graph._operation import Operation

Rule: TypeAlias = Callable[[Node, Node], Sequence[Node | None] | Node]

_OPERATORS = "add sub mul div floordiv mod neg pos lt le gt ge eq ne and or not ones_like zeros_like sum_like"


def derived_rule(node: Node, output_grad: Node) -> Sequence[Node]:
    """The gradients that follow from the op's formula."""
    if not isinstance(node, Operation):
        raise NotImplementedError(f"{node.name}: define its gradient method, or register a rule for {node.op_name!r}")
    return node._derived_gradient(output_grad)


def _built_in_names() -> list[str]:
    functions = [name for name in math.__all__ if hasattr(getattr(math, name), "__wrapped__")]
    return [*_OPERATORS.split(), *functions, *catalog()]


RULES: dict[str, Rule] = dict.fromkeys(_built_in_names(), derived_rule)


def lookup_gradient(op_name: str) -> Rule:
    """The rule of a built-in op, or a registered one. KeyError if there is none."""
    if op_name not in RULES:
        raise KeyError(f"lookup_gradient: no rule is registered for {op_name!r}")
    return RULES[op_name]


def register_gradient(op_name: str, rule: Rule | None = None, *, replace: bool = False) -> Any:
    """Differentiate nodes with this `op_name` by `rule(node, output_grad)`. Without `rule`, it is a decorator.

    The rule returns a node or None for each input. A name that has a rule, as built-in ops do, needs `replace=True`.
    """
    if not isinstance(op_name, str):
        raise TypeError(f"register_gradient: op_name must be a string, got {op_name!r}")

    def register(rule: Rule) -> Rule:
        if not callable(rule):
            raise TypeError(f"register_gradient: a rule is a function of (node, output_grad), got {rule!r}")
        if op_name in RULES and not replace:
            raise ValueError(f"register_gradient: {op_name!r} already has a rule; pass replace=True to change it")
        RULES[op_name] = rule
        return rule

    return register if rule is None else register(rule)
