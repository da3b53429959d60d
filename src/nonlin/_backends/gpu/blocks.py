"""The block of an op's loops that one program of a staged kernel holds in its registers.

Loops that all the kernel's stages treat alike make one axis. A block has a power of two of each axis, and then the
lanes. It holds some axes whole, and a program may step along one. The programs share out the axes that are cut.

A block follows from dtypes, strides and classes of size. The size of the batch and the number of partial sums, which
are the open loops, play no part, so a new batch size finds its kernels compiled.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from nonlin._backends.gpu.tiling import THREADS, ceil_div
from nonlin._kernels.frames import Span
from nonlin._kernels.layout import Shape

WARP, MOST_THREADS = 32, 512  # which leaves each 128 registers
ENOUGH_PROGRAMS = 256  # for every multiprocessor
_STRETCH = 64  # bytes; shorter ones waste what is fetched from memory
_OPEN = 2**62


class Axis(NamedTuple):
    loops: Span
    sizes: Shape  # of its loops, merged where the strides allow. The innermost of all counts groups of lanes.
    is_open: bool

    @property
    def length(self) -> int:
        return prod(self.sizes)

    @property
    def reach(self) -> int:
        """The extent that covers it."""
        return 1 << max(self.length - 1, 0).bit_length()


class Block(NamedTuple):
    loops: tuple[Span, ...]  # of each axis, outermost first
    shape: Shape
    cut: tuple[int, ...]
    stepped: int | None
    threads: int

    def axes(self, span: Span) -> list[int]:
        return [axis for axis, loops in enumerate(self.loops) if loops & span]

    def shape_of(self, axes: Sequence[int]) -> Shape:
        """That of a value which varies along these axes. The lanes go with the last."""
        return tuple(size if min(k, len(self.loops) - 1) in axes else 1 for k, size in enumerate(self.shape))

    def has_lanes(self, span: Span) -> bool:
        return bool(self.loops[-1] & span)


class Needs(NamedTuple):
    lanes: int
    size: int  # of an element in memory
    most: int  # elements that a thread has registers for


class _Extents:
    def __init__(self, axes: Sequence[Axis], needs: Needs, whole: Sequence[int]) -> None:
        self.axes, self.needs, self.whole = axes, needs, whole
        self.extents = [axis.reach if k in whole else 1 for k, axis in enumerate(axes)]
        self.inward = range(len(axes))[::-1]
        stretch = needs.lanes * needs.size
        for k in self.inward:
            self.extents[k] = max(
                self.extents[k], min(_STRETCH // stretch, _OPEN if axes[k].is_open else axes[k].reach)
            )
            stretch *= self.extents[k]

    @property
    def groups(self) -> int:
        return prod(self.extents)

    def grow(self, k: int, groups: int, limit: int = _OPEN) -> None:
        """Until the block has this many groups. It does not overhang an axis by much, if a smaller extent will do."""
        axis, own = self.axes[k], self.extents[k]
        extent = min(groups // (self.groups // own), limit, _OPEN if axis.is_open else axis.reach)
        if not axis.is_open and extent > 4 and ceil_div(axis.length, extent) * extent > 1.25 * axis.length:
            extent //= 4
        self.extents[k] = max(own, extent)

    def block(self, groups: int, threads: int, stepped: int | None, cut: Sequence[int]) -> Block:
        for k in self.inward:
            self.grow(k, groups)
        threads = max(min(threads, self.groups), WARP)
        return Block(tuple(a.loops for a in self.axes), (*self.extents, self.needs.lanes), tuple(cut), stepped, threads)


def _usual_groups(needs: Needs) -> int:
    """Of a thread: enough to keep loads in flight, with registers left for many other threads."""
    return max(min(max(2 * needs.lanes, 8), needs.most // 2) // needs.lanes, 1)


def holding(axes: Sequence[Axis], needs: Needs, whole: Sequence[int], stepped: int | None) -> Block | None:
    """A block with all of these axes, if that fits. Each warp computes a row's statistics, so a row gets few warps."""
    extents, most = _Extents(axes, needs, whole), max(needs.most // needs.lanes, 1)
    if whole and extents.groups > MOST_THREADS * most:
        return None
    cut = [k for k in range(len(axes)) if k not in whole]
    if extents.groups <= WARP or not whole:
        return extents.block(THREADS * _usual_groups(needs), THREADS, stepped, cut)
    threads = max(extents.groups // most, WARP)
    return extents.block(threads * _usual_groups(needs), threads, stepped, cut)


def stepping(axes: Sequence[Axis], needs: Needs, bound: Sequence[int], threads: int) -> Block | None:
    """A block with which one program covers these axes, if it can hold all but one."""
    stepped = max(bound, key=lambda k: (axes[k].is_open, axes[k].length))
    whole = [k for k in bound if k != stepped]
    extents, groups = _Extents(axes, needs, whole), threads * _usual_groups(needs)
    if extents.groups > groups or any(axes[k].is_open for k in whole):
        return None
    if not axes[-1].is_open:
        extents.grow(len(axes) - 1, groups, axes[-1].reach // ENOUGH_PROGRAMS)
    extents.grow(stepped, groups)
    return extents.block(groups, threads, stepped, [k for k in range(len(axes)) if k not in bound])
