"""How a loop nest is cut into tiles, one for each of a kernel's programs.

A `Tiling` is what a kernel is compiled for: dtypes, and which strides are 0, 1 or a multiple of 16 bytes. The sizes and
strides themselves are its arguments. The last axis of a tile holds the lanes of a group: neighbouring elements that one
16-byte access covers.

A map runs through the result in memory order. A sum splits the loops into two index spaces, the kept and the reduced.
Each program owns a tile of kept indices and a chunk of the reduced ones, which it adds up in order.
"""

from collections.abc import Sequence
from enum import Enum
from math import prod
from typing import NamedTuple

from nonlin._ir.walk import length
from nonlin._kernels.dtypes import MASK, NUMBER, DType
from nonlin._kernels.layout import Access, Shape
from nonlin._kernels.program import Program

THREADS = 128  # in a program
VECTOR = 16  # bytes in the widest access

NARROW = 2**30  # indices are 32-bit up to this many elements, which leaves room for the last tile's overhang
_LONG_PROGRAM = 1200  # operations times words a group; beyond it a second part would only slow compilation
_FEWEST_STEPS = 8  # of a sum's program, so that partial sums are a small part of the traffic
_PROGRAMS = 8192  # that a large sum aims for: several waves on any GPU, and the same order of additions on all


class Step(Enum):
    """What is known of one stride."""

    ZERO = 0
    ONE = 1
    ALIGNED = 2
    ANY = 3


class Port(NamedTuple):
    """How the kernel sees one operand. A flat one is laid out as the loops run, and needs no coordinates."""

    dtype: DType
    steps: tuple[Step, ...] = ()  # for each loop; none if it is flat, or has one value throughout
    flat: bool = False
    summed: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether its accesses depend on the alignment of its address."""
        contiguous = self.flat or (self.steps[-1:] == (Step.ONE,) and Step.ANY not in self.steps)
        return contiguous and not self.summed and self.dtype is not MASK


class Tiling(NamedTuple):
    shape: Shape  # of a map: (groups, lanes); of a sum: (indices of the outer space, groups of the inner one, lanes)
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]
    rank: int  # of the loops, if any operand needs coordinates
    grouped: bool  # no group straddles two rows, so its lanes share their coordinates
    huge: bool  # indices need 64 bits, as offsets always have
    parts: int = 1  # a map's tile is this many of `shape`
    ragged: bool = False  # a map's last group is incomplete
    reduced: tuple[int, ...] = ()  # the loops that a sum runs over
    partial: bool = False  # sums go to float64 rows, one for each chunk, and not to the results

    @property
    def wide(self) -> list[int]:
        return [k for k, port in enumerate(self.reads + self.writes) if port.is_wide]


class Geometry(NamedTuple):
    tiling: Tiling
    programs: int
    chunks: int
    arguments: dict[str, int]  # by the names of the kernel's parameters


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _strides(access: Access) -> list[int]:
    """In elements. Those of a mask are in bits, and those of a sum in float64 accumulators."""
    return [stride // (8 if access.summed else access.dtype.size) for stride in access.strides]


def port_of(access: Access, lanes: int) -> Port:
    strides, alignment = _strides(access), min(lanes, VECTOR // access.dtype.size)
    if not any(strides):
        return Port(access.dtype, summed=access.summed)
    wide = lanes > 1 and strides[-1] == 1 and not access.summed and not any(each % alignment for each in strides[:-1])
    outer = [Step.ZERO if not each else Step.ALIGNED if wide else Step.ANY for each in strides[:-1]]
    return Port(access.dtype, (*outer, Step(strides[-1]) if strides[-1] in (0, 1) else Step.ANY), summed=access.summed)


def divisor(name: str, size: int) -> dict[str, int]:
    """n // size is (umulhi(n, magic) + n) >> shift for all n < 2³¹ (Granlund and Montgomery, 1994)."""
    shift = (size - 1).bit_length()
    return {f"size{name}": size, f"magic{name}": 2**32 * (2**shift - size) // size + 1, f"shift{name}": shift}


def loop_arguments(extents: Shape, accesses: Sequence[Access]) -> dict[str, int]:
    arguments = {f"stride{k}_{axis}": each for k, a in enumerate(accesses) for axis, each in enumerate(_strides(a))}
    for axis, size in enumerate(extents):
        arguments |= divisor(str(axis), size)
    return arguments


def _lanes(program: Program, reads: Sequence[Access], writes: Sequence[Access]) -> int:
    """A group of a mask's bits is read from one byte, and written as a whole one."""
    if any(access.dtype is MASK for access in writes):
        return 8
    lanes = VECTOR // program.result.size
    return min(lanes, 8) if any(access.dtype is MASK for access in reads) else lanes


def _parts(program: Program, lanes: int) -> int:
    """Two groups a thread keep enough loads in flight, and halve the share of a program's fixed costs."""
    return 2 if length(program.general) * lanes * max(program.compute.size // 4, 1) <= _LONG_PROGRAM else 1


def tile_map(program: Program, sizes: Shape, reads: Sequence[Access], writes: Sequence[Access]) -> Geometry:
    lanes, elements = _lanes(program, reads, writes), prod(sizes)
    shape, parts = (THREADS * (VECTOR // program.result.size) // lanes, lanes), _parts(program, lanes)
    grouped = len(sizes) > 1 and sizes[-1] % lanes == 0
    flat = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]

    def port(access: Access) -> Port:
        if _strides(access) == flat or (elements == 1 and access.dtype is not NUMBER):
            return Port(access.dtype, flat=True)
        return port_of(access, lanes if grouped else 1)

    ports = tuple(map(port, reads)), tuple(map(port, writes))
    indexed = any(each.steps for each in ports[0] + ports[1])
    rank, grouped = len(sizes) if indexed else 0, grouped and indexed
    tiling = Tiling(shape, *ports, rank, grouped, indexed and elements > NARROW, parts, elements % lanes > 0)
    extents = (*sizes[:-1], sizes[-1] // lanes) if grouped else sizes
    arguments = {"elements": elements, **loop_arguments(extents, [*reads, *writes])}
    return Geometry(tiling, ceil_div(elements, parts * prod(shape)), 1, arguments)


def tile_sum(
    program: Program, sizes: Shape, reads: Sequence[Access], writes: Sequence[Access], *, direct: bool
) -> Geometry:
    """The summed writes all run over the same loops. With `direct`, a single chunk goes straight to the results."""
    reduced = tuple(axis for axis, stride in enumerate(next(a for a in writes if a.summed).strides) if not stride)
    kept = tuple(axis for axis in range(len(sizes)) if axis not in reduced)
    lanes = _lanes(program, reads, writes)
    tile, along_rows = THREADS * lanes, len(sizes) - 1 in reduced
    lanes = 1 if sizes[-1] % lanes else lanes
    # A few classes of tile, so that a short inner space does not leave most threads idle.
    inner = prod(sizes[axis] for axis in (reduced if along_rows else kept))
    width = (tile if inner >= 512 or not kept else 32) if along_rows else (64 if inner >= 32 else 8)
    shape = tile // width, width // lanes, lanes

    extents = (*sizes[:-1], sizes[-1] // lanes)
    kept_count, reduced_count = (prod(extents[axis] for axis in space) for space in (kept, reduced))
    kept_tiles = ceil_div(kept_count, shape[0] if along_rows else shape[1])
    reduced_tiles = ceil_div(reduced_count, shape[1] if along_rows else shape[0])
    chunks = ceil_div(reduced_tiles, max(ceil_div(kept_tiles * reduced_tiles, _PROGRAMS), _FEWEST_STEPS))

    ports = tuple(port_of(access, lanes) for access in reads), tuple(port_of(access, lanes) for access in writes)
    partial = chunks > 1 or not direct
    tiling = Tiling(
        shape, *ports, len(sizes), grouped=True, huge=prod(sizes) > NARROW, reduced=reduced, partial=partial
    )
    counts = {"kept_count": kept_count, "reduced_count": reduced_count, "kept_tiles": kept_tiles}
    arguments = {**counts, "steps": ceil_div(reduced_tiles, chunks), **loop_arguments(extents, [*reads, *writes])}
    return Geometry(tiling, kept_tiles * chunks, chunks, arguments)
