"""Softmax and its logarithms. Each takes the row's maximum off first, so that no exponential overflows."""

from typing import Any

from nonlin import math as m
from nonlin._definition import activation
from nonlin._ir.primitives import rounded, surrogate, typed
from nonlin._ir.reductions import Dims, squeezed
from nonlin._kernels import dtypes
from nonlin.math import Expr


def _peak(x: Expr, dim: Dims) -> Expr:
    return m.stop_gradient(m.amax(x, dim))


def _weighted_sum(x: Expr, weights: Expr, dim: Dims) -> Expr:
    """Something whose tangent is Σ weights·dx."""
    return m.sum(m.with_derivative(0, {x: weights}), dim)


def _in_dtype(function: Any, x: Expr, dim: Dims, dtype: Any) -> Expr:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    if dtypes.BY_NAME.get(name) not in dtypes.FLOATS:
        raise TypeError(f"{function.__name__}: dtype must be {dtypes.ACCEPTED}, got {dtype}")
    return typed(rounded(function(rounded(x, name), dim), name), name)


@activation(save="output", static="dtype")
def softmax(x: Expr, dim: Dims = -1, dtype: Any = None) -> Expr:
    """eˣ / Σ eˣ along `dim`. An element of −inf gets 0, and a row of nothing else NaN.

    Bridle, "Probabilistic Interpretation of Feedforward Classification Network Outputs", 1990.
    """
    if dtype is not None:
        return _in_dtype(softmax, x, dim, dtype)
    powers = m.exp(x - _peak(x, dim))
    y = powers * (1 / m.sum(powers, dim))
    return m.from_output(y, {x: y, _weighted_sum(x, y, dim): -y})


@activation(save="output", static="dtype")
def log_softmax(x: Expr, dim: Dims = -1, dtype: Any = None) -> Expr:
    """x − ln Σ eˣ along `dim`. An element of −inf stays −inf, and a row of nothing else gives NaN."""
    if dtype is not None:
        return _in_dtype(log_softmax, x, dim, dtype)
    shifted = x - _peak(x, dim)
    powers, is_peak = m.exp(shifted), shifted == 0
    # The peak's 1 is summed apart, so that a probability near 1 keeps its small logarithm.
    excess = m.sum(m.where(is_peak, 0, powers), dim) + (m.sum(m.where(is_peak, 1, 0), dim) - 1)
    y = shifted - m.log1p(surrogate(excess, m.sum(powers, dim)))
    return m.from_output(y, {x: 1, _weighted_sum(x, m.exp(y), dim): -1})


@activation(examples={"dim": -1})
def logsumexp(x: Expr, dim: Dims, keepdim: bool = False) -> Expr:
    """ln Σ eˣ along `dim`. It is −inf for a row that is empty or all −inf, and inf for one that holds inf."""
    peak = _peak(x, dim)
    shift = m.where(m.abs(peak) < m.inf, peak, 0)
    y = shift + m.log(m.sum(m.exp(x - shift), dim))
    return y if keepdim else squeezed(y, dim)
