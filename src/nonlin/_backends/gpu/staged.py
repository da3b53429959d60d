"""The launches of an op with a frame, and the scratch memory that they need beside its inputs and results."""

from collections.abc import Sequence
from math import prod
from typing import Any

from nonlin._backends.gpu import tiling
from nonlin._backends.gpu.fused import Fold, Kernel, kernel_source
from nonlin._backends.gpu.launch import Device, Launch
from nonlin._backends.gpu.schedule import Run, Schedule, schedule
from nonlin._backends.gpu.text import Source
from nonlin._backends.gpu.tiling import VECTOR, ceil_div, divisor, loop_arguments, port_of
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.dtypes import FLOAT64
from nonlin._kernels.layout import Access, Operand
from nonlin._kernels.op import Op, derived
from nonlin._kernels.placement import Placement
from nonlin._kernels.stages import Array, Stage


@derived
def _source(op: Op, kernel: Kernel) -> Source:
    return kernel_source(kernel)


class Staged:
    """As `Plan`. After a call's own values come the address of the scratch memory, and the counts."""

    zeros: Sequence[int] = ()

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> None:
        self._op, self._scratch = op, len(operands) + len(op.outputs)
        placement = Placement(op, operands, out, self._scratch)
        self.results, self.aliasing = placement.results, Aliasing(op, [*operands, *out])
        self.scratch_bytes, self._offsets, self._counts = 0, dict[Array, int](), list[float]()
        plan = schedule(placement)
        self.launches: list[Launch] = []
        wanted: set[Array] = set()
        for run in reversed(plan.runs):
            writes = [run.partials.get(each, each) for stage in run.stages for each in stage.writes]
            stored = [each for each in writes if each in wanted or (each.role == "result" and plan.elements(each.span))]
            if stored:
                loaded = [*dict.fromkeys(each for stage in run.stages for each in stage.reads if each not in writes)]
                wanted.update(loaded)
                self.launches.insert(0, self._launch(plan, run, loaded, stored))

    def _slot(self, plan: Schedule, array: Array) -> tuple[int, int]:
        access = plan.access(array)
        if array.role == "count":
            self._counts.append(float(plan.elements(frozenset(array.key))))
            return self._scratch + len(self._counts), 0
        if array.role != "temporary":
            return access.place if access.seed is None else (access.seed, 0)
        if array not in self._offsets:
            self._offsets[array] = self.scratch_bytes
            self.scratch_bytes += ceil_div(plan.elements(array.span) * access.dtype.size, VECTOR) * VECTOR
        return self._scratch, self._offsets[array]

    def _launch(self, plan: Schedule, run: Run, loaded: Sequence[Array], stored: Sequence[Array]) -> Launch:
        arrays, block = [*loaded, *stored], run.block
        accesses = self._nested(plan, run, arrays)
        sizes = [max(size, 1) for axis in run.axes for size in axis.sizes]
        arguments = loop_arguments(tuple(sizes), accesses) | {"steps": run.steps}
        for k, axis in enumerate(run.axes):
            arguments |= {f"count{k}": axis.length, **divisor(f"_programs{k}", run.programs[k])}
        for k, array in enumerate(arrays):
            access = plan.access(array)
            arguments |= {f"chunk{k}_{a}": access.strides[loop] // access.dtype.size for a, loop in run.chunks.items()}

        def fold(stage: Stage, array: Array) -> Fold:
            is_long = array.fold == "loop_sum" and array not in run.partials
            accumulator = FLOAT64 if is_long else plan.accumulator(stage, array, block)
            return Fold(array, run.partials.get(array), accumulator, plan.is_exact(array))

        kernel = Kernel(
            block,
            tuple(len(axis.sizes) for axis in run.axes),
            any(axis.length > tiling.NARROW for axis in run.axes),
            tuple((stage, plan.program(stage)) for stage in run.stages),
            tuple(fold(stage, each) for stage in run.stages for each in stage.writes if each.fold),
            tuple(zip(arrays, (port_of(each, block.shape[-1]) for each in accesses), strict=True)),
        )
        slots = [self._slot(plan, each) for each in arrays]
        return Launch(_source(self._op, kernel), kernel, prod(run.programs), arguments, slots)

    @staticmethod
    def _nested(plan: Schedule, run: Run, arrays: Sequence[Array]) -> list[Access]:
        """With strides along the merged loops of each axis in turn."""
        everything = [*arrays, *(each for stage in run.stages for each in stage.reads + stage.writes)]
        nests = [plan.nested(axis.loops, everything).reads for axis in run.axes]
        return [
            nests[0][k]._replace(strides=tuple(stride for each in nests for stride in each[k].strides))
            for k in range(len(arrays))
        ]

    def run(self, values: Sequence[Any], device: Device, stream: int) -> None:
        scratch = device.scratch(self.scratch_bytes // FLOAT64.size) if self.scratch_bytes else None
        values = (*values, 0 if scratch is None else scratch.data_ptr(), *self._counts)
        for launch in self.launches:
            launch.run(values, device, stream)
