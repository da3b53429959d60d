"""A call with its arguments bound, checked and converted: ready for a front end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nonlin._definition.arguments import Pattern, adopted, pattern_of, variant_of
from nonlin._definition.formula import Formula, Variant
from nonlin._frontends.base import Frontend


class Call(NamedTuple):
    formula: Formula
    frontend: Frontend
    variant: Variant
    args: list[Any]  # the op's inputs, then any gradient
    pattern: Pattern
    values: Sequence[Any]  # as the caller gave them

    @property
    def is_repeatable(self) -> bool:
        """Whether another call with values of the same types could hand them to the front end as they are."""
        pattern, defaults = self.pattern, self.formula.defaults
        has_array_default = any(self.values[k] is each and hasattr(each, "shape") for k, each in enumerate(defaults))
        return not (pattern.numbers or pattern.foreign or self.variant.draws or has_array_default)


class Resolver:
    """For the calls of one formula. `values` has one for each of its arguments, then any gradient."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._patterns: dict[tuple[type, ...], Pattern] = {}

    def _names(self, values: Sequence[Any]) -> tuple[str, ...]:
        return (*self.formula.names, "g")[: len(values)]

    def pattern(self, values: Sequence[Any]) -> Pattern:
        kinds = tuple(map(type, values))
        pattern = self._patterns.get(kinds)
        if pattern is None:
            pattern = self._patterns[kinds] = pattern_of(self.formula, kinds, self._names(values))
        return pattern

    def resolve(self, values: Sequence[Any], precision: str | None) -> Call:
        formula, pattern = self.formula, self.pattern(values)
        if pattern.frontend is None:
            raise TypeError(f"{formula.name}: a formula can call an activation, but not its gradient or derivative")
        if precision is not None and precision not in ("default", "high"):
            raise ValueError(f"{formula.name}: precision must be 'default' or 'high', got {precision!r}")
        key = (precision, *[values[k] for k in pattern.selectors])
        variant = pattern.variants.get(key)
        if variant is None:
            variant = pattern.variants[key] = variant_of(formula, pattern, values, precision == "high")
        ready = values
        if pattern.numbers or pattern.foreign or pattern.channelwise:
            ready = adopted(formula, pattern, values, self._names(values))
        return Call(formula, pattern.frontend, variant, [ready[k] for k in pattern.runtime], pattern, values)
