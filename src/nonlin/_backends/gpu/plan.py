"""The launches of one call, worked out once from dtypes, shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from nonlin._backends.gpu.launch import Device, Launch
from nonlin._backends.gpu.source import kernel_source
from nonlin._backends.gpu.staged import Staged
from nonlin._backends.gpu.text import Source
from nonlin._backends.gpu.tiling import Tiling, tile_map, tile_sum
from nonlin._backends.sums import TOTAL
from nonlin._ir.walk import inputs_of
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.dtypes import FLOAT64, DType
from nonlin._kernels.layout import Loops, Operand, plan_loops, result_type
from nonlin._kernels.op import Op, derived
from nonlin._kernels.program import Program, program_for

Types = tuple[DType, tuple[DType, ...]]


@derived
def _part(op: Op, types: Types, writes: tuple[int, ...]) -> tuple[Program, tuple[int, ...]]:
    """The program for some of the writes, and the reads that it needs."""
    whole = program_for(op, *types)
    general, usual = (tuple(values[j] for j in writes) for values in (whole.general, whole.usual))
    needed = set(inputs_of([*general, *usual, whole.rare]))
    reads = tuple(k for k, leaf in enumerate(whole.inputs) if leaf in needed)
    return whole._replace(inputs=tuple(whole.inputs[k] for k in reads), general=general, usual=usual), reads


@derived
def _source(op: Op, types: Types, writes: tuple[int, ...], tiling: Tiling) -> Source:
    return kernel_source(_part(op, types, writes)[0], tiling)


def _passes(loops: Loops) -> list[tuple[int, ...]]:
    """The writes of each launch. Sums over different loops get a launch each, which needs no large temporary.

    What is not summed goes with the last, since it may overwrite an input.
    """
    sums: dict[tuple[bool, ...], list[int]] = {}
    for j, access in enumerate(loops.writes):
        if access.summed:
            sums.setdefault(tuple(map(bool, access.strides)), []).append(j)
    *earlier, last = sums.values() or [[]]
    return [*map(tuple, earlier), (*last, *(j for j, access in enumerate(loops.writes) if not access.summed))]


class Plan:
    """How to run an element-wise op on operands of these layouts. A plan serves one device."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> None:
        self._loops = loops = plan_loops(op, operands, out)
        self._op, self._inputs, self.results = op, len(operands), loops.results
        self._types = result_type(op, operands[0].dtype), tuple(result.dtype for result in self.results)
        self._totals: dict[int, tuple[int, Plan]] = {}  # for a result's source: the size of its partial sums, their sum
        self.aliasing = Aliasing(op, [*operands, *out])
        passes = _passes(loops) if prod(loops.sizes) else []
        self.launches = [self._launch(writes, last=writes is passes[-1]) for writes in passes]
        # Sums over nothing, which the caller has to clear.
        self.zeros = [] if passes else [j for j, result in enumerate(self.results) if result.size]

    def _launch(self, chosen: tuple[int, ...], *, last: bool) -> Launch:
        loops = self._loops
        program, needed = _part(self._op, self._types, chosen)
        reads, writes = [loops.reads[k] for k in needed], [loops.writes[j] for j in chosen]
        sums = {access.source: self.results[access.source - self._inputs] for access in writes if access.summed}
        if sums:
            direct = last and all(map(_is_dense, sums.values()))
            geometry = tile_sum(program, loops.sizes, reads, writes, direct=direct)
        else:
            geometry = tile_map(program, loops.sizes, reads, writes)
        slots = []
        for k, access in enumerate(reads + writes):
            offset = access.offset
            if access.summed and geometry.tiling.partial:
                geometry.arguments[f"row{k}"] = sums[access.source].size
                self._totals[access.source] = self._total(sums[access.source], geometry.chunks)
            elif access.summed:
                offset = offset // FLOAT64.size * access.dtype.size
            slots.append((access.source, offset))
        source = _source(self._op, self._types, chosen, geometry.tiling)
        return Launch(source, geometry.tiling, geometry.programs, geometry.arguments, slots)

    def _total(self, result: Operand, chunks: int) -> tuple[int, Plan]:
        """Adding up the chunks is a sum like any other, so many of them are added in further rounds."""
        row = result.dense(FLOAT64)
        rows = Operand(FLOAT64, (chunks, *row.shape), (row.size * FLOAT64.size, *row.strides))
        return rows.size, Plan(TOTAL, [rows, result], [result])

    def run(self, values: Sequence[Any], device: Device, stream: int) -> None:
        """`values` has each input's address, or its value if it is a Python number, then each result's address."""
        if not self._totals:
            for launch in self.launches:
                launch.run(values, device, stream)
            return
        partials = {source: device.scratch(size) for source, (size, _) in self._totals.items()}
        redirected = [partials[k].data_ptr() if k in partials else value for k, value in enumerate(values)]
        for launch in self.launches:
            launch.run(redirected, device, stream)
        for source, (_, total) in self._totals.items():
            total.run([redirected[source], 0, values[source]], device, stream)


def plan_for(op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> Plan | Staged:
    """Into fresh results, or into `out`."""
    return (Plan if op.frame is None else Staged)(op, operands, out)


def _is_dense(operand: Operand) -> bool:
    dense = operand.dense(operand.dtype)
    return all(a == b or size == 1 for a, b, size in zip(operand.strides, dense.strides, operand.shape, strict=True))
