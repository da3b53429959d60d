"""The nodes that take a coefficient vector apart, and put its gradient together."""

from collections.abc import Sequence
from typing import Any

from nonlin.graph._devices import Shape
from nonlin.graph._node import Node, zeros_like


class Entry(Node):
    """One of the `count` entries along the input's first axis."""

    def __init__(self, vector: Node, index: int, count: int) -> None:
        super().__init__([vector], op_name="entry")
        self._index, self._count = index, count

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        output_val[...] = input_vals[0][self._index]

    def gradient(self, output_grad: Any) -> list[Node]:
        return [Stack([output_grad if index == self._index else zeros_like(self) for index in range(self._count)])]

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        if tuple(shape := input_shapes[0])[:1] != (self._count,):
            raise ValueError(f"{self.inputs[0].name} must keep its {self._count} entries, got shape {tuple(shape)}")
        return tuple(shape[1:])


class Stack(Node):
    """The inputs, along a new first axis."""

    def __init__(self, entries: Sequence[Node]) -> None:
        super().__init__(entries, op_name="stack")

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        for index, value in enumerate(input_vals):
            output_val[index] = value

    def gradient(self, output_grad: Any) -> list[Node]:
        return [Entry(output_grad, index, len(self.inputs)) for index in range(len(self.inputs))]

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        if len(shapes := {tuple(shape) for shape in input_shapes}) > 1:
            raise ValueError(f"entries that are stacked must have one shape, got {sorted(shapes)}")
        return len(input_shapes), *input_shapes[0]
