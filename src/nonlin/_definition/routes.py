"""From a call's values, in the order in which the caller wrote them, to what a front end has prepared for such calls.

A route is such a function, or a `Choice` of them. Its key is the method, the call's keywords, then the types of its
values. That of a plain call with one argument is just its type.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from nonlin._definition.calls import Call
from nonlin._definition.derivatives import G
from nonlin._frontends.base import Frontend, Function, Site
from nonlin._frontends.registry import frontend_of
from nonlin._kernels.op import Op


class Choice:
    """For calls with values that select a kernel, at these positions: options, or by their lengths `vectors`."""

    def __init__(self, positions: Sequence[int], *, vectors: bool = False) -> None:
        self.positions = positions
        self._key: Callable[[Sequence[Any]], Any] = self._lengths if vectors else itemgetter(*positions)
        self._routes: dict[Any, Function | Choice] = {}

    def _lengths(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([tuple(values[position].shape)[:1] for position in self.positions])

    def find(self, values: Sequence[Any]) -> Function | None:
        try:
            found = self._routes.get(self._key(values))
        except TypeError:  # an unhashable option, which the full checks will name
            return None
        return found.find(values) if isinstance(found, Choice) else found

    def add(self, values: Sequence[Any], route: Any) -> Any:
        """The route for such values: this one, unless there is one already."""
        with suppress(TypeError):
            return self._routes.setdefault(self._key(values), route)
        return route


def by_new_route(
    routes: dict[Any, Any], key: Any, values: Sequence[Any], frontend: Frontend, site: Site, vectors: Sequence[int] = ()
) -> Any:
    """Make a call, and lead those with its key the same way. Options select among them, but None cannot vary.

    The entries of the values at the positions `vectors` follow the others in the site.
    """
    function, passed = frontend.prepare(site), (*site.inputs, *site.out, *vectors)
    if vectors:
        function = partial(_with_entries, function, [(frontend_of(values[k], "").unstack, k) for k in vectors])
    result, route = function(*values), Choice(vectors, vectors=True) if vectors else function
    if selectors := [index for index, value in enumerate(values) if index not in passed and value is not None]:
        route = routes.setdefault(key, Choice(selectors)).add(values, route)
    else:
        route = routes.setdefault(key, route)
    if isinstance(route, Choice) and route.positions == vectors:  # which may itself depend on a length
        route.add(values, function)
    return result


def _with_entries(function: Function, vectors: Sequence[tuple[Function, int]], *values: Any) -> Any:
    return function(*values, *[entry for unstack, position in vectors for entry in unstack(values[position])])


def written_at(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, int]:
    """For the position of each of the call's values that was not left out, where it was written."""
    names = (*call.formula.names, G)
    written = {name: index for index, name in enumerate((*names[: len(args)], *kwargs))}
    return {k: written[name] for k, name in enumerate(names) if name in written}


def site_of(call: Call, op: Op, inputs: Iterable[int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Site:
    """`inputs` has the position in `call.args` of each of the op's. `args` and `kwargs` are as they were written."""
    sources, vectors, written = call.sources, dict(call.variant.vectors), written_at(call, args, kwargs)
    entries = [k for k, source in enumerate(sources) if source in vectors]
    omitted = [source for source in dict.fromkeys(sources) if source not in written]
    values, inputs = (*args, *kwargs.values(), *(call.args[k] for k in entries)), [*inputs]
    places = {source: len(values) + index for index, source in enumerate(omitted)} | written
    first_entry = len(values) - len(entries)
    return Site(
        op,
        kinds=tuple(map(type, values)),
        constants=tuple(call.formula.defaults[source] for source in omitted),
        inputs=tuple(first_entry + entries.index(k) if k in entries else places[sources[k]] for k in inputs),
        out=() if kwargs.get("out") is None else (len(args) + [*kwargs].index("out"),),
        channelwise=tuple(index for index, k in enumerate(inputs) if sources[k] in call.pattern.channelwise),
    )
