"""The node, and the three kinds that have no inputs."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nonlin._ir.deferred import Deferred
from nonlin._ir.walk import post_order
from nonlin._kernels.fusion import Spec, Step
from nonlin.graph._devices import Device, Shape, as_array, checked_ctx

_serials = itertools.count()


def _operator(name: str, function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Node]:
    def method(self: Node, *other: Any) -> Node:
        return self._lift(name, function, (*other, self) if reflected else (self, *other), {})

    return method


class Node(Deferred):
    """An array that an `Executor` computes from the nodes in `inputs`, on the device `ctx`.

    For an op of your own, subclass it and define `compute`, `gradient` and `infer_shape`. Its result has the dtype of
    its first input.
    """

    _noun = "a graph node"
    _is_condition = False  # computed as 1 and 0, and handed out as booleans
    _is_zero = False
    _truth: bool | None = None

    def __init__(
        self, inputs: Iterable[Any] = (), ctx: Any = None, *, name: str | None = None, op_name: str | None = None
    ) -> None:
        self.inputs = [as_node(each) for each in inputs]
        inherited = next((each.ctx for each in self.inputs if each.ctx is not None), None)
        self.ctx: Any = inherited if ctx is None else checked_ctx(ctx)
        self.op_name = op_name or type(self).__name__
        self._serial = next(_serials)
        self.name = name or f"{self.op_name}_{self._serial}"

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        """Fill `output_val`, given a value for each input. On a GPU the work goes to `stream_handle`."""
        raise NotImplementedError(f"{self.name}: {type(self).__name__} defines no compute")

    def gradient(self, output_grad: Any) -> list[Node]:
        """A new node for each input: its gradient, given that of this node."""
        from nonlin.graph._gradients import input_gradients

        return input_gradients(self, as_node(output_grad))

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        """This node's shape, given that of each input."""
        raise NotImplementedError(f"{self.name}: {type(self).__name__} defines no infer_shape")

    def _infer(self, specs: Sequence[Spec]) -> Spec:
        if not specs:
            raise ValueError(f"{self.name}: an op needs an input to take its dtype from")
        try:
            return Spec(tuple(self.infer_shape([spec.shape for spec in specs])), specs[0].dtype)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def _reads(self, position: int) -> bool:
        """Whether an input's values matter, or only its shape and dtype."""
        return True

    def _step(self, specs: Mapping[Node, Spec], device: Device) -> Step[Node]:
        args = tuple(each if self._reads(k) else specs[each] for k, each in enumerate(self.inputs))
        return Step(None, args, specs[self].dtype, device)

    @staticmethod
    def _lift(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        from nonlin.graph._operation import lift

        return lift(name, function, args, kwargs)

    def __repr__(self) -> str:
        return f"<Node {self.name}>"

    __add__, __radd__ = _operator("add", operator.add), _operator("add", operator.add, reflected=True)
    __sub__, __rsub__ = _operator("sub", operator.sub), _operator("sub", operator.sub, reflected=True)
    __mul__, __rmul__ = _operator("mul", operator.mul), _operator("mul", operator.mul, reflected=True)
    __pow__, __rpow__ = _operator("pow", operator.pow), _operator("pow", operator.pow, reflected=True)
    __mod__, __rmod__ = _operator("mod", operator.mod), _operator("mod", operator.mod, reflected=True)
    __truediv__, __rtruediv__ = _operator("div", operator.truediv), _operator("div", operator.truediv, reflected=True)
    __floordiv__ = _operator("floordiv", operator.floordiv)
    __rfloordiv__ = _operator("floordiv", operator.floordiv, reflected=True)
    __neg__, __pos__, __abs__ = _operator("neg", operator.neg), _operator("pos", operator.pos), _operator("abs", abs)
    __lt__, __le__ = _operator("lt", operator.lt), _operator("le", operator.le)
    __gt__, __ge__ = _operator("gt", operator.gt), _operator("ge", operator.ge)
    __and__ = __rand__ = _operator("and", lambda a, b: (a != 0) & (b != 0))
    __or__ = __ror__ = _operator("or", lambda a, b: (a != 0) | (b != 0))
    __invert__ = _operator("not", lambda a: a == 0)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compared("eq", operator.eq, other, self is other)

    def __ne__(self, other: object) -> Any:
        return self._compared("ne", operator.ne, other, self is not other)

    def _compared(self, name: str, function: Callable[..., Any], other: Any, truth: bool) -> Any:
        """Between two nodes, Python reads the result as identity, so that `node in nodes` works."""
        if not isinstance(other, Node | numbers.Real) and not hasattr(other, "shape"):
            return NotImplemented
        result = self._lift(name, function, (self, other), {})
        result._truth = truth if isinstance(other, Node) else None
        return result

    def __bool__(self) -> bool:
        return super().__bool__() if self._truth is None else self._truth


class Source(Node):
    """A node whose value is given."""

    def gradient(self, output_grad: Any) -> list[Node]:
        return []


class Placeholder(Source):
    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        raise ValueError(f"{self.name}: a placeholder takes its value from feed_dict")

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        raise ValueError(f"{self.name}: a placeholder takes its shape from feed_dict")


class Constant(Source):
    def __init__(self, value: Any, ctx: Any, name: str | None) -> None:
        super().__init__((), ctx, name=name, op_name=type(self).__name__.lower())
        self._value = as_array(value, f"{self.name}: the value")

    @property
    def value(self) -> Any:
        return self._value

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        output_val[...] = self._value

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        return tuple(self._value.shape)


class Variable(Constant):
    """A node that holds an array. Assign to `value` between runs."""

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = as_array(value, f"{self.name}: the value")


def _checked_name(function: str, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{function}: name comes first and must be a string, got {type(name).__name__}")
    return name


def placeholder(name: str, ctx: Any = None) -> Node:
    """A node whose value, shape and dtype come from the `feed_dict` of each run."""
    return Placeholder((), ctx, name=_checked_name("placeholder", name), op_name="placeholder")


def variable(name: str, value: Any, ctx: Any = None) -> Variable:
    """A node that holds an array, which may be changed between runs through its `value`."""
    return Variable(value, ctx, _checked_name("variable", name))


def constant(value: Any, name: str | None = None, ctx: Any = None) -> Node:
    """A node for an array or a number. The array is not copied."""
    return Constant(value, ctx, name)


def as_node(value: Any) -> Node:
    return value if isinstance(value, Node) else constant(value)


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Every node that `outputs` depend on, once, each after its inputs."""
    return post_order(outputs, lambda node: node.inputs)


def as_nodes(function: str, nodes: Any) -> list[Node]:
    """One node or several, as a list."""
    listed = list(nodes) if isinstance(nodes, Iterable) else [nodes]
    for node in listed:
        if not isinstance(node, Node):
            raise TypeError(f"{function}: takes graph nodes, got {type(node).__name__}")
    return listed
