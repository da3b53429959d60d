"""The small loops that carry elements between an array and a walker's buffer. `size` is the bytes of an element."""

from collections.abc import Callable
from contextlib import AbstractContextManager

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


def _terms(f: Function, buffer: Word, index: Word, size: int, lanes: int) -> Value:
    loaded = f.load(vector(lanes, "float" if size == 4 else "double"), buffer + index * size)
    return f.cast("fpext", loaded, vector(lanes, "double"))


def _larger(f: Function, a: Value, b: Value) -> Value:
    """NaN if either is."""
    truths = vector(int(a.type[1:].partition(" ")[0]), "i1")
    wins = f.binary("or", f.emit(truths, f"fcmp ogt {b}, {a.name}"), f.emit(truths, f"fcmp uno {b}, {b.name}"))
    return f.select(wins, b, a)


def fold_into(f: Function, address: Word, terms: Value, largest: bool = False) -> None:
    held = f.load(terms.type, address)
    f.store(_larger(f, held, terms) if largest else f.binary("fadd", held, terms), address)


def accumulate(f: Function, buffer: Word, sums: Word, step: Word | None, count: Word, size: int, largest: bool) -> None:
    """Fold each term into its own accumulator. Without a `step` those are neighbours."""
    index = f.variable(0)
    for lanes in (1,) if step else (16, 4, 1):
        with f.steps(index, count, lanes):
            fold_into(f, sums + index * (step or WORD), _terms(f, buffer, index, size, lanes), largest)


def add_up(f: Function, buffer: Word, total: Word, count: Word, size: int) -> None:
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
    fold_into(f, total, partial)


def largest_of(f: Function, buffer: Word, peak: Word, count: Word, size: int) -> None:
    """Fold all terms into one maximum. NaNs are looked for on the side, which leaves one instruction a vector."""
    index, lanes, element = f.variable(0), 2 * _SUM_LANES, "float" if size == 4 else "double"
    partial = Value(vector(lanes, element), f"splat ({element} 0xFFF0000000000000)")

    def greater(a: Value, b: Value) -> Value:
        return f.select(f.emit(vector(lanes, "i1"), f"fcmp ogt {a}, {b.name}"), a, b)

    nans = f.variable(0)
    for narrower in (8, 1, 0):
        cell, seen = Cell(f, partial), Cell(f, Value(vector(lanes, f"i{8 * size}"), "zeroinitializer"))
        with f.steps(index, count, lanes):
            terms = f.load(partial.type, buffer + index * size)
            cell.put(greater(terms, cell.get()))
            is_nan = f.emit(vector(lanes, "i1"), f"fcmp uno {terms}, {terms.name}")
            seen.put(f.binary("or", seen.get(), f.cast("sext", is_nan, seen.get().type)))
        any_nan = f.cast("bitcast", f.emit(vector(lanes, "i1"), f"icmp slt {seen.get()}, zeroinitializer"), f"i{lanes}")
        nans.add(f.word(f"zext {any_nan} to i64"))
        partial = cell.get()
        while narrower and lanes > narrower:
            lanes //= 2
            partial = greater(*(f.shuffle(partial, partial, range(first, first + lanes)) for first in (0, lanes)))
    result = f.select(nans.equals(0), partial, Value(partial.type, f"splat ({element} 0x7FF8000000000000)"))
    fold_into(f, peak, f.cast("fpext", result, vector(1, "double")), largest=True)
