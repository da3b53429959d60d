"""The small loops that carry elements between an array and a walker's buffer. `size` is the bytes of an element."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from nonlin._backends.cpu.writer import WORD, Cell, Function, Value, Word, vector

CHUNK = 32  # bytes moved at a time
_SUM_LANES = 16  # the same on every target, because it fixes the order of a sum

Rows = Callable[[], AbstractContextManager[tuple[Word, Word]]]  # writes a loop over pairs of addresses


def copy(f: Function, rows: Rows, length: Word, size: int, *, backward: bool = False) -> None:
    """Copy `length` bytes a row in moves of one width. The last overlaps the one before, so none passes the end."""
    with f.block() as done:
        for width in (w for w in (2 * CHUNK + 1, CHUNK, 16, 8, 4, 2, 1) if w >= size):
            step = min(width, CHUNK)
            type_ = f"i{8 * step}" if step <= 8 else vector(step, "i8")
            with f.when(length >= width):
                last = length - step
                with rows() as pair:
                    source, target = reversed(pair) if backward else pair
                    f.store(f.load(type_, source), target)
                    if width > step:
                        with f.steps(offset := f.variable(step), length, step):
                            f.store(f.load(type_, source + offset), target + offset)
                    f.store(f.load(type_, source + last), target + last)
                f.jump(done)


def fill(f: Function, source: Word, buffer: Word, count: Word, size: int) -> None:
    """May write up to a chunk past the end."""
    chunk = f.splat(f.load(f"i{8 * size}", source), CHUNK // size)
    at, end = f.variable(buffer), buffer + count * size
    with f.loop(lambda: at < end):
        f.store(chunk, at)
        at.add(CHUNK)


def alternate(f: Function, source: Word, buffer: Word, count: Word, size: int) -> None:
    """Every other element. Vectors stop short of the last one, since they also load the gap after each."""
    lanes, index = CHUNK // size, f.variable(0)
    with f.steps(index, count - 1, lanes):
        pairs = f.load(vector(2 * lanes, f"i{8 * size}"), source + index * (2 * size))
        f.store(f.shuffle(pairs, pairs, range(0, 2 * lanes, 2)), buffer + index * size)
    move(f, source + index * (2 * size), 2 * size, buffer + index * size, size, count - index, size)


def move(
    f: Function, source: Word, source_step: Word | int, target: Word, target_step: Word | int, count: Word, size: int
) -> None:
    index, read, write = f.variable(0), f.variable(source), f.variable(target)
    for unrolled in (8, 1):
        with f.steps(index, count, unrolled):
            for k in range(unrolled):
                f.store(f.load(f"i{8 * size}", read + source_step * k), write + target_step * k)
            read.add(source_step * unrolled)
            write.add(target_step * unrolled)


def _zipped(f: Function, a: Value, b: Value, side: int, first: int) -> Value:
    """Within each `side` lanes, half of them from `first` on, from `a` and `b` in turn. That is one instruction."""
    picks = (start + first + k for start in range(0, a.lanes, side) for k in range(side // 2))
    return f.shuffle(a, b, [each for pick in picks for each in (pick, a.lanes + pick)])


def transpose(
    f: Function, source: Word, source_pitch: Word, target: Word, target_pitch: Word, lines: Word, length: Word,
    size: int,
) -> None:  # fmt: skip
    """The source has `lines` of `length` neighbours, a pitch apart, and the target has `length` of `lines`.

    A vector holds a line of two squares, which are turned at once, so no shuffle crosses between its halves."""
    side, line = CHUNK // 2 // size, f.variable(0)
    with f.steps(line, lines, side):
        read, write = source + line * source_pitch, target + line * size
        with f.steps(at := f.variable(0), length, 2 * side):
            type_, first = vector(2 * side, f"i{8 * size}"), read + at * size
            values = [f.load(type_, first + source_pitch * k) for k in range(side)]
            for _ in range(side.bit_length() - 1):
                pairs = zip(values[: side // 2], values[side // 2 :], strict=True)
                values = [_zipped(f, a, b, side, half) for a, b in pairs for half in (0, side // 2)]
            for start in (0, side):
                for k, value in enumerate(values, start):
                    f.store(f.shuffle(value, value, range(start, start + side)), write + (at + k) * target_pitch)
    turned = length - length % (2 * side)
    with f.steps(at := f.variable(f.word(f"select {line < lines}, i64 0, i64 {turned}")), length):
        done = f.word(f"select {at < turned}, i64 {line}, i64 0")
        read, write = source + done * source_pitch + at * size, target + at * target_pitch + done * size
        move(f, read, source_pitch, write, size, lines - done, size)


def _terms(f: Function, buffer: Word, index: Word, size: int, lanes: int) -> Value:
    loaded = f.load(vector(lanes, "float" if size == 4 else "double"), buffer + index * size)
    return f.cast("fpext", loaded, vector(lanes, "double"))


def larger(f: Function, a: Value, b: Value) -> Value:
    """NaN if either is."""
    return f.select(f.binary("or", f.compare("fcmp ogt", b, a), f.compare("fcmp uno", b, b)), b, a)


def halved(f: Function, value: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Its halves combined, until this many lanes are left."""
    while (half := value.lanes // 2) >= lanes:
        value = combine(*(f.shuffle(value, value, range(first, first + half)) for first in (0, half)))
    return value


def fold_into(f: Function, address: Word, terms: Value, largest: bool) -> None:
    held = f.load(terms.type, address)
    f.store(larger(f, held, terms) if largest else f.binary("fadd", held, terms), address)


def accumulate(f: Function, buffer: Word, sums: Word, step: Word | None, count: Word, size: int, largest: bool) -> None:
    """Fold each term into its own accumulator. Without a `step` those are neighbours."""
    index = f.variable(0)
    for lanes in (1,) if step else (16, 4, 1):
        with f.steps(index, count, lanes):
            fold_into(f, sums + index * (step or WORD), _terms(f, buffer, index, size, lanes), largest)


def add_up(f: Function, buffer: Word, total: Word, count: Word, size: int, largest: bool) -> None:
    """Fold all terms into one accumulator: by lanes, then in halves with what is left over."""
    index, combine = f.variable(0), partial(larger, f) if largest else partial(f.binary, "fadd")
    so_far = Value(vector(_SUM_LANES, "double"), f"splat (double {'0xFFF0000000000000' if largest else 0.0})")
    for lanes in (_SUM_LANES, 4, 1):
        cell = Cell(f, halved(f, so_far, combine, lanes))
        with f.steps(index, count, lanes):
            cell.put(combine(cell.get(), _terms(f, buffer, index, size, lanes)))
        so_far = cell.get()
    fold_into(f, total, so_far, largest)
