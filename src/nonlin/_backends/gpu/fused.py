"""The kernel that runs several stages on one block, and keeps what lies between them in registers.

A value has the block's extent along the axes of its span, and 1 along the others. Stages that vary along the stepped
axis stand in a loop, and the others between loops. A new loop starts where a stage needs a sum from the one before.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin._backends.gpu.blocks import Block
from nonlin._backends.gpu.draws import WORDS, Generator
from nonlin._backends.gpu.evaluation import Values, by_vote, evaluate, is_worth_a_vote
from nonlin._backends.gpu.operations import Operations, type_name
from nonlin._backends.gpu.text import Source, Text
from nonlin._backends.gpu.tiling import Port, Step
from nonlin._ir.expr import Expr, node, variable
from nonlin._ir.walk import topological, transform
from nonlin._kernels.dtypes import BY_NAME, FLOAT64, NUMBER, DType
from nonlin._kernels.frames import Span
from nonlin._kernels.layout import Shape
from nonlin._kernels.philox import STREAM
from nonlin._kernels.program import Program
from nonlin._kernels.stages import Array, Stage


class Fold(NamedTuple):
    array: Array
    partial: Array | None  # where each program leaves its part, unless it finishes the fold
    accumulator: DType  # over the steps
    is_exact: bool  # as in `Schedule`


class Kernel(NamedTuple):
    """What a staged kernel is compiled for."""

    block: Block
    ranks: Shape  # how many merged loops each axis has
    huge: bool
    stages: tuple[tuple[Stage, Program], ...]
    folds: tuple[Fold, ...]
    operands: tuple[tuple[Array, Port], ...]

    @property
    def wide(self) -> list[int]:
        pairs = enumerate(self.operands if self.block.shape[-1] > 1 else ())
        return [k for k, (array, port) in pairs if port.is_wide and array.role != "draw"]


class _Scope(NamedTuple):
    """What the statements so far have computed."""

    arrays: dict[Array, tuple[str, DType]]
    values: dict[tuple[Shape, DType], Values]

    def copy(self) -> "_Scope":
        return _Scope(dict(self.arrays), {key: dict(each) for key, each in self.values.items()})


class _Fused(Text):
    name = "nonlin_stages"

    def __init__(self, kernel: Kernel) -> None:
        self.block, self.ranks = block, ranks = kernel.block, kernel.ranks
        types = [BY_NAME["int64"] if array.role == "draw" else port.dtype for array, port in kernel.operands]
        super().__init__(types, block.shape, sum(ranks) - 1, huge=kernel.huge)
        self.ones = (1,) * len(self.shape)
        self.operands = {array: (k, port) for k, (array, port) in enumerate(kernel.operands)}
        self.folds = {fold.array: fold for fold in kernel.folds}
        self.writers = {array: stage for stage, _ in kernel.stages for array in stage.writes}
        self.leaves: dict[Array, Expr] = {}
        self.programs = {stage: self.on_leaves(stage, program) for stage, program in kernel.stages}
        self.scope, self.inside, self.accumulators = _Scope({}, {}), dict[int, str](), dict[Array, str]()
        self.generators = {
            each: Generator(self.body, f"p{k}") for each, (k, _) in self.operands.items() if each.role == "draw"
        }

        self.let(self.arange(len(ranks)), "lane")
        self.place()
        for stages in self.passes():
            self.emit([stage for stage in stages if not self.is_stepped(stage.span)])
            if stepped := [stage for stage in stages if self.is_stepped(stage.span)]:
                self.loop(stepped)

    def on_leaves(self, stage: Stage, program: Program) -> Program:
        """With one leaf for each array, so that stages share what they have in common. Nothing is simplified."""
        names = {
            each: self.leaves.setdefault(array, variable(f"array[{len(self.leaves)}]"))
            for each, array in zip(stage.op.inputs, stage.reads, strict=True)
        }

        def renamed(roots: Sequence[Expr]) -> tuple[Expr, ...]:
            return tuple(transform(roots, lambda e, args: node(e.op, tuple(args), e.attr) if args else names.get(e, e)))

        general, usual, (rare,) = map(renamed, (program.general, program.usual, [program.rare]))
        return program._replace(inputs=tuple(names.values()), general=general, usual=usual, rare=rare)

    def place(self) -> None:
        """Find this program's block."""
        rest = self.let(f"tl.program_id(0).to({self.index_type})")
        for axis in reversed(self.block.cut):
            rest, own = self.divided(rest, f"_programs{axis}") if axis != self.block.cut[0] else ("", rest)
            self.let(own, f"block{axis}")
            self.let(f"tl.full({self.ones}, block{axis}, {self.index_type}) == 0", f"is_first{axis}")
        for axis in range(len(self.ranks)):
            if axis != self.block.stepped:
                self.locate(axis, f"block{axis}" if axis in self.block.cut else None)

    def locate(self, axis: int, number: str | None) -> None:
        index = f"{self.arange(axis)}.to({self.index_type})"
        index = self.let(f"{number} * {self.shape[axis]} + {index}" if number else index)
        self.inside[axis] = self.let(f"{index} < {self.parameter(f'count{axis}')}")
        self.unravel(index, self.loops(axis))

    def loops(self, axis: int) -> range:
        return range(sum(self.ranks[:axis]), sum(self.ranks[: axis + 1]))

    def is_stepped(self, span: Span) -> bool:
        return self.block.stepped in self.block.axes(span)

    def accumulated(self, stage: Stage) -> list[Fold]:
        return [self.folds[each] for each in stage.writes if each.fold and self.is_stepped(stage.span - each.span)]

    def passes(self) -> list[list[Stage]]:
        """The large stages keep their order, since a result may overwrite an input."""
        found: list[list[Stage]] = []
        ready, latest = dict[Array, int](), 0
        for stage in self.programs:
            number = max([0 if stage.is_small else latest, *(ready.get(each, 0) for each in stage.reads)])
            latest = latest if stage.is_small else number
            ready |= dict.fromkeys(stage.writes, number) | {each.array: number + 1 for each in self.accumulated(stage)}
            found += [[] for _ in range(len(found), number + 1)]
            found[number].append(stage)
        return found

    def loop(self, stages: Sequence[Stage]) -> None:
        """What an earlier loop computed at each step is computed again."""
        axis, steps = self.block.stepped, self.parameter("steps", "i32")
        assert axis is not None
        reads = self.reads_of(stages)
        self.load_all([each for each in reads if each not in self.writers and not self.is_stepped(each.span)])
        sums = {fold.array: (stage, fold) for stage in stages for fold in self.accumulated(stage)}
        for array, (stage, fold) in sums.items():
            shape = self.block.shape_of(self.block.axes(stage.span))
            shape = shape if self.block.has_lanes(array.span) else (*shape[:-1], 1)
            self.accumulators[array] = self.let(self.identity(fold, fold.accumulator, shape))
        outside, self.scope = self.scope, self.scope.copy()
        chunk = f"block{axis}" if axis in self.block.cut else 0
        number = self.let(f"{steps}.to({self.index_type}) * {chunk}")
        with self.body.under(f"for step in range({steps})"):
            self.locate(axis, number)
            self.emit(stages)
            self.body.do(f"{number} += 1")
        self.scope = outside
        for array, (stage, fold) in sums.items():
            self.finish(stage, fold, self.accumulators[array], fold.accumulator, store=True)

    def reads_of(self, stages: Sequence[Stage]) -> list[Array]:
        """All that these stages read and that is not at hand, and all that is needed for that."""
        found = [each for stage in stages for each in stage.reads if each not in self.scope.arrays]
        for array in found:
            if array in self.writers:
                found += [
                    each for each in self.writers[array].reads if each not in found and each not in self.scope.arrays
                ]
        return [*dict.fromkeys(found)]

    def load_all(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self.read(array)

    def emit(self, stages: Sequence[Stage]) -> None:
        """The data is loaded first, to have it in flight together. A weight waits, which saves its registers."""
        last = len(self.ranks) - 1
        reads = [each for each in self.reads_of(stages) if each not in self.writers and each.role != "draw"]
        self.load_all([each for each in reads if self.block.axes(each.span) != [last] or not last])
        for k, stage in enumerate(stages):
            self.stage(stage, stages[k + 1 :], store=True)

    def read(self, array: Array) -> tuple[str, DType]:
        if array not in self.scope.arrays:
            if array in self.writers:
                self.stage(self.writers[array], (), store=False)
            else:
                k, port = self.operands[array]
                value = self.draw(array) if array.role == "draw" else self.load(k, port)
                self.scope.arrays[array] = value, port.dtype
        return self.scope.arrays[array]

    def mask(self, axes: Sequence[int], also: Sequence[str] = ()) -> str:
        return " & ".join([*(self.inside[axis] for axis in axes), *also])

    def load(self, k: int, port: Port) -> str:
        if not port.steps:
            value = f"p{k}" if port.dtype is NUMBER else f"tl.load(p{k})"
            return self.let(f"tl.full({self.ones}, {value}, {type_name(port.dtype)})")
        axes = [
            axis for axis in range(len(self.ranks)) if any(port.steps[j] is not Step.ZERO for j in self.loops(axis))
        ]
        return self.let(f"tl.load(p{k} + ({self.offset(k, port)}), mask={self.mask(axes)}, other=0)")

    def draw(self, array: Array) -> str:
        (k, port), start = self.operands[array], f"tl.full({self.ones}, {array.key[1] * STREAM}, tl.int64)"
        if self.lanes % WORDS or not port.is_wide:
            return self.generators[array].scattered(self.let(f"{start} + ({self.offset(k, port) or 0})"))
        outer = self.offset(k, port._replace(steps=port.steps[:-1])) or 0
        first = self.let(f"{start} + ({outer}) + {self.coordinates[len(port.steps) - 1]} * {self.lanes}")
        return self.generators[array].neighbours(first, self.lanes)

    def stage(self, stage: Stage, later: Sequence[Stage], *, store: bool) -> None:
        """Without `store` it has run before, and only its values are wanted."""
        program, shape = self.programs[stage], self.block.shape_of(self.block.axes(stage.span))
        ops = Operations(self.body, shape, program.compute, program.result)
        values = self.scope.values.setdefault((shape, program.compute), {})
        for array, leaf in zip(stage.reads, program.inputs, strict=True):
            if leaf not in values:
                values[leaf] = self.let(f"tl.broadcast_to({ops.widen(*self.read(array))}, {shape})")
        for array, value in zip(stage.writes, self.results(stage, ops, values, later), strict=True):
            if array.fold:
                self.fold(stage, self.folds[array], value, store=store)
            else:
                dtype = array.dtype or self.operands.get(array, (0, Port(program.compute)))[1].dtype
                self.scope.arrays[array] = ops.narrow(value, program.compute, dtype), dtype
                if store:
                    self.store(stage, array, self.scope.arrays[array][0])

    def results(self, stage: Stage, ops: Operations, values: Values, later: Sequence[Stage]) -> list[str]:
        """What a branch computes is lost to later stages, so what they need too is computed before any vote."""
        program = self.programs[stage]
        theirs = set(topological(y for each in later if each.span == stage.span for y in self.programs[each].general))
        shared = [expr for expr in topological(program.general) if expr in theirs and expr.args]
        if stage.is_small or not is_worth_a_vote(program, values | dict.fromkeys(shared, "")):
            return evaluate(ops, program.general, values)
        evaluate(ops, shared, values)
        names = [self.body.name() for _ in stage.writes]

        def take(results: list[str]) -> None:
            for name, value in zip(names, results, strict=True):
                self.let(value, name)

        by_vote(ops, program, values, take)
        return names

    def identity(self, fold: Fold, dtype: DType, shape: Shape) -> str:
        return Operations(self.body, shape, dtype, dtype).constant(-math.inf if fold.array.fold == "loop_max" else 0.0)

    def converted(self, value: str, source: DType, dtype: DType) -> str:
        return value if source is dtype else self.let(f"{value}.to({type_name(dtype)})")

    def reduced(self, fold: Fold, value: str, axes: Sequence[int]) -> str:
        combiner = "larger" if fold.array.fold == "loop_max" else "add"
        for axis in (axis for axis in reversed(axes) if self.shape[axis] > 1):
            value = self.let(f"tl.reduce({value}, {axis}, {combiner}, keep_dims=True)")
        return value

    def fold(self, stage: Stage, fold: Fold, value: str, *, store: bool) -> None:
        """The lanes, which one thread holds, are added in the compute type, unless that would round a mean."""
        axes, dtype = self.block.axes(stage.span - fold.array.span), self.programs[stage].compute
        is_sum, is_accumulated = fold.array.fold == "loop_sum", self.block.stepped in axes
        if is_accumulated and not store:
            return
        if fold.is_exact:
            value, dtype = self.converted(value, dtype, FLOAT64), FLOAT64
        if len(self.ranks) - 1 in axes:
            value = self.reduced(fold, value, [len(self.ranks)])
        if axes:
            value = self.let(f"tl.where({self.mask(axes)}, {value}, {self.identity(fold, dtype, self.ones)})")
        if not is_accumulated:
            self.finish(stage, fold, value, dtype, store=store)
            return
        total, value = self.accumulators[fold.array], self.converted(value, dtype, fold.accumulator)
        self.let(
            f"{total} + {value}" if is_sum else f"tl.maximum({total}, {value}, propagate_nan=tl.PropagateNan.ALL)",
            total,
        )

    def finish(self, stage: Stage, fold: Fold, value: str, dtype: DType, *, store: bool) -> None:
        """Across the threads. For 16-bit results a tree of float32 sums has bits to spare."""
        if fold.array.fold == "loop_sum" and self.programs[stage].result.size > 2:
            value, dtype = self.converted(value, dtype, FLOAT64), FLOAT64
        value = self.reduced(fold, value, self.block.axes(stage.span - fold.array.span))
        target = fold.partial or fold.array
        assert target.dtype is not None
        self.scope.arrays[target] = self.converted(value, dtype, target.dtype), target.dtype
        if store:
            self.store(stage, target, self.scope.arrays[target][0])

    def store(self, stage: Stage, array: Array, value: str) -> None:
        """If it is wanted outside the kernel. Of the programs that all have the same value, the first writes it."""
        if array not in self.operands:
            return
        (k, port), own, varied = self.operands[array], self.block.axes(array.span), self.block.axes(stage.span)
        terms = [self.offset(k, port) or f"tl.full({self.ones}, 0, tl.int64)"]
        for axis in (axis for axis in self.block.cut if axis in varied and axis not in own):
            name = f"chunk{k}_{axis}"
            stride = self.aligned_stride(name, port) if port.is_wide else self.parameter(name, "i64")
            terms.append(f"block{axis}.to(tl.int64) * {stride}")
        mask = self.mask(own, [f"is_first{axis}" for axis in self.block.cut if axis not in varied])
        self.body.do(f"tl.store(p{k} + ({' + '.join(terms)}), {value}, mask={mask or None})")


def kernel_source(kernel: Kernel) -> Source:
    return _Fused(kernel).source(kernel.block.threads)
