"""The portable backend: an op evaluated with an array library's own operations.

It serves the libraries and devices that have no compiled kernel. It starts from the expression before lowering,
because a compiler such as XLA rewrites (x + M) − M to x, which lowered code does not survive.
"""

from nonlin._backends.portable.evaluate import Evaluation, evaluate, evaluate_expressions
from nonlin._backends.portable.library import Library

__all__ = ["Evaluation", "Library", "evaluate", "evaluate_expressions"]
