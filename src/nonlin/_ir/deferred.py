"""How the functions of `nonlin.math` reach graph nodes, which are defined above them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from nonlin._ir.mistakes import Symbolic

F = TypeVar("F", bound=Callable[..., Any])


class Deferred(Symbolic, ABC):
    """An array that is computed later."""

    @staticmethod
    @abstractmethod
    def _lift(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What a function of expressions gives for these arguments, some of which are deferred."""


def lifted(function: F) -> F:
    """Let a function of expressions take deferred arrays too."""

    @wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Deferred):
                return value._lift(function.__name__, function, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, dispatch)
