"""What the backward pass reads: a cut through the forward expression that determines the gradients.

A cut holds inputs, conditions as masks of one bit an element, and intermediate values. The forward kernel writes the
last two as further outputs. An intermediate value is differentiable as any output is, and the cut determines its slopes
too, so derivatives of every order follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nonlin._ir import primitives
from nonlin._ir.derivative import derivative
from nonlin._ir.expr import FALSE, TRUE, ZERO, Expr, flag, select, variable
from nonlin._ir.text import inline
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import (
    ANNOTATIONS,
    evaluated_arguments,
    inputs_of,
    rebuild,
    substitute,
    topological,
    transform,
    variables,
)
from nonlin._kernels import dtypes
from nonlin._kernels.cuts import minimum_cut
from nonlin._kernels.dtypes import DType
from nonlin._kernels.op import Op, derived, vjp

# In bytes an element. A mask counts as more than its bit, so that dozens of them, each a stream through the cache, do
# not replace one float. It is still half of the byte that PyTorch keeps for a condition.
_MASK = 0.5
# No pole, period or jump: an argument that is rounded to 16 bits moves these by little. So it does a dividend.
_GENTLE = ANNOTATIONS | primitives.SCALED | {
    "add", "sub", "mul", "neg", "abs", "fma", "times", "times_plus", "select", "wide", "stored", "half", "tanh",
    "half_tanh", "tanhshrink", "erf", "erfc", "ramp", "mish", "mish_slope",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Scheme:
    """`stand_in` has the slopes of `forward`'s real outputs. It takes the inputs, then the `results` that are kept.

    A mask's bits are in the memory order of the first input, which a hook on saved tensors may change. So beside masks
    that place always holds the forward pass's layout, and the input itself, if it is kept, comes `last`.
    """

    forward: Op  # the activation's outputs, then intermediate values, then masks
    stand_in: Op
    inputs: frozenset[int]  # those that are kept; of the others only the layout is
    results: tuple[int, ...] = ()
    last: bool = False
    needs: Op | None = None  # it is valid only under this op's requirements

    def backward(self, wrt: tuple[int, ...], given: tuple[int, ...] = (0,)) -> Op:
        """It takes what `stand_in` does, then the gradients of the outputs `given`."""
        inner = tuple(index for index in given if index and index in self.results)
        return vjp(self.stand_in, wrt, given, inner)


class Weight(NamedTuple):
    """What it costs to keep an input."""

    dtype: DType  # NUMBER for one that would not widen the type of a sum with it
    size: float  # its bytes, over the elements of the result


@derived
def everything(op: Op) -> Scheme:
    return Scheme(op, op, frozenset(range(len(op.inputs))))


@derived
def smallest(op: Op, wrt: tuple[int, ...], weights: tuple[Weight, ...], result: DType) -> Scheme:
    """The fewest bytes. Of equals it is the one nearest to the inputs, which takes the least writing and rounding."""
    slopes, sizes = _slopes(op, wrt), {each: weight.size for each, weight in zip(op.inputs, weights, strict=True)}
    compute = dtypes.compute_type(result, high=False)
    types = {} if op.high else _types(op, slopes, weights, result, compute)

    def cost(expr: Expr) -> float:
        return _MASK if expr.is_condition else types[expr].size if expr in types else sizes.get(expr, math.inf)

    cut = slopes.cut(cost)
    assert cut is not None
    rounded = {expr for expr in cut if expr in types and types[expr].size < compute.size}
    return _scheme(op, wrt, (*cut, *_tests_of(rounded, slopes.under(cut))), tuple(types[e] for e in cut if e in types))


def _types(op: Op, slopes: _Slopes, weights: Sequence[Weight], result: DType, compute: DType) -> dict[Expr, DType]:
    """The type in which each intermediate value would be kept. That is the result's, as in eager code, unless a wider
    one went into it, or a slope would magnify its rounding."""
    pairs = zip(op.inputs, weights, strict=True)
    wide = {each for each, (dtype, _) in pairs if dtype.kind == "float" and dtype != result}
    for expr in topological(slopes.outputs):
        is_cast = expr.op == "stored"
        if expr.attr not in (None, result.name) if is_cast else not (expr.is_condition or wide.isdisjoint(expr.args)):
            wide.add(expr)
    magnified = [
        arg
        for expr in topological([slope for y in slopes.outputs for slope in slopes.of(y)], evaluated_arguments)
        if not (expr.op in _GENTLE or expr.is_condition)
        for arg in expr.args[expr.op == "div" :]
    ]
    wide.update(topological(magnified, lambda expr: () if expr.is_condition else evaluated_arguments(expr)))
    return {expr: compute if expr in wide else result for expr in filter(_is_intermediate, topological(slopes.outputs))}


def _tests_of(rounded: set[Expr], exprs: Sequence[Expr]) -> list[Expr]:
    """The comparisons that need masks, so that the backward pass takes the forward pass's branch. A sign survives."""
    shaken, tests = set(rounded), []
    for expr in exprs:
        if shaken.isdisjoint(expr.args):
            continue
        if not expr.is_condition:
            shaken.add(expr)
        elif {*expr.args} - rounded != {ZERO}:
            tests.append(expr)
    return tests


class _Slopes:
    """Those of an op's values along the inputs `wrt`."""

    def __init__(self, op: Op, wrt: tuple[int, ...]) -> None:
        self.pieces = [piece for position in dict.fromkeys(wrt) for piece in op.pieces(position)]
        self.outputs = _bare(op.outputs, [op.inputs[position] for position in wrt])
        self._fixed = {op.inputs[position] for position in op.parameters if position not in wrt}
        self._known: dict[Expr, list[Expr]] = {}

    def of(self, value: Expr) -> list[Expr]:
        if value not in self._known:
            self._known[value] = [self._on_one_condition(derivative(value, piece)) for piece in self.pieces]
        return self._known[value]

    def _on_one_condition(self, slope: Expr) -> Expr:
        """A slope that is one of two things needs one mask, however many tests choose between them."""

        def arms(expr: Expr) -> Sequence[Expr]:
            return expr.args[1:] if expr.op == "select" and not self._fixed.issuperset(inputs_of([expr])) else ()

        def in_first(expr: Expr, below: list[Expr]) -> Expr:
            return select(expr.args[0], *below) if below else TRUE if expr is ends[0] else FALSE

        ends = [expr for expr in topological([slope], arms) if not arms(expr)]
        return select(*transform([slope], in_first, arms), *ends) if len(ends) == 2 else slope

    def under(self, cut: Sequence[Expr]) -> list[Expr]:
        """What the first derivatives compute from a cut, in order."""
        roots, ends = [slope for y in self.outputs for slope in self.of(y)], set(cut)
        order = topological(roots, lambda expr: () if expr in ends else evaluated_arguments(expr))
        return [expr for expr in order if expr not in ends]

    def cut(self, cost: Callable[[Expr], float]) -> tuple[Expr, ...] | None:
        """It determines the slopes of the outputs, and of the intermediate values that it holds."""
        values = dict.fromkeys(self.outputs)
        while (cut := minimum_cut([slope for value in values for slope in self.of(value)], cost)) is not None:
            if not (added := [expr for expr in cut if _is_intermediate(expr) and expr not in values]):
                return tuple(cut)
            values |= dict.fromkeys(added)
        return None


@derived
def _slopes(op: Op, wrt: tuple[int, ...]) -> _Slopes:
    return _Slopes(op, wrt)


def _is_intermediate(expr: Expr) -> bool:
    return bool(expr.args) and not expr.is_condition


def _bare(outputs: Sequence[Expr], moving: Sequence[Expr]) -> list[Expr]:
    """Without the declarations that no derivative along `moving` reads, which would only keep their inputs alive."""
    moved = set(moving)

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        is_still = moved.isdisjoint(args)
        if expr.op in ("from_output", "typed") or (expr.op == "surrogate" and expr.attr == primitives.CHANNELS):
            return args[0]
        if is_still and expr.op in ("stop", "declared", "surrogate"):
            return args[0]
        rebuilt = rebuild(expr, args)
        if not is_still:
            moved.add(rebuilt)
        return rebuilt

    return transform(outputs, visit)


@derived
def _scheme(op: Op, wrt: tuple[int, ...], cut: tuple[Expr, ...], types: tuple[DType, ...]) -> Scheme:
    """`types` has one for each intermediate value."""
    slopes, values = _slopes(op, wrt), [*filter(_is_intermediate, cut)]
    masks = [expr for expr in cut if expr.is_condition]
    if not (values or masks) and set(cut).issuperset(op.inputs):
        return everything(op)
    kept = {value: variable(f"kept[{k}]") for k, value in enumerate(values)}
    kept |= {mask: flag(f"mask[{k}]") for k, mask in enumerate(masks)}
    written = (
        *op.outputs,
        *(primitives.typed(value, dtype.name) for value, dtype in zip(values, types, strict=True)),
        *masks,
    )
    forward = replace(op, outputs=written, like=(None,) * len(written)) if kept else op
    rows = [dict(zip(slopes.pieces, substitute(slopes.of(y), kept), strict=True)) for y in (*slopes.outputs, *values)]
    return _with_slopes(op, forward, rows, [*kept.values()], range(len(op.outputs), len(written)))


def _with_slopes(
    op: Op, forward: Op, rows: Sequence[dict[Expr, Expr]], kept: Sequence[Expr], results: Sequence[int]
) -> Scheme:
    """Each row has one output's slopes, in terms of the inputs and of `kept`, which stand for the `results`."""
    read = set(variables(slope for row in rows for slope in row.values()))
    extra: list[tuple[Expr, int | None]] = [(each, None) for each in kept]
    if last := op.inputs[0] in read and any(each.is_condition for each in kept):
        extra.append((x := variable(f"{op.names[0]}[kept]"), op.axes[0]))
        rows = [dict(zip(row, substitute([*row.values()], {op.inputs[0]: x}), strict=True)) for row in rows]
    outputs = tuple(primitives.declared(primitives.stop(ZERO), *row.items()) for row in rows)
    stand_in = op.with_inputs(extra, outputs=outputs, like=(None,) * len(rows), requirements=())
    inputs = frozenset(k for k, each in enumerate(op.inputs) if each in read)
    return Scheme(forward, stand_in, inputs, tuple(results), last)


def _from_inputs(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    return _scheme(op, wrt, _slopes(op, wrt).cut(lambda expr: 1 if expr.op == "var" else math.inf) or (), ())


def _from_masks(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible where the slopes depend on the data through conditions alone."""
    free = {op.inputs[position] for position in op.parameters}
    cut = _slopes(op, wrt).cut(lambda expr: 1 if expr.is_condition else 0 if expr in free else math.inf)
    return None if cut is None else _scheme(op, wrt, cut, ())


def _from_output(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible where the formula declares it."""
    if [output.op for output in op.outputs] != ["from_output"]:
        return None
    (y, when, *pairs), output = op.outputs[0].args, variable("y[0]")
    slopes = dict(zip(pairs[::2], substitute(pairs[1::2], {y: output}), strict=True))
    available = {output, *(op.inputs[position] for position in op.parameters)}
    wanted = [op.inputs[position] for position in wrt]
    if not all(each in slopes and available.issuperset(inputs_of([slopes[each]])) for each in wanted):
        return None
    scheme = _with_slopes(op, op, [{each: slopes[each] for each in wanted}], [output], [0])
    needs = Requirement(when, f"the output determines the gradient only when {inline(when)}")
    scheme = replace(scheme, inputs=scheme.inputs.intersection(op.parameters))
    return scheme if when is TRUE else replace(scheme, needs=replace(op, requirements=(needs,)))


PRESETS = {"input": _from_inputs, "output": _from_output, "mask": _from_masks}


@derived
def preset(op: Op, wrt: tuple[int, ...], save: str) -> Scheme | None:
    """The scheme that a value of `save` names, if that determines the gradients `wrt`."""
    return PRESETS[save](op, wrt)


def required_preset(op: Op, wrt: tuple[int, ...], save: str) -> Scheme:
    if (scheme := preset(op, wrt, save)) is None:
        wanted = ", ".join(op.names[position] for position in wrt)
        available = " or ".join(repr(each) for each in PRESETS if preset(op, wrt, each))
        raise ValueError(
            f"{op.name}: the {save} does not determine the gradient of {wanted}; "
            f"it can be computed with save={available}"
        )
    return scheme
