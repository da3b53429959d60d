"""The kernel: a lowered program in a loop over one contiguous run.

`kernel(slots, start, stop)` handles elements [start, stop). A slot holds an operand's address, or a Python number.

The main loop does a tile of several vectors at a time with the program's usual form. A tile that holds a rare value,
and whatever is left after the last whole tile, go one vector at a time through the general form, which gives the same
bits. The last, partial vector differs only in its loads and stores.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.vectors import Vectors, element_type
from nonlin._backends.cpu.writer import WORD, Cell, Module, Value, Word, mangled, vector
from nonlin._ir.expr import FALSE, Expr
from nonlin._ir.walk import INPUTS, evaluated_arguments, topological
from nonlin._kernels.dtypes import MASK, NUMBER, DType
from nonlin._kernels.program import Program

ARITY = 5  # a kernel can stand in for a walker, whose last two arguments it ignores

Values = dict[Expr, Value]


class Port(NamedTuple):
    """How the kernel sees one operand."""

    dtype: DType
    uniform: bool = False  # one value for the whole run


def operations(roots: Sequence[Expr]) -> list[Expr]:
    return [expr for expr in topological(roots, evaluated_arguments) if expr.op not in INPUTS]


def _vectors_per_tile(program: Program, target: Target) -> int:
    """Enough independent chains to cover the latency of a polynomial; fewer for long programs, which spill."""
    registers_per_vector = max(target.lanes(program.compute.size) * 8 * program.compute.size // target.register_bits, 1)
    length = sum(bool(expr.args) for expr in operations(program.usual))
    return max((4 if length <= 100 else 2 if length <= 300 else 1) // registers_per_vector, 1)


class _Kernel:
    def __init__(self, program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target) -> None:
        self.program, self.target = program, target
        self.f = f = Module(target).function("kernel", ARITY)
        self.lanes = target.lanes(program.compute.size)
        self.v = Vectors(f, self.lanes, program.compute, program.result)
        slots = f.args[0]
        self.streams: dict[Expr, tuple[DType, Word]] = {}
        self.invariants: Values = {}
        for k, (leaf, port) in enumerate(zip(program.inputs, reads, strict=True)):
            if port.uniform:
                scalar = f.load(element_type(port.dtype), slots + k * WORD if port.dtype is NUMBER else slots[k])
                self.invariants[leaf] = self.v.widen(f.splat(scalar, self.lanes), port.dtype)
            else:
                self.streams[leaf] = port.dtype, slots[k]
        self.outputs = [(port.dtype, slots[len(reads) + k]) for k, port in enumerate(writes)]
        for expr in operations([*program.general, *program.usual, program.rare]):
            if all(arg in self.invariants for arg in expr.args):
                self.invariants[expr] = self.v.operation(expr, [self.invariants[arg] for arg in expr.args])

    def write(self) -> str:
        f, (_, start, stop, *_) = self.f, self.f.args
        vectors = _vectors_per_tile(self.program, self.target)
        tile = vectors * self.lanes
        index = f.variable(start)
        with f.loop(lambda: index < stop):
            with f.steps(index, stop, tile) as general:
                self.usual_tile(index, vectors, general)
            end = (index + tile).at_most(stop)
            with f.loop(lambda: index < end):
                self.general_vector(index, end - index)
                index.add(self.lanes)
        return f.module.text()

    def usual_tile(self, index: Word, vectors: int, general: str) -> None:
        """Everything is loaded and tested before anything is stored, since an output may be an input."""
        f, program = self.f, self.program
        positions = [index + k * self.lanes for k in range(vectors)]
        tile = [self.inputs([self.load(*stream, at) for stream in self.streams.values()]) for at in positions]
        if program.rare is not FALSE:
            self.evaluate([program.rare], tile)
            rare = reduce(lambda a, b: f.binary("or", a, b), [values[program.rare] for values in tile])
            found = f.emit("i1", f"icmp ne {f.cast('bitcast', rare, f'i{self.lanes}')}, 0")
            f.leave_if(f.intrinsic("i1", "expect.i1", found, Value("i1", "false")), general)
        self.evaluate(program.usual, tile)
        for root, (dtype, base) in zip(program.usual, self.outputs, strict=True):
            for at, values in zip(positions, tile, strict=True):
                f.store(self.to_memory(values[root], dtype), self.address(dtype, base, at))

    def general_vector(self, index: Word, remaining: Word) -> None:
        f, partial = self.f, remaining < self.lanes
        loaded = [Cell(f, Value(self.memory_type(dtype), "poison")) for dtype, _ in self.streams.values()]
        with f.block() as done:
            with f.when(partial):
                for cell, stream in zip(loaded, self.streams.values(), strict=True):
                    cell.put(self.load(*stream, index, remaining))
                f.jump(done)
            for cell, stream in zip(loaded, self.streams.values(), strict=True):
                cell.put(self.load(*stream, index))
        values = self.inputs([cell.get() for cell in loaded])
        self.evaluate(self.program.general, [values])
        results = [
            (self.to_memory(values[root], dtype), dtype, self.address(dtype, base, index))
            for root, (dtype, base) in zip(self.program.general, self.outputs, strict=True)
        ]
        with f.block() as done:
            with f.when(partial):
                for value, dtype, address in results:
                    arguments = value, f.pointer(address), Value("i32", "1"), self.first_lanes(dtype, remaining)
                    f.intrinsic("void", f"masked.store.{mangled(value.type)}.p0", *arguments)
                f.jump(done)
            for value, _, address in results:
                f.store(value, address)

    def evaluate(self, roots: Sequence[Expr], tile: Sequence[Values]) -> None:
        for expr in operations(roots):
            for values in tile:
                if expr not in values:
                    values[expr] = self.v.operation(expr, [values[arg] for arg in expr.args])

    def inputs(self, loaded: Sequence[Value]) -> Values:
        values = dict(self.invariants)
        for (leaf, (dtype, _)), value in zip(self.streams.items(), loaded, strict=True):
            values[leaf] = (
                self.f.cast("bitcast", value, self.v.of("i1")) if dtype is MASK else self.v.widen(value, dtype)
            )
        return values

    def to_memory(self, value: Value, dtype: DType) -> Value:
        return self.f.cast("bitcast", value, self.memory_type(MASK)) if dtype is MASK else self.v.narrow(value, dtype)

    def memory_type(self, dtype: DType) -> str:
        return vector(self.lanes // 8 if dtype is MASK else self.lanes, element_type(dtype))

    def address(self, dtype: DType, base: Word, index: Word) -> Word:
        return base + (index // 8 if dtype is MASK else index * dtype.size)

    def first_lanes(self, dtype: DType, count: Word) -> Value:
        """Which parts of a vector in memory hold any of its first `count` elements."""
        firsts = range(0, self.lanes, 8 if dtype is MASK else 1)
        limit = self.f.splat(self.f.emit("i32", f"trunc i64 {count} to i32"), len(firsts))
        return self.f.emit(vector(len(firsts), "i1"), f"icmp sgt {limit}, <{', '.join(f'i32 {k}' for k in firsts)}>")

    def load(self, dtype: DType, base: Word, index: Word, count: Word | None = None) -> Value:
        type_, address = self.memory_type(dtype), self.address(dtype, base, index)
        if count is None:
            return self.f.load(type_, address)
        arguments = self.f.pointer(address), Value("i32", "1"), self.first_lanes(dtype, count)
        return self.f.intrinsic(type_, f"masked.load.{mangled(type_)}.p0", *arguments, Value(type_, "zeroinitializer"))


def kernel_text(program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target) -> str:
    return _Kernel(program, reads, writes, target).write()
