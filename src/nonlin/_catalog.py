"""The built-in activations by name."""

from nonlin import _activations
from nonlin._definition import Activation


def catalog() -> dict[str, Activation]:
    """Every built-in activation, by name, in alphabetical order."""
    return {name: getattr(_activations, name) for name in _activations.__all__}
