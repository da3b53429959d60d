"""Everything about a call that depends only on dtypes, shapes and strides, worked out once."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Protocol

import numpy as np

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.kernel import Port, kernel_text, operations
from nonlin._backends.cpu.native import Words, launcher, row_adder
from nonlin._backends.cpu.routing import route, tiled
from nonlin._backends.cpu.runtime import MAX_SLOTS, MAX_TASKS
from nonlin._backends.cpu.slabs import SLAB, slabs
from nonlin._backends.cpu.walker import BLOCK, Route, geometry, walker_text
from nonlin._ir.expr import variable
from nonlin._kernels import dtypes
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.layout import Operand, plan_loops, result_type
from nonlin._kernels.op import Op, derived
from nonlin._kernels.program import program_for

_TASK = 8192  # the fewest elements worth a task
_TASKS_FOR_A_CORE, _CORES = 4, os.cpu_count() or 1
_MAX_SUMMING_TASKS = 64  # each has accumulators of its own
_WORK_FOR_A_THREAD = 250_000  # elements times operations; less is done before another thread has started


class Team(Protocol):
    def assemble(self, wanted: int) -> tuple[int, int]: ...


@derived
def _kernel(
    op: Op, result: dtypes.DType, outputs: tuple[dtypes.DType, ...], reads: Sequence[Port], writes: Sequence[Port]
) -> jit.Code:
    return jit.Code(kernel_text(program_for(op, result, outputs), reads, writes, jit.host()))


@cache
def _walker(routes: tuple[Route, ...], rank: int, packed: bool) -> jit.Code:
    return jit.Code(walker_text(routes, rank, packed, jit.host()))


class Plan:
    """How to run `op` on operands of these layouts, into fresh results or into `out`."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> None:
        loops = tiled(plan_loops(op, operands, out))
        accesses = loops.reads + loops.writes
        if len(accesses) > MAX_SLOTS:
            raise ValueError(f"{op.name}: a kernel has at most {MAX_SLOTS} operands, got {len(accesses)}")
        self.operands, self.results = tuple(operands), loops.results
        self.aliasing = Aliasing(op, [*operands, *out])
        types = result_type(op, operands[0].dtype), tuple(result.dtype for result in self.results)
        program, elements = program_for(op, *types), prod(loops.sizes)

        summed = dict.fromkeys(access.source for access in loops.writes if access.summed)
        largest = max((self.results[source - len(operands)].size for source in summed), default=0)
        self._slabs: list[tuple[Plan, Sequence[int], Sequence[int]]] = []
        if SLAB < largest < elements < 32 * largest and self._can_be_sliced(op, out):
            plan = cache(Plan)
            self._slabs = [(plan(*each[:3]), *each[3:]) for each in slabs(op, operands, self.results)]
        self._sums = [(source, _Total(self.results[source - len(operands)])) for source in summed]
        chunk = _chunk(elements, sum(total.size for _, total in self._sums))
        self._tasks = -(-elements // chunk)
        work = elements * (4 * len(accesses) + sum(bool(expr.args) for expr in operations(program.usual)))
        self.threads = max(min(work // _WORK_FOR_A_THREAD, self._tasks), 1)

        packed, routes, reads, writes = route(loops, program.compute)
        self._code = _kernel(op, *types, reads, writes)
        function = self._code.address("kernel")
        shares = {source: total.size * dtypes.FLOAT64.size for source, total in self._sums}
        strides = [access.strides for access in accesses]
        self._geometry = Words(geometry(function, loops.sizes, strides, [shares.get(a.source, 0) for a in accesses]))
        if any(each.tracked for each in routes):
            function = _walker(routes, len(loops.sizes), packed).address("walk")
        slots = [word for access in accesses for word in (access.source, access.offset)]
        self._words = Words([function, elements, chunk, self._tasks, self._geometry.address, len(accesses), *slots])

        fields = "".join("d" if operand.dtype is dtypes.NUMBER else "Q" for operand in (*operands, *self.results))
        self.address, self.pack, self.launch = self._words.address, struct.Struct(f"=3Q{fields}").pack, launcher()
        self.is_simple = self.threads == 1 and not self._sums  # then `launch(pack(address, 1, 0, *values))` is all

    @staticmethod
    def _can_be_sliced(op: Op, out: Sequence[Operand]) -> bool:
        """Slabs write one result before the next has read the inputs, which `out` may be."""
        whole = any(axis is not None for axis in op.axes) or any(each.is_condition for each in op.inputs)
        return not whole and (not out or len(op.outputs) == 1)

    def run(self, values: Sequence[Any], team: Team) -> None:
        """`values` has each input's address, or its value if it is a Python number, then each result's address."""
        threads, members = team.assemble(self.threads) if self.threads > 1 else (1, 0)
        if not self._sums:
            self.launch(self.pack(self.address, threads, members, *values))
            return
        if self._slabs:
            for plan, sources, offsets in self._slabs:
                plan.run(
                    [
                        values[source] + offset if offset else values[source]
                        for source, offset in zip(sources, offsets, strict=True)
                    ],
                    team,
                )
            return
        redirected = list(values)
        accumulators = [np.zeros((max(self._tasks, 1), total.size)) for _, total in self._sums]
        for (source, _), each in zip(self._sums, accumulators, strict=True):
            redirected[source] = each.ctypes.data
        self.launch(self.pack(self.address, threads, members, *redirected))
        for (source, total), each in zip(self._sums, accumulators, strict=True):
            total.write(each, values[source], team)


def _chunk(elements: int, accumulators: int) -> int:
    """Elements in a task: whole blocks, so that tasks share no byte of a mask."""
    if accumulators:  # by the shape alone; they stay small beside the input or the cache, and cheap to add up
        most = min(_MAX_SUMMING_TASKS, max(elements // 32, min(elements // 8, SLAB)) // accumulators or 1)
    else:  # enough to even out the cores, while each still streams through a long stretch
        most = min(max(_TASKS_FOR_A_CORE * _CORES, elements >> 19), MAX_TASKS)
    return -(-max(-(-elements // most), _TASK) // BLOCK) * BLOCK


_ROUND = Op("sum", (variable("total"), variable("model")), (variable("total"),), like=(1,), axes=(None, None))


class _Total:
    """Adds the tasks' accumulators in order, and rounds the sums into a result."""

    def __init__(self, result: Operand) -> None:
        self.size = result.size
        self._round = Plan(_ROUND, [result.dense(dtypes.FLOAT64), result], [result])

    def write(self, accumulators: Any, address: int, team: Team) -> None:
        sums = accumulators.ctypes.data
        if len(accumulators) > 1:
            row_adder()(sums, *accumulators.shape)
        self._round.run([sums, 0, address], team)
