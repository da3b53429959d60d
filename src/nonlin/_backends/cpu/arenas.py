"""Where the temporaries of an op's stages lie: in memory that the threads share, or in each thread's own."""

from collections.abc import Iterable

from nonlin._backends.cpu.entry import ACCUMULATORS_AFTER, PRIVATE_AFTER
from nonlin._backends.cpu.writer import CACHE_LINE
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Access, Loops, Shape
from nonlin._kernels.placement import Placement
from nonlin._kernels.stages import Array, Stage

_MOST_STREAMS = 8  # that are fetched ahead
_AHEAD = 2048  # bytes; the hardware does not fetch far enough ahead among so many streams, nor after a pause


class Arena(dict[Array, int]):
    """The offsets of temporaries."""

    size = 0

    def place(self, array: Array, elements: int) -> None:
        assert array.dtype is not None
        self[array] = self.size
        self.size += -(-elements * array.dtype.size // CACHE_LINE) * CACHE_LINE


class Arenas:
    """A thread has a `private` arena for each block that it is working on. `values` counts the inputs and results."""

    def __init__(self, placement: Placement, values: int) -> None:
        self.placement, self.values, self.shared, self.private = placement, values, Arena(), Arena()
        self.places = 1  # the most blocks at a time

    def access(self, array: Array, block: Shape | None = None) -> Access:
        if array.role != "temporary":
            return self.placement.access(array)
        assert array.dtype is not None
        is_shared = array in self.shared
        arena, after = (self.shared, ACCUMULATORS_AFTER) if is_shared else (self.private, PRIVATE_AFTER)
        strides = self.placement.dense_strides(array.span, array.dtype, None if is_shared else block)
        return Access(self.values + after, array.dtype, arena[array], strides, is_own=True)

    def loops(self, stage: Stage, accuracy: DType, block: Shape | None, ahead: Iterable[Array]) -> Loops:
        """Those of a stage on a block or on the whole, with these arrays fetched ahead of their use."""
        early = [each._replace(offset=each.offset + _AHEAD, ahead=True) for each in map(self.access, ahead)]
        return self.placement.loops(stage, accuracy, lambda array: self.access(array, block), block, early)


def streams(stage: Stage) -> list[Array]:
    """The inputs and results of which a large stage touches each element once."""
    arrays = () if stage.is_small else dict.fromkeys((*stage.reads, *stage.writes))
    return [each for each in arrays if each.role in ("input", "result") and each.span == stage.span][:_MOST_STREAMS]
