"""The walker: feeds a kernel contiguous runs from operands with any strides, and sums what is to be summed.

`walk(slots, start, stop, geometry, task)` handles elements [start, stop) of the loop nest in order. An operand that is
not contiguous goes through a buffer on the stack, a block at a time. Short rows are packed together into one block, so
that the kernel always works on whole vectors. A walker knows nothing of the formula, and serves every kernel whose
operands take the same routes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from nonlin._backends.cpu.kernel import ARITY
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import WORD, Cell, Function, Module, Value, Variable, Word, vector

BLOCK = 512  # elements: several operands' blocks fit in the L1 cache together
_CHUNK = 32  # bytes moved at a time
_SUM_LANES = 16  # the same on every target, because it fixes the order of a sum


class Way(Enum):
    FIXED = "one value for the whole call"
    FLAT = "contiguous over the whole loop nest"
    BITS = "a mask"
    ROW = "contiguous or constant along each row, which the kernel takes where it lies"
    COPY = "contiguous along each row, through a buffer"
    FILL = "constant along each row, through a buffer"
    CYCLE = "the same in every row, through a buffer that is filled once"
    COLUMNS = "transposed, in tiles whose blocks are whole rows: gathered a column at a time"
    STRIDED = "any other step, through a buffer"


class Route(NamedTuple):
    way: Way
    size: int  # bytes of an element as the kernel sees it
    written: bool = False
    summed: bool = False  # the buffer is added to float64 accumulators, which take this way

    @property
    def buffered(self) -> bool:
        return self.way in (Way.COPY, Way.FILL, Way.COLUMNS, Way.STRIDED)

    @property
    def tracked(self) -> bool:
        return self.buffered or self.way in (Way.ROW, Way.CYCLE)


def geometry(kernel: int, sizes: Sequence[int], strides: Sequence[Sequence[int]], shares: Sequence[int]) -> list[int]:
    """The words that a walker reads. `shares` has, for each operand, the bytes between two tasks' accumulators."""
    return [kernel, *sizes, *(stride for each in strides for stride in each), *shares]


class _Cursor:
    """A position in the loop nest, with the address of the current row of some operands."""

    def __init__(self, walker: "_Walker", operands: Sequence[int], position: Word) -> None:
        self.f, self.sizes, self.strides = walker.f, walker.sizes, walker.strides
        self.indices: list[Variable] = []
        for size in reversed(self.sizes):
            self.indices.insert(0, self.f.variable(position % size))
            position = position // size
        self.rows = {k: self.f.variable(walker.bases[k]) for k in operands}
        for k, row in self.rows.items():
            for index, stride in zip(self.indices[:-1], self.strides[k], strict=False):
                row.add(index * stride)

    def left_in_row(self) -> Word:
        return self.sizes[-1] - self.indices[-1]

    def address(self, k: int) -> Word:
        return self.rows[k] + self.indices[-1] * self.strides[k][-1]

    def advance(self, count: Word) -> None:
        self.indices[-1].add(count)
        with self.f.block() as settled:
            for axis in reversed(range(1, len(self.sizes))):
                self.f.leave_if(self.indices[axis] < self.sizes[axis], settled)
                self.indices[axis].set(0)
                self.indices[axis - 1].add(1)
                for k, row in self.rows.items():
                    row.add(self.strides[k][axis - 1])
                    if axis < len(self.sizes) - 1:
                        row.set(row - self.sizes[axis] * self.strides[k][axis])


class _Walker:
    def __init__(self, routes: Sequence[Route], rank: int, packed: bool, target: Target) -> None:
        self.routes, self.packed = routes, packed
        self.f = f = Module(target).function("walk", ARITY)
        slots, _, _, words, task = f.args
        self.kernel, self.sizes = words[0], [words[1 + axis] for axis in range(rank)]
        self.strides = [[words[1 + rank * (k + 1) + axis] for axis in range(rank)] for k in range(len(routes))]
        shares = 1 + rank * (len(routes) + 1)
        self.bases = [slots[k] + task * words[shares + k] for k in range(len(routes))]
        # A fill may run one chunk past the end of its block.
        self.buffers = {k: f.buffer(BLOCK * each.size + _CHUNK) for k, each in enumerate(routes) if each.buffered}

    def write(self) -> str:
        f, (_, start, stop, *_), routes = self.f, self.f.args, self.routes
        slots, position = f.buffer(WORD * len(routes)), f.variable(start)
        gathered = [k for k in self.buffers if not routes[k].written]
        scattered = [k for k in self.buffers if routes[k].written]
        ahead = _Cursor(self, [k for k, route in enumerate(routes) if route.way is Way.ROW or k in gathered], start)
        behind = _Cursor(self, scattered, start)
        for k, route in enumerate(routes):
            if route.buffered or route.way is Way.FIXED:
                slots[k] = self.buffers.get(k, self.bases[k])
        cycles = {k: self.cycle(k) for k, route in enumerate(routes) if route.way is Way.CYCLE}
        with f.loop(lambda: position < stop):
            count = (stop - position).at_most(BLOCK) if self.buffers or cycles else stop - position
            if not self.packed:
                count = count.at_most(ahead.left_in_row())
            for k, route in enumerate(routes):
                if route.way is Way.ROW:
                    slots[k] = ahead.address(k)
                elif route.way is Way.CYCLE:
                    slots[k] = cycles[k] + position % self.sizes[-1] * route.size
                elif route.way in (Way.FLAT, Way.BITS):
                    slots[k] = self.bases[k] + (position * route.size if route.way is Way.FLAT else position // 8)
                elif route.way is Way.COLUMNS:
                    self.gather_columns(k, ahead.address(k), count // self.sizes[-1])
            if gathered or not self.packed:
                with self.runs(ahead, count) as (done, length):
                    for k in gathered:
                        self.gather(k, ahead.address(k), self.buffers[k] + done * routes[k].size, length)
            f.call(self.kernel, slots, 0, count, 0, 0)
            if scattered:
                with self.runs(behind, count) as (done, length):
                    for k in scattered:
                        self.scatter(k, self.buffers[k] + done * routes[k].size, behind.address(k), length)
            position.add(count)
        return f.module.text()

    def cycle(self, k: int) -> Word:
        """A buffer with the operand's one row, repeated far enough for a block to start anywhere in the first."""
        f, size = self.f, self.routes[k].size
        buffer, row = f.buffer(3 * BLOCK * size), self.sizes[-1] * size
        _move(f, self.bases[k], self.strides[k][-1], buffer, size, self.sizes[-1], size)
        filled = f.variable(0)
        with f.loop(lambda: filled < BLOCK * size):
            _copy(f, buffer, buffer + filled + row, row, size)
            filled.add(row)
        return buffer

    @contextmanager
    def runs(self, cursor: _Cursor, count: Word) -> Iterator[tuple[Word, Word]]:
        """Loops over the pieces of rows that make up the next `count` elements, as (elements before, length)."""
        done = self.f.variable(0)
        with self.f.loop(lambda: done < count):
            length = (count - done).at_most(cursor.left_in_row())
            yield done, length
            cursor.advance(length)
            done.add(length)

    def gather(self, k: int, source: Word, buffer: Word, length: Word) -> None:
        f, (way, size, *_) = self.f, self.routes[k]
        if way is Way.COPY:
            _copy(f, source, buffer, length * size, size)
        elif way is Way.FILL:
            chunk = f.splat(f.load(f"i{8 * size}", source), _CHUNK // size)
            at, end = f.variable(buffer), buffer + length * size
            with f.loop(lambda: at < end):
                f.store(chunk, at)
                at.add(_CHUNK)
        elif way is Way.STRIDED:
            _move(f, source, self.strides[k][-1], buffer, size, length, size)

    def gather_columns(self, k: int, source: Word, rows: Word) -> None:
        f, size, (*_, down, across) = self.f, self.routes[k].size, self.strides[k]
        with f.steps(column := f.variable(0), self.sizes[-1]):
            _move(f, source + column * across, down, self.buffers[k] + column * size, self.sizes[-1] * size, rows, size)

    def scatter(self, k: int, buffer: Word, target: Word, length: Word) -> None:
        f, (way, size, _, summed) = self.f, self.routes[k]
        if summed and way is Way.FILL:
            _sum(f, buffer, target, length, size)
        elif summed:
            _accumulate(f, buffer, target, self.strides[k][-1], length, size, vectors=way is Way.COPY)
        elif way is Way.COPY:
            _copy(f, buffer, target, length * size, size)
        else:
            _move(f, buffer, size, target, self.strides[k][-1], length, size)


def _copy(f: Function, source: Word, target: Word, size: Word, least: int) -> None:
    """Copy `size` ≥ `least` bytes in moves of one width. The last overlaps the one before, so none passes the end."""
    with f.block() as done:
        for width in (w for w in (_CHUNK, 16, 8, 4, 2, 1) if w >= least):
            type_ = f"i{8 * width}" if width <= 8 else vector(width, "i8")
            with f.when(size >= width):
                offset, last = f.variable(0), size - width
                if width == _CHUNK:
                    with f.loop(lambda offset=offset, last=last: offset < last):  # type: ignore[misc]
                        f.store(f.load(type_, source + offset), target + offset)
                        offset.add(width)
                else:
                    f.store(f.load(type_, source), target)
                f.store(f.load(type_, source + last), target + last)
                f.jump(done)


def _move(
    f: Function, source: Word, source_step: Word | int, target: Word, target_step: Word | int, count: Word, size: int
) -> None:
    index, read, write = f.variable(0), f.variable(source), f.variable(target)
    for unrolled in (8, 1):
        with f.steps(index, count, unrolled):
            for k in range(unrolled):
                f.store(f.load(f"i{8 * size}", read + source_step * k), write + target_step * k)
            read.add(source_step * unrolled)
            write.add(target_step * unrolled)


def _terms(f: Function, buffer: Word, index: Word, size: int, lanes: int) -> Value:
    loaded = f.load(vector(lanes, "float" if size == 4 else "double"), buffer + index * size)
    return f.cast("fpext", loaded, vector(lanes, "double"))


def _add_to(f: Function, address: Word, terms: Value) -> None:
    f.store(f.binary("fadd", f.load(terms.type, address), terms), address)


def _accumulate(f: Function, buffer: Word, sums: Word, step: Word, count: Word, size: int, *, vectors: bool) -> None:
    """Add each term to its own accumulator."""
    index = f.variable(0)
    for lanes in (16, 4, 1) if vectors else (1,):
        with f.steps(index, count, lanes):
            _add_to(f, sums + index * (WORD if vectors else step), _terms(f, buffer, index, size, lanes))


def _sum(f: Function, buffer: Word, total: Word, count: Word, size: int) -> None:
    """Add all terms to one accumulator: by lanes, then folded in halves with what is left over."""
    index, lanes = f.variable(0), _SUM_LANES
    partial = Value(vector(lanes, "double"), "zeroinitializer")
    for narrower in (4, 1, 0):
        cell = Cell(f, partial)
        with f.steps(index, count, lanes):
            cell.put(f.binary("fadd", cell.get(), _terms(f, buffer, index, size, lanes)))
        partial = cell.get()
        while narrower and lanes > narrower:
            lanes //= 2
            low, high = (f.shuffle(partial, partial, range(first, first + lanes)) for first in (0, lanes))
            partial = f.binary("fadd", low, high)
    _add_to(f, total, partial)


def walker_text(routes: Sequence[Route], rank: int, packed: bool, target: Target) -> str:
    return _Walker(routes, rank, packed, target).write()
