"""`torch.ops.nonlin.run`: any op as one operator, for all that works through PyTorch's dispatcher.

Its first argument names the op by a digest of what it computes, so that no cache of compiled graphs, in memory or on
disk, can confuse two formulas. Its kernels are registered by `execute`, `frontend` and `batching`.
"""

import hashlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from nonlin._frontends.torch import shapes
from nonlin._frontends.torch.library import device_of
from nonlin._ir.walk import topological
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, derived

Tensor = torch.Tensor
Kind = str | tuple[DType, int]  # "tensor", "number", or the dtype and rank of an Operand

LIBRARY = torch.library.Library("nonlin", "FRAGMENT")
LIBRARY.define(
    "run(str name, Tensor[] tensors, float[] numbers, SymInt[] layouts) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
RUN = torch.ops.nonlin.run.default

_named: dict[str, tuple[Op, tuple[Kind, ...]]] = {}  # never emptied, since a graph holds nothing but the name


@derived
def _name(op: Op, kinds: tuple[Kind, ...]) -> str:
    roots = [*op.inputs, *op.outputs, *(each.condition for each in op.requirements)]
    numbers = {expr: number for number, expr in enumerate(topological(roots))}
    nodes = [(expr.op, expr.attr, *[numbers[arg] for arg in expr.args]) for expr in numbers]
    options = (op.like, op.axes, op.parameters, op.unbroadcast, op.high, op.integers)
    text = repr((nodes, [numbers[root] for root in roots], [each.message for each in op.requirements], options, kinds))
    name = f"{op.name}:{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    _named.setdefault(name, (op, kinds))
    return name


def flatten(op: Op, args: Sequence[Any]) -> tuple[str, list[Tensor], list[float], list[int]]:
    """The operator's arguments."""
    kinds: list[Kind] = []
    tensors, numbers, layouts = [], [], []
    for arg in args:
        if isinstance(arg, Tensor):
            kinds.append("tensor")
            tensors.append(arg)
        elif isinstance(arg, Operand):
            kinds.append((arg.dtype, len(arg.shape)))
            layouts += [*arg.shape, *arg.strides]
        else:
            kinds.append("number")
            numbers.append(float(arg))
    return _name(op, tuple(kinds)), tensors, numbers, layouts


def unflatten(
    name: str, tensors: Sequence[Any], numbers: Sequence[Any], layouts: Sequence[int]
) -> tuple[Op, list[Any]]:
    if name not in _named:
        raise ValueError(f"nonlin.run: {name} was traced in another process; use torch.export to save a program")
    op, kinds = _named[name]
    values, sizes = {"tensor": iter(tensors), "number": iter(numbers)}, iter(layouts)
    return op, [
        next(values[kind])
        if isinstance(kind, str)
        else Operand(kind[0], tuple(islice(sizes, kind[1])), tuple(islice(sizes, kind[1])))
        for kind in kinds
    ]


def call(op: Op, args: Sequence[Any]) -> list[Tensor]:
    results: list[Tensor] = RUN(*flatten(op, args))
    return results


@torch.library.register_fake(RUN, lib=LIBRARY)  # type: ignore[untyped-decorator]
def _without_data(*arguments: Any) -> list[Tensor]:
    op, args = unflatten(*arguments)
    return shapes.empty_results(op, args, device_of(args))
