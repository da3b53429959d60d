"""Choose the order of the loops, and the way that each operand takes to the kernel."""

from math import prod
from typing import NamedTuple

from nonlin._backends.cpu.folds import WIDEST_TALLY
from nonlin._backends.cpu.ports import Port
from nonlin._backends.cpu.walker import BLOCK, Route, Way, has_rows
from nonlin._backends.cpu.writer import CACHE_LINE
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Access, Loops, Shape

_SHORT_ROW = 64  # elements; below this a call of the kernel costs more than copying the row
_TILE = 32  # elements along each side, for a transposed operand; a block is half a tile
_MOST_TALLIES, _FEWEST_TALLIED_ROWS = 4, 4  # each takes 16 KiB of the stack, and a pass to empty


class Routing(NamedTuple):
    packed: bool  # several rows go to the kernel at once
    routes: tuple[Route, ...]  # of the reads, then the writes
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]


def _has_mask(loops: Loops) -> bool:
    return any(access.dtype is dtypes.MASK for access in loops.reads + loops.writes)


def _is_transposed(access: Access) -> bool:
    return 0 < abs(access.strides[-2]) < CACHE_LINE <= abs(access.strides[-1])


def tiled(loops: Loops) -> Loops:
    """Walk the two inner loops in square tiles if an operand is transposed, so that its cache lines are used up
    before they are evicted. That is worst, and tiles fit evenly, when the sizes are powers of two."""
    if len(loops.sizes) < 2 or _has_mask(loops) or any(size % _TILE for size in loops.sizes[-2:]):
        return loops
    if not any(map(_is_transposed, loops.reads + loops.writes)):
        return loops

    def retraced(access: Access) -> Access:
        *outer, row, column = access.strides
        return access._replace(strides=(*outer, _TILE * row, _TILE * column, row, column))

    *outer, rows, columns = loops.sizes
    sizes = (*outer, rows // _TILE, columns // _TILE, _TILE, _TILE)
    return Loops(sizes, tuple(map(retraced, loops.reads)), tuple(map(retraced, loops.writes)), loops.results)


def _way(access: Access, sizes: Shape, *, packed: bool, written: bool) -> Way:
    size, step = dtypes.FLOAT64.size if access.summed else access.dtype.size, access.strides[-1]
    is_flat = prod(sizes) == 1 or all(each == size * prod(sizes[k + 1 :]) for k, each in enumerate(access.strides))
    if access.seed is not None:
        return Way.STREAM if is_flat else Way.DRAWN if step == size else Way.SCATTERED
    if not access.summed:
        if access.dtype is dtypes.MASK:
            return Way.BITS
        if not written and not any(access.strides):
            return Way.FIXED
        if is_flat:
            return Way.FLAT
        if packed and not written and not any(access.strides[:-1]) and 0 < sizes[-1] <= BLOCK:
            return Way.CYCLE
    if step == 2 * size and not written:
        return Way.ALTERNATE
    if step not in (0, size):
        return Way.COLUMNS if not written and sizes[-2:] == (_TILE, _TILE) and _is_transposed(access) else Way.STRIDED
    return Way.ROW if not packed else Way.COPY if step else Way.FILL


def _packs_rows(loops: Loops) -> bool:
    """A row that is short, or ends in a costly tail, is better copied; one that does not start on a whole vector of
    a mask has to be. And when nothing has to be copied for it, packing is free. Sums and statistics take longer
    through buffers than a tail does."""
    row = loops.sizes[-1]
    if len(loops.sizes) == 1:
        return False
    has_statistics = any(each.summed or (each.is_own and not each.strides[-1]) for each in loops.reads + loops.writes)
    if has_statistics and (row % _TILE == 0 if _has_mask(loops) else row >= _TILE):
        return False
    if row < _SHORT_ROW or (row % _TILE != 0 and (_has_mask(loops) or row < 4 * _SHORT_ROW)):
        return True
    ways = {_way(each, loops.sizes, packed=True, written=False) for each in loops.reads}
    ways |= {_way(each, loops.sizes, packed=True, written=True) for each in loops.writes if not each.summed}
    return Way.CYCLE in ways and ways <= {Way.CYCLE, Way.FLAT, Way.FIXED, Way.BITS, Way.STREAM}


def _read(access: Access, sizes: Shape, packed: bool) -> tuple[Route, Port]:
    way, port = _way(access, sizes, packed=packed, written=False), Port(access.dtype, is_own=access.is_own)
    is_uniform = way is Way.FIXED or (way is Way.ROW and not access.strides[-1])
    if access.ahead and (is_uniform or way not in (Way.FLAT, Way.ROW)):  # it may lie past the end, so it is not copied
        way, is_uniform = Way.FIXED, True
    return Route(way, access.dtype.size), port._replace(uniform=is_uniform, ahead=access.ahead)


def _write(access: Access, sizes: Shape, packed: bool, compute: DType) -> tuple[Route, Port]:
    way, port = _way(access, sizes, packed=packed, written=True), Port(compute if access.summed else access.dtype)
    if access.summed and way is Way.ROW:
        is_uniform = not access.strides[-1]
        is_rough = access.rough and is_uniform and compute is dtypes.FLOAT32
        port = Port(compute, is_uniform, fold="largest" if access.largest else "rough" if is_rough else "sum")
    return Route(way, port.dtype.size, True, access.summed, access.largest), port


def route(loops: Loops, compute: DType) -> Routing:
    packed = _packs_rows(loops)
    reads = [_read(access, loops.sizes, packed) for access in loops.reads]
    writes = [_write(access, loops.sizes, packed, compute) for access in loops.writes]
    routes, ports = tuple(each for each, _ in reads + writes), [port for _, port in writes]
    if compute is dtypes.FLOAT32 and has_rows(routes, len(loops.sizes), packed) and loops.sizes[-1] <= WIDEST_TALLY:
        columns = [k for k, each in enumerate(loops.writes) if each.rough and each.strides[-1] and not each.strides[-2]]
        for k in columns[: _MOST_TALLIES * (loops.sizes[-2] >= _FEWEST_TALLIED_ROWS)]:
            ports[k] = ports[k]._replace(fold="rough")
    return Routing(packed, routes, tuple(port for _, port in reads), tuple(ports))
