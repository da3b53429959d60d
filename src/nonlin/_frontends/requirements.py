"""Check a call's parameters against what its formula requires."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nonlin._backends.portable import Library, evaluate_expressions
from nonlin._frontends.base import keeps_integers
from nonlin._frontends.numpy_library import NUMPY
from nonlin._ir.expr import Expr
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import inputs_of, topological, values_only
from nonlin._kernels import dtypes
from nonlin._kernels.integers import EXACT
from nonlin._kernels.op import Op, derived

_REMEMBERED = 256  # sets of Python numbers, for each op, that are known to be valid
_EXACT_OPERATIONS: dict[str, Any] = {
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "select": np.where,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
}  # fmt: skip


@derived
def _subjects(op: Op) -> tuple[list[tuple[Requirement, list[int]]], set[tuple[Any, ...]]]:
    """Each requirement with the positions of the inputs that it is about, and the numbers that have passed."""
    positions = {each: position for position, each in enumerate(op.inputs)}
    return [(each, [positions[leaf] for leaf in inputs_of([each.condition])]) for each in op.requirements], set()


@derived
def subjects(op: Op) -> tuple[int, ...]:
    """The positions of the inputs that any requirement is about."""
    return tuple({position for _, positions in _subjects(op)[0] for position in positions})


def violation(op: Op, args: Sequence[Any], wide: bool, library: Library | None) -> str | None:
    """What is wrong, if anything. `wide` says that x is a float64, and parameters are not rounded to float32.

    Arrays are read with `library`. Without one, only Python numbers are checked: reading an array that lives on a
    device, or is being traced, would wait for it or fail.
    """
    requirements, passed = _subjects(op)
    exact = keeps_integers(op, args[0])
    for requirement, positions in requirements:
        values = [args[position] for position in positions]
        numbers = all(isinstance(value, int | float) for value in values)
        key = (id(requirement), wide, exact, *values)
        reader = NUMPY if numbers else library
        if reader is None or (numbers and key in passed):
            continue
        if exact:
            values, reader = [_in_numpy(value, reader) for value in values], NUMPY
        inputs = {op.inputs[position]: value for position, value in zip(positions, values, strict=True)}
        dtype = dtypes.FLOAT64 if wide or exact or op.precision == "high" else dtypes.FLOAT32
        with np.errstate(all="ignore"):
            found = _exactly(requirement.condition, inputs) if exact and any(map(_is_large, values)) else None
            if found is None:
                (found,) = evaluate_expressions([requirement.condition], inputs, reader, dtype)
        if not found.all():
            given = ", ".join(f"{op.names[k]}={_brief(inputs[op.inputs[k]], dtype)}" for k in positions)
            return f"{op.name}: {requirement.message}, got {given}"
        if numbers:
            if len(passed) >= _REMEMBERED:
                passed.clear()
            passed.add(key)
    return None


def _in_numpy(value: Any, library: Library) -> Any:
    if isinstance(value, int | float):
        return value
    return np.asarray(library.cast(value, dtypes.FLOAT64) if library.dtype_of(value).kind == "float" else value)


def _is_large(value: Any) -> bool:
    """Whether a float64 may round it."""
    if isinstance(value, int | float):
        return isinstance(value, int) and abs(value) > EXACT
    return value.dtype.kind in "iu" and value.size > 0 and max(-int(value.min()), int(value.max())) > EXACT


def _exactly(condition: Expr, inputs: Mapping[Expr, Any]) -> Any:
    """On Python's own numbers, which compare without rounding. None for a condition that takes more than that."""
    values = {leaf: np.array(value, object, ndmin=1) for leaf, value in inputs.items()}
    for expr in topological(roots := values_only([condition])):
        if expr.op in _EXACT_OPERATIONS:
            values[expr] = _EXACT_OPERATIONS[expr.op](*[values[arg] for arg in expr.args])
        elif expr.op == "const":
            values[expr] = np.array([Fraction(expr.attr) if math.isfinite(expr.attr) else expr.attr], object)
        elif expr not in values:
            return None
    return values[roots[0]]


def check(op: Op, args: Sequence[Any], wide: bool, library: Library | None) -> None:
    if message := violation(op, args, wide, library):
        raise ValueError(message)


def _brief(value: Any, dtype: dtypes.DType) -> str:
    if not isinstance(value, int | float):
        return f"an array from {float(value.min()):g} to {float(value.max()):g}" if all(value.shape) else "[]"
    return f"{value!r} (0 in {dtype.name})" if value and dtype.size == 4 and abs(value) < 2**-150 else repr(value)
