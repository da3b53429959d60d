"""Straight-line Python for a call like an earlier one.

A small kernel takes less time than one loop over a call's arguments. So the front ends that run kernels write the few
lines that a particular call needs. Those lines decide nothing: they are written once a call with the same layouts has
passed every check. They hold numbered names only, and no text of a user's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nonlin._backends.cpu.plan import Plan, Team
from nonlin._frontends import requirements
from nonlin._frontends.base import Function, Site, flat_results
from nonlin._kernels.layout import Operand


class Lines:
    """The body of a function, and the objects that it refers to."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self.parameters = [*parameters]
        self._lines: list[str] = []
        self._objects: list[Any] = []

    def name(self, value: Any) -> str:
        self._objects.append(value)
        return f"c{len(self._objects) - 1}"

    def add(self, *lines: str) -> None:
        self._lines += [f"    {line}" for line in lines]

    def take(self, parameters: Iterable[str], unpacking: str) -> None:
        """Take these instead, and start with a line that gets the former ones out of them."""
        self.parameters = [*parameters]
        self._lines.insert(0, f"    {unpacking}")

    def returning(self, value: str) -> Function:
        self.add(f"return {value}")
        made: Function = _factory(len(self._objects), (f"def shortcut({listed(self.parameters)}):", *self._lines))(
            *self._objects
        )
        return made


@lru_cache(maxsize=1024)
def _factory(objects: int, lines: tuple[str, ...]) -> Function:
    scope: dict[str, Any] = {"__name__": __name__}
    source = "\n    ".join([f"def make({listed(f'c{k}' for k in range(objects))}):", *lines, "return shortcut"])
    exec(compile(source, "<nonlin shortcut>", "exec"), scope)
    make: Function = scope["make"]
    return make


def listed(names: Iterable[str]) -> str:
    """Inside parentheses, a tuple or the arguments of a call."""
    return "".join(f"{name}, " for name in names)


def subjects(site: Site) -> list[int]:
    """The positions of the caller's values that the op's requirements are about."""
    return [site.inputs[k] for k in requirements.subjects(site.op) if site.inputs[k] < len(site.kinds)]


class Arrays(NamedTuple):
    """How one library's arrays reach a kernel."""

    allocator: Callable[[Operand], Function]
    given: str  # what a launch takes for the caller's array at position {}
    fresh: str  # and for result {}
    addresses: Function | None = None  # of those things, unless they are addresses


def add_results(
    lines: Lines, arrays: Arrays, site: Site, plan: Any, values: Sequence[Any], first: str | None = None
) -> tuple[list[str], list[str]]:
    """Check any out, and allocate the other results, unless `first` gives the first one's memory. Returns what a launch
    takes, and the names of all the results."""
    names, positions, layouts = [*site.names, *map(lines.name, site.constants)], site.arrays, site.layouts
    words = [arrays.given.format(k) if k in positions else "0" if k in layouts else names[k] for k in site.inputs]
    words += map(arrays.given.format, site.out)
    if site.out and len(positions) > 1:
        convert = lines.name(arrays.addresses) if arrays.addresses else ""
        lines.add(f"{lines.name(plan.aliasing.check)}({convert}(({listed(words)})))")
    results, flat = [names[position] for position in site.out], flat_results(site, values)
    for index, result in [*enumerate(plan.results)][len(site.out) :]:
        layout = Operand(result.dtype, (result.size,), (result.dtype.size,)) if index in flat else result
        lines.add(f"r0 = {first}" if first and not index else f"r{index} = {lines.name(arrays.allocator(layout))}()")
        words.append(arrays.fresh.format(index))
        results.append(f"r{index}")
    return words, results


def add_launch(lines: Lines, launcher: Function, team: Team, plan: Plan, words: Sequence[str]) -> None:
    """For a CPU plan without slabs."""
    members = "1, 0"
    if plan.threads > 1:
        lines.add(f"threads, team = {lines.name(team.assemble)}({lines.name(plan.threads)})")
        members = "threads, team"
    # Taking the address from a pair keeps the memory behind it alive.
    lines.add(f"{lines.name(launcher)}({lines.name((plan.address, plan.memory))}[0], {members}, {listed(words)})")


def answer(site: Site, results: Sequence[str]) -> str:
    return f"({listed(results)})" if site.several else results[0]
