"""The `name` that TensorFlow's and Paddle's operators take."""

from typing import Any

from nonlin.graph import Node


def named(result: Any, name: str | None) -> Any:
    """An array has no name to set, as in those systems' eager modes."""
    if name is not None and isinstance(result, Node):
        result.name = name
    return result
