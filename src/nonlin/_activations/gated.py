"""Gated linear units: an activation of one array times another."""

from collections.abc import Callable

from nonlin import math as m
from nonlin._activations.rectifiers import relu
from nonlin._activations.self_gated import gelu, silu
from nonlin._definition import activation
from nonlin.math import Expr


def _gated(f: Callable[[Expr], Expr], gate: Expr, up: Expr | None) -> Expr:
    if up is None:
        gate, up = m.halves(gate)
    return f(gate) * up


@activation
def glu(x: Expr, dim: int = -1) -> Expr:
    """The first half of x along `dim`, times σ of the second half. Smooth. Tends to 0 and to the first half.

    Dauphin et al., "Language Modeling with Gated Convolutional Networks", 2016.
    """
    up, gate = m.halves(x, dim)
    return m.sigmoid(gate) * up


@activation(inputs=2)
def swiglu(gate: Expr, up: Expr | None = None) -> Expr:
    """silu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    return _gated(silu, gate, up)


@activation(inputs=2)
def geglu(gate: Expr, up: Expr | None = None, approximate: str = "none") -> Expr:
    """gelu(gate, approximate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    return _gated(lambda x: gelu(x, approximate), gate, up)


@activation(inputs=2)
def reglu(gate: Expr, up: Expr | None = None) -> Expr:
    """relu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Slope 0 at gate = 0.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    return _gated(relu, gate, up)
