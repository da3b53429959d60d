"""Which stages of an op share a kernel.

The loops over which a program finishes its sums by itself are bound. With a row's loops bound, all of a norm's stages
are one kernel, which holds the row in registers or else steps along it once for each pass. Any other sum leaves a
partial sum from each program. Adding those up is a further stage, over a new loop, and is scheduled as any other is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from nonlin._backends.gpu.blocks import ENOUGH_PROGRAMS, MOST_THREADS, Axis, Block, Needs, holding, stepping
from nonlin._backends.gpu.tiling import THREADS, VECTOR, ceil_div
from nonlin._backends.sums import awaited
from nonlin._ir.expr import variable
from nonlin._ir.walk import length
from nonlin._kernels.dtypes import FLOAT64, DType
from nonlin._kernels.frames import Span
from nonlin._kernels.layout import Access, Loops, dense, nest
from nonlin._kernels.op import Op
from nonlin._kernels.placement import Placement
from nonlin._kernels.program import Program, program_for
from nonlin._kernels.stages import Array, Stage

_TERM = variable("term")
_SAME = Op("sum", (_TERM,), (_TERM,), like=(None,), axes=(None,), precision="high")

_MOST_AXES = 4  # unless the stages need more
_REGISTERS, _OPERATIONS, _ELEMENTS = 96, 864, 32  # the most of a thread's block
_SHORT, _SHORT_STATISTICS = 1 << 14, 1 << 17  # elements that one program steps through in the time of another launch
_MOST_STEPS = 32  # of a program that leaves partial sums: float32 accumulators then stay within about an ULP
_RESIDENT, _WAVES = 1 << 16, 16  # threads that a large GPU runs at once, and the multiple that a kernel aims for


class Run(NamedTuple):
    """The stages of one kernel."""

    stages: Sequence[Stage]
    axes: Sequence[Axis]
    block: Block
    steps: int
    programs: Sequence[int]  # along each axis
    partials: dict[Array, Array]  # for each sum that it leaves unfinished
    chunks: dict[int, int]  # for each axis, the loop along which those lie


def _folds(stages: Sequence[Stage]) -> list[tuple[Stage, Array]]:
    return [(stage, each) for stage in stages for each in stage.writes if each.fold]


def _arrays(stages: Sequence[Stage]) -> list[Array]:
    return [*dict.fromkeys(each for stage in stages for each in stage.reads + stage.writes)]


class Schedule:
    """Its `sizes` and `order` have the placement's loops, and those along which partial sums lie."""

    def __init__(self, placement: Placement, *, apart: bool = False) -> None:
        self.placement, self._stages = placement, placement.stages(apart=apart)
        self.sizes = list(placement.sizes)
        self.order = [loop for loop in placement.order if self.sizes[loop] != 1]
        self._open, self._accesses = set(self.order[:1]), dict[Array, Access]()
        self._awaited = awaited(self._stages)
        self.has_room = True
        self.runs = [*self._runs()]

    def program(self, stage: Stage) -> Program:
        accuracy = self.placement.accuracy(self._stages, stage)
        return program_for(stage.op, self.placement.result, (accuracy,) * len(stage.writes))

    def access(self, array: Array) -> Access:
        """Its strides are along all the loops. An empty array moves along each of its own, so that no load finds it."""
        if array not in self._accesses:
            found = Access(0, array.dtype or FLOAT64, 0, ())
            if array.role != "temporary":
                found = self.placement.access(array)
            if array.role == "temporary" or not self.elements(array.span):
                order = [loop for loop in self.order if loop in array.span]
                found = found._replace(strides=dense(found.dtype, tuple(self.sizes), order).strides)
            self._accesses[array] = found
        found = self._accesses[array]
        return found._replace(strides=(*found.strides, *[0] * (len(self.sizes) - len(found.strides))))

    def elements(self, span: Span) -> int:
        return prod(self.sizes[loop] for loop in span)

    def nested(self, loops: Span, arrays: Sequence[Array]) -> Loops:
        order = [loop for loop in self.order if loop in loops]
        return nest(tuple(self.sizes), order, [*map(self.access, arrays)], (), ())

    def is_exact(self, fold: Array) -> bool:
        """Whether each term is added in float64, as for a mean, which may be far larger than the deviations from it."""
        return fold.fold == "loop_sum" and not fold.rough and fold in self._awaited

    def accumulator(self, stage: Stage, fold: Array, block: Block) -> DType:
        """Of a partial sum. One for each lane is float32 where that will do, since float64 is slow on most GPUs."""
        is_narrow = fold.fold == "loop_max" or (block.has_lanes(fold.span) and not self.is_exact(fold))
        return self.program(stage).compute if is_narrow else FLOAT64

    def _reduced(self, folds: Sequence[tuple[Stage, Array]]) -> Span:
        return frozenset(loop for stage, fold in folds for loop in stage.span - fold.span if loop in self.order)

    def _runs(self) -> Iterator[Run]:
        waiting = [*self._stages]
        while waiting:
            lead = next((stage for stage in waiting if not stage.is_small or _folds([stage])), waiting[0])
            run = self._run(lead, waiting) or self._run(waiting[0], waiting)
            assert run is not None
            yield run
            totals = [Stage(_SAME, each.span, True, (each,), (fold,)) for fold, each in run.partials.items()]
            waiting = [*totals, *(stage for stage in waiting if stage not in run.stages)]

    def _members(self, lead: Stage, waiting: Sequence[Stage], bound: Span, *, alone: bool = False) -> list[Stage]:
        """The stages that can run with `lead`. Large ones keep their order, since a result may overwrite an input."""
        together = frozenset() if lead.is_small or bound & self.placement.together else self.placement.together
        members, unfinished, in_order = list[Stage](), set[Array](), True
        for stage in waiting:
            fits = stage.span <= lead.span if stage.is_small else in_order and stage.span == lead.span
            if stage is not lead and stage.is_small:
                fits &= all(together <= each.span or not together & each.span for each in _arrays([stage]))
            if stage is not lead and alone:
                fits &= stage.is_small and not _folds([stage])
            if fits and unfinished.isdisjoint(stage.reads):
                members.append(stage)
                unfinished.update(each for _, each in _folds([stage]) if not self._reduced([(stage, each)]) <= bound)
            else:
                unfinished.update(stage.writes)
                in_order &= stage.is_small
        return members

    def _run(self, lead: Stage, waiting: Sequence[Stage]) -> Run | None:
        """With as many sums finished as a program can. None if another kernel has to come first."""
        own = sorted(_folds([lead]), key=lambda each: self.elements(each[1].span))
        reachable = _folds(self._members(lead, waiting, lead.span))
        wishes = [[each for each in folds if each[1] in self._awaited] for folds in (reachable, own)]
        for bound in filter(None, dict.fromkeys(map(self._reduced, [*wishes, own[-1:]]))):
            if lead in (members := self._members(lead, waiting, bound)):
                for block, axes in self._blocks(lead, members, bound):
                    if block and self._has_room(lead, members, block):
                        return self._laid_out(members, axes, block)
        for alone in (False, True):
            if lead not in (members := self._members(lead, waiting, frozenset(), alone=alone)):
                return None
            axes, needs = self._axes(lead, members, frozenset())
            block = holding(axes, needs, (), self._stepped(lead, members, axes, frozenset()))
            assert block is not None
            if has_room := self._has_room(lead, members, block):
                break
        self.has_room &= has_room
        assert block is not None
        return self._laid_out(members, axes, block)

    def _blocks(self, lead: Stage, members: Sequence[Stage], bound: Span) -> Iterator[tuple[Block | None, list[Axis]]]:
        axes, needs = self._axes(lead, members, bound)
        inside = [k for k, axis in enumerate(axes) if axis.loops & bound]
        if not any(axes[k].is_open for k in inside) or (len(inside) == len(axes) and not lead.is_small):
            yield holding(axes, needs, inside, self._stepped(lead, members, axes, bound)), axes
        if lead.is_small:
            block = stepping(axes, needs, inside, 2 * THREADS)
        elif needs.lanes < self._axes(lead, [lead], frozenset())[1].lanes:
            return
        elif (block := stepping(axes, needs, inside, THREADS)) and self._covered(axes, block) > _SHORT:
            block = stepping(axes, needs, inside, MOST_THREADS)
        if block:
            is_short = self._covered(axes, block) <= (_SHORT_STATISTICS if lead.is_small else _SHORT)
            if is_short or prod(self._tiles(axes, block)[k] for k in block.cut) >= ENOUGH_PROGRAMS:
                yield block, axes

    @staticmethod
    def _tiles(axes: Sequence[Axis], block: Block) -> list[int]:
        """An empty axis has one, whose program writes the sums of nothing."""
        return [max(ceil_div(axis.length, extent), 1) for axis, extent in zip(axes, block.shape, strict=False)]

    def _covered(self, axes: Sequence[Axis], block: Block) -> int:
        return prod(block.shape) * self._tiles(axes, block)[block.stepped or 0]

    def _axes(self, lead: Stage, members: Sequence[Stage], bound: Span) -> tuple[list[Axis], Needs]:
        """An array that is read with an axis of its own is loaded once, and not for each element. Loops that lie apart
        in memory make one axis only if no smaller array runs along them, as with the batch and the pixels."""

        def classes(spans: Sequence[Span]) -> list[Span]:
            found: dict[object, Span] = {}
            loops = [loop for loop in reversed(self.order) if loop in lead.span]
            for k, (key, run) in enumerate(groupby(loops, lambda loop: tuple(loop in span for span in spans)), 1):
                is_kept = any(inside and span < lead.span for inside, span in zip(key[1:], spans[1:], strict=True))
                found[key, is_kept and k] = found.get((key, is_kept and k), frozenset()).union(run)
            return [*found.values()][::-1] or [frozenset()]

        arrays = _arrays(members)
        spans = [bound, *(stage.span for stage in members), *(fold.span for _, fold in _folds(members))]
        if len(loops := classes([*spans, *(each.span for each in arrays)])) > _MOST_AXES:
            loops = classes(spans)
        *outer, (*sizes, inner) = (self.nested(each, arrays).sizes for each in loops)
        size = FLOAT64.size if lead.is_small else self.placement.result.size
        choices = () if lead.is_small else (VECTOR // size, min(VECTOR // size, 4))
        lanes = next((each for each in choices if inner % each == 0), 1)
        pairs = zip(loops, [*outer, (*sizes, inner // lanes)], strict=True)
        axes = [Axis(span, each, not self._open.isdisjoint(span)) for span, each in pairs]
        return axes, Needs(lanes, size, self._most_elements(lead, members, loops[-1], bound))

    def _most_elements(self, lead: Stage, members: Sequence[Stage], inner: Span, bound: Span) -> int:
        """What is loaded stays in registers, and so do weights and accumulators while a program steps. A long stage
        needs many more, since the elements are computed side by side."""
        written = {each for stage in members for each in stage.writes}
        held = [each for each in _arrays(members) if each not in written and each.role != "draw" and each.span & inner]
        sums = [fold for stage, fold in _folds(members) if not self._reduced([(stage, fold)]) <= bound]
        live = len(held) + len(sums) if sums else sum(each.span == lead.span for each in held)
        words = self.program(lead).compute.size // 4
        work = max(length(self.program(stage).general) for stage in members if stage.span == lead.span)
        most = min(_REGISTERS // (words * (live + 1)), _OPERATIONS // (words * max(work, 1)), _ELEMENTS // words)
        return 1 << max(most.bit_length() - 1, 0)

    def _stepped(self, lead: Stage, members: Sequence[Stage], axes: Sequence[Axis], bound: Span) -> int | None:
        """Steps make fewer partial sums. Without any, they spread the cost of what is the same at each step."""
        if sums := [each for each in _folds(members) if not self._reduced([each]) <= bound]:
            loops = self._reduced([max(sums, key=lambda each: self.elements(each[1].span))]) - bound
        else:
            lesser = [each.span for each in _arrays(members) if each.span < lead.span]
            loops = lead.span.difference(bound, *lesser) if any(lesser) else frozenset()
        found = [k for k, axis in enumerate(axes) if axis.loops & loops]
        return max(found, key=lambda k: (axes[k].is_open and k > 0, axes[k].length), default=None)

    def _unfinished(self, members: Sequence[Stage], block: Block) -> list[tuple[Stage, Array]]:
        return [each for each in _folds(members) if set(block.cut).intersection(block.axes(self._reduced([each])))]

    def _shares(self, members: Sequence[Stage], block: Block) -> tuple[float, float]:
        """A block's partial sums as a part of its data's bytes: those that its steps share, and the others."""
        shares = [0.0, 0.0]
        for stage, fold in self._unfinished(members, block):
            size = prod(block.shape_of(block.axes(fold.span))) * self.accumulator(stage, fold, block).size
            is_own = block.stepped not in block.axes(self._reduced([(stage, fold)]))
            shares[is_own] += size / (prod(block.shape) * self.placement.result.size)
        return shares[0], shares[1]

    def _has_room(self, lead: Stage, members: Sequence[Stage], block: Block) -> bool:
        shared, own = self._shares(members, block)
        return lead.is_small or shared / _MOST_STEPS + own <= 1 / 2

    def _laid_out(self, members: Sequence[Stage], axes: Sequence[Axis], block: Block) -> Run:
        tiles, steps = self._tiles(axes, block), 1
        if (k := block.stepped) is not None:
            most = tiles[k]
            if k in block.cut:
                # Enough that partial sums are half of the data. Unless that leaves multiprocessors idle, enough for
                # a sixteenth, and for a few steps to share the cost of a program's start and end.
                waves, share = prod(tiles) * block.threads / _RESIDENT, self._shares(members, block)[0]
                wanted = max(waves / _WAVES, min(16 * share, waves), min(8, waves / 2), 2 * share, 1)
                most = min(int(wanted), _MOST_STEPS)
            # A single partial sum would be another layout, and so another kernel to add it up.
            chunks = max(ceil_div(tiles[k], most), 2 if k in block.cut and self._shares(members, block)[0] else 1)
            tiles[k], steps = chunks, ceil_div(tiles[k], chunks)
        partials, loops = dict[Array, Array](), dict[int, int]()
        for stage, fold in self._unfinished(members, block):
            cut = [k for k in block.axes(self._reduced([(stage, fold)])) if k in block.cut]
            for k in (k for k in cut if k not in loops):
                loops[k] = len(self.sizes)
                self.sizes.append(tiles[k])
                self.order.insert(0, loops[k])
                self._open.add(loops[k])
            span = fold.span | {loops[k] for k in cut}
            partials[fold] = Array("temporary", fold.key, span, self.accumulator(stage, fold, block))
        return Run(members, axes, block, steps, tiles, partials, loops)


def schedule(placement: Placement) -> Schedule:
    """Sums over different loops get passes of their own if together they leave too many partial sums."""
    together = Schedule(placement)
    return together if together.has_room else Schedule(placement, apart=True)
