"""Deferred element-wise graphs, in the manner of Hetu and TensorFlow, over the same expressions and kernels.

Arithmetic, `nonlin.math` and any activation give a node when they are applied to one.
"""

from nonlin.graph._executor import Executor
from nonlin.graph._gradients import gradients
from nonlin.graph._node import Node, Variable, constant, ones_like, placeholder, variable, zeros_like
from nonlin.graph._rules import lookup_gradient, register_gradient

__all__ = [
    "Executor",
    "Node",
    "Variable",
    "constant",
    "gradients",
    "lookup_gradient",
    "ones_like",
    "placeholder",
    "register_gradient",
    "variable",
    "zeros_like",
]
