"""From the arguments of a call to a front end, a traced variant and that variant's inputs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nonlin._definition.formula import MISSING, RUNTIME, Formula, Variant
from nonlin._definition.vectors import as_number
from nonlin._frontends import registry
from nonlin._frontends.base import Frontend
from nonlin._ir.expr import Expr, FormulaError


class Pattern(NamedTuple):
    """What follows from the types of a call's values alone: the formula's arguments, then any gradients."""

    frontend: Frontend | None  # None inside another formula
    runtime: tuple[int, ...]  # positions of the run-time values
    selectors: tuple[int, ...]  # positions of the others, but for `inplace`
    numbers: tuple[int, ...]  # run-time values to be made Python numbers
    foreign: tuple[int, ...]  # run-time values for the front end to adopt
    channelwise: tuple[int, ...]  # arrays and lists that run along axis 1 if they are 1-D
    model: int | None  # a value that is the front end's own array
    scalar: bool  # no argument is an array or a list, so results are not either
    variants: dict[tuple[Any, ...], Variant]


def _is_number(kind: type) -> bool:
    if issubclass(kind, np.generic):  # bfloat16 is in no abstract class
        return np.dtype(kind).kind in "fiub" or kind.__name__ == "bfloat16"
    return issubclass(kind, numbers.Real) or kind.__name__ in ("SymInt", "SymFloat")  # sizes, under torch.export


def _selects(formula: Formula, position: int, kind: type) -> bool:
    """An integer may stand for a boolean, as in PyTorch."""
    default = formula.defaults[position]
    if kind is np.bool_ or (type(default) is bool and issubclass(kind, int | np.integer)):
        kind = bool
    return formula.selects(position, kind)


def pattern_of(formula: Formula, kinds: Sequence[type], names: Sequence[str]) -> Pattern:
    count = len(formula.names)
    for name, kind in zip(names, kinds, strict=True):
        if kind is type(MISSING):
            raise TypeError(f"{formula.name}: takes the arguments {', '.join(formula.names)}, got no {name}")
    selectors = [k for k in range(count) if _selects(formula, k, kinds[k])]
    for k in range(formula.data_count, count):
        if k not in selectors and type(default := formula.defaults[k]) in (str, bool):
            wanted = "a string" if type(default) is str else "True or False"
            raise TypeError(f"{formula.name}: {names[k]} must be {wanted}, got {kinds[k].__name__}")
    runtime = tuple(k for k in range(len(kinds)) if k not in selectors)
    chosen = tuple(k for k in selectors if k != formula.inplace)
    if Expr in kinds:
        return Pattern(None, runtime, chosen, (), (), (), None, False, {})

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
    channelwise = tuple(k for k in (*own, *foreign) if k < count and names[k] in formula.channelwise)
    model, scalar = min(own, default=None), not ranks and not lists
    return Pattern(frontend, runtime, chosen, others, foreign, channelwise, model, scalar, {})


def _static(formula: Formula, name: str, value: Any) -> Any:
    """As the formula gets it. Integers and sequences of them are Python's own, so that they cannot change."""
    if isinstance(value, Expr):
        raise FormulaError(
            f"{formula.name}: {name} cannot be a run-time value; write it out, or name the outer argument in static="
        )
    if getattr(value, "ndim", None) == 1:
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple(each if each is ... else _static(formula, name, each) for each in value)
    if hasattr(type(value), "__index__") and not isinstance(value, bool):
        with suppress(TypeError):  # any array has the method
            return operator.index(value)
    if name == "dim":
        raise TypeError(f"{formula.name}: dim must be an integer or a tuple of them, got {value!r}")
    if not isinstance(value, Hashable) or (hasattr(type(value), "__array__") and not isinstance(value, np.generic)):
        raise TypeError(f"{formula.name}: {name} is static, so it cannot be an array or be mutable, got {value!r}")
    return value


def variant_of(formula: Formula, pattern: Pattern, values: Sequence[Any], precision: str = "default") -> Variant:
    selectors: list[Any] = [RUNTIME] * len(formula.names)
    if formula.inplace is not None:
        selectors[formula.inplace] = False
    for k in pattern.selectors:
        name, value, default = formula.names[k], values[k], formula.defaults[k]
        if name == "dim" or name in formula.static:
            selectors[k] = _static(formula, name, value)
            continue
        if isinstance(value, str) and type(default) in (int, float):
            raise TypeError(f"{formula.name}: {name} must be a number or an array, got {value!r}")
        selectors[k] = bool(value) if isinstance(value, np.bool_ | np.integer | int) else value
    try:
        if pattern.frontend is None:
            return formula.nested(tuple(selectors), values)
        return formula.variant(tuple(selectors), precision, values)
    except TypeError as error:
        for k in pattern.selectors:
            if values[k] is None and formula.defaults[k] is not None and formula.names[k] not in formula.static:
                raise TypeError(f"{formula.name}: {formula.names[k]} must be a number or an array, got None") from error
        raise


def adopted(formula: Formula, pattern: Pattern, values: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """The values, with every run-time one a Python number or an array of the front end."""
    frontend, values = pattern.frontend, list(values)
    assert frontend is not None
    for k in pattern.numbers:
        values[k] = as_number(values[k])
    like = None if pattern.model is None else values[pattern.model]
    for k in pattern.foreign:
        values[k] = frontend.adopt(values[k], like, f"{formula.name}: {names[k]}")
    return values
