"""Everything about a call that depends only on dtypes, shapes and strides, worked out once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, Protocol

from nonlin._backends.cpu.entry import FIRST_STEP, PRIVATE_AFTER
from nonlin._backends.cpu.native import Words, launcher
from nonlin._backends.cpu.slabs import SLAB, slabs
from nonlin._backends.cpu.staged import Staged
from nonlin._backends.cpu.steps import Place, Step, check_slots, filling_step, folding_step, kernel_step
from nonlin._backends.cpu.writer import WORD
from nonlin._backends.sums import TOTAL
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.dtypes import FLOAT64, NUMBER
from nonlin._kernels.layout import Operand, plan_loops, result_type
from nonlin._kernels.op import Op

_WORK_WITHOUT_THE_GIL = 100_000  # a few µs. For less, taking it back from another thread would cost far more.


class Team(Protocol):
    def assemble(self, wanted: int) -> tuple[int, int]: ...


class Plan:
    """How to run `op` on operands of these layouts, into fresh results or into `out`.

    Unless there are `slabs`, a run is one call of a `launcher` with `address` and a team of up to `threads`. That
    address is valid for as long as `memory` lives.
    """

    __slots__ = ("_launch", "address", "aliasing", "memory", "results", "slabs", "threads")

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> None:
        self.slabs: list[tuple[Plan, Sequence[int], Sequence[int]]] = []
        if op.frame is not None:
            check_slots(op, len(operands) + len(op.outputs) + PRIVATE_AFTER + 1)
            staged = Staged(op, operands, out)
            self.results, self.aliasing = staged.results, Aliasing(op, [*operands, *out])
            self._lay_out([*operands, *self.results], staged.steps, staged.shared, staged.private)
            return

        loops = plan_loops(op, operands, out)
        self.results, self.aliasing = loops.results, Aliasing(op, [*operands, *out])
        values = (*operands, *self.results)
        sums = [values[access.source].size * access.summed for access in loops.writes]
        if SLAB < max(sums) < prod(loops.sizes) < 32 * max(sums) and self._can_be_sliced(op, out):
            plan = cache(Plan)
            self.slabs = [(plan(*each[:3]), *each[3:]) for each in slabs(op, operands, self.results)]
            return
        main = kernel_step(op, result_type(op, operands[0].dtype), loops, sums, reused=len(out) == len(self.results))
        summed = {access.source: values[access.source] for access in loops.writes if access.summed}
        self._lay_out(values, *_with_totals(main, summed, len(values)))

    def _lay_out(self, values: Sequence[Operand], steps: Sequence[Step], shared: int, private: int = 0) -> None:
        header = [len(values), shared, private, sum(step.work for step in steps) >= _WORK_WITHOUT_THE_GIL, 0]
        words = _laid_out([*header, *(each.dtype is NUMBER for each in values)], steps)
        self.memory = (words.values, *(step.code for step in steps))
        self.address, self._launch = words.address, launcher()
        self.threads = max((step.threads for step in steps), default=1)

    @staticmethod
    def _can_be_sliced(op: Op, out: Sequence[Operand]) -> bool:
        """Slabs write one result before the next has read the inputs, which `out` may be."""
        whole = any(axis is not None for axis in op.axes) or any(each.is_condition for each in op.inputs)
        return not whole and (not out or len(op.outputs) == 1)

    def run(self, values: Sequence[Any], team: Team) -> None:
        """`values` has each input's address, or its value if it is a Python number, then each result's address."""
        for plan, sources, offsets in self.slabs:
            places = zip(sources, offsets, strict=True)
            plan.run([values[source] + offset if offset else values[source] for source, offset in places], team)
        if not self.slabs:
            threads, members = team.assemble(self.threads) if self.threads > 1 else (1, 0)
            self._launch(self.address, threads, members, *values)


def _laid_out(header: list[int], steps: Sequence[Step]) -> Words:
    """In one block, since a program with thousands of lengths keeps a plan for each."""
    block = Words([*header, *(word for step in steps for word in step.words(0, last=True))])
    words = [*header]
    words[FIRST_STEP] = block.address + WORD * len(header) if steps else 0
    for step in steps:
        words += step.words(block.address + WORD * len(words), last=step is steps[-1])
    block.values[:] = Words(words).values
    return block


def _moved(step: Step, places: Mapping[int, Place]) -> Step:
    """The step, with the values at some positions found in other places."""
    slots = [(places[k][0], places[k][1] + offset) if k in places else (k, offset) for k, offset in step.slots]
    return step._replace(slots=slots)


def _with_totals(main: Step, summed: Mapping[int, Operand], scratch: int) -> tuple[list[Step], int]:
    """(steps, bytes of accumulators). Each task of `main` sums into float64 accumulators of its own, which start at the
    value `scratch`. Further steps add those up in order, and round them into the results."""
    steps, places, size, rows = [], {}, 0, max(main.tasks, 1)
    for source, result in summed.items():
        places[source] = (scratch, size)
        size += rows * result.size * FLOAT64.size
        if rows > 1:
            steps.append(folding_step(places[source], rows, result.size))
        rounding = kernel_step(TOTAL, FLOAT64, plan_loops(TOTAL, [result.dense(FLOAT64), result], [result]), [0])
        steps.append(_moved(rounding, {0: places[source], 2: (source, 0)}))
    clearing = [filling_step((scratch, 0), size // FLOAT64.size)] if size else []
    return [*clearing, _moved(main, places), *steps], size
