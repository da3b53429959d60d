"""An op with a frame as a few element-wise stages, with sums between them.

A stage runs over some of the loops. A large one covers the data and computes in the compute type. A small one computes
statistics, such as 1/√(variance + eps) for each row, once each and in float64. Only statistics lie between stages,
unless a backend that runs them on a block in the cache lets costly values be carried from one to the next.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from nonlin._ir import primitives
from nonlin._ir.expr import Expr, real, select, variable
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import INPUTS, inputs_of, post_order, rebuild, substitute, topological, transform, values_only
from nonlin._kernels.dtypes import FLOAT32, FLOAT64, DType, compute_type
from nonlin._kernels.frames import Span, span_of
from nonlin._kernels.fusion import closed
from nonlin._kernels.op import Op, derived, parts
from nonlin._kernels.sums import with_coarse_centres, with_nested_sums

_LEAVES = INPUTS | FOLDS | {"loop_count", "loop_random"}
# All else costs more to compute again than to store in the cache and load.
_CHEAP = frozenset({
    "const", "truth", "add", "sub", "mul", "fma", "neg", "abs", "select", "times", "times_plus", "floor", "round",
    "wide", "stored", "lt", "le", "eq", "ne", "and", "or", "not", "signbit", *INPUTS,
})  # fmt: skip
_EXACT = INPUTS | {"const", "select", "add", "sub", "neg", "stored"}  # terms that no product has rounded


class Array(NamedTuple):
    """What a stage reads or writes. `key` is an input's or a result's (position, half), a temporary's number, the
    loops of a count, or a draw's (position of the seed, stream, loops)."""

    role: Literal["input", "result", "temporary", "count", "draw"]
    key: Any
    span: Span
    dtype: DType | None = None  # of a temporary or a draw
    fold: str | None = None  # "loop_sum" or "loop_max", into float64 accumulators
    rough: bool = False  # a sum of rounded terms, which loses little if a few are added in the compute type first


class Stage(NamedTuple):
    """`op` is element-wise, with an input for each read and an output for each write."""

    op: Op
    span: Span
    is_small: bool
    reads: tuple[Array, ...]
    writes: tuple[Array, ...]


class Options(NamedTuple):
    """What a backend asks for. All of it has to follow from the layouts alone."""

    together: Span = frozenset()  # loops that large stages are to run along as one, so statistics cover all or none
    apart: bool = False  # folds over different loops get stages of their own
    carry: bool = False


class _Job(NamedTuple):
    """One value to be written, in terms of what is read."""

    value: Expr
    span: Span
    target: Array


class _Stager:
    def __init__(self, op: Op, result: DType, wide_inputs: tuple[int, ...], options: Options) -> None:
        assert op.frame is not None
        self.op, self.frame, self.spans, self.result, self.options = op, op.frame, op.spans, result, options
        self.compute = compute_type(result, op.precision)
        self.arrays: dict[Expr, Array] = {}  # by the leaf through which each is read
        self.jobs: dict[Array, _Job] = {}
        self.leaves: dict[tuple[Expr, bool], Expr] = {}  # by what each holds, and whether that is rounded
        self.waiting: list[tuple[Expr, Span, Array]] = []
        for position in range(len(op.inputs)):
            for half, piece in enumerate(op.pieces(position)):
                self.arrays[piece] = Array("input", (position, half), self.spans[piece])

        outputs = [(index, half, y) for index, each in enumerate(op.outputs) for half, y in enumerate(parts(each))]
        roots, is_gradient = values_only([y for *_, y in outputs]), None not in op.like
        if is_gradient and result is self.compute is FLOAT32:
            roots = with_coarse_centres(roots, self.spans)
        roots = with_nested_sums(roots, options.together)
        self.classify(roots, {op.inputs[position] for position in wide_inputs})
        awaited = topological(expr for expr in topological(roots) if not self.is_small(expr))
        self.of_gradients = set(topological(roots)).difference(awaited) if is_gradient else set[Expr]()
        for (index, half, _), root in zip(outputs, roots, strict=True):
            span = span_of(self.frame.outputs[index])
            self.waiting.append((root, span, Array("result", (index, half), span)))
        while self.waiting:
            value, span, target = self.waiting.pop(0)
            self.jobs[target] = _Job(self.localized(value, span), span, target)

    def classify(self, roots: Sequence[Expr], wide_inputs: set[Expr]) -> None:
        """A small float64 input may be a sum that was kept, and has to be treated as that was in the forward pass."""

        def above(leaves: Iterable[Expr]) -> set[Expr]:
            found = set(leaves)
            found.update(expr for expr in order if not found.isdisjoint(expr.args))
            return found

        order, kept = topological(roots), set(filter(self.is_small, wide_inputs))
        self.summed = above([*kept, *(expr for expr in order if expr.op == "loop_sum")])
        folded = above([*kept, *(expr for expr in order if expr.op in FOLDS)])
        # A function of vectors and numbers is worth a small stage too. One of a matrix might be half as large as x.
        matrices = [
            each for each, view in zip(self.op.inputs, self.frame.inputs, strict=True) if sum(map(bool, view)) > 1
        ]
        plain = above(self.op.inputs) - above([*matrices, *(expr for expr in order if expr.op == "loop_random")])
        self.statistics = set(filter(self.is_small, folded | {expr for expr in plain if expr.op not in INPUTS}))

    def is_small(self, expr: Expr) -> bool:
        return self.frame.is_small(self.spans[expr])

    def has_lower_word(self, statistic: Expr) -> bool:
        return self.result is self.compute is FLOAT32 and statistic in self.summed and statistic.op != "stored"

    def localized(self, root: Expr, span: Span) -> Expr:
        """The value as a stage over these loops computes it."""

        def is_hoisted(expr: Expr) -> bool:
            return not self.frame.is_small(span) and expr in self.statistics

        def visit(expr: Expr, args: list[Expr]) -> Expr:
            if is_hoisted(expr):
                return self.hoisted(expr) != 0 if expr.is_condition else self.hoisted(expr)
            if expr.op in _LEAVES:
                return self.leaf(expr)
            if expr.op == "sub" and is_hoisted(b := expr.args[1]) and self.has_lower_word(b):
                # A mean may be far larger than the deviations from it, so it is taken off as two floats.
                high = primitives.rounded(b, FLOAT32.name)
                return args[0] - args[1] - self.hoisted(select(abs(high) < math.inf, b - high, 0))
            return rebuild(expr, args)

        return transform([root], visit, lambda expr: () if is_hoisted(expr) or expr.op in _LEAVES else expr.args)[0]

    def named(self, array: Array) -> Expr:
        self.arrays[leaf := variable(f"array[{len(self.arrays)}]")] = array
        return leaf

    def temporary(
        self, value: Expr, loops: Span, span: Span, dtype: DType, fold: str | None = None, rough: bool = False
    ) -> Expr:
        self.waiting.append((value, loops, array := Array("temporary", len(self.arrays), span, dtype, fold, rough)))
        return self.named(array)

    def is_rough(self, total: Expr) -> bool:
        """Not a sum of float32 data as they are, which may be a mean far from 0, unless it only makes a gradient."""
        terms = {each.op for each in topological(total.args, lambda expr: expr.args[1:] if expr.op == "select" else ())}
        are_data = terms <= _EXACT and not terms <= {"select", "const"}
        is_exact = self.result.size > 2 and are_data and total not in self.of_gradients
        return total.op == "loop_sum" and not is_exact

    def hoisted(self, expr: Expr) -> Expr:
        if (expr, True) not in self.leaves:
            span, together = self.spans[expr], self.options.together
            if span & together and self.frame.is_small(span | together):
                span |= together
            self.leaves[expr, True] = self.temporary(real(expr), span, span, self.compute)
        return self.leaves[expr, True]

    def leaf(self, expr: Expr) -> Expr:
        if expr.op in INPUTS or (expr, False) in self.leaves:
            return self.leaves.get((expr, False), expr)
        span = self.spans[expr]
        if expr.op == "loop_count":
            leaf = self.named(Array("count", expr.attr, span))
        elif expr.op == "loop_random":
            leaf = self.named(Array("draw", (self.arrays[expr.args[0]].key[0], *expr.attr), span, FLOAT32))
        else:
            leaf = self.temporary(expr.args[0], span.union(expr.attr), span, FLOAT64, expr.op, self.is_rough(expr))
        return self.leaves.setdefault((expr, False), leaf)

    def needs(self, job: _Job) -> list[Array]:
        return [array for leaf in inputs_of([job.value]) if (array := self.arrays[leaf]) in self.jobs]

    def grouped(self) -> list[list[_Job]]:
        """Each stage's jobs, in order. Large results wait for the last pass, since one may overwrite an input."""
        levels: dict[Array, tuple[int, int]] = {}  # the large stages before it and with it, and the small ones since
        for target in post_order(self.jobs, lambda target: self.needs(self.jobs[target])):
            large, small = max(map(levels.__getitem__, self.needs(self.jobs[target])), default=(0, 0))
            levels[target] = (large, small + 1) if self.frame.is_small(self.jobs[target].span) else (large + 1, 0)
        last = max(large for large, _ in levels.values())
        groups = defaultdict[Any, list[_Job]](list)
        for target, job in self.jobs.items():
            is_late = target.role == "result" and not self.frame.is_small(job.span)
            level = (last, 0) if is_late else levels[target]
            kind = target.span if self.options.apart and not self.frame.is_small(job.span) else None
            groups[level, job.span, kind].append(job)

        def rank(key: Any) -> tuple[Any, ...]:
            return key[0], any(job.target.role == "result" and job.target.key[0] == 0 for job in groups[key])

        return [groups[key] for key in sorted(groups, key=rank)]

    def worth_carrying(self) -> set[Expr]:
        """What is costly. Not a part of a `wide` argument, which would lose its lower word, nor of a maximum's term,
        which has to come out the same wherever it stands."""
        terms = [arg for job in self.jobs.values() if job.target.fold == "loop_max" for arg in job.value.args]
        costly, barred = {leaf for leaf, array in self.arrays.items() if array.role == "draw"}, set(topological(terms))
        for expr in topological(job.value for job in self.jobs.values()):
            if expr.op not in _CHEAP or costly & {*expr.args}:
                costly.add(expr)
            if expr.op == "wide":
                barred.update(topological([expr], lambda expr: expr.args if expr.op in _CHEAP else ()))
            elif expr.op in ("neg", "mul") and any(arg.op == "wide" for arg in expr.args):
                barred.add(expr)
        return costly - barred

    def carry(self, groups: Sequence[list[_Job]], wanted: set[Expr]) -> None:
        """Have these stages, which run over the same loops, read what an earlier one has computed."""
        span, carried, sources = groups[0][0].span, dict[Expr, Expr](), dict[Expr, int]()
        reads: list[dict[Expr, Expr]] = []

        def below(expr: Expr) -> Sequence[Expr]:
            return () if expr in sources else expr.args

        for number, group in enumerate(groups):
            order = topological([job.value for job in group], below)
            for expr in order:
                if expr in sources and expr not in carried:
                    array = Array("temporary", len(self.arrays), span, self.compute)
                    groups[sources[expr]].append(_Job(real(expr), span, array))
                    carried[expr] = self.named(array) != 0 if expr.is_condition else self.named(array)
            reads.append({expr: carried[expr] for expr in order if expr in sources})
            sources = {expr: number for expr in order if expr in wanted} | sources
        for group, read in zip(groups, reads, strict=True):
            group[:] = [job._replace(value=substitute([job.value], read)[0]) for job in group]

    def stage(self, jobs: Sequence[_Job]) -> Stage:
        values, is_small = [job.value for job in jobs], self.frame.is_small(jobs[0].span)
        leaves = inputs_of(values)
        precision = "high" if is_small else self.op.precision
        op = closed(dict.fromkeys(leaves, "input"), values, [None] * len(jobs), (), precision)
        return Stage(
            op, jobs[0].span, is_small, tuple(map(self.arrays.__getitem__, leaves)), tuple(job.target for job in jobs)
        )


def side_by_side(group: Sequence[Stage]) -> Stage:
    """Stages over the same loops as one, with the reads and then the writes of each in turn."""
    names = [
        {leaf: variable(f"stage[{k}][{n}]") for n, leaf in enumerate(each.op.inputs)} for k, each in enumerate(group)
    ]
    values = [y for each, own in zip(group, names, strict=True) for y in substitute(each.op.outputs, own)]
    inputs = {leaf: "input" for own in names for leaf in own.values()}
    op = closed(inputs, values, [None] * len(values), (), group[0].op.precision)
    return group[0]._replace(op=op, reads=sum((e.reads for e in group), ()), writes=sum((e.writes for e in group), ()))


@derived
def stages(op: Op, result: DType, wide_inputs: tuple[int, ...], options: Options) -> tuple[Stage, ...]:
    """In the order in which they run. `wide_inputs` are the positions of the float64 arrays."""
    stager = _Stager(op, result, wide_inputs, options)
    groups = stager.grouped()
    if options.carry:
        wanted = stager.worth_carrying()
        for span in dict.fromkeys(group[0].span for group in groups if not stager.frame.is_small(group[0].span)):
            stager.carry([group for group in groups if group[0].span == span], wanted)
    return tuple(map(stager.stage, groups))
