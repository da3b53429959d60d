"""Several steps on one block of the data, while that is in the cache, and then on the next.

`run_blocks` is a step's function whose elements are blocks. At each turn it goes through a list of calls. A call works
on the turn's block, or lags a few blocks behind it, so the calls may form a pipeline. It knows nothing of what they do.

    geometry  the pipeline's depth, rank, the number of blocks along each of those loops, the calls, then 0
    call      its length, what it needs of the turn, what bars it, function, elements, number of slots, the slots, its
              own geometry
    slot      position among the step's values, offset, lag, bytes for each task, for each thread, for each place in the
              pipeline, and along each loop
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin._backends.cpu.runtime import ARITY, MAX_SLOTS
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import WORD, Function, Module, Word

MAX_DEPTH = 4
_DEPTH, _RANK, _COUNTS = range(3)  # the words of the geometry
_LENGTH, _NEEDS, _BARS, _FUNCTION, _ELEMENTS, _SLOT_COUNT, _SLOTS = range(7)  # of a call
_SOURCE, _OFFSET, _LAG, _FOR_A_TASK, _FOR_A_THREAD, _STRIDES = range(6)  # and of a slot
_MAX_RANK = 1 + 2 * 64  # the place in the pipeline; a tensor has at most 64 axes, each of which may be two loops


def present(lag: int, *, last: bool = False) -> int:
    """A turn has this bit if there is a block at this lag: a whole one, or a smaller last one along the inner loop."""
    return 1 << 2 * lag + last


class Slot(NamedTuple):
    source: int
    offset: int
    lag: int
    for_a_task: int
    for_a_thread: int
    strides: Sequence[int]  # for the place in the pipeline, then along each loop


class Call(NamedTuple):
    """It is made if the turn has all the bits of `needs`, but not all those of `bars`."""

    needs: int
    bars: int
    function: int
    elements: int
    slots: Sequence[Slot]
    geometry: Sequence[int]

    def words(self) -> list[int]:
        rest = [*(word for slot in self.slots for word in (*slot[:-1], *slot.strides)), *self.geometry]
        return [_SLOTS + len(rest), self.needs, self.bars or -1, self.function, self.elements, len(self.slots), *rest]


def geometry(depth: int, counts: Sequence[int], calls: Sequence[Call], *, has_last: bool) -> list[int]:
    """A smaller last block is told by the sign of the innermost count."""
    signed = [*counts[:-1], -counts[-1]] if has_last else counts
    return [depth, len(counts), *signed, *(word for call in calls for word in call.words()), 0]


def _locate(f: Function, words: Word, block: Word, coordinates: Word) -> Word:
    """Writes the block's place in the pipeline and its coordinates. Returns 1 for a smaller last block, or else 0."""
    rest, axis, is_last = f.variable(block), f.variable(words[_RANK]), f.variable(0)
    coordinates[0] = block % words[_DEPTH]
    with f.loop(lambda: axis > 0):
        count = f.variable(words[axis + _COUNTS - 1])
        with f.when(count < 0):
            count.set(count * -1)
            with f.when((rest % count + 1).equals(count)):
                is_last.set(1)
        coordinates[axis] = rest % count
        rest.set(rest // count)
        axis.add(-1)
    return is_last


def blocks_text(target: Target) -> str:
    f = Module(target).function("run_blocks", ARITY)
    values, start, stop, words, task, thread = f.args
    depth, axes = words[_DEPTH], words[_RANK] + 1
    coordinates, slots = f.buffer(MAX_DEPTH * _MAX_RANK * WORD), f.buffer(MAX_SLOTS * WORD)
    with f.steps(turn := f.variable(start), stop + depth - 1):
        bits, bit = f.variable(0), f.variable(1)
        with f.steps(lag := f.variable(0), depth):
            with f.when(turn - lag >= start), f.when(turn - lag < stop):
                bits.add(bit * (_locate(f, words, turn - lag, coordinates + lag * (_MAX_RANK * WORD)) + 1))
            bit.set(bit * present(1))
        call = f.variable(words + (axes + _COUNTS - 1) * WORD)
        with f.loop(lambda: call[_LENGTH].differs(0)):
            with f.when((bits & call[_NEEDS]).equals(call[_NEEDS])), f.when((bits & call[_BARS]).differs(call[_BARS])):
                slot = f.variable(call + _SLOTS * WORD)
                with f.steps(k := f.variable(0), call[_SLOT_COUNT]):
                    address = f.variable(values[slot[_SOURCE]] + slot[_OFFSET])
                    address.add(task * slot[_FOR_A_TASK] + thread * slot[_FOR_A_THREAD])
                    with f.steps(axis := f.variable(0), axes):
                        address.add(coordinates[slot[_LAG] * _MAX_RANK + axis] * slot[axis + _STRIDES])
                    slots[k] = address
                    slot.add((axes + _STRIDES) * WORD)
                f.call(call[_FUNCTION], slots, 0, call[_ELEMENTS], slot, 0, 0)
            call.add(call[_LENGTH] * WORD)
    return f.module.text()
