"""What a formula declares on the side while it is being traced."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nonlin._ir.expr import TRACE, Expr, FormulaError
from nonlin._ir.foreign import operations

MAX_OPERATIONS = 1000
_MAX_STEPS = 50 * MAX_OPERATIONS  # constants, repeats and declared slopes take steps but are no operations


class Requirement(NamedTuple):
    """A condition on a call's parameters, and what to say when it fails."""

    condition: Expr
    message: str


def too_large() -> FormulaError:
    return FormulaError(
        f"a formula has at most {MAX_OPERATIONS:,} operations, those of the activations that it calls included: "
        "split it into several activations"
    )


class Trace:
    """One run of a formula's function."""

    def __init__(self) -> None:
        self.requirements: list[Requirement] = []
        self.translated: set[Expr] = set()  # what calls of PyTorch and NumPy have returned
        self.number: Callable[[Any], float | None] = lambda _: None
        self._steps = 0

    def step(self) -> None:
        """Stop a formula that is far past the size limit without waiting for its end."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise too_large()


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = TRACE.set(trace)
    try:
        if sys.modules.get("torch") is None:
            yield
        else:
            with operations("constants").Constants() as constants:
                trace.number = constants.number
                yield
    finally:
        TRACE.reset(token)


def current(what: str) -> Trace:
    """The innermost trace, which `what` needs."""
    if not isinstance(trace := TRACE.get(), Trace):
        raise FormulaError(f"{what} belongs inside a formula under @nonlin.activation")
    return trace


def require(condition: Expr, message: str) -> None:
    current("m.require").requirements.append(Requirement(condition, message))
