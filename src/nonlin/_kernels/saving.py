"""What the backward pass reads: a cut through the forward expression that determines the gradients.

A cut holds inputs, conditions as masks of one bit an element, and intermediate values. The forward kernel writes the
last two as further outputs. An intermediate value is differentiable as any output is, and the cut determines its slopes
too, so derivatives of every order follow.

With a frame masks are booleans. A formula with reductions keeps its sums, in float64, and writes out nothing large but
what it rounds itself: a norm's inputs are mostly held by its neighbours anyway, as a residual is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nonlin._ir import primitives
from nonlin._ir.expr import TRUE, ZERO, Expr, condition, flag, variable
from nonlin._ir.reductions import FOLDS
from nonlin._ir.text import inline
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import (
    ANNOTATIONS,
    evaluated_arguments,
    inputs_of,
    substitute,
    topological,
    variables,
)
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import Spans, span_of
from nonlin._kernels.linear import Linear
from nonlin._kernels.op import Op, derived, vjp
from nonlin._kernels.slopes import Slopes, is_intermediate, slopes_of, with_slopes

# In bytes an element. A mask counts as more than its bit, so that dozens of them, each a stream through the cache, do
# not replace one float. It is still half of the byte that PyTorch keeps for a condition.
_MASK = 0.5
_FEW = 1 / 8  # of the elements; more sums than this are taken again instead of being kept
_WRITTEN = 1.25  # so that x − mean is not written out merely to save a running mean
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
def smallest(
    op: Op, wrt: tuple[int, ...], weights: tuple[Weight, ...], result: DType, shares: tuple[float, ...] = ()
) -> Scheme:
    """The fewest bytes. Of equals it is the one nearest to the inputs, which takes the least writing and rounding.

    `shares` has about 1 / size for each loop of a frame.
    """
    slopes, sizes = slopes_of(op, wrt), {each: weight.size for each, weight in zip(op.inputs, weights, strict=True)}
    compute = dtypes.compute_type(result, high=False)
    types = {} if op.high else _types(op, slopes, weights, result, compute)

    def share(expr: Expr) -> float:
        return math.prod(each for loop, each in enumerate(shares) if loop not in op.spans[expr])

    sums = {expr for expr in slopes.sums if share(expr) <= _FEW}
    if op.frame is not None:
        types |= {expr: dtypes.FLOAT64 for expr in (*types, *sums) if op.frame.is_small(op.spans[expr])}
        sums &= types.keys()

    def cost(expr: Expr) -> float:
        if (
            op.frame
            and slopes.sums
            and expr.args
            and not (op.frame.is_small(op.spans[expr]) or expr in sums or _is_cast(expr, result))
        ):
            return math.inf
        if expr.is_condition:
            return _MASK if op.frame is None else share(expr)
        if expr not in types:
            return sizes.get(expr, math.inf)
        return 0 if expr in sums else types[expr].size * (1 if op.frame is None else _WRITTEN * share(expr))

    def is_rounded(expr: Expr) -> bool:
        return expr in types and types[expr].size < compute.size and not _is_cast(expr, result)

    cut = slopes.cut(cost, sums)
    assert cut is not None
    cut += tuple(_tests_of(set(filter(is_rounded, cut)), slopes.under(cut)))
    return _scheme(op, wrt, cut, tuple(types[expr] for expr in cut if expr in types))


def _types(op: Op, slopes: Slopes, weights: Sequence[Weight], result: DType, compute: DType) -> dict[Expr, DType]:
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
    values = filter(is_intermediate, topological(slopes.outputs))
    return {expr: compute if expr in wide and not _is_cast(expr, result) else result for expr in values}


def _is_cast(expr: Expr, dtype: DType) -> bool:
    """Whether the formula itself rounds the value to this type, so that keeping it in that loses nothing."""
    return expr.op == "stored" and expr.attr in (None, dtype.name)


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


@derived
def _scheme(op: Op, wrt: tuple[int, ...], cut: tuple[Expr, ...], types: tuple[DType, ...]) -> Scheme:
    """`types` has one for each intermediate value."""
    slopes, values = slopes_of(op, wrt), [*filter(is_intermediate, cut)]
    masks = [expr for expr in cut if expr.is_condition]
    if not (values or masks) and set(cut).issuperset(op.inputs):
        return everything(op)
    leaves = [variable(f"kept[{k}]") for k in range(len(values))]
    leaves += [(variable if op.frame else flag)(f"mask[{k}]") for k in range(len(masks))]
    kept = {e: condition(leaf) if e.is_condition else leaf for e, leaf in zip(values + masks, leaves, strict=True)}
    added = [primitives.typed(value, dtype.name) for value, dtype in zip(values, types, strict=True)]
    added += [primitives.typed(mask, dtypes.BOOL.name) if op.frame else mask for mask in masks]
    frame = op.frame and op.reframed((), (*op.frame.outputs, *(op.frame.view_for(op.spans[expr]) for expr in kept)))
    forward = replace(op, outputs=(*op.outputs, *added), like=(*op.like, *[None] * len(added)), frame=frame)
    outputs = [slopes.stand_in(y, kept) for y in (*slopes.outputs, *values)]
    return _with_stand_in(op, forward if kept else op, outputs, leaves, range(len(op.outputs), len(forward.outputs)))


def _with_stand_in(
    op: Op, forward: Op, outputs: Sequence[Expr], kept: Sequence[Expr], results: Sequence[int]
) -> Scheme:
    """`outputs` have their slopes in terms of the inputs and of `kept`, which stand for the `results`."""

    def links(expr: Expr) -> Sequence[Expr]:
        return expr.args[1::2] if expr.op == "declared" else expr.args if expr.op in FOLDS else ()

    read = set(
        variables(slope for expr in topological(outputs, links) if expr.op == "declared" for slope in expr.args[2::2])
    )
    extra: list[tuple[Expr, int | None]] = [(each, None) for each in kept]
    if last := op.inputs[0] in read and any(each.is_condition for each in kept):
        extra.append((x := variable(f"{op.names[0]}[kept]"), op.axes[0]))
        outputs = [
            with_slopes(zip(y.args[1::2], substitute(y.args[2::2], {op.inputs[0]: x}), strict=True)) for y in outputs
        ]
    views = forward.frame.outputs if forward.frame else ()
    frame = op.frame and op.reframed([views[index] for index in results], views[: len(outputs)])
    stand_in = op.with_inputs(extra, outputs=tuple(outputs), like=(None,) * len(outputs), requirements=(), frame=frame)
    inputs = frozenset(k for k, each in enumerate(op.inputs) if each in read)
    return Scheme(forward, stand_in, inputs, tuple(results), last)


@derived
def repeats(op: Op, wrt: tuple[int, ...], scheme: Scheme) -> list[tuple[int, Op, tuple[int, ...]]]:
    """For each large output that is not kept: its index, an op that gives its bits again, and the results which that
    op takes after the inputs. With the sums at hand, a norm is then one element-wise pass."""
    forward, frame, outputs = scheme.forward, op.frame, slopes_of(op, wrt).outputs
    if frame is None and scheme.results:
        return []
    carried = set(topological([expr for expr in topological(outputs) if expr.op == "wide"], _unrounded_arguments))
    known = {}  # the results that hold all the bits of their values
    for index in scheme.results:
        if index >= len(op.outputs) and (own := forward.own_type(index)) and own.kind == "float":
            value = forward.outputs[index].args[0]
            if _is_cast(value, own) or (own.size >= 4 and (value not in carried or value.op in FOLDS)):
                known[index] = value
    leaves = {value: variable(f"kept[{index}]") for index, value in known.items()}
    found = []
    for index in op.reals:
        if index in scheme.results or (frame and frame.is_small(span_of(frame.outputs[index]))):
            continue
        y, own = substitute([outputs[index]], leaves)[0] if leaves else op.outputs[index], op.own_type(index)
        views = forward.frame.outputs if forward.frame else ()
        again = op.with_inputs(
            [(leaf, None) for leaf in leaves.values()],
            outputs=(primitives.typed(y, own.name) if own and leaves else y,),
            like=(None,),
            requirements=(),
            frame=frame and op.reframed([views[k] for k in known], [views[index]]),
        )
        is_same = len(op.outputs) == 1 and not leaves and len(op.used) == len(op.inputs)  # which shares its kernels
        found.append((index, op if is_same else again, tuple(known)))
    return found


def _unrounded_arguments(expr: Expr) -> Sequence[Expr]:
    return () if expr.op in FOLDS or expr.op == "stored" else evaluated_arguments(expr)


def _from_inputs(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    return _scheme(op, wrt, slopes_of(op, wrt).cut(lambda expr: 1 if expr.op == "var" else math.inf) or (), ())


def _from_masks(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible where the slopes depend on the data through conditions alone."""
    free = {op.inputs[position] for position in op.parameters}
    cut = slopes_of(op, wrt).cut(lambda expr: 1 if expr.is_condition else 0 if expr in free else math.inf)
    return None if cut is None else _scheme(op, wrt, cut, ())


def _from_output(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible where the formula declares it."""
    if [output.op for output in op.outputs] != ["from_output"]:
        return None
    (y, when, *pairs), output = op.outputs[0].args, variable("y[0]")
    pairs = substitute(pairs, {y: output})
    available, wanted = {output, *(op.inputs[position] for position in op.parameters)}, [op.inputs[k] for k in wrt]
    if op.frame is None:
        slopes = {each: slope for each, slope in zip(pairs[::2], pairs[1::2], strict=True) if each in {*wanted}}
        twin, reached, needed = with_slopes(slopes.items()), set(slopes), [*slopes.values()]
    else:  # a key may be a sum
        twin = with_slopes(zip(pairs[::2], pairs[1::2], strict=True))
        linear = Linear([twin], wanted, Spans((*op.inputs, output), op.reframed(op.frame.outputs)))
        reached = set(linear.under(twin))
        needed = [link.slope for expr in reached for link in linear.links[expr]]
    if not (reached >= set(wanted) and available.issuperset(inputs_of(needed))):
        return None
    scheme = _with_stand_in(op, op, [twin], [output], [0])
    needs = Requirement(when, f"the output determines the gradient only when {inline(when)}")
    scheme = replace(scheme, inputs=frozenset(k for k in op.parameters if op.inputs[k] in {*variables(needed)}))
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
