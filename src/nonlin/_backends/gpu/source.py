"""The kernels of an element-wise op: a map, and a map that also sums. Their parameters are named as in `tiling`."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from nonlin._backends.gpu.evaluation import Values, by_vote, evaluate, is_worth_a_vote
from nonlin._backends.gpu.operations import Operations, type_name
from nonlin._backends.gpu.text import Source, Text
from nonlin._backends.gpu.tiling import Step, Tiling
from nonlin._kernels.dtypes import FLOAT64, MASK, NUMBER, DType
from nonlin._kernels.program import Program


class _Kernel(Text):
    """What maps and sums share."""

    def __init__(self, program: Program, tiling: Tiling) -> None:
        self.program, self.tiling, self.ports = program, tiling, tiling.reads + tiling.writes
        operands = [FLOAT64 if port.summed and tiling.partial else port.dtype for port in self.ports]
        super().__init__(operands, tiling.shape, tiling.rank - 1 if tiling.grouped else None, huge=tiling.huge)
        self.ops = Operations(self.body, tiling.shape, program.compute, program.result)

    def uniform(self, k: int) -> str:
        dtype = self.ports[k].dtype
        value = self.ops.full(f"p{k}" if dtype is NUMBER else f"tl.load(p{k})", type_name(dtype))
        return self.ops.widen(self.let(value), dtype)

    def widened(self, value: str, dtype: DType) -> str:
        value = self.let(f"tl.broadcast_to({value}, {self.tiling.shape})")
        return value if dtype is MASK else self.ops.widen(value, dtype)

    def finish(self, values: Values, write: Callable[[int, str], None], *, vote: bool = True) -> None:
        def take(results: list[str]) -> None:
            for k, value in enumerate(results, start=len(self.tiling.reads)):
                write(k, value)

        if vote and is_worth_a_vote(self.program, {}):
            by_vote(self.ops, self.program, values, take)
        else:
            take(evaluate(self.ops, self.program.general, dict(values)))


class _Map(_Kernel):
    """All parts of a tile are loaded first, to have them in flight together and since an output may be an input. They
    are then computed one after the other, which takes far fewer registers than computing them side by side.

    Masks cover whole groups, which keeps accesses wide. Only a ragged last tile masks single elements.
    """

    name = "nonlin_map"

    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program, tiling)
        self.size = size = tiling.parts * prod(tiling.shape)
        self.let(self.arange(1), "lane")
        self.let("tl.program_id(0).to(tl.int64)", "tile")
        self.let(f"tl.minimum({self.parameter('elements', 'i64')} - tile * {size}, {size}).to(tl.int32)", "left")
        self.addresses = [self.locate(part) for part in range(tiling.parts)]
        if not tiling.ragged:
            self.one_tile(ragged=False)
            return
        with self.body.under(f"if left == {size}"):
            self.one_tile(ragged=False)
        with self.body.under("else"):
            self.one_tile(ragged=True)

    def locate(self, part: int) -> dict[int, str]:
        """The pointers of each operand that has more than one value."""
        tiling, cast = self.tiling, f".to({self.index_type})"
        group = self.let(f"{self.arange(0)} + {part * tiling.shape[0]}")
        first = self.let(f"{group} * {self.lanes}", f"first{part}")
        if tiling.rank:
            step, within = (self.size // self.lanes, group) if tiling.grouped else (self.size, f"({first} + lane)")
            self.unravel(self.let(f"(tile * {step}){cast} + {within}{cast}"), range(tiling.rank))
        addresses = {}
        for k, port in enumerate(self.ports):
            if port.dtype is MASK:
                addresses[k] = f"p{k} + tile * {self.size // 8} + ({first} >> 3)"
            elif port.flat:
                addresses[k] = f"p{k} + tile * {self.size} + ({first} + lane)"
            elif port.steps:
                addresses[k] = f"p{k} + ({self.offset(k, self.ports[k])})"
        return addresses

    def one_tile(self, *, ragged: bool) -> None:
        def mask(part: int, k: int) -> str:
            return f"first{part} + lane < left" if ragged and self.ports[k].dtype is not MASK else f"first{part} < left"

        def load(part: int, k: int) -> str:
            value = self.let(f"tl.load({self.addresses[part][k]}, mask={mask(part, k)}, other=0)")
            if self.ports[k].dtype is MASK:
                return f"({value}.to(tl.int32) >> ((first{part} & 7) + lane)) & 1 != 0"
            return value

        def store(part: int, k: int, value: str) -> None:
            if self.ports[k].dtype is MASK:
                value = self.let(f"tl.reduce({value}.to(tl.int32) << lane, 1, add, keep_dims=True).to(tl.uint8)")
            else:
                value = self.ops.narrow(value, self.program.compute, self.ports[k].dtype)
            self.body.do(f"tl.store({self.addresses[part][k]}, {value}, mask={mask(part, k)})")

        streams = {k: leaf for k, leaf in enumerate(self.program.inputs) if k in self.addresses[0]}
        loaded = [{k: load(part, k) for k in streams} for part in range(self.tiling.parts)]
        uniform = {leaf: self.uniform(k) for k, leaf in enumerate(self.program.inputs) if k not in streams}
        for part, elements in enumerate(loaded):
            values = {streams[k]: self.widened(value, self.ports[k].dtype) for k, value in elements.items()}
            self.finish(uniform | values, partial(store, part), vote=not ragged)


class _Sum(_Kernel):
    """Each element of the tile has a float64 accumulator. They are added together once, after the last step."""

    name = "nonlin_sum"

    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program, tiling)
        self.kept = [axis for axis in range(tiling.rank) if axis not in tiling.reduced]
        along_rows = tiling.rank - 1 in tiling.reduced
        kept_axis, reduced_axis = (0, 1) if along_rows else (1, 0)
        kept_tiles, steps = self.parameter("kept_tiles", "i32"), self.parameter("steps", "i32")

        def indices(tile: str, axis: int) -> str:
            cast = f".to({self.index_type})"
            return f"({tile}){cast} * {tiling.shape[axis]} + {self.arange(axis)}{cast}"

        self.let(self.arange(2), "lane")
        self.let(f"tl.program_id(0) // {kept_tiles}", "chunk")
        self.let(indices(f"tl.program_id(0) - chunk * {kept_tiles}", kept_axis), "kept")
        self.let(indices(f"chunk.to({self.index_type}) * {steps}.to({self.index_type})", reduced_axis), "reduced")
        self.let(f"kept < {self.parameter('kept_count')}", "is_kept")
        self.unravel("kept", self.kept)

        reads, writes = dict(enumerate(program.inputs)), range(len(tiling.reads), len(self.ports))
        sums = [k for k in writes if self.ports[k].summed]
        values = {leaf: self.load(k) for k, leaf in reads.items() if not self.moves(k, tiling.reduced)}
        for k in sums:
            self.let(self.ops.full(0.0, "tl.float64"), f"sum{k}")
        with self.body.under(f"for step in range({steps})"):
            self.let(f"reduced < {self.parameter('reduced_count')}", "is_reduced")
            self.let("is_kept & is_reduced", "inside")
            self.unravel("reduced", tiling.reduced)
            values |= {leaf: self.load(k) for k, leaf in reads.items() if leaf not in values}
            self.finish(values, self.write)
            self.body.do(f"reduced += {tiling.shape[reduced_axis]}")
        for k in sums:
            self.total(k, (2, 1) if along_rows else (0,))

    def moves(self, k: int, axes: Sequence[int]) -> bool:
        return any(step is not Step.ZERO for axis, step in enumerate(self.ports[k].steps) if axis in axes)

    def load(self, k: int) -> str:
        port = self.ports[k]
        if not port.steps:
            return self.uniform(k)
        kept, reduced = self.moves(k, self.kept), self.moves(k, self.tiling.reduced)
        mask = "inside" if kept and reduced else "is_kept" if kept else "is_reduced"
        offset = self.let(self.offset(k, self.ports[k]))
        if port.dtype is not MASK:
            return self.widened(self.let(f"tl.load(p{k} + {offset}, mask={mask}, other=0)"), port.dtype)
        byte = self.let(f"tl.load(p{k} + ({offset} >> 3), mask={mask}, other=0).to(tl.int32)")
        return self.widened(f"({byte} >> ({offset} & 7).to(tl.int32)) & 1 != 0", MASK)

    def write(self, k: int, value: str) -> None:
        if self.ports[k].summed:
            self.body.do(f"sum{k} += tl.where(inside, {value}, {self.ops.constant(0.0)}).to(tl.float64)")
        else:
            value = self.ops.narrow(value, self.program.compute, self.ports[k].dtype)
            self.body.do(f"tl.store(p{k} + ({self.offset(k, self.ports[k])}), {value}, mask=inside)")

    def total(self, k: int, axes: Sequence[int]) -> None:
        total, address = f"sum{k}", f"p{k}"
        for axis in axes:
            total = self.let(f"tl.reduce({total}, {axis}, add, keep_dims=True)")
        if self.tiling.partial:
            address += f" + chunk.to(tl.int64) * {self.parameter(f'row{k}', 'i64')}"
        else:
            total = self.ops.narrow(total, FLOAT64, self.ports[k].dtype)
        self.body.do(
            f"tl.store({address} + ({self.offset(k, self.ports[k]) or 'kept.to(tl.int64)'}), {total}, mask=is_kept)"
        )


def kernel_source(program: Program, tiling: Tiling) -> Source:
    """`program` has one input for each of the tiling's reads, and one value for each of its writes."""
    return (_Sum if tiling.reduced else _Map)(program, tiling).source()
