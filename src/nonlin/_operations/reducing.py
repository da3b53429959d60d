"""Reductions, and the functions that are made of them, with PyTorch's values and slopes."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from nonlin import _functions as functions
from nonlin import math as m
from nonlin._ir import primitives, tracing
from nonlin._ir.derivative import differentiated_arguments
from nonlin._ir.expr import ONE, Expr, FormulaError, is_boolean, real
from nonlin._ir.reductions import ANY_SIZE, ONWARD, Dims, broadcast, per_channel, plural, reduced, shaped, squeezed
from nonlin._ir.walk import INPUTS, topological
from nonlin._operations import kinks
from nonlin._operations.axes import Sizes
from nonlin._operations.casts import cast

_ALL = (0, ...)


def _dims(dim: Any) -> Any:
    return _ALL if dim is None or (isinstance(dim, tuple | list) and not dim) else dim


def along(reduction: Callable[[Expr, Dims], Expr], x: Expr, dim: Any, keepdim: Any, dtype: Any = None) -> Expr:
    """A `dtype` rounds the terms, and then the result."""
    if not isinstance(keepdim, numbers.Integral) and not is_boolean(keepdim):
        raise FormulaError(f"keepdim must be True or False, got {keepdim!r}")
    result = cast(reduction(real(cast(x, dtype)), _dims(dim)), dtype)
    return result if keepdim else squeezed(result, _dims(dim))


def _smallest(x: Expr, dim: Dims) -> Expr:
    return -m.amax(-x, dim)


def total(x: Expr, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Expr:
    return along(m.sum, x, dim, keepdim, dtype)


def mean(x: Expr, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Expr:
    return along(m.mean, x, dim, keepdim, dtype)


def amax(x: Expr, dim: Any = None, keepdim: Any = False) -> Expr:
    largest = along(m.amax, x, dim, keepdim)
    return largest != 0 if x.is_condition else largest


def amin(x: Expr, dim: Any = None, keepdim: Any = False) -> Expr:
    smallest = along(_smallest, x, dim, keepdim)
    return smallest != 0 if x.is_condition else smallest


class Indices:
    """What stands for those of max and min. Nothing takes it."""


class _Extremes(NamedTuple):
    values: Expr
    indices: Indices


def _is_detached(x: Expr) -> bool:
    return x.is_condition or not any(expr.op in INPUTS for expr in topological([x], differentiated_arguments))


def extremum(of_two: Callable[[Expr, Expr], Expr], of_all: Callable[..., Expr]) -> Callable[..., Any]:
    """torch.max or torch.min. Along an axis they give a tie's gradient to one index, which a formula cannot name."""

    def entry(x: Expr, other_or_dim: Any = None, keepdim: Any = False, *, dim: Any = None) -> Any:
        if other_or_dim is not None:
            if not hasattr(type(other_or_dim), "__index__") or hasattr(other_or_dim, "backward"):
                return of_two(x, other_or_dim if isinstance(other_or_dim, Expr) else real(other_or_dim))
            dim = other_or_dim
        values = of_all(x, dim, keepdim)
        if dim is not None and not _is_detached(x):
            values = primitives.surrogate(values, values)
            tracing.current("max").without_slope[values] = (
                "max and min along an axis give a tie's gradient to one index, which a formula cannot: write amax or "
                "amin, which share it, or detach the values"
            )
        return values if dim is None else _Extremes(values, Indices())

    return entry


def variance(x: Expr, dim: Dims, correction: Any) -> Expr:
    """In two passes. The second has no slope along the mean, since deviations sum to 0."""
    deviation = x - m.mean(x, dim)
    squares = m.sum(m.with_derivative(deviation * deviation, {x: 2 * deviation}), dim)
    return squares / m.maximum(reduced("count", x, dim) - correction, 0)


def _root(square: Expr) -> Expr:
    return m.where(square == 0, 0, m.sqrt(square))


def deviation(x: Expr, dim: Dims, correction: Any) -> Expr:
    return _root(variance(x, dim, correction))


def spread(measure: Callable[[Expr, Dims, Any], Expr], *, with_mean: bool = False) -> Callable[..., Any]:
    """torch.var or torch.std. `unbiased` may also stand in the place of `dim`."""

    def entry(x: Expr, dim: Any = None, unbiased: Any = None, keepdim: Any = False, *, correction: Any = None) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is None:
            correction = 1 if unbiased is None or unbiased else 0
        result = along(lambda x, dim: measure(x, dim, correction), x, dim, keepdim)
        return (result, mean(x, dim, keepdim)) if with_mean else result

    return entry


def vector_norm(x: Expr, ord: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Expr:
    """A norm of 0 is flat, and so is an element of 0."""
    if not isinstance(ord, numbers.Real):
        raise FormulaError(f"the order of a norm must be a number, known when the formula is traced, got {ord!r}")
    p = float(ord)

    def norm(x: Expr, dim: Dims) -> Expr:
        if p == 2:
            return _root(m.sum(x * x, dim))
        size = kinks.absolute(x)
        if abs(p) == m.inf:
            return (m.amax if p > 0 else _smallest)(size, dim)
        if p in (0, 1):
            return m.sum(size if p else x != 0, dim)
        powers = m.sum(size**p, dim)
        return m.where(powers == (0 if p > 0 else m.inf), 0, powers ** (1 / p))

    return along(norm, x, dim, keepdim, dtype)


def norm(x: Expr, p: Any = "fro", dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Expr:
    return vector_norm(x, 2 if p is None or (isinstance(p, str) and p == "fro") else p, dim, keepdim, dtype=dtype)


def linalg_norm(x: Expr, ord: Any = None, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Expr:
    """Any other order over two axes is a matrix's."""
    is_of_vectors = dim is not None and (not isinstance(dim, tuple | list) or len(dim) == 1)
    if not (is_of_vectors or ord is None or (isinstance(ord, str) and ord == "fro")):
        raise FormulaError("a formula has no matrix norms, so an order needs a single axis")
    return norm(x, ord, dim, keepdim, dtype=dtype)


def normalize(x: Expr, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Expr:
    return x / kinks.clamp(norm(x, p, dim, True), min=eps)


def exponential(function: Callable[..., Any], sign: int = 1) -> Callable[..., Expr]:
    """softmax and its like. As with any cast, the result keeps x's dtype."""

    def entry(x: Expr, dim: Any = None, dtype: Any = None, *, _stacklevel: Any = None) -> Expr:
        if dim is None:
            raise FormulaError("needs a dim, since PyTorch's default depends on the number of axes")
        return cast(function(sign * cast(x, dtype), dim), dtype)

    return entry


def _sizes(normalized_shape: Any) -> tuple[Any, ...]:
    """An argument's own sizes say only how many axes there are."""
    if isinstance(normalized_shape, Sizes):
        normalized_shape.refuse()
    given = normalized_shape if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    return tuple(ANY_SIZE if isinstance(each, Expr) and each.op == "count" else each for each in given)


def layer_norm(x: Expr, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    return functions.layer_norm(x, _sizes(normalized_shape), weight, bias, eps)


def rms_norm(x: Expr, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return functions.rms_norm(x, _sizes(normalized_shape), weight, eps)


def batch_norm(
    x: Expr, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    training: Any = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Any:  # fmt: skip
    return functions.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    x: Expr, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: Any = True, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    x, dim = shaped(x, "x", (None, None, ONWARD)), (2, ...)
    x = plural(x, reduced("count", x, dim), "instance_norm takes more than one value for each channel of a sample")
    for name, running, new in (
        ("running_mean", running_mean, m.mean(x, dim)), ("running_var", running_var, variance(x, dim, 1))
    ):  # fmt: skip
        if running is not None:
            tracing.update(running, (1 - momentum) * per_channel(running, name, x) + momentum * m.mean(new, 0))
    scale = m.rsqrt(variance(x, dim, 0) + eps) * (1 if weight is None else per_channel(weight, "weight", x))
    y = (x - m.mean(x, dim)) * scale
    return y if bias is None else y + per_channel(bias, "bias", x)


def dropout(x: Expr, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """PyTorch multiplies by its mask, so a NaN or an infinity that is dropped gives NaN."""
    return x * functions.dropout(broadcast(ONE, x), p) if training else functions.dropout(x, p, False)
