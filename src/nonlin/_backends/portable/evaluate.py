"""Evaluate an op node by node."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from nonlin._backends.portable.expand import expand
from nonlin._backends.portable.library import Library, shape_of
from nonlin._backends.portable.loops import Loops
from nonlin._backends.portable.statistics import steadied
from nonlin._ir.expr import Expr, Number
from nonlin._ir.walk import INPUTS, evaluated_arguments, topological
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import Spans
from nonlin._kernels.framing import SEED
from nonlin._kernels.integers import as_bound, for_integers, limits
from nonlin._kernels.layout import Operand, output_type, result_type
from nonlin._kernels.op import Op, derived, parts
from nonlin._numerics import precision

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "neg": operator.neg,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "not": operator.invert,
}  # fmt: skip


def _whole(value: Number) -> Number:
    """A Fraction is no number to an array library."""
    return value if isinstance(value, float) else int(value)


class _Steps:
    """Expressions, expanded for a compute type and put in order."""

    def __init__(
        self, roots: Sequence[Expr], compute: DType, result: DType, lacks: frozenset[str], spans: Spans | None = None,
        is_fast: bool = False,
    ) -> None:  # fmt: skip
        self._compute, self._result = compute, result
        if spans is not None:
            roots = steadied(roots, refine=compute is dtypes.FLOAT32, max_skips_nan="max" in lacks)
        real = compute.kind == "float"
        accuracy = precision.FLOAT64 if compute is dtypes.FLOAT64 else precision.FLOAT32
        accuracy = replace(accuracy, has_spare_bits=result is not compute)
        accuracy = precision.FAST if is_fast and compute is dtypes.FLOAT32 else accuracy
        self._roots = expand(roots, accuracy, lacks) if real else for_integers(roots, compute)
        self._order = topological(self._roots, evaluated_arguments)
        rounded = accuracy.round if real else _whole
        self._constants = {expr: rounded(expr.attr) for expr in self._order if expr.op == "const"}
        self._last_reader = {arg: expr for expr in self._order for arg in evaluated_arguments(expr)}
        self._last_reader |= {root: root for root in self._roots}
        looping = [expr for expr in self._order if expr.op.startswith("loop_")]
        self._spans = {} if spans is None else {expr: spans[expr.args[0] if expr.args else expr] for expr in looping}

    def run(self, inputs: Mapping[Expr, Any], library: Library, loops: Loops | None = None) -> list[Any]:
        values: dict[Expr, Any] = {}
        for expr in self._order:
            args = evaluated_arguments(expr)
            if expr.op in INPUTS:
                values[expr] = inputs[expr]
            elif loops and expr in self._spans:
                values[expr] = self._over(loops, expr, [values[arg] for arg in args])
            else:
                values[expr] = self._step(expr, [values[arg] for arg in args], library)
            for arg in args:
                if self._last_reader[arg] is expr:
                    values.pop(arg, None)  # an eager library can then free it
        return [values[root] for root in self._roots]

    def _over(self, loops: Loops, expr: Expr, args: Sequence[Any]) -> Any:
        match expr.op:
            case "loop_count":
                return loops.library.size_as(loops.count(expr.attr), self._compute)
            case "loop_random":
                return loops.library.cast(loops.draws(args[0], self._spans[expr], *expr.attr), self._compute)
        # This fails if a size that was left free turns out to be 1 for the term alone, whose sum would be too large.
        term = loops.library.reshape(args[0], loops.shape(self._spans[expr]))
        return (loops.sum if expr.op == "loop_sum" else loops.max)(term, self._spans[expr], frozenset(expr.attr))

    def _step(self, expr: Expr, args: Sequence[Any], library: Library) -> Any:
        match expr.op:
            case "const":
                return library.cast(self._constants[expr], self._compute)
            case "truth":
                return library.cast(expr.attr, self._compute) != 0
            case "stored":
                dtype = dtypes.rounding_type(expr.attr, self._result, self._compute)
                return library.cast(library.cast(args[0], dtype), self._compute)
            case "truncate":
                return library.truncate(*args)
            case "power_of_two":
                return library.power_of_two(*args)
            case "native":
                return library.function(expr.attr)(*args)
            case "select" | "abs":
                return library.function("where" if expr.op == "select" else "abs")(*args)
        return _OPERATORS[expr.op](*args)


@derived
def _steps(op: Op, roots: tuple[Expr, ...], compute: DType, result: DType, lacks: frozenset[str]) -> _Steps:
    return _Steps(roots, compute, result, lacks, op.frame and op.spans, op.precision == "fast")


class Interpreter(NamedTuple):
    """It refers to no array, so a derivative rule may keep it after a trace has ended."""

    op: Op
    library: Library
    compute: DType
    result: DType
    loops: Loops | None

    def __call__(self, roots: tuple[Expr, ...], inputs: Mapping[Expr, Any]) -> list[Any]:
        """Each value has the shape to which the inputs that it reads broadcast."""
        steps = _steps(self.op, roots, self.compute, self.result, self.library.lacks)
        return steps.run(inputs, self.library, self.loops)


def _as_bounds(array: Any, dtype: DType, library: Library) -> Any:
    """`as_bound` for each element."""
    source, (least, most) = library.dtype_of(array), limits(dtype)
    where, cast = library.function("where"), library.cast
    if source.kind == "float":
        array = cast(array, source := dtypes.compute_type(source))
        below, above = array <= cast(float(least), source), array >= cast(float(most + 1), source)
        inside = cast(where(below | above | (array != array), cast(0.0, source), array), dtype)
        return where(below, cast(least, dtype), where(above, cast(most, dtype), inside))
    if source is not dtypes.BOOL and limits(source)[0] < least:
        array = where(array < cast(least, source), cast(least, source), array)
    if source is not dtypes.BOOL and limits(source)[1] > most:
        array = where(array > cast(most, source), cast(most, source), array)
    return array


class Evaluation:
    """One call in three stages: `inputs`, `values` and `results`. A library may differentiate the first and the last
    itself, since they are linear."""

    def __init__(self, op: Op, args: Sequence[Any], library: Library) -> None:
        self._op, self._args, self._library = op, args, library
        self._loops = Loops(op.frame, library.loop_sizes(op, args), library) if op.frame else None
        self._shape: Any = None if op.frame else library.broadcast_shape(op, args)
        self._result = result_type(op, self._dtype_at(0))
        self._compute = dtypes.compute_type(self._result, op.precision)
        self.roots = tuple(part for output in op.outputs for part in parts(output))
        self.values = Interpreter(op, library, self._compute, self._result, self._loops)

    def _dtype_at(self, position: int) -> DType:
        arg = self._args[position]
        if isinstance(arg, int | float):
            return dtypes.NUMBER
        return arg.dtype if isinstance(arg, Operand) else self._library.dtype_of(arg)

    def inputs(self, positions: Iterable[int]) -> dict[Expr, Any]:
        """These arguments in the compute type, with a packed one as its halves, and over the loops of any frame."""
        op, inputs = self._op, dict[Expr, Any]()
        for position in positions:
            value, axis = self._args[position], op.axes[position]
            if self._compute.kind != "float":
                is_number = isinstance(value, int | float)
                value = as_bound(value, self._compute) if is_number else _as_bounds(value, self._compute, self._library)
            if not (op.inputs[position].is_condition or op.inputs[position] is SEED):
                value = self._library.cast(value, self._compute)
            pieces = [value] if axis is None else self._library.halves(value, axis)
            if loops := self._loops:
                pieces = [loops.viewed(piece, loops.frame.inputs[position]) for piece in pieces]
            inputs.update(zip(op.pieces(position), pieces, strict=True))
        return inputs

    def results(self, values: Sequence[Any]) -> list[Any]:
        """The values of `roots`, broadcast, packed, summed and rounded."""
        op, library, remaining, results = self._op, self._library, iter(values), []
        for index, (output, like) in enumerate(zip(op.outputs, op.like, strict=True)):
            pieces = [self._whole(next(remaining), index) for _ in parts(output)]
            value, axis = pieces[0], op.output_axis(index)
            if axis is not None:
                value = library.join(pieces, axis if axis < 0 else axis - len(shape_of(self._args[0])))
            if like is not None and op.frame is None:
                value = library.sum_like(value, self._args[like])
            dtype = self._result if like is None else output_type(op, self._result, self._dtype_at(like))
            if op.frame and op.own_type(index) is dtypes.FLOAT64:
                results.append(library.kept(value))
            else:
                results.append(value if output.is_condition else library.cast(value, op.own_type(index) or dtype))
        return results

    def _whole(self, value: Any, index: int) -> Any:
        if loops := self._loops:
            return loops.placed(value, loops.frame.outputs[index])
        return self._library.broadcast(value, self._shape)


def evaluate(op: Op, args: Sequence[Any], library: Library) -> list[Any]:
    """The op's results. An argument is an array, a Python number, or an `Operand` if its values are not read.

    A mask, as an argument or a result, is a boolean array of the broadcast shape.
    """
    call = Evaluation(op, args, library)
    return call.results(call.values(call.roots, call.inputs(sorted(op.used))))


_recent_steps = lru_cache(maxsize=64)(_Steps)  # a requirement on an array is evaluated at every call


def evaluate_expressions(
    roots: Sequence[Expr], inputs: Mapping[Expr, Any], library: Library, dtype: DType
) -> list[Any]:
    """The values of `roots` in `dtype`, float32 or float64, for inputs that are arrays or Python numbers."""
    cast = {leaf: library.cast(value, dtype) for leaf, value in inputs.items()}
    return _recent_steps(tuple(roots), dtype, dtype, library.lacks).run(cast, library)
