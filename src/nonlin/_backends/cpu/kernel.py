"""The kernel: a lowered program in a loop over one contiguous run.

`kernel(slots, start, stop)` handles elements [start, stop). A slot holds an operand's address, or a Python number.

The main loop does a tile of several vectors at a time with the program's usual form. A tile that holds a rare value,
and whatever is left after the last whole tile, go one vector at a time through the general form, which gives the same
bits. The last, partial vector differs only in its loads and stores. A very long program has no tiles.

A kernel with rows is `kernel(slots, 0, length, strides, rows)`, and moves each slot by its stride for the next row.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial, reduce
from typing import NamedTuple

from nonlin._backends.cpu import folds, moves
from nonlin._backends.cpu.parts import PART, in_parts
from nonlin._backends.cpu.runtime import ARITY
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.vectors import Vectors, element_type
from nonlin._backends.cpu.writer import CACHE_LINE, WORD, Cell, Module, Value, Variable, Word, mangled, vector
from nonlin._ir.expr import ONE, ZERO, Expr
from nonlin._ir.walk import INPUTS, evaluated_arguments, length, topological
from nonlin._kernels.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, MASK, NUMBER, DType
from nonlin._kernels.program import LONG, Program

_BYPASS_ALIGNMENT = 16  # all that NumPy gives
_FEW_RESULTS = 4  # a tile of more has too few registers

Values = dict[Expr, Value]


class Port(NamedTuple):
    """How the kernel sees one operand."""

    dtype: DType
    uniform: bool = False  # one value for the whole run
    bypass: bool = False  # written past the cache, if its address allows
    fold: folds.Kind | None = None  # into float64 accumulators: one if it is uniform, or else one for each element
    is_own: bool = False  # a NaN in it has no payload
    ahead: bool = False  # it is only fetched into the cache, and not even that if it is uniform


def operations(roots: Sequence[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Those that it takes to get from the inputs and `known` to `roots`."""
    order = topological(roots, lambda expr: () if expr in known else evaluated_arguments(expr))
    return [expr for expr in order if expr.op not in INPUTS and expr not in known]


def _vectors_per_tile(program: Program, target: Target) -> int:
    """Enough independent chains to cover the latency of a polynomial; fewer for long or wide programs, which spill."""
    registers_per_vector = max(target.lanes(program.compute.size) * 8 * program.compute.size // target.register_bits, 1)
    count = length(program.usual)
    return max(
        (4 if count <= 200 and len(program.usual) <= _FEW_RESULTS else 2 if count <= 400 else 1)
        // registers_per_vector,
        1,
    )


class _Kernel:
    def __init__(self, program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target) -> None:
        self.target, self.reads, self.writes = target, reads, writes
        self.f = f = Module(target).function("kernel", ARITY)
        self.lanes = target.lanes(program.compute.size)
        self.v = Vectors(f, self.lanes, program.compute, program.result)
        self.short_of_registers = (
            target.registers <= 16 and self.lanes * program.compute.size * 8 == target.register_bits
        )
        self.has_tiles = length(program.general) <= LONG
        roundings = {expr.attr for expr in operations(program.general) if expr.op == "stored"}
        self.rounds_to_bfloat16 = BFLOAT16.name in {program.result.name, *(w.dtype.name for w in writes), *roundings}
        streamed = {port.dtype for port in (*reads, *writes) if port.fold or not (port.uniform or port.ahead)}
        self.only_bfloat16 = streamed == {BFLOAT16} and program.compute is FLOAT32
        self.ports = dict(zip(program.inputs, reads, strict=False))
        uniform = {leaf for leaf, port in self.ports.items() if port.uniform}
        self.program = program.with_rare_zeros(uniform) if self.has_tiles else program

    def start_run(self, slot: Callable[[int], Word]) -> None:
        """Find the operands, and compute all that is the same for the whole run."""
        f, reads, writes, program = self.f, self.reads, self.writes, self.program
        self.streams: dict[Expr, tuple[DType, Word]] = {}
        self.invariants: Values = {}
        for k, (leaf, port) in enumerate(self.ports.items()):
            if port.uniform:
                scalar = f.load(element_type(port.dtype), f.args[0] + k * WORD if port.dtype is NUMBER else slot(k))
                self.invariants[leaf] = self.from_memory(f.splat(scalar, self.lanes), port)
            else:
                self.streams[leaf] = port.dtype, slot(k)
        self.ahead = [(port.dtype, slot(k)) for k, port in enumerate(reads) if port.ahead and not port.uniform]
        self.outputs = [(port.dtype, slot(len(reads) + k)) for k, port in enumerate(writes)]
        self.bypasses = [
            self.can_bypass(slot(len(reads) + k)) if port.bypass else None for k, port in enumerate(writes)
        ]
        self.folds = {k: folds.Fold(self.v, port.fold) for k, port in enumerate(writes) if port.fold and port.uniform}
        for expr in operations([*program.general, *program.usual, program.rare]):
            if not expr.args or (len(self.invariants) < PART and all(arg in self.invariants for arg in expr.args)):
                self.invariants[expr] = self.v.operation(expr, [self.invariants[arg] for arg in expr.args])

    def can_bypass(self, base: Word) -> Value:
        """Such stores must be aligned. In place they gain nothing, since the line has been read anyway."""
        tests = [(base & _BYPASS_ALIGNMENT - 1).equals(0), *(base.differs(each) for _, each in self.streams.values())]
        return reduce(partial(self.f.binary, "and"), tests)

    def write(self, *, rows: bool) -> str:
        f, (slots, _, _, strides, count, _) = self.f, self.f.args
        if rows:
            with f.steps(row := f.variable(0), count):
                self.run(lambda k: slots[k] + row * strides[k])
        else:
            self.run(slots.__getitem__)
        if any(self.bypasses):
            f.intrinsic("void", "x86.sse.sfence")
        return f.module.text()

    def run(self, slot: Callable[[int], Word]) -> None:
        self.start_run(slot)
        f, (_, start, stop, *_) = self.f, self.f.args
        index = f.variable(start)
        always_rare = [self.invariants[each] for each in self.program.rare_conditions if each in self.invariants]
        usual_stop = f.word(f"select {self.any_of(always_rare)}, i64 0, i64 {stop}") if always_rare else stop
        if any(fold.kind == "rough" for fold in self.folds.values()):
            with f.loop(lambda: index < stop):
                end = index + folds.STRETCH
                self.stretch(index, end.at_most(stop), end.at_most(usual_stop))
                for fold in self.folds.values():
                    fold.end_stretch()
        else:
            self.stretch(index, stop, usual_stop)
        for k, fold in self.folds.items():
            fold.finish(self.outputs[k][1])

    def stretch(self, index: Variable, stop: Word, usual_stop: Word) -> None:
        f, vectors = self.f, _vectors_per_tile(self.program, self.target)
        tile = vectors * self.lanes
        with f.loop(lambda: index < stop):
            if self.has_tiles:
                with f.steps(index, usual_stop, tile) as general:
                    self.usual_tile(index, vectors, general)
            end = (index + tile).at_most(stop)
            with f.loop(lambda: index < end):
                self.general_vector(index, end - index)
                index.add(self.lanes)

    def usual_tile(self, index: Word, vectors: int, general: str) -> None:
        """Everything is loaded and tested before anything is stored, since an output may be an input."""
        f, positions = self.f, [index + k * self.lanes for k in range(vectors)]
        zipped = self.only_bfloat16 and vectors % 2 == 0
        tile = [dict(self.invariants) for _ in positions]
        for dtype, base in self.ahead:
            for offset in range(0, vectors * self.lanes * dtype.size, CACHE_LINE):
                f.prefetch(self.address(dtype, base, index) + offset)
        for leaf, (dtype, base) in self.streams.items():
            if zipped:
                words = [f.load(self.v.of("i32"), self.address(dtype, base, at)) for at in positions[::2]]
                loaded = [value for each in words for value in self.v.unzip(each)]
            else:
                loaded = [self.from_memory(self.load(dtype, base, at), self.ports[leaf]) for at in positions]
            for values, value in zip(tile, loaded, strict=True):
                values[leaf] = value
        if length([self.program.rare]) > PART:  # all at once, since parts keep nothing that they were not asked for
            self.evaluate([self.program.rare, *self.program.usual], tile)
            f.leave_if(self.any_of([values[self.program.rare] for values in tile]), general)
        else:
            self.leave_if_rare(tile, general)
        if len(self.outputs) <= _FEW_RESULTS or length(self.program.usual) > PART:
            self.evaluate(self.program.usual, tile)
        for k, (root, (dtype, base)) in enumerate(zip(self.program.usual, self.outputs, strict=True)):
            self.evaluate([root], tile)  # one of many is stored at once, which frees its registers
            results = [values[root] for values in tile]
            if k in self.folds:
                self.folds[k].add(results)
                continue
            if self.writes[k].fold:
                for at, terms in zip(positions, results, strict=True):
                    self.accumulate(k, terms, at)
                continue
            if zipped:
                stored = zip(map(self.v.zip, results[::2], results[1::2]), positions[::2], strict=True)
            elif dtype is MASK:
                stored = zip([self.whole_mask(results)], positions[:1], strict=True)
            elif dtype is BOOL and root.op == "select" and (root.args[1] is ONE and root.args[2] is ZERO):
                self.evaluate(root.args[:1], tile)
                truths = self.v.joined([values[root.args[0]] for values in tile])
                stored = zip([f.cast("zext", truths, vector(truths.lanes, "i8"))], positions[:1], strict=True)
            elif dtype is BFLOAT16 and self.program.compute is FLOAT32:
                stored = zip([self.v.narrow_together(results, dtype)], positions[:1], strict=True)
            else:
                stored = zip([self.to_memory(each, dtype) for each in results], positions, strict=True)
            self.store([(value, self.address(dtype, base, at)) for value, at in stored], self.bypasses[k])

    def accumulate(self, k: int, terms: Value, index: Word, count: Word | None = None) -> None:
        """Fold each term into its own accumulator."""
        f, base = self.f, self.outputs[k][1]
        held, terms = self.load(FLOAT64, base, index, count), f.cast("fpext", terms, self.v.of("double"))
        value = moves.larger(f, held, terms) if self.writes[k].fold == "largest" else f.binary("fadd", held, terms)
        self.store_vector(value, FLOAT64, self.address(FLOAT64, base, index), count)

    def store_vector(self, value: Value, dtype: DType, address: Word, count: Word | None) -> None:
        if count is None:
            self.f.store(value, address)
        else:
            arguments = value, self.f.pointer(address), Value("i32", "1"), self.first_lanes(dtype, count)
            self.f.intrinsic("void", f"masked.store.{mangled(value.type)}.p0", *arguments)

    def store(self, stores: Sequence[tuple[Value, Word]], bypass: Value | None) -> None:
        f = self.f
        with f.block() as done:
            if bypass is not None:
                with f.when(bypass):
                    for value, address in stores:
                        f.do(f"store {value}, {f.pointer(address)}, align {_BYPASS_ALIGNMENT}, !nontemporal !{{i32 1}}")
                    f.jump(done)
            for value, address in stores:
                f.store(value, address)

    def whole_mask(self, conditions: Sequence[Value]) -> Value:
        """A tile's bits as one word. Each vector's are extracted on their own, which takes no shuffle."""
        f, word = self.f, f"i{len(conditions) * self.lanes}"
        parts = [f.cast("zext", f.cast("bitcast", each, f"i{self.lanes}"), word) for each in conditions]
        shifted = [f.binary("shl", part, Value(word, str(k * self.lanes))) for k, part in enumerate(parts)]
        return reduce(partial(f.binary, "or"), shifted)

    def leave_if_rare(self, tile: Sequence[Values], label: str) -> None:
        """The test may err on the side of leaving, since the general form is right everywhere."""
        f, tests = self.f, []
        for condition in self.program.rare_conditions:
            if condition in self.invariants:
                continue
            if condition.op == "lt" and condition.args[0].op == "const" and condition.args[1].op == "abs":
                limit, magnitude = condition.args
                self.evaluate([magnitude], tile)
                tests.append(self.v.exceeds([values[magnitude] for values in tile], self.invariants[limit]))
            else:
                self.evaluate([condition], tile)
                tests += [values[condition] for values in tile]
        if tests:
            f.leave_if(self.any_of(tests), label)

    def any_of(self, conditions: Sequence[Value]) -> Value:
        f = self.f
        lanes = f.cast("bitcast", reduce(partial(f.binary, "or"), conditions), f"i{self.lanes}")
        return f.intrinsic("i1", "expect.i1", f.emit("i1", f"icmp ne {lanes}, 0"), Value("i1", "false"))

    def general_vector(self, index: Word, remaining: Word) -> None:
        f, short = self.f, remaining < self.lanes
        loaded = [Cell(f, Value(self.memory_type(dtype), "poison")) for dtype, _ in self.streams.values()]
        with f.block() as done:
            with f.when(short):
                for cell, stream in zip(loaded, self.streams.values(), strict=True):
                    cell.put(self.load(*stream, index, remaining))
                f.jump(done)
            for cell, stream in zip(loaded, self.streams.values(), strict=True):
                cell.put(self.load(*stream, index))
        values = dict(self.invariants)
        for leaf, cell in zip(self.streams, loaded, strict=True):
            values[leaf] = self.from_memory(cell.get(), self.ports[leaf])
        self.evaluate(self.program.general, [values])
        terms = [values[root] for root in self.program.general]
        for k, fold in self.folds.items():
            fold.add([f.select(self.first_lanes(FLOAT32, remaining), terms[k], fold.neutral)])
        results = [
            (self.to_memory(value, dtype), dtype, self.address(dtype, base, index))
            for value, (dtype, base), port in zip(terms, self.outputs, self.writes, strict=True)
            if not port.fold
        ]

        def write(count: Word | None) -> None:
            for result in results:
                self.store_vector(*result, count)
            for k, port in enumerate(self.writes):
                if port.fold and not port.uniform:
                    self.accumulate(k, terms[k], index, count)

        with f.block() as done:
            with f.when(short):
                write(remaining)
                f.jump(done)
            write(None)

    def evaluate(self, roots: Sequence[Expr], tile: Sequence[Values]) -> None:
        order = operations(roots, tile[0])
        if len(order) > PART:
            for values in tile:
                values.update(in_parts(self.v, order, values, roots))
            return
        for expr in order:
            results = [self.v.operation(expr, [values[arg] for arg in expr.args]) for values in tile]
            if expr.op == "fma" and len(tile) > 1 and self.short_of_registers:
                results = self.v.in_step(results)
            for values, result in zip(tile, results, strict=True):
                values[expr] = result

    def from_memory(self, value: Value, port: Port) -> Value:
        if port.dtype is MASK:
            return self.v.unpack_bits(value)
        widened, is_clean = self.v.widen(value, port.dtype), port.dtype is BFLOAT16 or port.is_own or port.dtype is BOOL
        return self.v.without_payload(widened) if self.rounds_to_bfloat16 and not is_clean else widened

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


def kernel_text(
    program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target, rows: bool = False
) -> str:
    """`reads` has a port for each of the program's inputs, then any that are fetched ahead."""
    return _Kernel(program, reads, writes, target).write(rows=rows)
