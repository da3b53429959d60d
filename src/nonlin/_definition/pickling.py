"""How an activation is pickled."""

from typing import Any


def reduced(activation: Any) -> str | tuple[Any, ...]:
    """By name, as a function is."""
    return str(activation.__qualname__)
