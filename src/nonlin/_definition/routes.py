"""Shortcuts from a call's values, in the order in which the caller wrote them, to what a front end has prepared.

A route is such a function, or a `Choice` of them. Its key is the call's keywords, then the types of its values; that
of a lone positional argument is its type.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from nonlin._definition.arguments import Pattern
from nonlin._definition.formula import Formula
from nonlin._frontends.base import Frontend

Function = Callable[..., Any]


class Choice:
    """For calls with values that select a kernel, at these positions."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._selectors = itemgetter(*positions)
        self._functions: dict[Any, Function] = {}

    def find(self, values: Sequence[Any]) -> Function | None:
        try:
            return self._functions.get(self._selectors(values))
        except TypeError:  # an unhashable option, which the full checks will name
            return None

    def add(self, values: Sequence[Any], function: Function) -> None:
        self._functions[self._selectors(values)] = function


def add_route(
    routes: dict[Any, Any],
    formula: Formula,
    pattern: Pattern,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    function: Function,
) -> None:
    """Lead calls like this one to `function`, which takes the op's inputs."""
    assert pattern.frontend is not None
    for k in pattern.channelwise:
        label = f"{formula.name}: {formula.names[k]}"
        function = _along_channels(function, pattern.frontend, pattern.runtime.index(k), label)
    values = (*args, *kwargs.values())
    positions = [*range(len(args)), *(formula.names.index(name) if name in formula.names else None for name in kwargs)]
    omitted = [k for k in pattern.runtime if k not in positions]
    order = [[*positions, *omitted].index(k) for k in pattern.runtime]
    function = _reordered(function, order, len(values), tuple(formula.defaults[k] for k in omitted))

    key = type(args[0]) if len(args) == 1 and not kwargs else (*kwargs, *map(type, values))
    if selectors := [index for index, k in enumerate(positions) if k not in pattern.runtime]:
        routes.setdefault(key, Choice(selectors)).add(values, function)
    else:
        routes[key] = function


def _along_channels(function: Function, frontend: Frontend, position: int, label: str) -> Function:
    def reshaping(*given: Any) -> Any:
        args = list(given)
        args[position] = frontend.along_channels(args[position], args[0], label)
        return function(*args)

    return reshaping


def _reordered(function: Function, order: Sequence[int], count: int, defaults: tuple[Any, ...]) -> Function:
    """A function of `count` values, which passes on those of them and of the defaults that `order` names."""
    if order == [*range(count + len(defaults))]:
        return (lambda *given: function(*given + defaults)) if defaults else function
    if len(order) == 1:
        return lambda *given: function(given[order[0]])
    pick = itemgetter(*order)
    return lambda *given: function(*pick(given + defaults))
