"""Several steps on one block of the data, while that is in the cache, and then on the next.

`run_blocks` is a step's function whose elements are blocks. It knows nothing of the steps, which its geometry lists:

    geometry  rank, the number of blocks along each of those loops, then where two lists start: for a whole block, and
              for the last along the innermost loop
    list      calls, then 0
    call      its length, function, elements, number of slots, the slots, its own geometry
    slot      position among the call's values, offset, bytes for each task, for each thread, and along each loop
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin._backends.cpu.runtime import ARITY, MAX_SLOTS
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.writer import WORD, Module

_LENGTH, _FUNCTION, _ELEMENTS, _SLOT_COUNT, _SLOTS = range(5)  # the words of a call
_SOURCE, _OFFSET, _FOR_A_TASK, _FOR_A_THREAD, _STRIDES = range(5)  # and of a slot
_MAX_RANK = 128  # a tensor has at most 64 axes, each of which may be two loops


class Slot(NamedTuple):
    source: int
    offset: int
    for_a_task: int
    for_a_thread: int
    strides: Sequence[int]


class Call(NamedTuple):
    function: int
    elements: int
    slots: Sequence[Slot]
    geometry: Sequence[int]

    def words(self) -> list[int]:
        slots = [word for *fixed, strides in self.slots for word in (*fixed, *strides)]
        return [
            _SLOTS + len(slots) + len(self.geometry),
            self.function,
            self.elements,
            len(self.slots),
            *slots,
            *self.geometry,
        ]


def geometry(counts: Sequence[int], whole: Sequence[Call], last: Sequence[Call]) -> list[int]:
    first, second = ([*(word for call in calls for word in call.words()), 0] for calls in (whole, last))
    start = 3 + len(counts)
    return [len(counts), *counts, start, *([start, *first] if last is whole else [start + len(first), *first, *second])]


def blocks_text(target: Target) -> str:
    f = Module(target).function("run_blocks", ARITY)
    values, start, stop, words, task, thread = f.args
    rank, coordinates, slots = words[0], f.buffer(_MAX_RANK * WORD), f.buffer(MAX_SLOTS * WORD)
    with f.steps(block := f.variable(start), stop):
        rest, axis, variant = f.variable(block), f.variable(rank), f.variable(0)
        with f.loop(lambda: axis > 0):
            coordinates[axis - 1] = rest % words[axis]
            rest.set(rest // words[axis])
            axis.add(-1)
        with f.when(rank > 0), f.when((coordinates[rank - 1] + 1).equals(words[rank])):
            variant.set(1)
        call = f.variable(words + words[rank + 1 + variant] * WORD)
        with f.loop(lambda: call[_LENGTH].differs(0)):
            slot = f.variable(call + _SLOTS * WORD)
            with f.steps(k := f.variable(0), call[_SLOT_COUNT]):
                address = f.variable(values[slot[_SOURCE]] + slot[_OFFSET])
                address.add(task * slot[_FOR_A_TASK] + thread * slot[_FOR_A_THREAD])
                with f.steps(axis := f.variable(0), rank):
                    address.add(coordinates[axis] * slot[axis + _STRIDES])
                slots[k] = address
                slot.add((rank + _STRIDES) * WORD)
            f.call(call[_FUNCTION], slots, 0, call[_ELEMENTS], slot, 0, 0)
            call.add(call[_LENGTH] * WORD)
    return f.module.text()
