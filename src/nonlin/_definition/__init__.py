"""The `activation` decorator, and the object that it makes of a formula."""

from nonlin._definition.activation import Activation
from nonlin._definition.decorator import activation

__all__ = ["Activation", "activation"]
