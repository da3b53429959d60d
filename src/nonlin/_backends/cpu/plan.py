"""Everything about a call that depends only on dtypes, shapes and strides, worked out once."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Protocol

import numpy as np

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.kernel import Port, kernel_text, operations
from nonlin._backends.cpu.native import Words, launcher, row_adder
from nonlin._backends.cpu.runtime import MAX_SLOTS, MAX_TASKS
from nonlin._backends.cpu.walker import Route, Way, geometry, walker_text
from nonlin._ir.expr import variable
from nonlin._kernels import dtypes
from nonlin._kernels.aliasing import Aliasing
from nonlin._kernels.layout import Access, Loops, Operand, plan_loops, result_type
from nonlin._kernels.op import Op, derived
from nonlin._kernels.program import Program, program_for

_TASK = 8192  # the fewest elements worth a task
_MAX_SUMMING_TASKS = 64  # each has accumulators of its own
_SHORT_ROW = 64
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


def _packs_rows(loops: Loops) -> bool:
    """Whether several rows go to the kernel at once. A row that is short, or ends in a costly tail, is better copied;
    one that does not start on a whole vector of a mask has to be."""
    row = loops.sizes[-1]
    masked = any(access.dtype is dtypes.MASK for access in loops.reads + loops.writes)
    ragged = row % 32 != 0 and (masked or row < 4 * _SHORT_ROW)
    return len(loops.sizes) > 1 and (row < _SHORT_ROW or ragged)


def _route(access: Access, sizes: Sequence[int], program: Program, *, packed: bool, written: bool) -> Route:
    size, step = access.dtype.size, access.strides[-1]
    if access.summed:
        way = Way.FILL if step == 0 else Way.COPY if step == dtypes.FLOAT64.size else Way.STRIDED
        return Route(way, program.compute.size, written=True, summed=True)
    if access.dtype is dtypes.MASK:
        way = Way.BITS
    elif not written and not any(access.strides):
        way = Way.FIXED
    elif prod(sizes) == 1 or all(each == size * prod(sizes[k + 1 :]) for k, each in enumerate(access.strides)):
        way = Way.FLAT
    elif step not in (0, size):
        way = Way.STRIDED
    else:
        way = Way.ROW if not packed else Way.COPY if step else Way.FILL
    return Route(way, size, written)


class Plan:
    """How to run `op` on operands of these layouts, into fresh results or into `out`."""

    def __init__(self, op: Op, operands: Sequence[Operand], out: Sequence[Operand] = ()) -> None:
        loops = plan_loops(op, operands, out)
        accesses = loops.reads + loops.writes
        if len(accesses) > MAX_SLOTS:
            raise ValueError(f"{op.name}: a kernel has at most {MAX_SLOTS} operands, got {len(accesses)}")
        self.operands, self.results = tuple(operands), loops.results
        self.aliasing = Aliasing(op, [*operands, *out])
        types = result_type(op, operands[0].dtype), tuple(result.dtype for result in self.results)
        program, elements = program_for(op, *types), prod(loops.sizes)

        summed = dict.fromkeys(access.source for access in loops.writes if access.summed)
        self._sums = [(source, _Total(self.results[source - len(operands)])) for source in summed]
        chunk = _chunk(elements, sum(total.size for _, total in self._sums))
        self._tasks = -(-elements // chunk)
        work = elements * (4 * len(accesses) + sum(bool(expr.args) for expr in operations(program.usual)))
        self.threads = max(min(work // _WORK_FOR_A_THREAD, self._tasks), 1)

        packed = _packs_rows(loops)
        routes = tuple(
            _route(access, loops.sizes, program, packed=packed, written=k >= len(loops.reads))
            for k, access in enumerate(accesses)
        )
        reads = tuple(
            Port(access.dtype, route.way is Way.FIXED or (route.way is Way.ROW and not access.strides[-1]))
            for access, route in zip(loops.reads, routes, strict=False)
        )
        writes = tuple(Port(program.compute if access.summed else access.dtype) for access in loops.writes)
        self._code = _kernel(op, *types, reads, writes)
        function = self._code.address("kernel")
        shares = {source: total.size * dtypes.FLOAT64.size for source, total in self._sums}
        strides = [access.strides for access in accesses]
        self._geometry = Words(geometry(function, loops.sizes, strides, [shares.get(a.source, 0) for a in accesses]))
        if any(route.tracked for route in routes):
            function = _walker(routes, len(loops.sizes), packed).address("walk")
        slots = [word for access in accesses for word in (access.source, access.offset)]
        self._words = Words([function, elements, chunk, self._tasks, self._geometry.address, len(accesses), *slots])

        fields = "".join("d" if operand.dtype is dtypes.NUMBER else "Q" for operand in (*operands, *self.results))
        self.address, self.pack, self.launch = self._words.address, struct.Struct(f"=3Q{fields}").pack, launcher()
        self.is_simple = self.threads == 1 and not self._sums  # then `launch(pack(address, 1, 0, *values))` is all

    def run(self, values: Sequence[Any], team: Team) -> None:
        """`values` has each input's address, or its value if it is a Python number, then each result's address."""
        threads, members = team.assemble(self.threads) if self.threads > 1 else (1, 0)
        if not self._sums:
            self.launch(self.pack(self.address, threads, members, *values))
            return
        redirected = list(values)
        accumulators = [np.zeros((max(self._tasks, 1), total.size)) for _, total in self._sums]
        for (source, _), each in zip(self._sums, accumulators, strict=True):
            redirected[source] = each.ctypes.data
        self.launch(self.pack(self.address, threads, members, *redirected))
        for (source, total), each in zip(self._sums, accumulators, strict=True):
            total.write(each, values[source], team)


def _chunk(elements: int, accumulators: int) -> int:
    """Elements in a task: a multiple of 64, so that tasks share no byte of a mask."""
    most = min(_MAX_SUMMING_TASKS, max(elements // (32 * accumulators), 1)) if accumulators else MAX_TASKS
    return max(-(-elements // (64 * most)) * 64, _TASK)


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
