"""An op as standard operations, for torch.export, ONNX and torch.jit.trace, whose programs run without nonlin.

Autograd would get the gradient of those operations wrong: it knows nothing of what a formula declares, takes |x| to be
flat at 0, and leaks NaN out of dead branches. So the value is computed from detached inputs, and each input x comes
back in as − slope·(x.detach() − x), which is 0 and has the right gradient. With reductions that is a chain of such
products, with sums between them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from nonlin._backends.portable import evaluate
from nonlin._backends.portable.slopes import links
from nonlin._frontends.torch import shapes
from nonlin._frontends.torch.library import device_of, element_type, shape_of
from nonlin._frontends.torch.portable import TorchLibrary, with_boolean_masks
from nonlin._ir.expr import Expr, node, select, variable
from nonlin._ir.reductions import loop_sum
from nonlin._kernels.dtypes import DType
from nonlin._kernels.linear import loops_of
from nonlin._kernels.op import Op, derived

Tensor = torch.Tensor


class _StandardLibrary(TorchLibrary):
    def truncate(self, array: Any) -> Any:
        """Veltkamp's split, since neither TorchScript nor most versions of ONNX can reinterpret bits."""
        scaled = array * self.cast(2.0**12 + 1 if array.itemsize == 4 else 2.0**27 + 1, self.dtype_of(array))
        return scaled - (scaled - array)


class _TracedLibrary(_StandardLibrary):
    """torch.jit.trace would record a size as a constant, so tensors stand for their shapes."""

    def broadcast_shape(self, op: Op, args: Sequence[Any]) -> Any:
        return shapes.broadcast_shape(op, args), [
            arg if axis is None else self.halves(arg, axis)[0]
            for arg, axis in zip(args, op.axes, strict=True)
            if isinstance(arg, Tensor)
        ]

    def halves(self, array: Any, axis: int) -> Sequence[Any]:
        return list(array.chunk(2, axis))

    def broadcast(self, array: Any, shape: tuple[Any, ...]) -> Any:
        sizes, models = shape
        return array if shapes.same(shape_of(array), sizes) else torch.broadcast_tensors(array, *models)[0]

    def sum_like(self, array: Any, model: Any) -> Any:
        return array.sum_to_size(model.shape) if isinstance(model, Tensor) else array.sum()

    def loop_sizes(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        assert op.frame is not None
        shapes.broadcast_shape(op, args)
        return op.frame.sizes(self.piece_sizes(op, args))

    def size_as(self, size: Any, dtype: DType) -> Any:
        return self.cast(size, dtype)

    def expand(self, array: Any, shape: Sequence[Any]) -> Any:
        return array.expand(shape)


def free_to_grow(given: Sequence[Sequence[int]]) -> list[tuple[int | None, ...]]:
    """A trace is often made of one sample and run on many. So an axis that is 1 in all of these has an unknown size."""
    rank = max(map(len, given))
    ones = {k for k in range(-rank, 0) if all(shape[k] == 1 for shape in given if len(shape) >= -k)}
    return [tuple(None if k in ones and len(s) == rank else s[k] for k in range(-len(s), 0)) for s in given]


@derived
def _with_slopes(op: Op, moving: tuple[int, ...]) -> tuple[Op, bool]:
    """The op with a zero step as a further input for each input in `moving`, and whether its slopes vary with those."""
    steps = [(variable(f"step[{position}]"), op.axes[position]) for position in moving]
    frame = op.frame and op.reframed([op.frame.inputs[position] for position in moving], op.frame.outputs)
    widened = op.with_inputs(steps, frame=frame)
    tangents = {
        piece: step
        for k, position in enumerate(moving, len(op.inputs))
        for piece, step in zip(op.pieces(position), widened.pieces(k), strict=True)
    }
    leaves, wrapped = (*tangents,), {each for each in op.outputs if each.op in ("join", "typed")}
    found = links(op, tuple(y for each in op.outputs for y in (each.args if each in wrapped else [each])), leaves)
    for expr, own in found.items():
        # inf·0 would spoil the value.
        terms = [select(abs(slope) < math.inf, slope, 0) * tangents[below] for below, slope in own]
        tangents[expr] = loop_sum(sum(terms[1:], terms[0]), loops_of(expr))

    def attached(y: Expr) -> Expr:
        return y - tangents[y] if y in tangents else y

    outputs = tuple(
        node(each.op, tuple(map(attached, each.args)), each.attr) if each in wrapped else attached(each)
        for each in op.outputs
    )
    slopes = tuple(link.slope for own in found.values() for link in own)
    return replace(widened, outputs=outputs), not {*leaves, *links(op, slopes, leaves)}.isdisjoint(slopes)


def _step(x: Tensor, curved: bool) -> Tensor:
    """0, with derivative −1. The program has no second derivatives, so where they are not 0 it gives inf or NaN."""
    step = torch.where(x.isfinite(), x.detach() - x, 0)
    return step + step**1.5 if curved else step


def run(op: Op, args: Sequence[Any]) -> list[Tensor]:
    tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, Tensor)}
    for position, tensor in tensors.items():
        element_type(op, position, tensor.dtype)
    library = (_TracedLibrary if torch.jit.is_tracing() else _StandardLibrary)(device_of(args))
    values = [arg.detach() if isinstance(arg, Tensor) else arg for arg in with_boolean_masks(op, args)]
    if torch.onnx.is_in_onnx_export():
        library.lacks = frozenset({"expm1", "log1p", "tanh", "max"})  # the first two become eˣ − 1 and ln(1 + x)
    elif args[0].is_floating_point():
        moving = tuple(position for position, tensor in tensors.items() if tensor.is_floating_point())
        op, curved = _with_slopes(op, moving)
        values += [_step(tensors[position], curved) for position in moving]
    return evaluate(op, values, library)
