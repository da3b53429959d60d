"""The node and its built-in kinds. They share a module because a node's operators and gradients make operations."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from nonlin._ir import expr
from nonlin._ir.deferred import Deferred
from nonlin._ir.expr import ZERO, Expr, FormulaError, real
from nonlin._ir.walk import post_order, variables
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.fusion import Spec, Step, read_inputs
from nonlin._kernels.layout import NUMBER, dense, output_type, result_type, results_of
from nonlin._kernels.op import Op, parts
from nonlin.graph._devices import Device, Shape, as_array, checked_ctx
from nonlin.graph._ops import ONES, SUM, ZEROS, gradient_op, plain_op
from nonlin.graph._plan import Plan, planned

Rule: TypeAlias = Callable[["Node", "Node"], "Sequence[Node | None] | Node"]

RULES: dict[str, Rule] = {}  # those that users have registered, by op name
_serials = itertools.count()
REDUCTIONS = frozenset({"sum", "mean", "amax"})  # of nonlin.math; a graph has no such ops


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
        rule = RULES.get(self.op_name, derived_rule)
        if rule is derived_rule:
            return list(derived_rule(self, as_node(output_grad)))
        return fitted(self, rule(self, as_node(output_grad)))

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


class Operation(Node):
    """`args` has a node or a Python number for each input of `op`, which has one output.

    The first `deciding` of them decide the dtype. The output is proportional to each of those at `factors`.
    """

    _plan: Plan | None = None  # of `compute`

    def __init__(
        self, op_name: str, op: Op, args: Sequence[Node | float], deciding: int = 1, factors: tuple[int, ...] = ()
    ) -> None:
        super().__init__([arg for arg in args if isinstance(arg, Node)], op_name=op_name)
        self._op, self._args, self._deciding, self._factors = op, tuple(args), deciding, factors
        self._positions = [position for position, arg in enumerate(args) if isinstance(arg, Node)]
        self._is_zero = all(part is ZERO for part in parts(op.outputs[0]))

    def __getstate__(self) -> dict[str, Any]:
        """Without kernels."""
        state = {key: value for key, value in vars(self).items() if key not in ("_alone", "_plan")}
        return state | {"_op": replace(self._op)}

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        self._check_count("input_vals", input_vals)
        twin, out = self._alone, (output_val,)
        given = zip(twin.inputs, input_vals, strict=True)
        values = {each: as_array(value, f"{each.name}: the value") for each, value in given}
        twin.ctx = self.ctx
        plan = self._plan = planned(self._plan, [twin], [twin], None, values, out)
        plan.run(values, stream_handle, out)

    @cached_property
    def _alone(self) -> Node:
        """The same op on placeholders, one for each input even where two are the same node."""
        args = [placeholder(arg.name) if isinstance(arg, Node) else arg for arg in self._args]
        twin = Operation(self.op_name, self._op, args, self._deciding)
        twin.name = self.name
        for fresh, original in zip(twin.inputs, self.inputs, strict=True):
            fresh._is_condition = original._is_condition
        return twin

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> Shape:
        self._check_count("input_shapes", input_shapes)
        operands = [NUMBER] * len(self._args)
        for position, shape in zip(self._positions, input_shapes, strict=True):
            operands[position] = dense(dtypes.FLOAT32, tuple(shape), range(len(shape)))
        try:
            return results_of(self._op, operands)[0].shape
        except ValueError as error:
            given = (f"{each.name} of shape {tuple(s)}" for each, s in zip(self.inputs, input_shapes, strict=True))
            raise ValueError(f"{self.name} cannot take {' and '.join(given)} ({error})") from None

    def _check_count(self, label: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.inputs):
            raise ValueError(f"{self.name}: {label} must have one for each of {self.inputs}, got {len(values)}")

    def _infer(self, specs: Sequence[Spec]) -> Spec:
        result, like = self._result_type(specs), self._op.like[0]
        if like is not None:
            model = specs[self._positions.index(like)].dtype if like in self._positions else dtypes.NUMBER
            result = output_type(self._op, result, model)
        return Spec(self.infer_shape([spec.shape for spec in specs]), result)

    def _result_type(self, specs: Sequence[Spec]) -> DType:
        """The widest float among the deciding inputs. Conditions yield to other arrays, and scalars to both."""
        ranks = [
            2 if not spec.shape else int(each._is_condition) for each, spec in zip(self.inputs, specs, strict=True)
        ]
        first = min(ranks[: self._deciding])
        types = [spec.dtype for spec, rank in zip(specs[: self._deciding], ranks, strict=False) if rank == first]
        floats = {dtype for dtype in types if dtype.kind == "float"}
        if floats == {dtypes.FLOAT16, dtypes.BFLOAT16}:
            return dtypes.FLOAT32
        return result_type(self._op, max(floats, key=lambda dtype: dtype.size, default=types[0]))

    def _reads(self, position: int) -> bool:
        return self._positions[position] in read_inputs(self._op)

    def _step(self, specs: Mapping[Node, Spec], device: Device) -> Step[Node]:
        inputs = iter(super()._step(specs, device).args)
        args = tuple(next(inputs) if isinstance(arg, Node) else arg for arg in self._args)
        return Step(self._op, args, self._result_type([specs[each] for each in self.inputs]), device)

    def _derived_gradient(self, g: Node) -> list[Node]:
        name, args = f"{self.op_name}_grad", (*self._args, g)
        found: list[Node] = []
        for position in self._positions:
            factors = (*(each for each in self._factors if each != position), len(self._args))
            found.append(Operation(name, gradient_op(self._op, position, factors), args, self._deciding, factors))
            found[-1].ctx = self.ctx
        return found


def lift(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    """Trace a function of expressions. Numbers are constants of the trace, as they are in a formula."""
    if name in REDUCTIONS:
        raise TypeError(f"m.{name}: graph nodes cannot be reduced; subclass Node, or call a formula on plain arrays")
    inputs: dict[Expr, Node] = {}

    def traced(key: int | str, value: Any) -> Any:
        is_array = isinstance(value, list | tuple) or (hasattr(value, "shape") and not isinstance(value, numbers.Real))
        if not is_array and not isinstance(value, Node):
            if isinstance(value, Expr) and variables([value]):
                raise FormulaError("a formula cannot capture a graph node: make it an argument and pass it in the call")
            if not isinstance(value, numbers.Real | Expr | None):
                raise TypeError(f"{name}: takes graph nodes, arrays and numbers, got {type(value).__name__}")
            return value
        leaf = expr.variable(f"input {len(inputs) + 1}")
        inputs[leaf] = as_node(value)
        return leaf != 0 if name == "where" and key in (0, "condition") else leaf

    result = function(*map(traced, range(len(args)), args), **{key: traced(key, kwargs[key]) for key in kwargs})
    operation = Operation(name, plain_op(name, list(inputs), real(result)), list(inputs.values()), len(inputs))
    operation._is_condition = result.is_condition
    return operation


def ones_like(model: Node) -> Node:
    """Ones in the shape and dtype of a node, which is not computed for it."""
    return Operation(ONES.name, ONES, [as_node(model)])


def zeros_like(model: Node) -> Node:
    """Zeros in the shape and dtype of a node, which is not computed for it."""
    return Operation(ZEROS.name, ZEROS, [as_node(model)])


def sum_like(value: Node, model: Node) -> Node:
    """`value`, summed over the axes along which `model` is broadcast against it."""
    return Operation(SUM.name, SUM, [value, model], deciding=2)


def fitted(node: Node, found: Any) -> list[Node]:
    """What a user's rule returned, as a node in the shape of each input."""
    listed = list(found) if isinstance(found, list | tuple) else [found]
    if len(listed) != len(node.inputs):
        raise ValueError(f"{node.name}: its gradient must be a node for each of {node.inputs}, got {len(listed)}")
    return [
        zeros_like(model) if each is None or as_node(each)._is_zero else sum_like(as_node(each), model)
        for each, model in zip(listed, node.inputs, strict=True)
    ]


def derived_rule(node: Node, output_grad: Node) -> Sequence[Node]:
    """The gradients that follow from the op's formula."""
    if not isinstance(node, Operation):
        raise NotImplementedError(f"{node.name}: define its gradient method, or register a rule for {node.op_name!r}")
    return node._derived_gradient(output_grad)
