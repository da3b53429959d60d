"""Straight-line Python for a call like an earlier one.

A small kernel takes less time than one loop over a call's arguments. So the front ends that run CPU kernels write the
few lines that a particular call needs. Those lines decide nothing: the first call of each layout goes the long way,
through every check, and so does anything out of the ordinary. They hold numbered names only, and no text of a user's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nonlin._backends.cpu.plan import Plan, Team
from nonlin._frontends import requirements
from nonlin._frontends.base import Function, Site
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op


class Lines:
    """The body of a function, and the objects that it refers to."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f"def shortcut({listed(parameters)}):"]
        self._objects: list[Any] = []

    def name(self, value: Any) -> str:
        self._objects.append(value)
        return f"c{len(self._objects) - 1}"

    def add(self, *lines: str) -> None:
        self._lines += [f"    {line}" for line in lines]

    def function(self) -> Function:
        made: Function = _factory(len(self._objects), tuple(self._lines))(*self._objects)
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

    launch: Function
    team: Team
    allocator: Callable[[Operand], Function]
    given: str  # what `launch` takes for the caller's array at position {}
    fresh: str  # and for result {}
    addresses: Function | None = None  # of those things, unless they are addresses


def add_run(lines: Lines, arrays: Arrays, site: Site, op: Op, plan: Plan, values: Sequence[Any]) -> int:
    """Check any out, allocate r0, r1 and so on, and launch. Returns how many results have been allocated."""
    constants = [lines.name(0 if isinstance(each, Operand) else each) for each in site.constants]
    names, positions = [*site.names, *constants], site.arrays
    words = [arrays.given.format(k) if k in positions else names[k] for k in (*site.inputs, *site.out)]
    if site.out and len(positions) > 1:
        convert = lines.name(arrays.addresses) if arrays.addresses else ""
        lines.add(f"{lines.name(plan.aliasing.check)}({convert}(({listed(words)})))")
    fresh = _fresh_results(site, op, plan, values)
    for index, result in enumerate(fresh):
        lines.add(f"r{index} = {lines.name(arrays.allocator(result))}()")
        words.append(arrays.fresh.format(index))
    members = "1, 0"
    if plan.threads > 1:
        lines.add(f"threads, team = {lines.name(arrays.team.assemble)}({lines.name(plan.threads)})")
        members = "threads, team"
    # Naming the plan, and not just its address, keeps it alive.
    lines.add(f"{lines.name(arrays.launch)}({lines.name(plan)}.address, {members}, {listed(words)})")
    return len(fresh)


def _fresh_results(site: Site, op: Op, plan: Plan, values: Sequence[Any]) -> list[Operand]:
    """Those to allocate. The gradient of a channelwise parameter has the shape in which that was given."""
    results = list(plan.results)
    for index, (like, result) in enumerate(zip(op.like, plan.results, strict=True)):
        if like is not None and like in site.channelwise and values[site.inputs[like]].ndim == 1:
            results[index] = Operand(result.dtype, (result.size,), (result.dtype.size,))
    return results[len(site.out) :]


def answer(site: Site, fresh: int) -> str:
    """The results: the outs, then those that have been allocated as r0, r1 and so on."""
    results = [*(site.names[position] for position in site.out), *(f"r{index}" for index in range(fresh))]
    return f"({listed(results)})" if site.several else results[0]
