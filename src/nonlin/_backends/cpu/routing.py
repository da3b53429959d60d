"""Choose the way that each operand takes to the kernel."""

from math import prod
from typing import NamedTuple

from nonlin._backends.cpu.folds import WIDEST_TALLY
from nonlin._backends.cpu.ports import Port
from nonlin._backends.cpu.walker import BLOCK, Route, Way, has_rows
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Access, Loops, Shape

_SHORT_ROW = 64  # elements; below this a call of the kernel costs more than copying the row
_TILE, _NARROW_TILE = 32, 16  # elements; rows are often short, and would lie mostly outside a wider tile
_NARROW_ROWS = range(_NARROW_TILE, 4 * _SHORT_ROW, _TILE)
_MOST_PANELS = 4  # each takes up to 36 KiB of the stack
_FEWEST_TURNED = 8  # rows that are worth a panel
_MOST_TALLIES, _FEWEST_TALLIED_ROWS = 4, 4  # each takes 16 KiB of the stack, and a pass to empty


class Routing(NamedTuple):
    packed: bool  # several rows go to the kernel at once
    tile: int  # the most elements that the kernel takes at a time, if it is given rows where they lie; or else 0
    routes: tuple[Route, ...]  # of the reads, then the writes
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]


def _has_mask(loops: Loops) -> bool:
    return any(access.dtype is dtypes.MASK for access in loops.reads + loops.writes)


def _is_transposed(access: Access) -> bool:
    size = access.dtype.size
    return not access.summed and access.strides[-2] == size and abs(access.strides[-1]) >= _FEWEST_TURNED * size


def _way(access: Access, sizes: Shape, *, packed: bool, written: bool, panels: bool = False) -> Way:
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
        return Way.PANEL if panels and _is_transposed(access) else Way.STRIDED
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


def _read(access: Access, sizes: Shape, packed: bool, panels: bool) -> tuple[Route, Port]:
    way, port = (
        _way(access, sizes, packed=packed, written=False, panels=panels),
        Port(access.dtype, is_own=access.is_own),
    )
    is_uniform = way is Way.FIXED or (way is Way.ROW and not access.strides[-1])
    if access.ahead and (is_uniform or way not in (Way.FLAT, Way.ROW)):  # it may lie past the end, so it is not copied
        way, is_uniform = Way.FIXED, True
    return Route(way, access.dtype.size), port._replace(uniform=is_uniform, ahead=access.ahead)


def _write(access: Access, sizes: Shape, packed: bool, panels: bool, compute: DType) -> tuple[Route, Port]:
    way = _way(access, sizes, packed=packed, written=True, panels=panels)
    port = Port(compute if access.summed else access.dtype)
    if access.summed and way is Way.ROW:
        is_uniform = not access.strides[-1]
        is_rough = access.rough and is_uniform and compute is dtypes.FLOAT32
        port = Port(compute, is_uniform, fold="largest" if access.largest else "rough" if is_rough else "sum")
    return Route(way, port.dtype.size, True, access.summed, access.largest), port


def route(loops: Loops, compute: DType) -> Routing:
    """The kernel takes rows where they lie if that turns a transposed operand, or spares a copy of whole tiles."""
    (*outer, row), packed = loops.sizes, _packs_rows(loops)
    if outer and (row % _TILE == 0 if _has_mask(loops) else row >= _TILE or row == _NARROW_TILE):
        direct = _routed(loops, compute, packed=False, panels=outer[-1] >= _FEWEST_TURNED)
        panels = sum(each.way is Way.PANEL for each in direct.routes)
        if direct.tile and 0 < panels <= _MOST_PANELS:
            return direct
        if direct.tile and not panels and packed and row % _NARROW_TILE == 0:
            copying = _routed(loops, compute, packed=True, panels=False)
            is_copied = any(each.way is Way.COPY for each in copying.routes)
            return direct if is_copied and not any(each.summed for each in direct.routes) else copying
    return _routed(loops, compute, packed=packed, panels=False)


def _routed(loops: Loops, compute: DType, *, packed: bool, panels: bool) -> Routing:
    reads = [_read(access, loops.sizes, packed, panels) for access in loops.reads]
    writes = [_write(access, loops.sizes, packed, panels, compute) for access in loops.writes]
    routes, ports = tuple(each for each, _ in reads + writes), [port for _, port in writes]
    # A narrow tile is one more kernel to compile, so only rows that would otherwise be packed get it.
    is_narrow = loops.sizes[-1] in _NARROW_ROWS and _packs_rows(loops) and not any(each.summed for each in routes)
    tile = has_rows(routes, len(loops.sizes), packed) * (_NARROW_TILE if is_narrow else _TILE)
    if compute is dtypes.FLOAT32 and tile and loops.sizes[-1] <= WIDEST_TALLY:
        columns = [k for k, each in enumerate(loops.writes) if each.rough and each.strides[-1] and not each.strides[-2]]
        for k in columns[: _MOST_TALLIES * (loops.sizes[-2] >= _FEWEST_TALLIED_ROWS)]:
            ports[k] = ports[k]._replace(fold="rough")
    return Routing(packed, tile, routes, tuple(port for _, port in reads), tuple(ports))
