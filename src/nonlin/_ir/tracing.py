"""What a formula declares on the side while it is being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

from nonlin._ir.expr import METER, Expr, FormulaError

MAX_OPERATIONS = 1000
_MAX_STEPS = 50 * MAX_OPERATIONS  # constants, repeats and declared slopes take steps but are no operations


class Requirement(NamedTuple):
    """A condition on a call's parameters, and what to say when it fails."""

    condition: Expr
    message: str


_requirements: ContextVar[list[Requirement]] = ContextVar("requirements")


def too_large() -> FormulaError:
    return FormulaError(
        f"a formula has at most {MAX_OPERATIONS:,} operations, those of the activations that it calls included: "
        "split it into several activations"
    )


@contextmanager
def tracing() -> Iterator[list[Requirement]]:
    """Collect what a formula requires, and stop one that is far past the size limit without waiting for its end."""
    collected: list[Requirement] = []
    steps = count()

    def meter() -> None:
        if next(steps) > _MAX_STEPS:
            raise too_large()

    tokens = _requirements.set(collected), METER.set(meter)
    try:
        yield collected
    finally:
        _requirements.reset(tokens[0])
        METER.reset(tokens[1])


def require(condition: Expr, message: str) -> None:
    collected = _requirements.get(None)
    if collected is None:
        raise FormulaError("m.require belongs inside a formula under @nonlin.activation")
    collected.append(Requirement(condition, message))
