"""The text of a Triton kernel. It holds generated names only: nothing that a formula's author wrote reaches it.

Operand k is the parameter `p{k}`, a pointer or a Python number. The other parameters are named as in `tiling`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nonlin._backends.gpu.operations import Body, Operations, type_name
from nonlin._backends.gpu.tiling import VECTOR, Step, Tiling
from nonlin._ir.expr import FALSE, Expr
from nonlin._ir.walk import evaluated_arguments, topological
from nonlin._kernels.dtypes import FLOAT64, MASK, NUMBER, DType
from nonlin._kernels.program import Program

Values = dict[Expr, str]

# Voting on a tile costs about three instructions an element, so the usual form has to save more.
_WORTH_A_VOTE = 6


class Parameter(NamedTuple):
    name: str
    type: str  # as in a Triton signature
    multiple_of: int = 1


class Source(NamedTuple):
    """The operands come first among the parameters. The text may call `add` and `larger` to combine a reduction."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]


def _signature_type(dtype: DType) -> str:
    name = type_name(dtype).removeprefix("tl.")
    for long, short in (("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i")):
        name = name.replace(long, short)
    return name if dtype is NUMBER else f"*{name}"


def _length(roots: Sequence[Expr]) -> int:
    return sum(bool(expr.args) for expr in topological(roots, evaluated_arguments))


class _Kernel:
    """What maps and sums share: coordinates, addresses and the program itself."""

    name: str

    def __init__(self, program: Program, tiling: Tiling) -> None:
        self.program, self.tiling, self.body = program, tiling, Body()
        self.let, self.lanes = self.body.let, tiling.shape[-1]
        self.ops = Operations(self.body, tiling.shape, program.compute, program.result)
        self.ports = tiling.reads + tiling.writes
        self.index_type = "tl.int64" if tiling.huge else "tl.uint32"
        self.coordinates: dict[int, str] = {}
        self.parameters: dict[str, Parameter] = {}
        for k, port in enumerate(self.ports):
            self.parameter(f"p{k}", _signature_type(FLOAT64 if port.summed and tiling.partial else port.dtype))

    def source(self) -> Source:
        text = "\n".join([f"def {self.name}({', '.join(self.parameters)}):", *self.body.lines, ""])
        return Source(self.name, text, tuple(self.parameters.values()))

    def parameter(self, name: str, type_: str | None = None, multiple_of: int = 1) -> str:
        """By default it has the type of an index."""
        self.parameters[name] = Parameter(name, type_ or ("i64" if self.tiling.huge else "u32"), multiple_of)
        return name

    def arange(self, axis: int) -> str:
        spread = ", ".join(":" if each == axis else "None" for each in range(len(self.tiling.shape)))
        return f"tl.arange(0, {self.tiling.shape[axis]})[{spread}]"

    def unravel(self, index: str, axes: Sequence[int]) -> None:
        """Split an index into its coordinates along these loops."""
        for axis in reversed(axes[1:]):
            size = self.parameter(f"size{axis}")
            if self.tiling.huge:
                outer = self.let(f"{index} // {size}")
            else:
                magic, shift = self.parameter(f"magic{axis}"), self.parameter(f"shift{axis}")
                outer = self.let(f"(tl.umulhi({index}, {magic}) + {index}) >> {shift}")
            self.coordinates[axis], index = self.let(f"({index} - {outer} * {size}).to(tl.int64)", f"at{axis}"), outer
        if axes:
            self.coordinates[axes[0]] = self.let(f"{index}.to(tl.int64)", f"at{axes[0]}")

    def offset(self, k: int) -> str:
        """Of operand k, in elements. It has the tile's extent only along the axes in which the operand moves."""
        port, terms = self.ports[k], []
        for axis, step in enumerate(port.steps):
            if step is Step.ZERO:
                continue
            at = self.coordinates[axis]
            if self.tiling.grouped and axis == self.tiling.rank - 1:
                at = f"({at} * {self.lanes} + lane)"
            multiple = min(self.lanes, VECTOR // port.dtype.size) if step is Step.ALIGNED else 1
            terms.append(at if step is Step.ONE else f"{at} * {self.parameter(f'stride{k}_{axis}', 'i64', multiple)}")
        return " + ".join(terms)

    def uniform(self, k: int) -> str:
        dtype = self.ports[k].dtype
        value = self.ops.full(f"p{k}" if dtype is NUMBER else f"tl.load(p{k})", type_name(dtype))
        return self.ops.widen(self.let(value), dtype)

    def widened(self, value: str, dtype: DType) -> str:
        value = self.let(f"tl.broadcast_to({value}, {self.tiling.shape})")
        return value if dtype is MASK else self.ops.widen(value, dtype)

    def evaluate(self, roots: Sequence[Expr], values: Values) -> list[str]:
        for expr in topological(roots, lambda expr: () if expr in values else evaluated_arguments(expr)):
            if expr not in values:
                values[expr] = self.ops.operation(expr, [values[arg] for arg in expr.args])
        return [values[root] for root in roots]

    def results(self, values: Values) -> list[str]:
        """A tile without a rare value takes the program's usual form, which has the same bits."""
        general, usual, rare = self.program.general, self.program.usual, self.program.rare
        if rare is FALSE or _length(general) - _length([*usual, rare]) < _WORTH_A_VOTE:
            return self.evaluate(general, values)
        vote = f"{self.evaluate([rare], values)[0]}.to(tl.int32)"
        for axis in reversed(range(len(self.tiling.shape))):
            vote = self.let(f"tl.reduce({vote}, {axis}, larger)")
        for header, roots in ((f"if {vote} == 0", usual), ("else", general)):
            with self.body.under(header):
                names = [self.let(value, f"y{j}") for j, value in enumerate(self.evaluate(roots, dict(values)))]
        return names


class _Map(_Kernel):
    """Whole tiles are loaded and stored without masks, so their accesses are wide whatever the length."""

    name = "nonlin_map"

    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program, tiling)
        groups, tile = tiling.shape[0], tiling.shape[0] * self.lanes
        self.let(self.arange(0), "group")
        self.let(self.arange(1), "lane")
        self.let(f"group * {self.lanes} + lane", "element")
        self.let("tl.program_id(0).to(tl.int64)", "tile")
        self.let(f"tl.minimum({self.parameter('elements', 'i64')} - tile * {tile}, {tile}).to(tl.int32)", "left")
        if tiling.rank:
            size, within = (groups, "group") if tiling.grouped else (tile, "element")
            index = f"(tile * {size}).to({self.index_type}) + {within}.to({self.index_type})"
            self.unravel(self.let(index, "index"), range(tiling.rank))

        streams = {k: self.address(k) for k, port in enumerate(tiling.reads) if port.flat or port.steps}
        self.access(
            tile, {f"x{k} = tl.load({address}": (inside, ", other=0") for k, (address, inside) in streams.items()}
        )
        values = {leaf: self.input(k) if k in streams else self.uniform(k) for k, leaf in enumerate(program.inputs)}
        stores = {}
        for k, value in enumerate(self.results(values), start=len(tiling.reads)):
            address, inside = self.address(k)
            stores[f"tl.store({address}, {self.output(k, value)}"] = (inside, "")
        self.access(tile, stores)

    def access(self, tile: int, calls: Mapping[str, tuple[str, str]]) -> None:
        """Each call lacks its closing parenthesis, and comes with its mask and what else goes with one."""
        if calls:
            with self.body.under(f"if left == {tile}"):
                for call in calls:
                    self.body.do(f"{call})")
            with self.body.under("else"):
                for call, (inside, rest) in calls.items():
                    self.body.do(f"{call}, mask={inside} < left{rest})")

    def address(self, k: int) -> tuple[str, str]:
        """Operand k's pointers, and the position in the tile of the first element that each one stands for."""
        port, tile, first = self.ports[k], self.tiling.shape[0] * self.lanes, f"group * {self.lanes}"
        if port.dtype is MASK:
            return self.let(f"p{k} + tile * {tile // 8} + ({first} >> 3)"), first
        if port.flat:
            return self.let(f"p{k} + tile * {tile} + element"), "element"
        shared = self.tiling.grouped and port.steps[-1] is Step.ZERO
        return self.let(f"p{k} + ({self.offset(k)})"), first if shared else "element"

    def input(self, k: int) -> str:
        dtype = self.ports[k].dtype
        return self.widened(f"(x{k}.to(tl.int32) >> (element & 7)) & 1 != 0" if dtype is MASK else f"x{k}", dtype)

    def output(self, k: int, value: str) -> str:
        if self.ports[k].dtype is not MASK:
            return self.ops.narrow(value, self.program.compute, self.ports[k].dtype)
        return self.let(f"tl.reduce({value}.to(tl.int32) << lane, 1, add)[:, None].to(tl.uint8)")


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
            for k, value in zip(writes, self.results(values), strict=True):
                self.write(k, value)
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
        offset = self.let(self.offset(k))
        if port.dtype is not MASK:
            return self.widened(self.let(f"tl.load(p{k} + {offset}, mask={mask}, other=0)"), port.dtype)
        byte = self.let(f"tl.load(p{k} + ({offset} >> 3), mask={mask}, other=0).to(tl.int32)")
        return self.widened(f"({byte} >> ({offset} & 7).to(tl.int32)) & 1 != 0", MASK)

    def write(self, k: int, value: str) -> None:
        if self.ports[k].summed:
            self.body.do(f"sum{k} += tl.where(inside, {value}, {self.ops.constant(0.0)}).to(tl.float64)")
        else:
            value = self.ops.narrow(value, self.program.compute, self.ports[k].dtype)
            self.body.do(f"tl.store(p{k} + ({self.offset(k)}), {value}, mask=inside)")

    def total(self, k: int, axes: Sequence[int]) -> None:
        total, address = f"sum{k}", f"p{k}"
        for axis in axes:
            total = self.let(f"tl.reduce({total}, {axis}, add, keep_dims=True)")
        if self.tiling.partial:
            address += f" + chunk.to(tl.int64) * {self.parameter(f'row{k}', 'i64')}"
        else:
            total = self.ops.narrow(total, FLOAT64, self.ports[k].dtype)
        self.body.do(f"tl.store({address} + ({self.offset(k) or 'kept.to(tl.int64)'}), {total}, mask=is_kept)")


def kernel_source(program: Program, tiling: Tiling) -> Source:
    """`program` has one input for each of the tiling's reads, and one value for each of its writes."""
    return (_Sum if tiling.reduced else _Map)(program, tiling).source()
