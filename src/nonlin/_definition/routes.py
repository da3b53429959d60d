"""From a call's values, in the order in which the caller wrote them, to what a front end has prepared for such calls.

A route is such a function, or a `Choice` of them. Its key is the method, the call's keywords, then the types of its
values. That of a plain call with one argument is just its type.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from nonlin._definition.calls import Call
from nonlin._definition.derivatives import G
from nonlin._frontends.base import Frontend, Function, Site
from nonlin._kernels.op import Op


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
        with suppress(TypeError):
            self._functions[self._selectors(values)] = function


def by_new_route(routes: dict[Any, Any], key: Any, values: Sequence[Any], frontend: Frontend, site: Site) -> Any:
    """Make a call, and lead those with its key the same way. Options select among them, but None cannot vary."""
    function, passed = frontend.prepare(site), (*site.inputs, *site.out)
    result = function(*values)
    if selectors := [index for index, value in enumerate(values) if index not in passed and value is not None]:
        routes.setdefault(key, Choice(selectors)).add(values, function)
    else:
        routes[key] = function
    return result


def site_of(call: Call, op: Op, inputs: Iterable[int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Site:
    """`inputs` has the position in `call.args` of each of the op's. `args` and `kwargs` are as they were written."""
    formula, pattern = call.formula, call.pattern
    names, count, order = (*formula.names, G), len(args) + len(kwargs), [pattern.runtime[k] for k in inputs]
    written = {name: index for index, name in enumerate((*names[: len(args)], *kwargs))}
    omitted = [k for k in dict.fromkeys(order) if names[k] not in written]
    return Site(
        op,
        kinds=tuple(map(type, (*args, *kwargs.values()))),
        constants=tuple(formula.defaults[k] for k in omitted),
        inputs=tuple(count + omitted.index(k) if k in omitted else written[names[k]] for k in order),
        out=() if kwargs.get("out") is None else (written["out"],),
        channelwise=tuple(index for index, k in enumerate(order) if k in pattern.channelwise),
    )
