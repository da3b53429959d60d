"""What one call of the operation table does. It is made once for each layout of its operands, on zeros, and watched."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from nonlin._frontends.torch import devices, private
from nonlin._operations.calls import torch_entry
from nonlin.torch._compiling import nodes
from nonlin.torch._compiling.members import Member, taken_alone
from nonlin.torch._compiling.stretches import Slot

_BUILT_IN = frozenset({BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType})
FUNCTIONS = _BUILT_IN | {FunctionType}  # any other callable may be anyone's, and have no hash
_LAYOUT_ALONE = frozenset({"contiguous", "clone"})  # a waiting call's strides are only a guess


class Form(NamedTuple):
    """All that a call depends on in a tensor, but for its values."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    is_weight: bool = False

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


_new = tuple.__new__  # which takes a third of the time of Form itself


def form_of(x: Tensor) -> Form:
    return _new(Form, (x.dtype, x.shape, x.stride(), x.device, x.requires_grad, type(x) is not Tensor))


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    function: Any
    args: tuple[Any, ...]  # constants, and a `Slot` for each operand; those with keywords come last
    keywords: tuple[str, ...]
    operands: tuple[Form | float, ...]  # a number stands for any
    result: Form
    kept: frozenset[int]  # the operands that autograd saves for it, and −1 for its result
    hidden: int  # the bytes that it saves besides
    writes: bool  # its result, into its first operand
    updates: tuple[int, ...]  # the operands that are running statistics
    member: Member | None  # None if it returns its first operand as it is

    def __call__(self, operands: Sequence[Any]) -> Any:
        return _called(self.function, self.args, self.keywords, operands)

    def node(self, graph: fx.Graph, operands: Sequence[fx.Node]) -> fx.Node:
        return _node(graph, self.function, self.args, self.keywords, operands, self.result)


def _called(function: Any, given: Sequence[Any], keywords: Sequence[str], operands: Sequence[Any]) -> Any:
    args = [operands[each.number] if type(each) is Slot else each for each in given]
    count = len(args) - len(keywords)
    return function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))


def _with_example(node: fx.Node, form: Form | float) -> fx.Node:
    node.meta["example_value"] = form
    if isinstance(form, Form):
        options: Any = {"dtype": form.dtype, "device": "meta", "requires_grad": form.requires_grad}
        node.meta["example_value"] = torch.empty_strided(form.shape, form.strides, **options)
    return node


def placeholder(graph: fx.Graph, form: Form | float) -> fx.Node:
    return _with_example(graph.placeholder("v"), form)


def _node(graph: fx.Graph, function: Any, args: Any, keywords: Any, operands: Any, result: Form) -> fx.Node:
    made = _called(lambda *args, **kwargs: graph.call_function(function, args, kwargs), args, keywords, operands)
    return _with_example(made, result)


def is_genuine(function: Any) -> bool:
    """False for a wrapper that someone has put in the place of PyTorch's function."""
    if (code := getattr(function, "__code__", None)) is None:
        return type(function) in _BUILT_IN
    return bool(code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep))


def _zeros(form: Form | float) -> Any:
    """No leaf, so that a call may write to it."""
    if not isinstance(form, Form):
        return form
    extent = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.strides, strict=True))
    base = torch.zeros(extent, dtype=form.dtype, device=form.device, requires_grad=form.requires_grad)
    return base.clone().as_strided(form.shape, form.strides)


def _watched(call: Callable[..., Any], forms: Sequence[Any], is_recorded: bool, autocast: Any) -> tuple[Any, ...]:
    """On a new thread, which has none of the caller's modes and hooks."""
    operands, saved, device = (
        [*map(_zeros, forms)],
        list[Tensor](),
        next(each.device for each in forms if type(each) is Form),
    )
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor),
        torch.set_grad_enabled(is_recorded),
        torch.autocast(device.type, autocast) if autocast else nullcontext(),
    ):
        try:
            return operands, call(operands), [each.untyped_storage() for each in saved]
        except Exception:  # the real call will say why
            return operands, None, []
        finally:
            saved.clear()


@lru_cache(maxsize=8192)
def probed(functions: tuple[Any, ...], items: tuple[Any, ...], keywords: tuple[str, ...], modes: Any) -> Call | None:
    """None unless a kernel can take its place. `functions` has the callable, then what that leads to.

    An item is a Form, None for a number that varies, or a constant's type and value. `modes` are whether
    gradients are on, and autocast's dtype.
    """
    function, name = functions[0], functions[0].__name__
    forms = [0.5 if each is None else each for each in items if each is None or type(each) is Form]
    slots = map(Slot, range(len(forms)))
    args = tuple(next(slots) if each is None or type(each) is Form else _constant(*each) for each in items)
    tensors = [each for each in forms if type(each) is Form]
    if not all(map(is_genuine, functions)) or name in _LAYOUT_ALONE or "memory_format" in keywords:
        return None
    if len({each.device for each in tensors}) > 1 or not all(each.shape.numel() for each in tensors):
        return None
    if not all(each.dtype.is_floating_point or each.dtype is torch.bool for each in tensors):
        return None
    graph = fx.Graph()
    inputs = [placeholder(graph, each) for each in forms]
    if _draws(function, node := _node(graph, function, args, keywords, inputs, tensors[0])):
        return None
    call = partial(_called, function, args, keywords)
    operands, y, saved = private.on_a_new_thread(partial(_watched, call, forms, *modes))
    if type(y) is not Tensor or y.device != tensors[0].device or not devices.serving(y):
        return None
    places = {x.untyped_storage().data_ptr(): k for k, x in enumerate(operands) if isinstance(x, Tensor)}
    writes, member = nodes.out_of_place(_with_example(node, form_of(y))) is not None, None
    if writes or y is not operands[0]:
        node.meta.pop("shape", None)
        is_view = y.untyped_storage().data_ptr() in places and not writes
        if is_view or isinstance(found := taken_alone(node, dropout=False), str):
            return None
        member = found
    places[y.untyped_storage().data_ptr()] = -1
    kept = frozenset(places[each.data_ptr()] for each in saved if each.data_ptr() in places)
    hidden = sum(each.nbytes() for each in saved if each.data_ptr() not in places)
    updates = tuple(map(inputs.index, nodes.updated(node)))
    return Call(function, args, keywords, (*forms,), form_of(y), kept, hidden, writes, updates, member)


def _constant(kind: type, value: Any, *_: str) -> Any:
    return [*value] if kind is list else value


def _draws(function: Any, node: fx.Node) -> bool:
    """A probe must not move the generator."""
    if function is torch.nn.functional.dropout:
        return not nodes.dropout_is_idle(node) or bool(nodes.out_of_place(node))
    return "rrelu" in function.__name__ and nodes.argument(node, 3, "training", False) is not False


def is_in_table(function: Any) -> bool:
    return type(function) in FUNCTIONS and torch_entry(function) is not None
