"""Changing a graph, so that each node still has its fake value and its storage."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.multiprocessing.reductions import StorageWeakRef

from nonlin._frontends.torch import private
from nonlin.torch._compiling import nodes, running
from nonlin.torch._compiling.members import Member, member
from nonlin.torch._compiling.storages import Storages

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "Pow": operator.pow}
GATES = frozenset({"nonlin.swiglu", "nonlin.geglu", "nonlin.reglu"})
# They treat all axes alike, and their results are laid out as their operands are.
_POINTWISE = frozenset({
    "abs", "add", "addcdiv", "addcmul", "and_", "clamp", "clamp_max", "clamp_min", "clip", "cos", "div", "elu", "eq",
    "erf", "exp", "expm1", "ge", "gelu", "gt", "hardsigmoid", "hardswish", "hardtanh", "invert", "le", "leaky_relu",
    "lerp", "log", "log1p", "lt", "masked_fill", "maximum", "minimum", "mish", "mul", "ne", "neg", "or_", "pow",
    "reciprocal", "relu", "relu6", "rsqrt", "rsub", "selu", "sigmoid", "silu", "sin", "softplus", "sqrt", "square",
    "sub", "tanh", "to", "truediv", "where",
})  # fmt: skip


class Stuck(Exception):
    """The rewrite that is being tried cannot be made."""


def require(condition: object) -> None:
    if not condition:
        raise Stuck


def replace(node: Node, other: Any) -> None:
    """By another node, or by a constant."""
    for user in [*node.users]:
        user.args, user.kwargs = substituted(user, {node: other})
    node.graph.erase_node(node)


def made(graph: Graph, function: Any, args: tuple[Any, ...], example: Any, source: Node) -> Node:
    """A new call at the graph's point of insertion, which has its place in the source from another."""
    node = graph.create_node("call_method" if isinstance(function, str) else "call_function", function, args)
    node.meta.update(example_value=example, stack_trace=source.meta.get("stack_trace"))
    return node


def substituted(node: Node, others: Mapping[Node, Any]) -> Any:
    """Its arguments and its keywords, with others in the place of some."""
    return torch.fx.map_arg((node.args, node.kwargs), lambda arg: others.get(arg, arg))


def called(function: Any, args: Any, kwargs: Any) -> Any:
    """What a node's call gives for the fake values of these arguments."""
    args, kwargs = torch.fx.map_arg((args, kwargs), nodes.value)
    return getattr(args[0], function)(*args[1:], **kwargs) if isinstance(function, str) else function(*args, **kwargs)


def is_evident(size: Any) -> bool:
    """Whether it shows if it broadcasts. One that depends on data does not, nor an expression that comes to 1."""
    return isinstance(nodes.symbol(size), int) or (size.node.hint is not None and nodes.hint(size) > 1)


def is_pointwise(member: Node) -> bool:
    return nodes.name(member) in _POINTWISE and not nodes.out_of_place(member) and "memory_format" not in member.kwargs


def share_memory(a: Tensor, b: Tensor) -> bool:
    return bool(StorageWeakRef(a.untyped_storage()) == StorageWeakRef(b.untyped_storage()))


def strides(x: Tensor) -> list[int]:
    """Those that matter, in the call that is being compiled."""
    return [nodes.hint(stride) for size, stride in zip(x.shape, x.stride(), strict=True) if nodes.symbol(size) != 1]


class Editor(GraphAppendingTracer):
    """`editor[node]` stands for a node's tensor, and PyTorch's calls on that become new nodes."""

    def __init__(self, graph: Graph, storages: Storages) -> None:
        super().__init__(graph)
        self.storages = storages
        self.position: dict[Node, int] = {}  # a new node has that of the one which it was put before
        self.section: dict[Node, int] = {}  # the same between two nodes that are not understood, and so are the modes
        self._symbols: dict[Any, Node] = {}
        self._members: dict[Node, Member | str] = {}
        self._made: list[Node] = []
        self._following: Node
        self._is_recorded = False
        section = 0
        for position, node in enumerate(graph.nodes):
            section += not nodes.is_understood(node)
            self.position[node], self.section[node] = position, section
            if node.op == "placeholder" and type(size := nodes.value(node)) is torch.SymInt:
                self._symbols[nodes.symbol(size)] = node

    def __getitem__(self, node: Node) -> Any:
        return Proxy(node, self)

    def calls(self) -> Iterator[Node]:
        """The understood ones, less those that are erased along the way."""
        given = [node for node in self.graph.nodes if node.op.startswith("call") and nodes.is_understood(node)]
        return (node for node in given if node in self.position)

    def member(self, node: Node) -> Member | None:
        if node not in self._members:
            self._members[node] = member(node, self.storages, dropout=True) if node.op.startswith("call") else ""
        return found if isinstance(found := self._members[node], Member) else None

    def is_large(self, node: Node, times: int = 1) -> bool:
        """Whether it is a plain tensor that a kernel would take, so that a few more calls do not matter."""
        if (
            (x := nodes.tensor(node)) is None
            or not private.is_symbolic(x)
            or x.layout is not torch.strided
            or x.is_nested
        ):
            return False
        return all(map(is_evident, x.shape)) and nodes.elements(node) >= times * running.SMALLEST

    @contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Around a rewrite at a tensor. Until it changes an old node, it may get `Stuck`, or a fake call may fail.

        Fake calls ask about strides, and the answers become no guards: a rewrite has to be right for any strides.
        """
        x, self._made = nodes.value(node), []
        self._is_recorded = x.requires_grad
        with ExitStack() as stack:
            stack.enter_context(x.fake_mode)
            stack.enter_context(torch.no_grad())  # or a user's hooks would be asked to save fake tensors
            if x.fake_mode.shape_env is not None:
                stack.enter_context(x.fake_mode.shape_env.suppress_guards())
            self.before(node)
            with suppress(Stuck, RuntimeError):
                yield
        for each in reversed(self._made):
            if each in self.position and not each.users:
                self.replace(each, None)

    def before(self, node: Node) -> None:
        """New nodes go there from now on."""
        self._following = node

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs)

    def replace(self, node: Node, other: Node | None) -> None:
        self.storages.remove(node)
        del self.position[node]
        replace(node, other)

    def merge(self, node: Node, other: Node) -> None:
        """Replaces a tensor by an equal one. Its views become the other's."""
        for view in self.storages[node].nodes[1:]:
            self.storages.remove(view)
            self.storages.add(view, other)
        self.replace(node, other)

    def take_over(self, node: Node, new: Node) -> None:
        """The node makes the new one's call instead of its own, so what is known of its storage still holds."""
        node.op, node.target, node.args, node.kwargs = new.op, new.target, new.args, new.kwargs
        self.storages.hidden.pop(node, None)
        self.changed(node)

    def changed(self, node: Node, example: Tensor | None = None) -> None:
        """After its arguments were, and perhaps its shape with them."""
        self._members.pop(node, None)
        if example is not None:
            node.meta["example_value"] = example
            node.meta.pop("shape", None)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Node:
        example, following = called(target, args, kwargs), self._following
        with self.graph.inserting_before(following):
            node = made(self.graph, target, args, example, following)
        node.kwargs = kwargs
        self.position[node], self.section[node] = self.position[following], self.section[following]
        self._made.append(node)
        first, given = next(nodes.tensors_in(example), None), nodes.tensors_in(nodes.value(args[0]))
        is_view = first is not None and any(share_memory(first, x) for x in given)
        self.storages.add(node, args[0] if is_view else None)
        if self._is_recorded and first is not None and first.is_floating_point() and not first.requires_grad:
            first.requires_grad_(any(getattr(nodes.value(arg), "requires_grad", False) for arg in node.all_input_nodes))
        return node

    def create_arg(self, a: Any) -> Any:
        return super().create_arg(self._size(nodes.symbol(a)) if type(a) is torch.SymInt else a)

    def _size(self, expr: Any) -> Any:
        """Computed from the graph's arguments, so that no tensor has to be kept or written out for it."""
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr in self._symbols:
            return self[self._symbols[expr]]
        require(type(expr).__name__ in _ARITHMETIC)
        return reduce(_ARITHMETIC[type(expr).__name__], map(self._size, expr.args))
