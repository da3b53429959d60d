"""A step is one function run over a range of elements, in tasks. Most calls have one; sums have a few more."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from functools import cache
from math import inf, prod
from typing import Any, NamedTuple

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.kernel import kernel_text
from nonlin._backends.cpu.native import accumulator_functions
from nonlin._backends.cpu.ports import Port
from nonlin._backends.cpu.routing import route
from nonlin._backends.cpu.runtime import MAX_SLOTS, MAX_TASKS
from nonlin._backends.cpu.slabs import SLAB
from nonlin._backends.cpu.walker import BLOCK, Route, geometry, walker_text
from nonlin._backends.cpu.writer import WORD
from nonlin._ir.walk import length
from nonlin._kernels.dtypes import BOOL, FLOAT64, DType
from nonlin._kernels.layout import Loops
from nonlin._kernels.op import Op, derived
from nonlin._kernels.program import program_for

_TASK = 8192  # the fewest elements worth a task
_TASKS_FOR_A_CORE, _CORES = 4, os.cpu_count() or 1
_MAX_SUMMING_TASKS = 64  # each has accumulators of its own
_WORK_FOR_A_THREAD = 250_000  # less is done before another thread has started
_WORK_OF_A_DRAW = 30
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
    op: Op, result: DType, outputs: tuple[DType, ...], reads: Sequence[Port], writes: Sequence[Port], row_tile: int
) -> jit.Code:
    return jit.Code(kernel_text(program_for(op, result, outputs), reads, writes, jit.host(), row_tile))


@derived
def _operations(op: Op, result: DType, outputs: tuple[DType, ...]) -> int:
    return length(program_for(op, result, outputs).usual)


@cache
def _walker(routes: tuple[Route, ...], rank: int, packed: bool) -> jit.Code:
    return jit.Code(walker_text(routes, rank, packed, jit.host()))


def summing_tasks(elements: int, accumulators: int) -> int:
    """By the shape alone. Their accumulators stay small beside the input or the cache, and cheap to add up."""
    return min(_MAX_SUMMING_TASKS, max(elements // 32, min(elements // 8, SLAB)) // accumulators or 1)


def most_tasks(elements: int, work: int, accumulators: int) -> int:
    """Without sums, enough to even out the cores, while each still streams through a long stretch."""
    if accumulators:
        return summing_tasks(elements, accumulators)
    tasks = min(max(_TASKS_FOR_A_CORE * _CORES, elements >> 19), MAX_TASKS, work // _WORK_FOR_A_THREAD or 1)
    return tasks - tasks % _CORES or tasks


def chunk_of(elements: int, work: int, accumulators: int) -> int:
    """Elements in a task: whole blocks, so that tasks share no byte of a mask."""
    return -(-max(-(-elements // most_tasks(elements, work, accumulators)), _TASK) // BLOCK) * BLOCK


def check_slots(op: Op, count: int) -> None:
    if count > MAX_SLOTS:
        raise ValueError(f"{op.name}: a kernel has at most {MAX_SLOTS} operands, got {count}")


def kernel_step(op: Op, result: DType, loops: Loops, sums: Sequence[int], *, reused: bool = False) -> Step:
    """Its slots are the reads, the writes and any seed. `sums` has for each write the accumulators of one task, or 0.

    A store reads its line first, which for large `reused` results is a third of the traffic to memory. A fresh one is
    still in the cache from being zeroed.
    """
    accesses, elements = loops.reads + loops.writes, prod(loops.sizes)
    seeds = [(each.seed, 0) for each in loops.reads if each.seed is not None]
    check_slots(op, len(accesses) + bool(seeds))
    types = result, tuple(each.dtype for each in loops.results)
    program = program_for(op, *types)
    packed, tile, routes, reads, writes = route(loops, program.compute)
    walks = any(each.tracked for each in routes)
    if reused and not walks and jit.host().is_x86:
        # A vector of booleans is too short for such a store.
        sizes = [0 if port.dtype is BOOL else elements * port.dtype.size for port in writes]
        writes = tuple(port._replace(bypass=size >= _PAST_THE_CACHE) for port, size in zip(writes, sizes, strict=True))
    code = _kernel(op, *types, reads, writes, tile)
    function = code.address("kernel")
    shares = [0] * len(loops.reads) + [count * FLOAT64.size for count in sums]
    words = geometry(function, loops.sizes, [access.strides for access in accesses], shares)
    if walks:
        function = _walker(routes, len(loops.sizes), packed).address("walk")
    work = elements * (4 * len(accesses) + _operations(op, *types) + _WORK_OF_A_DRAW * len(seeds))
    slots = [*(access.place for access in accesses), *seeds[:1]]
    return Step(function, elements, chunk_of(elements, work, sum(sums)), words, slots, work, code)


def filling_step(accumulators: Place, count: int, *, largest: bool = False) -> Step:
    code, start = accumulator_functions(), struct.unpack("q", struct.pack("d", -inf if largest else 0))
    return Step(code.address("fill"), count, max(count // 8, _TASK), start, [accumulators], 4 * count, code)


def folding_step(accumulators: Place, rows: int, columns: int, *, largest: bool = False) -> Step:
    code, name = accumulator_functions(), "largest_of_rows" if largest else "add_rows"
    return Step(code.address(name), columns, max(columns, 1), [rows, columns], [accumulators], rows * columns, code)
