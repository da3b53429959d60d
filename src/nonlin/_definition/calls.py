"""A call with its arguments bound, checked and converted: ready for a front end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin._definition.arguments import Pattern, adopted, pattern_of, variant_of
from nonlin._definition.formula import Formula, Variant
from nonlin._definition.inlining import channel_uses, shaped_for_channels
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
        needs_work = pattern.numbers or pattern.foreign or self.variant.draws or channel_uses(self.variant.op)[0]
        options = [k for k in range(len(defaults)) if k not in pattern.runtime]
        return not (needs_work or has_array_default) and all(_is_fixed(self.values[k]) for k in options)


def _is_fixed(option: Any) -> bool:
    """Whether it will always select the same kernel, which an array that is given as `dim` may not."""
    return isinstance(option, str | int | np.generic | None)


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
        is_fixed = all(map(_is_fixed, key))
        variant = pattern.variants.get(key) if is_fixed else None
        if variant is None:
            variant = variant_of(formula, pattern, values, precision == "high")
            if is_fixed:
                pattern.variants[key] = variant
        ready = values
        if pattern.numbers or pattern.foreign or pattern.channelwise:
            ready = adopted(formula, pattern, values, self._names(values))
        args = [ready[k] for k in pattern.runtime]
        if channel_uses(variant.op)[0]:
            args = shaped_for_channels(variant.op, pattern.frontend, args)
        return Call(formula, pattern.frontend, variant, args, pattern, values)
