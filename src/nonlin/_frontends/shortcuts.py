"""Straight-line Python for a call like an earlier one.

A small kernel takes less time than one loop over a call's arguments. So the front ends that run CPU kernels write the
few lines that a particular call needs. Those lines decide nothing: the first call of each layout goes the long way,
through every check, and so does anything out of the ordinary. They hold numbered names only, and no text of a user's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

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


def fresh_results(site: Site, op: Op, plan: Plan, values: Sequence[Any]) -> list[Operand]:
    """Those to allocate. The gradient of a channelwise parameter has the shape in which that was given."""
    results = list(plan.results)
    for index, (like, result) in enumerate(zip(op.like, plan.results, strict=True)):
        if like is not None and like in site.channelwise and values[site.inputs[like]].ndim == 1:
            results[index] = Operand(result.dtype, (result.size,), (result.dtype.size,))
    return results[len(site.out) :]


def words(lines: Lines, site: Site, word: Callable[[int], str]) -> list[str]:
    """What a launch is given for each input and out. `word` has it for the array at a position."""
    constants = [lines.name(0 if isinstance(each, Operand) else each) for each in site.constants]
    names, arrays = [*site.names, *constants], site.arrays
    return [word(position) if position in arrays else names[position] for position in (*site.inputs, *site.out)]


def add_launch(lines: Lines, launch: Function, plan: Plan, team: Team, values: Sequence[str]) -> None:
    """The lines name the plan and not just its address, which keeps it alive."""
    members = "1, 0"
    if plan.threads > 1:
        lines.add(f"threads, team = {lines.name(team.assemble)}({lines.name(plan.threads)})")
        members = "threads, team"
    lines.add(f"{lines.name(launch)}({lines.name(plan)}.address, {members}, {listed(values)})")


def answer(site: Site, fresh: int) -> str:
    """The results: the outs, then those that have been allocated as r0, r1 and so on."""
    results = [*(site.names[position] for position in site.out), *(f"r{index}" for index in range(fresh))]
    return f"({listed(results)})" if site.several else results[0]
