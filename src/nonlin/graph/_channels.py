"""Which axis a 1-D input of a formula runs along, when a call inside the formula takes it as per-channel."""

from collections.abc import Callable, Sequence
from typing import Any

from nonlin.graph._devices import Shape
from nonlin.graph._node import Node, as_node


class Channels(Node):
    """Never computed: it has the shape of an x along whose axis 1 `args[position]` is to run.

    `rank` gives that x's rank from the shapes of `args`, or raises ValueError.
    """

    def __init__(self, args: Sequence[Any], position: int, rank: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__(map(as_node, args), op_name="channels")
        self._position, self._rank = position, rank

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        return (1, *input_shapes[self._position][:1], *[1] * (self._rank(input_shapes) - 2))
