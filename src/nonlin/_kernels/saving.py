"""What the backward pass reads: a cut through the forward expression that determines the gradients.

A cut holds inputs, conditions as masks of one bit an element, and intermediate values. The forward kernel writes the
last two as further outputs. An intermediate value is differentiable as any output is, and the cut determines its slopes
too, so derivatives of every order follow. Of equal cuts the inputs win, since they cost no writing.

With a frame masks are booleans. A formula with reductions keeps its sums, in float64, and writes out nothing large but
what it rounds itself: a norm's inputs are mostly held by its neighbours anyway, as a residual is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nonlin._ir import primitives
from nonlin._ir.expr import TRUE, Expr, condition, flag, variable
from nonlin._ir.reductions import FOLDS
from nonlin._ir.text import inline
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import evaluated_arguments, inputs_of, substitute, topological, variables
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import Spans, span_of
from nonlin._kernels.linear import Linear
from nonlin._kernels.op import Op, derived, vjp
from nonlin._kernels.prices import Prices, Weight
from nonlin._kernels.slopes import Slopes, is_intermediate, slopes_of, with_slopes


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
    added: tuple[int, ...] = ()  # those of the results that the activation lacks

    def backward(self, wrt: tuple[int, ...], given: tuple[int, ...] = (0,)) -> Op:
        """It takes what `stand_in` does, then the gradients of the outputs `given`."""
        return vjp(self.stand_in, wrt, given, tuple(index for index in given if index in self.added))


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
    prices = Prices(op, slopes := slopes_of(op, wrt), weights, result, shares)
    cut = slopes.cut(prices.cost, prices.sums)
    assert cut is not None
    cut = prices.with_masks(cut)
    return scheme_of(op, slopes, cut, tuple(prices.types[expr] for expr in cut if expr in prices.types))


@derived
def scheme_of(
    op: Op, slopes: Slopes, cut: tuple[Expr, ...], types: tuple[DType, ...] = (), as_is: tuple[int, ...] = ()
) -> Scheme:
    """`types` has one for each intermediate value. The outputs `as_is` belong to the cut too."""
    values = [*filter(is_intermediate, cut)]
    masks = [expr for expr in cut if expr.is_condition]
    if not (values or masks or as_is) and set(cut).issuperset(op.inputs):
        return everything(op)
    leaves = [variable(f"kept[{k}]") for k in range(len(values))]
    leaves += [(variable if op.frame else flag)(f"mask[{k}]") for k in range(len(masks))]
    kept = {e: condition(leaf) if e.is_condition else leaf for e, leaf in zip(values + masks, leaves, strict=True)}
    added = [primitives.typed(value, dtype.name) for value, dtype in zip(values, types, strict=True)]
    added += [primitives.typed(mask, dtypes.BOOL.name) if op.frame else mask for mask in masks]
    frame = op.frame and op.reframed((), (*op.frame.outputs, *(op.frame.view_for(op.spans[expr]) for expr in kept)))
    forward = replace(op, outputs=(*op.outputs, *added), like=(*op.like, *[None] * len(added)), frame=frame)
    own = {slopes.outputs[index]: variable(f"y[{index}]") for index in as_is}
    outputs = [slopes.stand_in(y, kept | own) for y in (*slopes.outputs, *values)]
    results = *as_is, *range(len(op.outputs), len(forward.outputs))
    return _with_stand_in(op, forward if kept else op, outputs, [*own.values(), *leaves], results)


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
    return Scheme(
        forward, stand_in, inputs, tuple(results), last, added=tuple(k for k in results if k >= len(op.outputs))
    )


@derived
def repeats(
    op: Op, wrt: tuple[int, ...], scheme: Scheme, chosen: tuple[int, ...] | None
) -> list[tuple[int, Op, tuple[int, ...]]]:
    """For each large output that is not kept, or else each that is `chosen`: its index, an op that gives its bits
    again, and the results which that takes after the inputs. With the sums at hand, a norm is one element-wise pass."""
    forward, frame, outputs = scheme.forward, op.frame, slopes_of(op, wrt).outputs
    if frame is None and scheme.results and chosen is None:
        return []
    carried = set(topological([expr for expr in topological(outputs) if expr.op == "wide"], _unrounded_arguments))
    known = {}  # the results that hold all the bits of their values
    for index in scheme.results:
        if (own := forward.own_type(index)) and own.kind == "float":
            value = outputs[index] if index < len(outputs) else forward.outputs[index].args[0]
            is_cast = value.op == "stored" and value.attr in (None, own.name)
            if is_cast or (own.size >= 4 and (value not in carried or value.op in FOLDS)):
                known[index] = value
    leaves = {value: variable(f"kept[{index}]") for index, value in known.items()}
    found = []
    for index in op.reals if chosen is None else chosen:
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


def _from_inputs(op: Op, wrt: tuple[int, ...]) -> Scheme:
    slopes = slopes_of(op, wrt)
    return scheme_of(op, slopes, slopes.cut(lambda expr: 1 if expr.op == "var" else math.inf) or ())


def _from_masks(op: Op, wrt: tuple[int, ...]) -> Scheme | None:
    """Possible where the slopes depend on the data through conditions alone."""
    free, slopes = {op.inputs[position] for position in op.parameters}, slopes_of(op, wrt)
    cut = slopes.cut(lambda expr: 1 if expr.is_condition else 0 if expr in free else math.inf)
    return None if cut is None else scheme_of(op, slopes, cut)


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


def check_save(given: str | None, caller: str) -> None:
    if given not in (None, *PRESETS):
        raise ValueError(f"{caller}: save must be 'input', 'output' or 'mask', got {given!r}")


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
