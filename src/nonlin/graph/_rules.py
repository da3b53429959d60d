"""Gradient rules by op name."""

from typing import Any

from nonlin import math
from nonlin._catalog import catalog
from nonlin.graph._node import REDUCTIONS, RULES, Rule, derived_rule

_OPERATORS = "add sub mul div floordiv mod neg pos lt le gt ge eq ne and or not ones_like zeros_like sum_like"
_FUNCTIONS = [name for name in math.__all__ if hasattr(getattr(math, name), "__wrapped__")]
_BUILT_IN = frozenset([*_OPERATORS.split(), *_FUNCTIONS, *catalog()]) - REDUCTIONS
# A program for release 0.1.0, which lacks these, may register rules for ops of its own under the same names.
_UNRESERVED = """acos acosh asin asinh atan2 atanh cbrt ceil cosh erfinv exp2 fmod hypot lerp log2 log10 logaddexp sinh
    tan trunc"""
_RESERVED = _BUILT_IN.difference(_UNRESERVED.split())


def lookup_gradient(op_name: str) -> Rule:
    """The rule of a built-in op, or a registered one. KeyError if there is none."""
    if op_name not in RULES and op_name not in _BUILT_IN:
        raise KeyError(f"lookup_gradient: no rule is registered for {op_name!r}")
    return RULES.get(op_name, derived_rule)


def register_gradient(op_name: str, rule: Rule | None = None, *, replace: bool = False) -> Any:
    """Differentiate nodes with this `op_name` by `rule(node, output_grad)`. Without `rule`, it is a decorator.

    The rule returns a node or None for each input. To replace a rule, as of a built-in op, pass `replace=True`.
    """
    if not isinstance(op_name, str):
        raise TypeError(f"register_gradient: op_name must be a string, got {op_name!r}")

    def register(rule: Rule) -> Rule:
        if not callable(rule):
            raise TypeError(f"register_gradient: a rule is a function of (node, output_grad), got {rule!r}")
        if (op_name in RULES or op_name in _RESERVED) and not replace:
            raise ValueError(f"register_gradient: {op_name!r} already has a rule; pass replace=True to change it")
        RULES[op_name] = rule
        return rule

    return register if rule is None else register(rule)
