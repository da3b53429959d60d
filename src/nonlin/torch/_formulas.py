"""Catalog functions in the form that other libraries give them, so that their checkpoints mean the same here."""

from nonlin import math as m
from nonlin._activations import xielu
from nonlin._definition import activation
from nonlin.math import Expr


@activation
def capped_xielu(x: Expr, alpha_p: Expr, alpha_n: Expr, beta: Expr, eps: Expr) -> Expr:
    """xielu with the argument of expm1 capped at eps, as in transformers. On (eps, 0] the slope is beta − alpha_n."""
    capped = alpha_n * (m.expm1(eps) - x) + beta * x
    return m.where((x > eps) & (x <= 0), capped, xielu(x, alpha_p, alpha_n, beta))
