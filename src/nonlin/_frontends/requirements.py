"""Check a call's parameters against what its formula requires."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin._backends.portable import Library, evaluate_expressions
from nonlin._frontends.numpy_library import NUMPY
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import inputs_of
from nonlin._kernels import dtypes
from nonlin._kernels.op import Op, derived

_REMEMBERED = 256  # sets of Python numbers, for each op, that are known to be valid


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
    for requirement, positions in requirements:
        values = [args[position] for position in positions]
        numbers = all(isinstance(value, int | float) for value in values)
        key = (id(requirement), wide, *values)
        reader = NUMPY if numbers else library
        if reader is None or (numbers and key in passed):
            continue
        inputs = {op.inputs[position]: args[position] for position in positions}
        dtype = dtypes.FLOAT64 if wide or op.high else dtypes.FLOAT32
        with np.errstate(all="ignore"):
            holds = bool(evaluate_expressions([requirement.condition], inputs, reader, dtype)[0].all())
        if not holds:
            given = ", ".join(f"{op.names[position]}={_brief(args[position], dtype)}" for position in positions)
            return f"{op.name}: {requirement.message}, got {given}"
        if numbers:
            if len(passed) >= _REMEMBERED:
                passed.clear()
            passed.add(key)
    return None


def check(op: Op, args: Sequence[Any], wide: bool, library: Library | None) -> None:
    if message := violation(op, args, wide, library):
        raise ValueError(message)


def _brief(value: Any, dtype: dtypes.DType) -> str:
    if not isinstance(value, int | float):
        return f"an array from {float(value.min()):g} to {float(value.max()):g}" if all(value.shape) else "[]"
    return f"{value!r} (0 in {dtype.name})" if value and dtype.size == 4 and abs(value) < 2**-150 else repr(value)
