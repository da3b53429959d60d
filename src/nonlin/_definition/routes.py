"""Shortcuts from a call's values, in the order in which the caller wrote them, to what a front end has prepared."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from nonlin._definition.arguments import Pattern
from nonlin._definition.formula import Formula
from nonlin._frontends.base import Frontend
from nonlin._kernels.op import Op

Function = Callable[..., Any]


def _written(formula: Formula, positional: int, keywords: Iterable[str]) -> list[int]:
    """The position in the formula of each value of a call."""
    return [*range(positional), *map(formula.names.index, keywords)]


class Route:
    """The shortcuts for calls with the same keywords and types, by the values that select a kernel."""

    def __init__(self, formula: Formula, pattern: Pattern, positional: int, keywords: Iterable[str]) -> None:
        selectors = [k for k, own in enumerate(_written(formula, positional, keywords)) if own not in pattern.runtime]
        self._selectors = itemgetter(*selectors) if selectors else len
        self._functions: dict[tuple[Any, ...], Function] = {}

    def find(self, values: Sequence[Any], precision: str | None, save: str | None) -> Function | None:
        try:
            return self._functions.get((self._selectors(values), precision, save))
        except TypeError:  # an unhashable option, which the full checks will name
            return None

    def add(self, values: Sequence[Any], precision: str | None, save: str | None, function: Function) -> None:
        self._functions[self._selectors(values), precision, save] = function


def _along_channels(frontend: Frontend, function: Function, position: int, label: str) -> Function:
    def reshaping(*given: Any) -> Any:
        args = list(given)
        args[position] = frontend.along_channels(args[position], args[0], label)
        return function(*args)

    return reshaping


def shortcut(
    formula: Formula, pattern: Pattern, positional: int, keywords: Iterable[str], values: Sequence[Any], op: Op,
    save: str | None, inplace: bool,
) -> Function:  # fmt: skip
    """A function of the values as they were written. `values` are those of one such call, bound to the formula."""
    assert pattern.frontend is not None
    function = pattern.frontend.prepare(op, [type(values[k]) for k in pattern.runtime], save, inplace)
    for k in pattern.channelwise:
        function = _along_channels(
            pattern.frontend, function, pattern.runtime.index(k), f"{op.name}: {formula.names[k]}"
        )
    written = _written(formula, positional, keywords)
    omitted = [k for k in pattern.runtime if k not in written]
    order = [[*written, *omitted].index(k) for k in pattern.runtime]
    defaults = tuple(values[k] for k in omitted)
    if order == [*range(len(written) + len(omitted))]:
        return (lambda *given: function(*given + defaults)) if defaults else function
    if len(order) == 1:
        return lambda *given: function(given[order[0]])
    pick = itemgetter(*order)
    return lambda *given: function(*pick(given + defaults))
