"""An activation that is called on a node gives a node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nonlin._frontends import requirements
from nonlin._frontends.base import Frontend
from nonlin._kernels.op import Op, derived, on_reals
from nonlin.graph._channels import Channels
from nonlin.graph._devices import Shape, as_array, is_tensor
from nonlin.graph._node import Constant, Node, Operation, constant, zeros_like
from nonlin.graph._vectors import Entry, Stack


class _Reshape(Node):
    """The first input, in a shape that follows from its own and the second's."""

    def __init__(self, value: Node, model: Node, rule: Callable[[Shape, Shape], Shape]) -> None:
        super().__init__([value, model], op_name="reshape")
        self._rule = rule

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        output_val[...] = input_vals[0].reshape(output_val.shape)

    def gradient(self, output_grad: Any) -> list[Node]:
        return [_Reshape(output_grad, self.inputs[0], _as_model), zeros_like(self.inputs[1])]

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        return self._rule(tuple(input_shapes[0]), tuple(input_shapes[1]))

    def _reads(self, position: int) -> bool:
        return position == 0


def _as_model(shape: Shape, model: Shape) -> Shape:
    return model


def _along_channels(shape: Shape, x: Shape) -> Shape:
    if len(shape) != 1:
        return shape
    channels = x[1] if len(x) > 1 else 1
    if shape[0] not in (1, channels):
        raise ValueError(f"a 1-D per-channel parameter must have size 1 or that of axis 1, {channels}, got {shape[0]}")
    return (shape[0], *[1] * (len(x) - 2)) if x else ()


class _Uniform(Node):
    """Draws from [0, 1) in the shape of the input, afresh in each run."""

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        if is_tensor(output_val):
            output_val.uniform_()
        else:
            output_val[...] = np.random.random_sample(output_val.shape)

    def gradient(self, output_grad: Any) -> list[Node]:
        return [zeros_like(self.inputs[0])]

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        return tuple(input_shapes[0])

    def _reads(self, position: int) -> bool:
        return False


@derived
def _single(op: Op, index: int) -> Op:
    return replace(op, outputs=(op.outputs[index],), like=(op.like[index],))


def _nodes(op_name: str, op: Op, args: Sequence[Any]) -> list[Node]:
    requirements.check(op, args, wide=True, library=None)
    nodes: list[Node] = []
    for index, like in enumerate(op.like):
        node, model = Operation(op_name, _single(on_reals(op), index), args), None if like is None else args[like]
        node._is_condition = index not in op.reals
        per_channel = isinstance(model, _Reshape) and model._rule is _along_channels
        nodes.append(_Reshape(node, args[like or 0].inputs[0], _as_model) if per_channel else node)
    return nodes


class GraphFrontend(Frontend):
    name = "graph nodes"

    def adopt(self, value: Any, like: Any, label: str) -> Node:
        return constant(as_array(value, label))

    def apply(self, op: Op, args: Sequence[Any], out: Sequence[Any] = ()) -> Sequence[Node]:
        if out:
            raise ValueError(f"{op.name}: a graph node takes no out; pass the buffer to the node's compute")
        return _nodes(f"{op.name}_grad", op, args)

    def activate(self, op: Op, args: Sequence[Any], save: str | None = None, inplace: bool = False) -> Sequence[Node]:
        """The executor decides what is stored, so `save` and `inplace` have nothing to change."""
        return _nodes(op.name, op, args)

    def uniform(self, op: Op, x: Any, low: Any, high: Any) -> Any:
        return low + (high - low) * _Uniform([zeros_like(x)], op_name="uniform")

    def length(self, array: Any) -> int | None:
        """Only a constant or a variable has a shape before the graph runs."""
        return super().length(array.value) if isinstance(array, Constant) else None

    def unstack(self, array: Any) -> Sequence[Any]:
        return [Entry(array, index, len(array.value)) for index in range(len(array.value))]

    def stack(self, entries: Sequence[Any], model: Any) -> Any:
        return Stack(entries)

    def along_channels(self, array: Any, x: Any, label: str) -> Any:
        """Shapes are known only when the graph runs."""
        return _Reshape(array, x, _along_channels) if isinstance(array, Node) else array

    def along_unknown_channels(self, args: Sequence[Any], position: int, label: str, rank: Callable[..., Any]) -> Any:
        return self.along_channels(args[position], Channels(args, position, rank), label)

    def reshape(self, array: Any, shape: tuple[int, ...]) -> Any:
        """Asked only of a per-channel parameter's gradient, which `_nodes` has reshaped."""
        return array


FRONTEND = GraphFrontend()
