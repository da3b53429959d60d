"""Operations on constants. These are plain numbers, so nothing here knows of nodes."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, TypeAlias

Number: TypeAlias = float | Fraction

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "neg": operator.neg, "abs": abs,
}  # fmt: skip
_TESTS: dict[str, Callable[..., bool]] = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}

_ROUNDING: ContextVar[Callable[[Number], Number]] = ContextVar("rounding", default=lambda exact: exact)


@contextmanager
def rounding_by(rounded: Callable[[Number], float]) -> Iterator[None]:
    """Arithmetic on constants is exact in a formula. Within this it rounds at each step, as a machine's does."""
    token = _ROUNDING.set(rounded)
    try:
        yield
    finally:
        _ROUNDING.reset(token)


def folded(op: str, values: Sequence[Any]) -> Number | bool | None:
    """The result of `op` on these numbers, or None if it is left to the kernel."""
    if op in _TESTS:
        return _TESTS[op](*values)
    if op not in _ARITHMETIC or (op == "div" and values[1] == 0):
        return None
    if all(math.isfinite(value) for value in values) and (exact := _ARITHMETIC[op](*map(Fraction, values))):
        return _ROUNDING.get()(exact)
    return float(_ARITHMETIC[op](*map(float, values)))  # floats know the sign of a zero
