"""Dropout."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin._ir.expr import real
from nonlin._ir.reductions import drawn_like
from nonlin.math import Expr, Real


@activation
def dropout(x: Expr, p: Real = 0.5, training: bool = True, inplace: bool = False) -> Expr:
    """In training, each element is 0 with probability p, and x / (1 − p) otherwise. A dropped element has slope 0.

    Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting", 2014.
    """
    m.require((p >= 0) & (p <= 1), "p must be between 0 and 1")
    if not training:
        return x
    return m.where(drawn_like(m.uniform(0, 1), x) < p, 0, x * (1 / (1 - real(p))))
