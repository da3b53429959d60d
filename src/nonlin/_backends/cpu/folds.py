"""Sums and maxima inside a kernel, into float64 accumulators: one for a whole run, or one for each of its columns.

A "rough" sum adds up to 16 terms in float32 first, which takes a fifth of the instructions.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

from nonlin._backends.cpu import moves
from nonlin._backends.cpu.ports import Stream
from nonlin._backends.cpu.vectors import Vectors
from nonlin._backends.cpu.writer import Cell, Value, Word, vector
from nonlin._kernels.dtypes import FLOAT32, FLOAT64

ROUGH_TERMS = _LANES = 16
STRETCH = ROUGH_TERMS * _LANES  # elements
WIDEST_TALLY = 4096  # columns
_TOTAL, _ONE = vector(_LANES // 2, "double"), vector(1, "double")


class Fold:
    """Of a run, in registers. Element k goes to lane k mod 16 on every target, which fixes the order of a sum.

    Where that takes two vectors, they change places after each addition. In the end they are added to each other.
    """

    def __init__(self, v: Vectors, kind: str) -> None:
        self.v, self.f, self.kind = v, v.f, kind
        self.neutral = v.constant(-math.inf if kind == "largest" else 0)
        start = Value(v.of("double"), "zeroinitializer") if kind == "sum" else self.neutral
        self.cells = [Cell(v.f, start) for _ in range(_LANES // v.lanes)]
        self.total = Cell(v.f, Value(_TOTAL, "zeroinitializer"))
        self.nans = Cell(v.f, Value(v.of(v.bits), "zeroinitializer"))

    def add(self, vectors: Sequence[Value]) -> None:
        f, held = self.f, [cell.get() for cell in self.cells]
        for terms in vectors:
            if self.kind == "largest":
                held = [*held[1:], self._greater(terms, held[0])]
            else:
                held = [*held[1:], f.binary("fadd", held[0], f.cast("fpext", terms, held[0].type))]
        for cell, value in zip(self.cells, held, strict=True):
            cell.put(value)
        if self.kind == "largest":  # NaNs are looked for on the side, two vectors at a time
            for a, b in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False):
                found = f.cast("sext", f.compare("fcmp uno", a, b), self.v.of(self.v.bits))
                self.nans.put(f.binary("or", self.nans.get(), found))

    def end_stretch(self) -> None:
        if self.kind == "rough":
            self._empty_lanes(self.neutral)

    def finish(self, accumulator: Word) -> None:
        f, v = self.f, self.v
        if self.kind == "largest":
            value = reduce(self._greater, [cell.get() for cell in self.cells])
            value = f.binary("fadd", value, v.constant(0))  # −0 would depend on the order
            value = moves.halved(f, value, self._greater)
            nans = f.cast("bitcast", f.compare("icmp slt", self.nans.get(), v.splat(v.bits, 0)), f"i{v.lanes}")
            value, nan = f.cast("fpext", value, _ONE), Value(_ONE, "splat (double 0x7FF8000000000000)")
            value = f.select(f.emit("i1", f"icmp eq {nans}, 0"), value, nan)
        else:
            if self.kind == "sum":
                self._empty_lanes(self.cells[0].get())
            value = moves.halved(f, self.total.get(), partial(f.binary, "fadd"))
        moves.fold_into(f, accumulator, value, self.kind == "largest")

    def _greater(self, a: Value, b: Value) -> Value:
        return self.f.select(self.f.compare("fcmp ogt", a, b), a, b)

    def _empty_lanes(self, fresh: Value) -> None:
        f, halves = self.f, [cell.get() for cell in self.cells]
        if len(halves) == 1:
            halves = [f.shuffle(halves[0], halves[0], range(first, first + _LANES // 2)) for first in (0, _LANES // 2)]
        low, high = (f.cast("fpext", half, _TOTAL) for half in halves)
        self.total.put(f.binary("fadd", self.total.get(), f.binary("fadd", low, high)))
        for cell in self.cells:
            cell.put(fresh)


def accumulate(v: Vectors, kind: str, accumulators: Word, terms: Value, index: Word, count: Word | None = None) -> None:
    """Fold each term into its own accumulator."""
    stream = Stream(v, FLOAT64, accumulators)
    held, terms = stream.load(index, count), v.f.cast("fpext", terms, stream.type)
    stream.store(moves.larger(v.f, held, terms) if kind == "largest" else v.f.binary("fadd", held, terms), index, count)


class Tally:
    """Rough sums of the columns of a few rows, on the stack. There is room for a whole last vector."""

    def __init__(self, v: Vectors, columns: Word) -> None:
        self.v, self.columns = v, columns
        self.sums = Stream(v, FLOAT32, v.f.buffer((WIDEST_TALLY + v.lanes) * FLOAT32.size))
        with v.f.steps(index := v.f.variable(0), columns + v.lanes, v.lanes):
            self.sums.store(v.constant(0), index)

    def add(self, terms: Value, index: Word) -> None:
        self.sums.store(self.v.f.binary("fadd", self.sums.load(index), terms), index)

    def empty_into(self, accumulators: Word) -> None:
        v, f, index = self.v, self.v.f, self.v.f.variable(0)

        def move(count: Word | None) -> None:
            accumulate(v, "sum", accumulators, self.sums.load(index), index, count)
            self.sums.store(v.constant(0), index)

        with f.steps(index, self.columns, v.lanes):
            move(None)
        with f.when(index < self.columns):
            move(self.columns - index)
