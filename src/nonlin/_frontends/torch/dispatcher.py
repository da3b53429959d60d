"""`torch.ops.nonlin.run`: any op as one operator, for all that works through PyTorch's dispatcher.

Its first argument names the op by a digest of what it computes, so that no cache of compiled graphs, in memory or on
disk, can confuse two formulas. Its kernels are registered by `execute`, `frontend` and `batching`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import torch

from nonlin._frontends.torch import private, shapes
from nonlin._frontends.torch.library import device_of
from nonlin._ir.walk import topological
from nonlin._kernels.dtypes import DType
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, derived
from nonlin._locks import ForkSafeLock

Tensor = torch.Tensor
Kind = str | tuple[DType, int]  # "tensor", "number", or the dtype and rank of an Operand

LIBRARY = torch.library.Library("nonlin", "FRAGMENT")
LIBRARY.define(
    "run(str name, Tensor[] tensors, float[] numbers, SymInt[] layouts) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
RUN = torch.ops.nonlin.run.default


@dataclass(frozen=True, eq=False)
class _Named:
    name: str
    op: Op
    kinds: tuple[Kind, ...]


_named: WeakValueDictionary[str, _Named] = WeakValueDictionary()  # each lives as long as an op of that name
_lock = ForkSafeLock()
_traced: set[_Named] = set()  # or for good, once a graph may hold the name and nothing else


@derived
def _name(op: Op, kinds: tuple[Kind, ...]) -> _Named:
    with _lock:
        _register_fake()
    roots = [*op.inputs, *op.outputs, *(each.condition for each in op.requirements)]
    numbers = {expr: number for number, expr in enumerate(topological(roots))}
    nodes = [(expr.op, expr.attr, *[numbers[arg] for arg in expr.args]) for expr in numbers]
    options = (op.like, op.axes, op.parameters, op.unbroadcast, op.precision, op.integers, op.frame)
    text = repr((nodes, [numbers[root] for root in roots], [each.message for each in op.requirements], options, kinds))
    name = f"{op.name}:{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    return _named.setdefault(name, _Named(name, op, kinds))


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
    named = _name(op, tuple(kinds))
    if private.is_tracing_before_dispatch() or private.dispatch_modes():
        _traced.add(named)
    return named.name, tensors, numbers, layouts


def unflatten(
    name: str, tensors: Sequence[Any], numbers: Sequence[Any], layouts: Sequence[int]
) -> tuple[Op, list[Any]]:
    if (named := _named.get(name)) is None:
        raise ValueError(f"nonlin.run: {name} was traced in another process; use torch.export to save a program")
    op, kinds = named.op, named.kinds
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


def _without_data(*arguments: Any) -> list[Tensor]:
    op, args = unflatten(*arguments)
    return shapes.empty_results(op, args, device_of(args))


@cache
def _register_fake() -> None:
    """Not at import, since PyTorch looks through every loaded module for it, and eager calls do without."""
    torch.library.register_fake(RUN, _without_data, lib=LIBRARY)
