"""A call with its arguments bound, checked and converted: ready for a front end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin._definition.arguments import Pattern, adopted, pattern_of, variant_of
from nonlin._definition.effects import is_seeded, with_updates
from nonlin._definition.formula import Formula, Variant
from nonlin._definition.inlining import channel_uses, marked_for_channels, shaped_for_channels
from nonlin._definition.vectors import as_number, entries_of
from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._kernels.dtypes import precision_of
from nonlin._kernels.framing import Seeding, framed, is_shape_aware
from nonlin._kernels.op import Op


class Call(NamedTuple):
    formula: Formula
    frontend: Frontend
    variant: Variant
    op: Op  # the variant's, with a frame if it needs one
    args: list[Any]  # the op's inputs, then any gradients
    pattern: Pattern
    values: Sequence[Any]  # as the caller gave them
    is_unwrapped: bool  # but for those that stood for arrays
    is_seeded: bool

    @property
    def sources(self) -> list[int]:
        """The position among the values of each of `args`."""
        return sources_of(self.pattern, self.variant)

    @property
    def is_repeatable(self) -> bool:
        """Whether another call with values of the same types could hand them to the front end unconverted."""
        pattern, defaults = self.pattern, self.formula.defaults
        has_array_default = any(self.values[k] is each and hasattr(each, "shape") for k, each in enumerate(defaults))
        has_lists = not all(hasattr(self.values[k], "shape") for k, _ in self.variant.vectors)
        is_converted = pattern.numbers or pattern.foreign or has_lists or self.frontend is not pattern.frontend
        is_reshaped = self.op.frame is None and channel_uses(self.variant.op)[0]
        needs_work = is_converted or is_reshaped or (self.variant.draws and not self.is_seeded)
        options = [k for k in range(len(defaults)) if k not in pattern.runtime]
        is_as_given = not (needs_work or has_array_default or self.is_unwrapped)
        return is_as_given and all(_is_fixed(self.values[k]) for k in options)


def sources_of(pattern: Pattern, variant: Variant) -> list[int]:
    lengths = dict(variant.vectors)
    return [k for k in pattern.runtime for _ in range(lengths.get(k, 1))]


def spread(formula: Formula, pattern: Pattern, variant: Variant, values: Sequence[Any]) -> list[Any]:
    """The run-time values, with each vector's entries in its place."""
    entries = {k: entries_of(values[k], f"{formula.name}: {formula.names[k]}") for k, _ in variant.vectors}
    return [each for k in pattern.runtime for each in entries.get(k, values[k : k + 1])]


def _is_fixed(option: Any) -> bool:
    """Whether all that equals it will always select the same kernel, which an array that is given as `dim` may not."""
    if isinstance(option, tuple | list):
        return all(each is ... or type(each) in (int, str) or isinstance(each, np.integer) for each in option)
    if isinstance(option, float):
        return abs(option) > 0
    return isinstance(option, str | int | np.generic | type | np.dtype | None) or type(option).__name__ == "dtype"


def _is_number(arg: Any) -> bool:
    return isinstance(arg, int | float)


def _framed(op: Op, variant: Variant, frontend: Frontend, args: Sequence[Any], seeded: bool) -> Op:
    if not frontend.has_frames:
        raise TypeError(
            f"{op.name}: {frontend.name} cannot go into a formula with reductions or dropout; pass plain arrays"
        )
    shapes = frontend.frame_shapes(args[: len(op.inputs) - len(variant.draws)])
    seeding = Seeding(variant.draws, lambda position: frontend.axis_order(args[position])) if seeded else None
    return framed(op, shapes, frontend.is_one, seeding)


class Resolver:
    """For the calls of one formula. `values` has one for each of its arguments, then any gradients."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._patterns: dict[tuple[type, ...], Pattern] = {}

    def _names(self, values: Sequence[Any]) -> tuple[str, ...]:
        return (*self.formula.names, *["g"] * (len(values) - len(self.formula.names)))

    def pattern(self, values: Sequence[Any]) -> Pattern:
        kinds = tuple(map(type, values))
        pattern = self._patterns.get(kinds)
        if pattern is None:
            pattern = self._patterns[kinds] = pattern_of(self.formula, kinds, self._names(values))
        return pattern

    def resolve(self, given: Sequence[Any], precision: str | None, *, updating: bool = False) -> Call:
        values = registry.unwrapped(given)
        formula, pattern = self.formula, self.pattern(values)
        if pattern.frontend is None:
            raise TypeError(f"{formula.name}: a formula can call an activation, but not its gradient or derivative")
        precision = precision_of(precision, formula.name)
        key = (precision, *[tuple(values[k]) if type(values[k]) is list else values[k] for k in pattern.selectors])
        is_fixed = all(map(_is_fixed, key))
        variant = pattern.variants.get(key) if is_fixed else None
        if variant is None:
            variant = variant_of(formula, pattern, values, precision)
            if is_fixed and not variant.vectors:
                pattern.variants[key] = variant
        frontend, ready, sources = pattern.frontend, values, sources_of(pattern, variant)
        for position, _ in variant.updates if updating else ():
            if not hasattr(value := values[k := sources[position]], "shape") or isinstance(value, np.generic):
                raise TypeError(
                    f"{formula.name}: {formula.names[k]} is updated in place, so it must be an array, "
                    f"got {type(value).__name__}"
                )
        if variant.vectors:
            frontend, args = self._with_entries(pattern, variant, values)
        else:
            if pattern.numbers or pattern.foreign:
                ready = adopted(formula, pattern, values, self._names(values))
            args = [ready[k] for k in pattern.runtime]
        op = with_updates(variant.op, variant.updates if updating else ())
        channelwise = tuple(k for k, at in enumerate(sources) if at in pattern.channelwise and not _is_number(args[k]))
        seeded = bool(variant.draws) and is_seeded(variant, frontend, args)
        if seeded or is_shape_aware(op):
            op = _framed(marked_for_channels(op, channelwise), variant, frontend, args, seeded)
        else:
            for k in channelwise:
                args[k] = frontend.along_channels(args[k], args[0], f"{op.name}: {op.names[k]}")
            if channel_uses(op)[0]:
                args = shaped_for_channels(op, frontend, args)
                read = {sources[k]: args[k] for k in op.used if k < len(args)}  # an unread entry takes their shape
                args = [arg if k in op.used else read.get(sources[k], arg) for k, arg in enumerate(args)]
        return Call(formula, frontend, variant, op, args, pattern, values, values is not given, seeded)

    def _with_entries(self, pattern: Pattern, variant: Variant, values: Sequence[Any]) -> tuple[Frontend, list[Any]]:
        """The types of a list's entries have a say in the choice of the front end."""
        op = variant.op
        values = [as_number(each) if k in pattern.numbers else each for k, each in enumerate(values)]
        return registry.resolve(op, spread(self.formula, pattern, variant, values))
