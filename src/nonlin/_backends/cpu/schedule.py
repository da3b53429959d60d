"""Which stages of an op run together on blocks of its data, and which on the whole of it.

A block holds whole rows, groups or channels, so that all stages find it in the cache. A sum that nothing large waits
for, as a weight's gradient is, may run across the blocks. Where rows are too long or too few for that, each stage is a
step of its own, which is split among threads as any is. All of this follows from the layouts, never from the threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from nonlin._backends.cpu.steps import summing_tasks
from nonlin._backends.sums import awaited
from nonlin._kernels.frames import Span
from nonlin._kernels.placement import Placement
from nonlin._kernels.stages import Array, Stage

_BLOCK = 16384  # elements; a few arrays of them stay in the L2 cache, and a stage's fixed costs are small beside them
_ALWAYS_A_BLOCK = 1 << 15  # too little to share among threads
_LARGEST_BLOCK, _FEWEST_LARGE_BLOCKS = 1 << 18, 8
_STRETCH = 256  # neighbouring elements, which a block does not cut shorter
_FEW_ACCUMULATORS, _FEWEST_TASKS = 1 << 14, 8  # a sum across blocks has the first, or leaves room for the second


class Run(NamedTuple):
    """Stages on each block, or without `cuts` one stage on the whole."""

    stages: Sequence[Stage]
    cuts: Mapping[int, int] | None = None  # the size of a block along each loop that is cut, outermost first

    def is_across(self, write: Array) -> bool:
        """Whether several tasks may add to one accumulator."""
        return write.fold is not None and (self.cuts is None or not write.span.issuperset(self.cuts))

    @property
    def across(self) -> list[Array]:
        return [each for stage in self.stages for each in stage.writes if self.is_across(each)]


def _fit(placement: Placement, accumulators: int) -> bool:
    return accumulators <= _FEW_ACCUMULATORS or summing_tasks(prod(placement.sizes), accumulators) >= _FEWEST_TASKS


class _Scheduler:
    def __init__(self, placement: Placement, stages: Sequence[Stage]) -> None:
        self.placement, self.stages, self.awaited = placement, stages, awaited(stages)

    def has_room(self, stage: Stage) -> bool:
        """Whether several tasks can each have accumulators for all that nothing large waits for."""
        count = sum(
            self.placement.elements(each.span) for each in stage.writes if each.fold and each not in self.awaited
        )
        return _fit(self.placement, count)

    def bound(self, stage: Stage) -> Span:
        """The loops that a block has to hold whole."""
        local = [each for each in stage.writes if each.fold and (each in self.awaited or not self.has_room(stage))]
        return frozenset(loop for each in local for loop in stage.span - each.span)

    def cuts(self, span: Span, stages: Sequence[Stage]) -> dict[int, int] | None:
        order, sizes = [loop for loop in self.placement.order if loop in span], self.placement.sizes
        bound, cuts = frozenset[int]().union(*map(self.bound, stages)), dict[int, int]()
        elements = whole = self.placement.elements(span)
        for k, loop in enumerate(order):
            if elements <= _BLOCK or loop in bound:
                continue
            rest, stretch = elements // sizes[loop], prod(sizes[each] for each in order[k + 1 :])
            size = max(_BLOCK // rest, -(-_STRETCH // stretch))
            size -= size % 32 if size > 32 else 0  # whole tiles of the small stages, or of all if the loop is innermost
            if size < sizes[loop]:
                cuts[loop], elements = size, rest * size
            if size > 1:
                break
        is_one_of_many = elements <= min(_LARGEST_BLOCK, whole // _FEWEST_LARGE_BLOCKS)
        return cuts if elements <= _ALWAYS_A_BLOCK or is_one_of_many else None

    def runs(self) -> Iterator[Run]:
        waiting = [stage for stage in self.stages if self.placement.elements(stage.span)]
        while waiting:
            first = next((stage for stage in waiting if not stage.is_small), waiting[0])
            cuts = None
            if any(each.fold for stage in waiting for each in stage.writes):
                cuts = self.cuts(first.span, waiting)
                cuts = self.cuts(first.span, [first]) if cuts is None else cuts
            if cuts is None:
                count = 1 + next(k for k, stage in enumerate(waiting) if stage is first)
                before, together, waiting = waiting[:count], list[Stage](), waiting[count:]
            else:
                before, together, waiting = self.around(Run((), cuts), first, waiting)
            yield from (Run([stage]) for stage in before)
            if together:
                yield Run(together, cuts)

    def around(self, run: Run, first: Stage, stages: Sequence[Stage]) -> tuple[list[Stage], list[Stage], list[Stage]]:
        """The stages that come before the run, in it and after it. The large ones keep their order."""
        before, within, after = list[Stage](), list[Stage](), list[Stage]()
        local, unfinished = set[Array](), set[Array]()
        for stage in stages:
            is_ready = unfinished.isdisjoint(stage.reads) and (stage.is_small or all(each.is_small for each in after))
            fits = first.span >= stage.span >= set(run.cuts or ())
            if is_ready and fits and (self.has_room(stage) or not any(map(run.is_across, stage.writes))):
                within.append(stage)
                for each in stage.writes:
                    (unfinished if run.is_across(each) else local).add(each)
            elif is_ready and local.isdisjoint(stage.reads) and (stage.is_small or stage is first):
                before.append(stage)
            else:
                after.append(stage)
                unfinished.update(stage.writes)
        return before, within, after


def schedule(placement: Placement) -> list[Run]:
    """Values are carried if none leaves its block. Sums are taken apart if together they have too many accumulators."""
    runs = [*_Scheduler(placement, placement.stages(carry=True)).runs()]
    if all(placement.frame.is_small(each.span) for each in shared_arrays(runs)) and _have_room(placement, runs):
        return runs
    runs = [*_Scheduler(placement, placement.stages()).runs()]
    return runs if _have_room(placement, runs) else [*_Scheduler(placement, placement.stages(apart=True)).runs()]


def _have_room(placement: Placement, runs: Sequence[Run]) -> bool:
    return all(_fit(placement, sum(placement.elements(each.span) for each in run.across)) for run in runs)


def shared_arrays(runs: Sequence[Run]) -> list[Array]:
    """The temporaries that do not stay within one block. Of any other each thread has a block's worth."""
    shared = []
    for run in runs:
        writes = [each for stage in run.stages for each in stage.writes if each.role == "temporary"]
        shared += [each for each in writes if run.cuts is None or run.is_across(each)]
        shared += [
            each for stage in run.stages for each in stage.reads if each.role == "temporary" and each not in writes
        ]
    return [*dict.fromkeys(shared)]
