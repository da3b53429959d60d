"""The kernel: a lowered program in a loop over one contiguous run.

`kernel(slots, start, stop)` handles elements [start, stop). A slot holds an operand's address, or a Python number.

The main loop does a tile of several vectors at a time with the program's usual form. A tile that holds a rare value,
and whatever is left after the last whole tile, go one vector at a time through the general form, which gives the same
bits. The last, partial vector differs only in its loads and stores. A very long program has no tiles.

A tile is separate vectors of the native width, not one wide one, which leaves no wide condition for AVX2 to split.

A kernel with rows is `kernel(slots, 0, length, strides, rows)`, and moves each slot by its stride for the next row.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial, reduce

from nonlin._backends.cpu import folds
from nonlin._backends.cpu.parts import PART, in_parts
from nonlin._backends.cpu.ports import BYPASS_ALIGNMENT, Port, Stream, first_lanes, whole_mask
from nonlin._backends.cpu.runtime import ARITY
from nonlin._backends.cpu.target import Target
from nonlin._backends.cpu.vectors import Vectors, element_type
from nonlin._backends.cpu.writer import CACHE_LINE, WORD, Cell, Module, Value, Variable, Word, vector
from nonlin._ir.expr import ONE, ZERO, Expr
from nonlin._ir.walk import INPUTS, evaluated_arguments, length, topological
from nonlin._kernels.dtypes import BFLOAT16, BOOL, FLOAT32, MASK, NUMBER
from nonlin._kernels.program import LONG, Program

_FEW_RESULTS = 4  # a tile of more has too few registers

Values = dict[Expr, Value]


def operations(roots: Sequence[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Those that it takes to get from the inputs and `known` to `roots`."""
    order = topological(roots, lambda expr: () if expr in known else evaluated_arguments(expr))
    return [expr for expr in order if expr.op not in INPUTS and expr not in known]


def _vectors_per_tile(program: Program, target: Target, row_tile: int) -> int:
    """Enough independent chains to cover the latency of a polynomial; fewer for long or wide programs, which spill."""
    lanes, count = target.lanes(program.compute.size), length(program.usual)
    registers = 4 if count <= 200 and len(program.usual) <= _FEW_RESULTS else 2 if count <= 400 else 1
    vectors = max(registers // max(lanes * 8 * program.compute.size // target.register_bits, 1), 1)
    return min(vectors, row_tile // lanes) if row_tile else vectors


class _Kernel:
    def __init__(
        self, program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target, row_tile: int
    ) -> None:
        self.target, self.reads, self.writes, self.row_tile = target, reads, writes, row_tile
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
        self.tallies: dict[int, folds.Tally] = {}

    def start_run(self, slot: Callable[[int], Word]) -> None:
        """Find the operands, and compute all that is the same for the whole run."""
        f, reads, writes, program = self.f, self.reads, self.writes, self.program
        self.streams: dict[Expr, Stream] = {}
        self.invariants: Values = {}
        for k, (leaf, port) in enumerate(self.ports.items()):
            if port.uniform:
                scalar = f.load(element_type(port.dtype), f.args[0] + k * WORD if port.dtype is NUMBER else slot(k))
                self.invariants[leaf] = self.from_memory(f.splat(scalar, self.lanes), port)
            else:
                self.streams[leaf] = Stream(self.v, port.dtype, slot(k))
        self.ahead = [
            Stream(self.v, port.dtype, slot(k)) for k, port in enumerate(reads) if port.ahead and not port.uniform
        ]
        self.outputs = [Stream(self.v, port.dtype, slot(k)) for k, port in enumerate(writes, len(reads))]
        self.bypasses = {k: self.can_bypass(self.outputs[k].base) for k, port in enumerate(writes) if port.bypass}
        self.folds = {k: folds.Fold(self.v, port.fold) for k, port in enumerate(writes) if port.fold and port.uniform}
        for expr in operations([*program.general, *program.usual, program.rare]):
            if not expr.args or (len(self.invariants) < PART and all(arg in self.invariants for arg in expr.args)):
                self.invariants[expr] = self.v.operation(expr, [self.invariants[arg] for arg in expr.args])

    def can_bypass(self, base: Word) -> Value:
        """Such stores must be aligned. In place they gain nothing, since the line has been read anyway."""
        tests = [(base & BYPASS_ALIGNMENT - 1).equals(0), *(base.differs(each.base) for each in self.streams.values())]
        return reduce(partial(self.f.binary, "and"), tests)

    def write(self) -> str:
        f = self.f
        if self.row_tile:
            self.rows()
        else:
            self.run(f.args[0].__getitem__)
        if self.bypasses:
            f.intrinsic("void", "x86.sse.sfence")
        return f.module.text()

    def rows(self) -> None:
        f, (slots, _, columns, strides, count, _) = self.f, self.f.args
        rough = [k for k, port in enumerate(self.writes) if port.fold == "rough" and not port.uniform]
        self.tallies = {k: folds.Tally(self.v, columns) for k in rough}
        row = f.variable(0)
        with f.loop(lambda: row < count):
            with f.steps(row, (row + folds.ROUGH_TERMS).at_most(count) if rough else count):
                self.run(lambda k: slots[k] + row * strides[k])
            for k, tally in self.tallies.items():
                tally.empty_into(slots[len(self.reads) + k])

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
            fold.finish(self.outputs[k].base)

    def stretch(self, index: Variable, stop: Word, usual_stop: Word) -> None:
        f, vectors = self.f, _vectors_per_tile(self.program, self.target, self.row_tile)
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
        for stream in self.ahead:
            for offset in range(0, vectors * self.lanes * stream.dtype.size, CACHE_LINE):
                f.prefetch(stream.address(index) + offset)
        for leaf, stream in self.streams.items():
            if zipped:
                words = [f.load(self.v.of("i32"), stream.address(at)) for at in positions[::2]]
                loaded = [value for each in words for value in self.v.unzip(each)]
            else:
                loaded = [self.from_memory(stream.load(at), self.ports[leaf]) for at in positions]
            for values, value in zip(tile, loaded, strict=True):
                values[leaf] = value
        if length([self.program.rare]) > PART:  # all at once, since parts keep nothing that they were not asked for
            self.evaluate([self.program.rare, *self.program.usual], tile)
            f.leave_if(self.any_of([values[self.program.rare] for values in tile]), general)
        else:
            self.leave_if_rare(tile, general)
        if len(self.outputs) <= _FEW_RESULTS or length(self.program.usual) > PART:
            self.evaluate(self.program.usual, tile)
        for k, (root, stream) in enumerate(zip(self.program.usual, self.outputs, strict=True)):
            self.evaluate([root], tile)  # one of many is stored at once, which frees its registers
            results = [values[root] for values in tile]
            if k in self.folds:
                self.folds[k].add(results)
            elif self.writes[k].fold:
                for at, terms in zip(positions, results, strict=True):
                    self.accumulate(k, terms, at)
            else:
                packed = [*map(self.v.zip, results[::2], results[1::2])] if zipped else self.packed(stream, root, tile)
                stream.store_all(
                    [*zip(packed, positions[:: vectors // len(packed)], strict=True)], self.bypasses.get(k)
                )

    def packed(self, stream: Stream, root: Expr, tile: Sequence[Values]) -> list[Value]:
        """A tile's results as they lie in memory, in pieces of equal length."""
        results = [values[root] for values in tile]
        if stream.dtype is MASK:
            return [whole_mask(self.v, results)]
        if stream.dtype is BOOL and root.op == "select" and root.args[1] is ONE and root.args[2] is ZERO:
            self.evaluate(root.args[:1], tile)
            truths = self.v.joined([values[root.args[0]] for values in tile])
            return [self.f.cast("zext", truths, vector(truths.lanes, "i8"))]
        if stream.dtype is BFLOAT16 and self.program.compute is FLOAT32:
            return [self.v.narrow_together(results, BFLOAT16)]
        return [*map(stream.narrowed, results)]

    def accumulate(self, k: int, terms: Value, index: Word, count: Word | None = None) -> None:
        if k in self.tallies:
            self.tallies[k].add(terms, index)
        else:
            folds.accumulate(self.v, str(self.writes[k].fold), self.outputs[k].base, terms, index, count)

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
        loaded = [Cell(f, Value(stream.type, "poison")) for stream in self.streams.values()]
        with f.block() as done:
            with f.when(short):
                for cell, stream in zip(loaded, self.streams.values(), strict=True):
                    cell.put(stream.load(index, remaining))
                f.jump(done)
            for cell, stream in zip(loaded, self.streams.values(), strict=True):
                cell.put(stream.load(index))
        values = dict(self.invariants)
        for leaf, cell in zip(self.streams, loaded, strict=True):
            values[leaf] = self.from_memory(cell.get(), self.ports[leaf])
        self.evaluate(self.program.general, [values])
        terms = [values[root] for root in self.program.general]
        for k, fold in self.folds.items():
            fold.add([f.select(first_lanes(self.v, remaining), terms[k], fold.neutral)])
        results = {k: self.outputs[k].narrowed(terms[k]) for k, port in enumerate(self.writes) if not port.fold}

        def write(count: Word | None) -> None:
            for k, port in enumerate(self.writes):
                if k in results:
                    self.outputs[k].store(results[k], index, count)
                elif not port.uniform:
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


def kernel_text(
    program: Program, reads: Sequence[Port], writes: Sequence[Port], target: Target, row_tile: int = 0
) -> str:
    """`reads` has a port for each of the program's inputs, then any that are fetched ahead. With a `row_tile`, the most
    elements in a tile, the kernel has rows."""
    return _Kernel(program, reads, writes, target, row_tile).write()
