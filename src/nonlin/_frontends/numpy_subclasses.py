"""Subclasses of NumPy's array keep their type as they do through a ufunc, and masked arrays keep their masks."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from nonlin._backends.portable.loops import Loops
from nonlin._frontends.base import Frontend
from nonlin._frontends.numpy_library import NUMPY
from nonlin._ir.expr import Expr, node, select, variable
from nonlin._ir.reductions import FOLDS
from nonlin._ir.walk import topological
from nonlin._kernels.frames import Frame, span_of
from nonlin._kernels.layout import broadcast_shape
from nonlin._kernels.op import Op, derived, parts


def is_subclassed(value: Any) -> bool:
    return isinstance(value, np.ndarray) and type(value) is not np.ndarray


def is_masked(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


@derived
def _blind(op: Op, in_parameters: bool) -> Op:
    """`op` with the mask as its last input. What is hidden adds nothing to a gradient, and breaks no requirement."""
    mask = variable("mask[numpy]")

    def cleared(output: Expr) -> Expr:
        pieces = tuple(select(mask != 0, 0, part) for part in parts(output))
        return node("join", pieces, output.attr) if output.op == "join" else pieces[0]

    outputs = tuple(each if like is None else cleared(each) for each, like in zip(op.outputs, op.like, strict=True))
    excused = tuple(each._replace(condition=each.condition | (mask != 0)) for each in op.requirements)
    blind = replace(op, outputs=outputs, requirements=excused if in_parameters else op.requirements)
    return blind.with_inputs([(mask, None)])


def _hidden(op: Op, args: Sequence[Any], masked: Sequence[int]) -> Any:
    """Where any of the values that go into an element is masked."""
    masks: list[Any] = []
    for position in masked:
        mask, axis = args[position].mask, op.axes[position]
        masks += [mask] if axis is None else NUMPY.halves(mask, axis)
    return np.broadcast_to(reduce(np.logical_or, masks), broadcast_shape(op, [*map(np.shape, args)]))


def _mask_of(op: Op, index: int, hidden: Any, args: Sequence[Any]) -> Any:
    """A sum is masked where all its terms are."""
    axis, like = op.output_axis(index), op.like[index]
    if axis is not None:
        hidden = NUMPY.join([hidden, hidden], axis if axis < 0 else axis - args[0].ndim)
    return hidden if like is None else NUMPY.sum_like(~hidden, args[like]) == 0


def _masks_in(frame: Frame, op: Op, args: Sequence[Any], masked: Sequence[int]) -> list[Any]:
    """Those of the results. A reduction would take in what is hidden, so then nothing may be."""
    loops, masks = Loops(frame, NUMPY.loop_sizes(op, args), NUMPY), list[Any]()
    hiding = [position for position in masked if args[position].mask.any()]
    if hiding and any(expr.op in (*FOLDS, "loop_count") for expr in topological(op.outputs)):
        raise ValueError(
            f"{op.name}: {op.names[hiding[0]]} has masked or missing elements, which a reduction does not skip; "
            "fill them first"
        )
    for index, view in enumerate(frame.outputs):
        hidden: Any = np.False_
        for k in hiding:
            if span_of(frame.inputs[k]) <= span_of(view):
                pieces = [args[k].mask] if (axis := op.axes[k]) is None else NUMPY.halves(args[k].mask, axis)
                hidden = hidden | loops.viewed(reduce(np.logical_or, pieces), frame.inputs[k])
        hidden, axis = loops.placed(hidden, view), op.output_axis(index)
        masks.append(hidden if axis is None else NUMPY.join([hidden, hidden], axis))
    return masks


def _wrapped(result: Any, models: Sequence[Any]) -> Any:
    model = next(filter(is_masked, models), models[0])
    return model.__array_wrap__(result) if is_subclassed(model) else result


def apply(frontend: Frontend, op: Op, args: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
    plain, targets = ([np.asarray(each) if is_subclassed(each) else each for each in group] for group in (args, out))
    masked = [k for k, arg in enumerate(args) if is_masked(arg) and arg.mask is not np.ma.nomask]
    masks: list[Any] = [False] * len(op.outputs)
    if masked:
        if not all(map(is_masked, out)):
            raise TypeError(f"{op.name}: out must be a masked array, as {op.names[masked[0]]} is, got a plain one")
        if op.frame is not None:
            masks = _masks_in(op.frame, op, args, masked)
        else:
            hidden = _hidden(op, args, masked)
            masks = [_mask_of(op, index, hidden, args) for index in range(len(masks))]
            op, plain = _blind(op, masked != [0]), [*plain, hidden]
    values = frontend.apply(op, plain, targets)
    results = out or [_wrapped(value, [args[like or 0], *args]) for value, like in zip(values, op.like, strict=True)]
    for result, mask in zip(results, masks, strict=True):
        if masked or (out and is_masked(result)):
            result.mask = mask
    return results
