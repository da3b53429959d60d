"""The node that stands for an element-wise op: arithmetic, a function of `nonlin.math`, an activation or a gradient."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

from nonlin._ir.expr import FALSE, ONE, ZERO, Expr, FormulaError, node, real, select, variable
from nonlin._ir.primitives import surrogate
from nonlin._ir.walk import variables
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.fusion import Spec, Step, read_inputs
from nonlin._kernels.layout import NUMBER, dense, output_type, result_type, results_of
from nonlin._kernels.op import Op, derived, parts, vjp
from nonlin.graph._devices import Device, Shape
from nonlin.graph._node import Node, as_node, placeholder


class Operation(Node):
    """`args` has a node or a Python number for each input of `op`, which has one output.

    The first `deciding` of them decide the dtype. The output is proportional to each of those at `factors`.
    """

    def __init__(
        self, op_name: str, op: Op, args: Sequence[Node | float], deciding: int = 1, factors: tuple[int, ...] = ()
    ) -> None:
        super().__init__([arg for arg in args if isinstance(arg, Node)], op_name=op_name)
        self._op, self._args, self._deciding, self._factors = op, tuple(args), deciding, factors
        self._positions = [position for position, arg in enumerate(args) if isinstance(arg, Node)]
        self._is_zero = all(part is ZERO for part in parts(op.outputs[0]))

    def __getstate__(self) -> dict[str, Any]:
        """Without kernels."""
        return {key: value for key, value in vars(self).items() if key != "_alone"} | {"_op": replace(self._op)}

    def compute(self, input_vals: Sequence[Any], output_val: Any, stream_handle: Any = None) -> None:
        self._check_count("input_vals", input_vals)
        twin, executor = self._alone
        twin.ctx = self.ctx
        executor._run(dict(zip(twin.inputs, input_vals, strict=True)), stream_handle, (output_val,))

    @cached_property
    def _alone(self) -> tuple[Node, Any]:
        """The same op on placeholders, and its executor."""
        from nonlin.graph._executor import Executor

        args = [placeholder(arg.name) if isinstance(arg, Node) else arg for arg in self._args]
        twin = Operation(self.op_name, self._op, args, self._deciding)
        twin.name = self.name
        for fresh, original in zip(twin.inputs, self.inputs, strict=True):
            fresh._is_condition = original._is_condition
        return twin, Executor([twin])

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
            found.append(Operation(name, _gradient_op(self._op, position, factors), args, self._deciding, factors))
            found[-1].ctx = self.ctx
        return found


@derived
def _gradient_op(op: Op, position: int, factors: tuple[int, ...]) -> Op:
    """A gradient that arrives as 0 leaves as 0. Otherwise the NaN of a branch that `where` did not take would leak."""
    backward = vjp(op, (position,))
    if len(factors) == 1 and backward.used.issubset(factors):
        return backward
    zero = [reduce(Expr.__and__, (piece == 0 for piece in backward.pieces(each))) for each in factors]
    dead, output = reduce(Expr.__or__, zero, FALSE), backward.outputs[0]
    guarded = tuple(surrogate(select(dead, 0, part), part) for part in parts(output))
    return replace(backward, outputs=(node("join", guarded, output.attr) if output.op == "join" else guarded[0],))


def _op(name: str, inputs: Sequence[Expr], output: Expr, like: int | None = None) -> Op:
    return Op(name, tuple(inputs), (output,), like=(like,), axes=(None,) * len(inputs))


def lift(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    """Trace a function of expressions. Numbers are constants of the trace, as they are in a formula."""
    inputs: dict[Expr, Node] = {}

    def traced(key: int | str, value: Any) -> Any:
        is_array = isinstance(value, list | tuple) or (hasattr(value, "shape") and not isinstance(value, numbers.Real))
        if not is_array and not isinstance(value, Node):
            if isinstance(value, Expr) and variables([value]):
                raise FormulaError("a formula cannot capture a graph node: make it an argument and pass it in the call")
            if not isinstance(value, numbers.Real | Expr | None):
                raise TypeError(f"{name}: takes graph nodes, arrays and numbers, got {type(value).__name__}")
            return value
        leaf = variable(f"input {len(inputs) + 1}")
        inputs[leaf] = as_node(value)
        return leaf != 0 if name == "where" and key in (0, "condition") else leaf

    result = function(*map(traced, range(len(args)), args), **{key: traced(key, kwargs[key]) for key in kwargs})
    operation = Operation(name, _op(name, list(inputs), real(result)), list(inputs.values()), len(inputs))
    operation._is_condition = result.is_condition
    return operation


_VALUE, _MODEL = variable("value"), variable("model")
_ONES, _ZEROS = _op("ones_like", [_MODEL], ONE), _op("zeros_like", [_MODEL], ZERO)
_SUM = _op("sum_like", [_VALUE, _MODEL], _VALUE, like=1)


def ones_like(model: Node) -> Node:
    """Ones in the shape and dtype of a node, which is not computed for it."""
    return Operation(_ONES.name, _ONES, [as_node(model)])


def zeros_like(model: Node) -> Node:
    """Zeros in the shape and dtype of a node, which is not computed for it."""
    return Operation(_ZEROS.name, _ZEROS, [as_node(model)])


def sum_like(value: Node, model: Node) -> Node:
    """`value`, summed over the axes along which `model` is broadcast against it."""
    return Operation(_SUM.name, _SUM, [value, model], deciding=2)
