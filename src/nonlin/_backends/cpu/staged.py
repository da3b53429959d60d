"""The steps of an op with a frame, and the memory that they need beside its inputs and results."""

from collections.abc import Sequence

from nonlin._backends.cpu.arenas import Arenas, streams
from nonlin._backends.cpu.blocked import Blocked
from nonlin._backends.cpu.entry import ZERO_AFTER
from nonlin._backends.cpu.schedule import Run, schedule, shared_arrays
from nonlin._backends.cpu.steps import Step, chunk_of, filling_step, folding_step, kernel_step
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op
from nonlin._kernels.placement import Placement


class Staged:
    """`shared` and `private` are bytes, the second for each thread."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand]) -> None:
        values = len(operands) + len(op.outputs)
        self._placement = placement = Placement(op, operands, out, values + ZERO_AFTER)
        self._arenas = arenas = Arenas(placement, values)
        runs = schedule(placement)
        stages = [stage for run in runs for stage in run.stages]
        self._accuracy = {stage: placement.accuracy(stages, stage) for stage in stages}
        blocked = {k: Blocked(run, arenas, self._accuracy) for k, run in enumerate(runs) if run.cuts is not None}
        rows = {
            array: blocked[k].tasks if k in blocked else self._tasks(run)
            for k, run in enumerate(runs)
            for array in run.across
        }

        self.steps: list[Step] = []
        for array in shared_arrays(runs):
            arenas.shared.place(array, count := rows.get(array, 1) * placement.elements(array.span))
            if array.fold:
                self.steps.append(filling_step(arenas.access(array).place, count, largest=array.fold == "loop_max"))
        for k, each in blocked.items():
            for array in (array for stage in runs[k].stages for array in stage.writes if array.role == "temporary"):
                if array not in arenas.shared:
                    arenas.private.place(array, placement.elements(array.span, each.block))
        arenas.places = max((each.places for each in blocked.values()), default=1)

        for k, run in enumerate(runs):
            self.steps.append(blocked[k].step() if k in blocked else self._whole(run))
            for array in (array for array in run.across if rows[array] > 1):
                place, columns = arenas.access(array).place, placement.elements(array.span)
                self.steps.append(folding_step(place, rows[array], columns, largest=array.fold == "loop_max"))
        self.results = placement.results
        self.shared, self.private = arenas.shared.size, arenas.private.size * arenas.places

    def _sums(self, run: Run) -> list[int]:
        return [self._placement.elements(each.span) * bool(each.fold) for each in run.stages[0].writes]

    def _tasks(self, run: Run) -> int:
        elements = self._placement.elements(run.stages[0].span)
        return -(-elements // chunk_of(elements, 0, sum(self._sums(run))))

    def _whole(self, run: Run) -> Step:
        (stage,) = run.stages
        loops = self._arenas.loops(stage, self._accuracy[stage], None, streams(stage))
        return kernel_step(stage.op, self._placement.result, loops, self._sums(run))
