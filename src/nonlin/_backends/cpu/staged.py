"""The steps of an op with a frame, and the memory that they need beside its inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap, zip_longest
from math import prod

from nonlin._backends.cpu import blocks
from nonlin._backends.cpu.entry import ACCUMULATORS_AFTER, PRIVATE_AFTER, ZERO_AFTER
from nonlin._backends.cpu.native import block_runner
from nonlin._backends.cpu.schedule import Run, schedule, shared_arrays
from nonlin._backends.cpu.steps import Step, chunk_of, filling_step, folding_step, kernel_step, most_tasks
from nonlin._backends.cpu.writer import CACHE_LINE
from nonlin._ir.walk import length
from nonlin._kernels.dtypes import FLOAT64
from nonlin._kernels.layout import Access, Operand, Shape
from nonlin._kernels.op import Op
from nonlin._kernels.placement import Placement
from nonlin._kernels.program import program_for
from nonlin._kernels.stages import Array, Stage

_BUSY = 10  # operations, about those of an exponential
_ROOM_FOR_RESULTS = 1 << 14  # elements in a block


class _Arena(dict[Array, int]):
    """The offsets of temporaries."""

    size = 0

    def place(self, array: Array, elements: int) -> None:
        assert array.dtype is not None
        self[array] = self.size
        self.size += -(-elements * array.dtype.size // CACHE_LINE) * CACHE_LINE


class Staged:
    """Each thread has a `private` arena, in which it keeps the temporaries of one block."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand]) -> None:
        self._values = len(operands) + len(op.outputs)
        self.placement = placement = Placement(op, operands, out, self._values + ZERO_AFTER)
        self.shared, self.private = _Arena(), _Arena()
        runs = schedule(placement)
        self._stages = [stage for run in runs for stage in run.stages]
        self._rows = {each: self._tasks(run) for run in runs for each in self._across(run)}
        self.steps: list[Step] = []
        for array in shared_arrays(runs):
            self.shared.place(array, count := self._rows.get(array, 1) * placement.elements(array.span))
            if array.fold:
                self.steps.append(filling_step(self._access(array).place, count, largest=array.fold == "loop_max"))
        for run in runs:
            writes = (each for stage in run.stages for each in stage.writes if each.role == "temporary")
            for array in (each for each in writes if each not in self.shared):
                self.private.place(array, placement.elements(array.span, self._block(run)))
        for run in runs:
            across = self._across(run)
            self.steps.append(self._step(run.stages[0], across) if run.cuts is None else self._in_blocks(run))
            for array in across:
                if self._rows[array] > 1:
                    place, columns = self._access(array).place, placement.elements(array.span)
                    self.steps.append(folding_step(place, self._rows[array], columns, largest=array.fold == "loop_max"))

    @staticmethod
    def _across(run: Run) -> list[Array]:
        return [each for stage in run.stages for each in stage.writes if run.is_across(each)]

    def _block(self, run: Run) -> Shape:
        return tuple((run.cuts or {}).get(loop, size) for loop, size in enumerate(self.placement.sizes))

    def _counts(self, run: Run) -> list[int]:
        return [-(-self.placement.sizes[loop] // size) for loop, size in (run.cuts or {}).items()]

    def _chunk(self, run: Run, work: int = 0) -> int:
        """The elements or blocks of a task. With accumulators they do not depend on the work."""
        elements = max(self.placement.elements(stage.span) for stage in run.stages)
        accumulators = sum(self.placement.elements(each.span) for each in self._across(run))
        if run.cuts is None:
            return chunk_of(elements, work, accumulators)
        return -(-prod(self._counts(run)) // most_tasks(elements, work, accumulators))

    def _tasks(self, run: Run) -> int:
        units = self.placement.elements(run.stages[0].span) if run.cuts is None else prod(self._counts(run))
        return -(-units // self._chunk(run))

    def _access(self, array: Array, block: Shape | None = None) -> Access:
        if array.role != "temporary":
            return self.placement.access(array)
        assert array.dtype is not None
        if array in self.shared:
            strides = self.placement.dense_strides(array.span, array.dtype)
            return Access(self._values + ACCUMULATORS_AFTER, array.dtype, self.shared[array], strides, is_own=True)
        strides = self.placement.dense_strides(array.span, array.dtype, block)
        return Access(self._values + PRIVATE_AFTER, array.dtype, self.private[array], strides, is_own=True)

    def _step(
        self, stage: Stage, across: Sequence[Array] = (), block: Shape | None = None, ahead: Sequence[Access] = ()
    ) -> Step:
        placement = self.placement
        accuracy = placement.accuracy(self._stages, stage)
        loops = placement.loops(stage, accuracy, lambda array: self._access(array, block), block, ahead)
        sums = [placement.elements(each.span) * (each in across) for each in stage.writes]
        return kernel_step(stage.op, placement.result, loops, sums)

    def _in_blocks(self, run: Run) -> Step:
        cuts, counts, sizes = dict(run.cuts or {}), self._counts(run), self.placement.sizes
        whole = last = self._calls(run, self._block(run))
        if cuts and (rest := sizes[loop := [*cuts][-1]] % cuts[loop]):
            last = self._calls(run, self._block(run._replace(cuts=cuts | {loop: rest})))
        work = prod(counts) * sum(step.work for step in whole[1])
        geometry = blocks.geometry(counts, whole[0], last[0])
        slots = [(source, 0) for source in range(self._values + PRIVATE_AFTER + 1)]
        code = block_runner(), *(step.code for step in whole[1] + last[1])
        return Step(code[0].address("run_blocks"), prod(counts), self._chunk(run, work), geometry, slots, work, code)

    def _cost(self, stage: Stage) -> int:
        types = (self.placement.accuracy(self._stages, stage),) * len(stage.writes)
        return length(program_for(stage.op, self.placement.result, types).usual)

    def _fetched(self, run: Run) -> tuple[int, dict[Array, Access]]:
        """The stage that fetches ahead, and what. One stream at a time gets little of the memory's speed, and none
        flows while a stage works in the cache. So a stage with much to compute fetches what the others will stream, and
        otherwise the first fetches the results beside its own reads, unless they would push those out."""
        large = [k for k, stage in enumerate(run.stages) if not stage.is_small]
        if not run.cuts or not large:
            return 0, {}
        placement, (loop, size) = self.placement, [*run.cuts.items()][-1]
        costs = {k: self._cost(run.stages[k]) for k in large}
        chosen = max(large, key=costs.__getitem__) if (is_busy := max(costs.values()) >= _BUSY) else large[0]
        span, fetched = run.stages[chosen].span, {}
        if not is_busy and placement.elements(span, self._block(run)) > _ROOM_FOR_RESULTS:
            return 0, {}
        first_use = {each: k for k in reversed(large) for each in (*run.stages[k].reads, *run.stages[k].writes)}
        for array, k in first_use.items():
            if k != chosen and array.span == span and (array.role == "result" or (is_busy and array.role == "input")):
                access = placement.access(array)
                offset = access.offset + access.strides[loop] * size * (k < chosen)  # in the next block
                fetched[array] = access._replace(offset=offset, ahead=True)
        return chosen, fetched

    def _calls(self, run: Run, block: Shape) -> tuple[list[blocks.Call], list[Step]]:
        """For a block of these sizes, with the steps that they were made of."""
        steps: list[tuple[Step, Sequence[Array]]] = []
        fetcher, fetched = self._fetched(run)
        for number, stage in enumerate(run.stages):
            ahead = fetched if number == fetcher else {}
            for array in (each for each in stage.writes if each.fold and each in self.private):
                place, count = self._access(array).place, self.placement.elements(array.span, block)
                steps.append((filling_step(place, count, largest=array.fold == "loop_max"), [array]))
            steps.append((self._step(stage, (), block, [*ahead.values()]), [*stage.reads, *ahead, *stage.writes]))

        def slot(place: tuple[int, int], array: Array | None) -> blocks.Slot:
            if array is None or array in self.private:
                return blocks.Slot(*place, 0, self.private.size * (array is not None), [0] * len(run.cuts or ()))
            strides = [self._access(array).strides[loop] * size for loop, size in (run.cuts or {}).items()]
            share = self.placement.elements(array.span) * FLOAT64.size if array in self._across(run) else 0
            return blocks.Slot(*place, share, 0, strides)

        calls = [
            blocks.Call(step.function, step.elements, [*starmap(slot, zip_longest(step.slots, arrays))], step.geometry)
            for step, arrays in steps
        ]
        return calls, [step for step, _ in steps]
