"""The step that runs a few stages on each block, with memory kept busy meanwhile.

Nothing flows while a stage works in the cache. So light stages form a pipeline: one kernel does the first stage of a
block, the second of the block before, and so on, and streams all the time as an element-wise one does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import starmap, zip_longest
from math import prod
from typing import NamedTuple

from nonlin._backends.cpu import blocks
from nonlin._backends.cpu.arenas import Arenas, streams
from nonlin._backends.cpu.entry import PRIVATE_AFTER
from nonlin._backends.cpu.native import block_runner
from nonlin._backends.cpu.routing import route
from nonlin._backends.cpu.schedule import Run
from nonlin._backends.cpu.steps import Place, Step, filling_step, kernel_step, most_tasks
from nonlin._ir.walk import length
from nonlin._kernels.dtypes import FLOAT64, DType
from nonlin._kernels.layout import Loops, Shape
from nonlin._kernels.program import Program, program_for
from nonlin._kernels.stages import Array, Stage, side_by_side

_LIGHT = 80  # operations, loads and stores; more would gain nothing from a pipeline, and spill
_TURNS, _FEWEST_TASKS = 8, 16  # a task takes enough blocks to keep a pipeline full, while that leaves enough tasks


class _Part(NamedTuple):
    """A step on one block, with the array and the lag of each of its slots."""

    step: Step
    arrays: Sequence[tuple[Array, int]]
    needs: int
    bars: int = 0


class Blocked:
    def __init__(self, run: Run, arenas: Arenas, accuracy: Mapping[Stage, DType]) -> None:
        self._run, self._arenas, self._accuracy, self._placement = run, arenas, accuracy, arenas.placement
        self._cuts, sizes = dict(run.cuts or {}), arenas.placement.sizes
        self._counts = [-(-sizes[loop] // size) for loop, size in self._cuts.items()]
        self._large = [stage for stage in run.stages if not stage.is_small]
        self.block = tuple(self._cuts.get(loop, size) for loop, size in enumerate(sizes))

    def chunk(self, work: int = 0) -> int:
        """The blocks of a task. With accumulators they do not depend on the work."""
        elements = max(self._placement.elements(stage.span) for stage in self._run.stages)
        accumulators = sum(self._placement.elements(each.span) for each in self._run.across)
        count = prod(self._counts)
        fewest = min(count // _FEWEST_TASKS, _TURNS) * self._is_light
        return max(-(-count // most_tasks(elements, work, accumulators)), fewest)

    @property
    def tasks(self) -> int:
        return -(-prod(self._counts) // self.chunk())

    @cached_property
    def depth(self) -> int:
        """Stages share a kernel only if each then takes its sums in the very order that it does alone."""
        large = self._large
        if not 1 < len(large) < blocks.MAX_DEPTH or prod(self._counts) < _FEWEST_TASKS or not self._is_light:
            return 1
        if len({stage.span for stage in large}) > 1 or any(each.role == "draw" for one in large for each in one.reads):
            return 1
        *apart, together = (self._loops(stage, self.block) for stage in (*large, self._together))
        *alone, joint = (route(loops, self._program(large[0]).compute) for loops in (*apart, together))
        is_alike = all(each.sizes == together.sizes for each in apart) and not any(e.packed for e in (*alone, joint))
        is_direct = not any(each.buffered for each in joint.routes)
        return len(large) if is_alike and is_direct and joint.writes == sum((e.writes for e in alone), ()) else 1

    @property
    def places(self) -> int:
        """How many blocks a thread is working on. What follows a pipeline's last stage comes a turn later."""
        return self.depth + (self.depth > 1 and self._run.stages[-1].is_small)

    def step(self) -> Step:
        parts, last = [*self._parts(self.block, last=False)], self._last_block()
        work = prod(self._counts) * sum(part.step.work for part in parts)
        parts += self._parts(last, last=True) if last else ()
        parts += [self._joint()] if self.depth > 1 else []
        calls = [
            blocks.Call(needs, bars, *step[:2], [*starmap(self._slot, zip_longest(step.slots, arrays))], step.geometry)
            for step, arrays, needs, bars in parts
        ]
        geometry = blocks.geometry(self.places, self._counts, calls, has_last=last is not None)
        slots = [(source, 0) for source in range(self._arenas.values + PRIVATE_AFTER + 1)]
        code = block_runner(), *(part.step.code for part in parts)
        return Step(code[0].address("run_blocks"), prod(self._counts), self.chunk(work), geometry, slots, work, code)

    def _last_block(self) -> Shape | None:
        """The smaller one at the end of the innermost loop that is cut."""
        for loop, size in [*self._cuts.items()][-1:]:
            if rest := self._placement.sizes[loop] % size:
                return (*self.block[:loop], rest, *self.block[loop + 1 :])
        return None

    def _program(self, stage: Stage) -> Program:
        return program_for(stage.op, self._placement.result, (self._accuracy[stage],) * len(stage.writes))

    @cached_property
    def _is_light(self) -> bool:
        return sum(length(self._program(e).usual) + len(e.reads + e.writes) for e in self._large) <= _LIGHT

    @cached_property
    def _together(self) -> Stage:
        return side_by_side(self._large)

    def _loops(self, stage: Stage, block: Shape, ahead: Iterable[Array] = ()) -> Loops:
        accuracy = self._accuracy[stage if stage.is_small else self._large[0]]
        return self._arenas.loops(stage, accuracy, block, ahead)

    def _kernel(self, stage: Stage, block: Shape, ahead: Iterable[Array] = ()) -> Step:
        return kernel_step(stage.op, self._placement.result, self._loops(stage, block, ahead), [0] * len(stage.writes))

    @property
    def _full(self) -> int:
        """The bits of a turn in which the pipeline has a whole block for each stage."""
        return sum(map(blocks.present, range(self.depth))) if self.depth > 1 else 0

    def _parts(self, block: Shape, *, last: bool) -> Iterator[_Part]:
        lag, cached = 0, set[Array]()
        for stage in self._run.stages:
            needs, ahead = blocks.present(lag, last=last), [each for each in streams(stage) if each not in cached]
            cached.update(ahead)
            for array in (each for each in stage.writes if each.fold and each in self._arenas.private):
                place, count = self._arenas.access(array).place, self._placement.elements(array.span, block)
                yield _Part(filling_step(place, count, largest=array.fold == "loop_max"), [(array, lag)], needs)
            arrays = [(array, lag) for array in (*stage.reads, *ahead, *stage.writes)]
            yield _Part(self._kernel(stage, block, ahead), arrays, needs, self._full * (not stage.is_small))
            lag += self.depth > 1 and not stage.is_small

    def _joint(self) -> _Part:
        reads = [(array, lag) for lag, stage in enumerate(self._large) for array in stage.reads]
        writes = [(array, lag) for lag, stage in enumerate(self._large) for array in stage.writes]
        first_use = {array: lag for array, lag in reversed(reads + writes) if array in streams(self._together)}
        step = self._kernel(self._together, self.block, first_use)
        return _Part(step, [*reads, *first_use.items(), *writes], self._full)

    def _slot(self, place: Place, read: tuple[Array, int] | None) -> blocks.Slot:
        """Without `read` it is a seed."""
        (array, lag), private = read or (None, 0), self._arenas.private
        if array is None or array in private:
            size = private.size * (array is not None)
            return blocks.Slot(*place, lag, 0, size * self._arenas.places, [size, *[0] * len(self._cuts)])
        strides = [self._arenas.access(array).strides[loop] * size for loop, size in self._cuts.items()]
        share = self._placement.elements(array.span) * FLOAT64.size if array in self._run.across else 0
        return blocks.Slot(*place, lag, share, 0, [0, *strides])
