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
from nonlin._definition.effects import Effects
from nonlin._frontends.base import Function, Site
from nonlin._frontends.plans import remember_in
from nonlin._frontends.registry import frontend_of
from nonlin._kernels.op import Op


class Choice:
    """For calls with values that select a kernel, at these positions: options, or what `describe` says of arrays."""

    def __init__(self, positions: Sequence[int], describe: Function | None = None) -> None:
        self.positions, self.describe = positions, describe
        self._key: Callable[[Sequence[Any]], Any] = self._descriptions if describe else itemgetter(*positions)
        self._routes: dict[Any, Function | Choice] = {}

    def _descriptions(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([self.describe(values[position]) for position in self.positions])  # type: ignore[misc]

    def _frozen_key(self, values: Sequence[Any]) -> Any:
        return self._key([tuple(value) if type(value) is list else value for value in values])

    def find(self, values: Sequence[Any]) -> Function | None:
        try:
            found = self._routes.get(self._key(values))
        except (TypeError, RuntimeError):  # a list, or a size or an option that only the full checks can deal with
            found = None
            with suppress(TypeError, RuntimeError):
                found = self._routes.get(self._frozen_key(values))
        return found.find(values) if isinstance(found, Choice) else found

    def add(self, values: Sequence[Any], route: Any) -> Any:
        """The route for such values: this one, unless there is one already."""
        with suppress(TypeError, RuntimeError):
            key = self._frozen_key(values)
            if not self.describe or _is_concrete(key):
                return self._routes.get(key) or remember_in(self._routes, key, route)
        return route


def _is_concrete(sizes: Any) -> bool:
    """A size that is a symbol or a traced array would be kept alive, and never be met again."""
    return all(map(_is_concrete, sizes)) if isinstance(sizes, tuple) else isinstance(sizes, int | None)


def _length(vector: Any) -> tuple[Any, ...]:
    return tuple(vector.shape)[:1]


def by_new_route(
    routes: dict[Any, Any], key: Any, values: Sequence[Any], call: Call, site: Site, vectors: Sequence[int] = ()
) -> Any:
    """Make a call, and lead those with its key the same way. Options select among them, but None cannot vary.

    The entries of the values at the positions `vectors` follow the others in the site.
    """
    frontend, passed = call.frontend, (*site.inputs, *site.out, *vectors)
    if call.is_seeded or (call.variant.updates and site.op is call.op):
        function: Function = partial(_with_effects, Effects(frontend, call.variant, site.op, call.is_seeded), site)
    else:
        function = frontend.prepare(site)
    if vectors:
        function = partial(_with_entries, function, [(frontend_of(values[k], "").unstack, k) for k in vectors])
    last = Choice(vectors, _length) if vectors else None
    if site.op.frame is not None:  # which follows from the shapes, and the order of draws from the strides
        arrays = [k for k, value in enumerate(values) if k in passed and not isinstance(value, int | float)]
        last = Choice(arrays, frontend.layout if call.is_seeded else frontend.shape_key)
    result, route = function(*values), last or function
    if selectors := [index for index, value in enumerate(values) if index not in passed and value is not None]:
        route = routes.setdefault(key, Choice(selectors)).add(values, route)
    else:
        route = routes.setdefault(key, route)
    if last and isinstance(route, Choice) and (route.positions, route.describe) == (last.positions, last.describe):
        route.add(values, function)  # otherwise the kind of route has itself depended on a length
    return result


def _with_effects(effects: Effects, site: Site, *values: Any) -> Any:
    args, out = effects.frontend.arguments(site, values), site.targets(values)
    results = effects.run(args, out, site.save, inplace=bool(site.out and not out))
    return tuple(results) if site.several else results[0]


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
    channelwise = call.pattern.channelwise if op.frame is None else ()
    first_entry = len(values) - len(entries)
    return Site(
        op,
        kinds=tuple(map(type, values)),
        constants=tuple(call.formula.defaults[source] for source in omitted),
        inputs=tuple(first_entry + entries.index(k) if k in entries else places[sources[k]] for k in inputs),
        out=() if kwargs.get("out") is None else (len(args) + [*kwargs].index("out"),),
        channelwise=tuple(index for index, k in enumerate(inputs) if sources[k] in channelwise),
    )
