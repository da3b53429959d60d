"""A step is one function run over a range of elements, in tasks. Most calls have one; a sum has up to two more."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.kernel import Port, kernel_text
from nonlin._backends.cpu.native import row_adder
from nonlin._backends.cpu.routing import route
from nonlin._backends.cpu.runtime import MAX_TASKS
from nonlin._backends.cpu.slabs import SLAB
from nonlin._backends.cpu.walker import BLOCK, Route, geometry, walker_text
from nonlin._backends.cpu.writer import WORD
from nonlin._ir.walk import length
from nonlin._kernels.dtypes import BOOL, FLOAT64, DType
from nonlin._kernels.layout import Loops, result_type
from nonlin._kernels.op import Op, derived
from nonlin._kernels.program import program_for

_TASK = 8192  # the fewest elements worth a task
_TASKS_FOR_A_CORE, _CORES = 4, os.cpu_count() or 1
_MAX_SUMMING_TASKS = 64  # each has accumulators of its own
_WORK_FOR_A_THREAD = 250_000  # less is done before another thread has started
_PAST_THE_CACHE = 32 << 20  # bytes

Place = tuple[int, int]  # a position among a call's values, and bytes to add to that address


class Step(NamedTuple):
    function: int
    elements: int
    chunk: int  # elements in a task
    geometry: Sequence[int]
    slots: Sequence[Place]
    work: int  # elements times operations
    code: Any  # kept alive

    @property
    def tasks(self) -> int:
        return -(-self.elements // self.chunk)

    @property
    def threads(self) -> int:
        return max(min(self.work // _WORK_FOR_A_THREAD, self.tasks), 1)

    def words(self, address: int, *, last: bool) -> list[int]:
        """As the runtime reads it at this address. Its geometry follows it, and then the next step."""
        slots = [len(self.slots), *(word for place in self.slots for word in place)]
        geometry = address + WORD * (7 + len(slots))
        following = 0 if last else geometry + WORD * len(self.geometry)
        header = [self.function, self.elements, self.chunk, self.tasks, geometry, self.threads > 1, following]
        return [*header, *slots, *self.geometry]


@derived
def _kernel(
    op: Op, result: DType, outputs: tuple[DType, ...], reads: Sequence[Port], writes: Sequence[Port]
) -> jit.Code:
    return jit.Code(kernel_text(program_for(op, result, outputs), reads, writes, jit.host()))


@derived
def _operations(op: Op, result: DType, outputs: tuple[DType, ...]) -> int:
    return length(program_for(op, result, outputs).usual)


@cache
def _walker(routes: tuple[Route, ...], rank: int, packed: bool) -> jit.Code:
    return jit.Code(walker_text(routes, rank, packed, jit.host()))


def _chunk(elements: int, work: int, accumulators: int) -> int:
    """Elements in a task: whole blocks, so that tasks share no byte of a mask."""
    if accumulators:  # by the shape alone; they stay small beside the input or the cache, and cheap to add up
        most = min(_MAX_SUMMING_TASKS, max(elements // 32, min(elements // 8, SLAB)) // accumulators or 1)
    else:  # enough to even out the cores, while each still streams through a long stretch
        most = min(max(_TASKS_FOR_A_CORE * _CORES, elements >> 19), MAX_TASKS, work // _WORK_FOR_A_THREAD or 1)
    return -(-max(-(-elements // most), _TASK) // BLOCK) * BLOCK


def kernel_step(op: Op, lead: DType, loops: Loops, sums: dict[int, int], *, reused: bool = False) -> Step:
    """Its slots name the op's inputs and then its results. `sums` has the size of each of those that is summed.

    A store reads its line first, which for large `reused` results is a third of the traffic to memory. A fresh one is
    still in the cache from being zeroed.
    """
    accesses, elements = loops.reads + loops.writes, prod(loops.sizes)
    types = result_type(op, lead), tuple(result.dtype for result in loops.results)
    program = program_for(op, *types)
    packed, routes, reads, writes = route(loops, program.compute)
    walks = any(each.tracked for each in routes)
    if reused and not walks and jit.host().is_x86:
        # A vector of booleans is too short for such a store.
        sizes = [0 if port.dtype is BOOL else elements * port.dtype.size for port in writes]
        writes = tuple(port._replace(bypass=size >= _PAST_THE_CACHE) for port, size in zip(writes, sizes, strict=True))
    code = _kernel(op, *types, reads, writes)
    function = code.address("kernel")
    shares = [sums.get(access.source, 0) * FLOAT64.size for access in accesses]
    words = geometry(function, loops.sizes, [access.strides for access in accesses], shares)
    if walks:
        function = _walker(routes, len(loops.sizes), packed).address("walk")
    work = elements * (4 * len(accesses) + _operations(op, *types))
    slots = [(access.source, access.offset) for access in accesses]
    return Step(function, elements, _chunk(elements, work, sum(sums.values())), words, slots, work, code)


def adding_step(accumulators: Place, rows: int, columns: int) -> Step:
    code, shape = row_adder(), [rows, columns]
    return Step(code.address("add_rows"), columns, max(columns, 1), shape, [accumulators], rows * columns, code)
