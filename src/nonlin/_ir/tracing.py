"""What a formula declares on the side while it is being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nonlin._ir.expr import Expr, FormulaError


class Requirement(NamedTuple):
    """A condition on a call's parameters, and what to say when it fails."""

    condition: Expr
    message: str


_requirements: ContextVar[list[Requirement]] = ContextVar("requirements")


@contextmanager
def collecting_requirements() -> Iterator[list[Requirement]]:
    collected: list[Requirement] = []
    token = _requirements.set(collected)
    try:
        yield collected
    finally:
        _requirements.reset(token)


def require(condition: Expr, message: str) -> None:
    collected = _requirements.get(None)
    if collected is None:
        raise FormulaError("m.require belongs inside a formula under @nonlin.activation")
    collected.append(Requirement(condition, message))
