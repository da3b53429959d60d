"""From the arguments of a call to a front end, a traced variant and that variant's inputs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin._definition.formula import MISSING, RUNTIME, Formula, Variant
from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._ir.expr import Expr


class Pattern(NamedTuple):
    """What follows from the types of a call's values alone: the formula's arguments, then any gradient."""

    frontend: Frontend | None  # None inside another formula
    runtime: tuple[int, ...]  # positions of the run-time values
    selectors: tuple[int, ...]  # positions of the others, but for `inplace`
    numbers: tuple[int, ...]  # run-time values to be made Python numbers
    foreign: tuple[int, ...]  # run-time values for the front end to adopt
    model: int | None  # a value that is the front end's own array
    scalar: bool  # no argument is an array or a list, so results are not either
    variants: dict[tuple[Any, ...], Variant]


def _is_number(kind: type) -> bool:
    if issubclass(kind, np.generic):  # bfloat16 is in no abstract class
        return np.dtype(kind).kind in "fiub" or kind.__name__ == "bfloat16"
    return issubclass(kind, numbers.Real)


def pattern_of(formula: Formula, kinds: Sequence[type], names: Sequence[str]) -> Pattern:
    count = len(formula.names)
    for name, kind in zip(names, kinds, strict=True):
        if kind is type(MISSING):
            raise TypeError(f"{formula.name}: takes the arguments {', '.join(formula.names)}, got no {name}")
    selectors = [k for k in range(count) if formula.selects(k, bool if kinds[k] is np.bool_ else kinds[k])]
    runtime = tuple(k for k in range(len(kinds)) if k not in selectors)
    chosen = tuple(k for k in selectors if k != formula.inplace)
    if Expr in kinds:
        return Pattern(None, runtime, chosen, (), (), None, False, {})

    ranks = {k: rank for k in runtime if (rank := registry.rank_of(kinds[k])) is not None}
    lists = [k for k in runtime if kinds[k] in (list, tuple)]
    for k in runtime:
        if k not in ranks and k not in lists and not _is_number(kinds[k]):
            raise TypeError(f"{formula.name}: {names[k]} must be {registry.SUPPORTED}, got {kinds[k].__name__}")
    rank = min(ranks.values(), default=registry.rank_of(np.ndarray))
    assert rank is not None
    own = [k for k in ranks if ranks[k] == rank]
    foreign = tuple(k for k in runtime if k not in own and (k == 0 or k in ranks or k in lists))
    others = tuple(k for k in runtime if k not in own and k not in foreign and kinds[k] not in (float, int))
    frontend = registry.frontend_at(rank)
    return Pattern(frontend, runtime, chosen, others, foreign, min(own, default=None), not ranks and not lists, {})


def variant_of(formula: Formula, pattern: Pattern, values: Sequence[Any], high: bool) -> Variant:
    selectors: list[Any] = [RUNTIME] * len(formula.names)
    if formula.inplace is not None:
        selectors[formula.inplace] = False
    for k in pattern.selectors:
        name, value, default = formula.names[k], values[k], formula.defaults[k]
        if name == "dim":
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise TypeError(f"{formula.name}: dim must be an integer, got {value!r}")
            value = operator.index(value)
        elif isinstance(value, str) and type(default) in (int, float):
            raise TypeError(f"{formula.name}: {name} must be a number or an array, got {value!r}")
        selectors[k] = bool(value) if isinstance(value, np.bool_) else value
    try:
        return formula.variant(tuple(selectors), high)
    except TypeError as error:
        for k in pattern.selectors:
            if values[k] is None and formula.defaults[k] is not None:
                raise TypeError(f"{formula.name}: {formula.names[k]} must be a number or an array, got None") from error
        raise


def adopted(formula: Formula, pattern: Pattern, values: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """The values, with every run-time one a Python number or an array of the front end, shaped to broadcast."""
    frontend, values = pattern.frontend, list(values)
    assert frontend is not None
    for k in pattern.numbers:
        values[k] = float(values[k])
    like = None if pattern.model is None else values[pattern.model]
    for k in pattern.foreign:
        values[k] = frontend.adopt(values[k], like, f"{formula.name}: {names[k]}")
    for name in formula.channelwise:
        k = formula.names.index(name)
        if len(getattr(values[k], "shape", ())) == 1:
            values[k] = frontend.reshape(values[k], _channel_shape(formula, name, values[k].shape[0], values[0].shape))
    return values


def _channel_shape(formula: Formula, name: str, size: int, shape: Sequence[int]) -> tuple[int, ...]:
    """PyTorch's rule for prelu: a 1-D parameter runs along axis 1."""
    channels = shape[1] if len(shape) > 1 else 1
    if size != 1 and channels is not None and size != channels:
        raise ValueError(f"{formula.name}: a 1-D {name} must have size 1 or that of axis 1, {channels}, got {size}")
    return (size, *[1] * (len(shape) - 2)) if len(shape) else ()
