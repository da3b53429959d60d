"""The walker: feeds a kernel contiguous runs from operands with any strides, and sums what is to be summed.

`walk(slots, start, stop, geometry, task)` handles elements [start, stop) of the loop nest in order. An operand that is
not contiguous goes through a buffer on the stack, a block at a time. Short rows are packed together into one block, so
that the kernel always works on whole vectors. A walker knows nothing of the formula, and serves every kernel whose
operands take the same routes. With draws, the last slot is the address of their seed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum
from functools import partial
from typing import NamedTuple

from nonlin._backends.cpu import draws, moves
from nonlin._backends.cpu.runtime import ARITY
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import CACHE_LINE, WORD, Module, Variable, Word

BLOCK = 512  # elements: several operands' blocks fit in the L1 cache together
_CYCLE = 4 * BLOCK  # the block, if nothing has to be copied for it
_PANEL_HEIGHT, _PANEL_WIDTH = CACHE_LINE, 512  # bytes down a column, and elements along a row


class Way(Enum):
    FIXED = "one value for the whole call"
    FLAT = "contiguous over the whole loop nest"
    BITS = "a mask"
    ROW = "contiguous or constant along each row, which the kernel takes or sums where it lies"
    COPY = "contiguous along each row, through a buffer"
    FILL = "constant along each row, through a buffer"
    CYCLE = "the same in every row, through a buffer that is filled once"
    ALTERNATE = "every other element along each row, read through a buffer"
    PANEL = "contiguous down each column, through a buffer that holds pieces of several rows"
    STRIDED = "any other step, through a buffer"
    STREAM = "draws that follow each other over the whole loop nest, made in a buffer"
    DRAWN = "draws that follow each other along each row"
    SCATTERED = "any other draws"


_DRAWS = Way.STREAM, Way.DRAWN, Way.SCATTERED


class Route(NamedTuple):
    way: Way
    size: int  # bytes of an element as the kernel sees it
    written: bool = False
    summed: bool = False  # any buffer is added to float64 accumulators, which take this way
    largest: bool = False  # and keep a maximum instead

    @property
    def buffered(self) -> bool:
        return self.way in (Way.COPY, Way.FILL, Way.ALTERNATE, Way.STRIDED, *_DRAWS)

    @property
    def tracked(self) -> bool:
        return self.buffered or self.way in (Way.ROW, Way.CYCLE, Way.PANEL)


def geometry(kernel: int, sizes: Sequence[int], strides: Sequence[Sequence[int]], shares: Sequence[int]) -> list[int]:
    """The words that a walker reads. `shares` has, for each operand, the bytes between two tasks' accumulators."""
    return [kernel, *sizes, *(stride for each in strides for stride in each), *shares]


def has_rows(routes: Sequence[Route], rank: int, packed: bool) -> bool:
    """Whether the kernel is given several rows at a time, each where it lies or in a panel."""
    ways = {each.way for each in routes}
    if Way.PANEL in ways:
        return ways <= {Way.PANEL, Way.ROW, Way.FLAT, Way.FIXED, Way.BITS}
    return rank > 1 and not packed and Way.ROW in ways and ways <= {Way.ROW, Way.FLAT, Way.FIXED}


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

    def whole_rows(self, count: Word) -> Word:
        """How many rows from here, one step apart, fit into `count` elements; or 1 for a piece of a row."""
        rows = (count // self.sizes[-1]).at_most(self.sizes[-2] - self.indices[-2])
        whole = self.f.binary("and", self.indices[-1].equals(0), rows > 0)
        return self.f.word(f"select {whole}, i64 {rows}, i64 1")

    def advance(self, count: Word, rows: Word | None) -> None:
        """By `count` elements along the last of `rows` rows."""
        if rows is not None:
            self.indices[-2].add(rows - 1)
            for k, row in self.rows.items():
                row.add((rows - 1) * self.strides[k][-2])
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
        slots, _, _, words, task, _ = f.args
        self.kernel, self.sizes = words[0], [words[1 + axis] for axis in range(rank)]
        self.strides = [[words[1 + rank * (k + 1) + axis] for axis in range(rank)] for k in range(len(routes))]
        shares = 1 + rank * (len(routes) + 1)
        self.bases = [slots[k] + task * words[shares + k] for k in range(len(routes))]
        if any(each.way in _DRAWS for each in routes):
            self.generator = draws.Generator(f, slots[len(routes)][0])
        # Fills and draws may run past the ends of their block.
        slack = max(moves.CHUNK, draws.SLACK)
        self.buffers = {
            k: f.buffer(BLOCK * each.size + 2 * slack) + slack for k, each in enumerate(routes) if each.buffered
        }

    def write(self) -> str:
        (self.by_rows if has_rows(self.routes, len(self.sizes), self.packed) else self.by_blocks)()
        return self.f.module.text()

    def by_rows(self) -> None:
        """A panel is as high as uses up a transposed operand's cache lines, and as wide as the L1 cache allows."""
        f, (_, start, stop, *_), routes = self.f, self.f.args, self.routes
        slots, pitches, position = f.buffer(WORD * len(routes)), f.buffer(WORD * len(routes)), f.variable(start)
        sizes = {k: route.size for k, route in enumerate(routes) if route.way is Way.PANEL}
        height = _PANEL_HEIGHT // max(sizes.values(), default=1)
        wide = {k: _PANEL_WIDTH * size + CACHE_LINE for k, size in sizes.items()}  # its rows fall into different sets
        panels = {k: f.buffer(height * pitch) for k, pitch in wide.items()}
        cursor = _Cursor(self, [k for k, route in enumerate(routes) if route.tracked], start)
        for k, route in enumerate(routes):
            slots[k] = panels.get(k, self.bases[k])
            pitches[k] = self.sizes[-1] // 8 if route.way is Way.BITS else wide.get(k, self.strides[k][-2])

        def turn(done: Word, width: Word, rows: Word, *, written: bool) -> None:
            for k in (k for k in panels if routes[k].written is written):
                across = self.strides[k][-1]
                array, panel = (cursor.address(k) + done * across, across), (panels[k], f.constant(wide[k]))
                ends = (*panel, *array, rows, width) if written else (*array, *panel, width, rows)
                moves.transpose(f, *ends, sizes[k])

        with f.loop(lambda: position < stop):
            rows, length = cursor.whole_rows(stop - position), (stop - position).at_most(cursor.left_in_row())
            rows, done = rows.at_most(height) if panels else rows, f.variable(0)
            with f.loop(lambda: done < length):
                width = (length - done).at_most(_PANEL_WIDTH) if panels else length
                for k, route in enumerate(routes):
                    if route.way is Way.ROW:
                        slots[k] = cursor.address(k) + done * self.strides[k][-1]
                    elif route.way in (Way.FLAT, Way.BITS):
                        slots[k] = self.flat(k, position + done)
                turn(done, width, rows, written=False)
                f.call(self.kernel, slots, 0, width, pitches, rows, 0)
                turn(done, width, rows, written=True)
                done.add(width)
            cursor.advance(length, rows)
            position.add(length * rows)

    def flat(self, k: int, position: Word) -> Word:
        return self.bases[k] + (position // 8 if self.routes[k].way is Way.BITS else position * self.routes[k].size)

    def by_blocks(self) -> None:
        f, (_, start, stop, *_), routes = self.f, self.f.args, self.routes
        slots, position = f.buffer(WORD * len(routes)), f.variable(start)
        gathered = [k for k in self.buffers if not routes[k].written and routes[k].way is not Way.STREAM]
        scattered = [k for k in self.buffers if routes[k].written]
        ahead = _Cursor(self, [k for k, route in enumerate(routes) if route.way is Way.ROW or k in gathered], start)
        behind = _Cursor(self, scattered, start)
        for k, route in enumerate(routes):
            if route.buffered or route.way is Way.FIXED:
                slots[k] = self.buffers.get(k, self.bases[k])
        cycles = {k: self.cycle(k) for k, route in enumerate(routes) if route.way is Way.CYCLE}
        with f.loop(lambda: position < stop):
            count = stop - position
            if self.buffers or cycles:
                count = count.at_most(BLOCK if self.buffers else _CYCLE)
            if not self.packed:
                count = count.at_most(ahead.left_in_row())
            for k, route in enumerate(routes):
                if route.way is Way.ROW:
                    slots[k] = ahead.address(k)
                elif route.way is Way.CYCLE:
                    slots[k] = cycles[k] + position % self.sizes[-1] * route.size
                elif route.way in (Way.FLAT, Way.BITS):
                    slots[k] = self.flat(k, position)
            for k in (k for k, route in enumerate(routes) if route.way is Way.STREAM):
                first = self.bases[k] // routes[k].size + position
                self.generator.neighbours(self.buffers[k], first, count, partial(self.fetch, slots))
            if gathered or not self.packed:
                with self.runs(ahead, count) as (done, length, run):
                    for k in gathered:
                        self.gather(k, self.rows(k, ahead, done, length, run), length)
            f.call(self.kernel, slots, 0, count, 0, 0, 0)
            if scattered:
                with self.runs(behind, count) as (done, length, run):
                    for k in scattered:
                        self.scatter(k, self.rows(k, behind, done, length, run), length)
            position.add(count)

    def fetch(self, slots: Word, position: Word) -> None:
        """Memory would lie idle while draws are made, so what the kernel is about to stream is fetched meanwhile."""
        for k, route in enumerate(self.routes):
            if route.way is Way.FLAT:
                for offset in range(0, self.generator.step * route.size, CACHE_LINE):
                    self.f.prefetch(slots[k] + position * route.size + offset)

    def cycle(self, k: int) -> Word:
        """A buffer with the operand's one row, repeated far enough for a block to start anywhere in the first."""
        f, size = self.f, self.routes[k].size
        buffer, row = f.buffer((_CYCLE + 2 * BLOCK) * size), self.sizes[-1] * size
        moves.move(f, self.bases[k], self.strides[k][-1], buffer, size, self.sizes[-1], size)
        filled = f.variable(0)
        with f.loop(lambda: filled < (BLOCK if self.buffers else _CYCLE) * size):
            moves.copy(f, lambda: nullcontext((buffer, buffer + filled + row)), row, size)
            filled.add(row)
        return buffer

    @contextmanager
    def runs(self, cursor: _Cursor, count: Word) -> Iterator[tuple[Word, Word, Word | None]]:
        """Loops over the next `count` elements, as (elements before, length, rows of that length if packed)."""
        done = self.f.variable(0)
        with self.f.loop(lambda: done < count):
            length = (count - done).at_most(cursor.left_in_row())
            rows = cursor.whole_rows(count - done) if self.packed else None
            yield done, length, rows
            cursor.advance(length, rows)
            done.add(length if rows is None else length * rows)

    def rows(self, k: int, cursor: _Cursor, done: Word, length: Word, rows: Word | None) -> moves.Rows:
        """A loop over the rows of a run, as (address in the array, address in the buffer)."""
        f, size = self.f, self.routes[k].size
        first, buffer = cursor.address(k), self.buffers[k] + done * size
        if rows is None:
            return lambda: nullcontext((first, buffer))

        @contextmanager
        def loop() -> Iterator[tuple[Word, Word]]:
            outside, inside, pitch = f.variable(first), f.variable(buffer), length * size
            end = buffer + pitch * rows
            with f.loop(lambda: inside < end):
                yield outside, inside
                outside.add(self.strides[k][-2])
                inside.add(pitch)

        return loop

    def gather(self, k: int, rows: moves.Rows, length: Word) -> None:
        f, (way, size, *_) = self.f, self.routes[k]
        if way is Way.COPY:
            moves.copy(f, rows, length * size, size)
        else:
            with rows() as (source, buffer):
                if way is Way.FILL:
                    moves.fill(f, source, buffer, length, size)
                elif way is Way.DRAWN:
                    self.generator.neighbours(buffer, source // size, length, lambda _: None)
                elif way is Way.SCATTERED:
                    self.generator.scattered(buffer, source // size, self.strides[k][-1] // size, length)
                elif way is Way.ALTERNATE:
                    moves.alternate(f, source, buffer, length, size)
                else:
                    moves.move(f, source, self.strides[k][-1], buffer, size, length, size)

    def scatter(self, k: int, rows: moves.Rows, length: Word) -> None:
        f, (way, size, _, summed, largest) = self.f, self.routes[k]
        if way is Way.COPY and not summed:
            moves.copy(f, rows, length * size, size, backward=True)
            return
        with rows() as (target, buffer):
            if not summed:
                moves.move(f, buffer, size, target, self.strides[k][-1], length, size)
            elif way is Way.FILL:
                moves.add_up(f, buffer, target, length, size, largest)
            else:
                step = None if way is Way.COPY else self.strides[k][-1]
                moves.accumulate(f, buffer, target, step, length, size, largest)


def walker_text(routes: Sequence[Route], rank: int, packed: bool, target: Target) -> str:
    return _Walker(routes, rank, packed, target).write()
