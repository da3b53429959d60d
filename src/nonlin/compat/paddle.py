"""PaddlePaddle's soft_relu. Its gradient is masked by the output, so it is not the derivative near the threshold."""

from typing import Any

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._definition import activation
from nonlin.compat._naming import named

__all__ = ["soft_relu", "soft_relu_grad"]


def _slope(y: m.Expr, threshold: m.Expr) -> m.Expr:
    return m.where((m.stored(y) <= -threshold) | (m.stored(y) >= threshold), 0, -m.expm1(-m.stored(y)))


@activation(name="paddle_soft_relu", save="output")
def _soft_relu(x: m.Expr, threshold: m.Expr) -> m.Expr:
    value = catalog.soft_relu(x, threshold)
    # The slope's own derivative has to meet the mask too, which this second copy of the output carries.
    y = m.with_derivative(value, {x: _slope(m.with_derivative(value, {x: _slope(value, threshold)}), threshold)})
    return m.from_output(y, {x: _slope(y, threshold)})


def soft_relu(x: Any, threshold: Any = 40.0, name: str | None = None) -> Any:
    """softplus of x limited to [−threshold, threshold], differentiated as `soft_relu_grad` does."""
    return named(_soft_relu(x, threshold), name)


def soft_relu_grad(x: Any, out: Any, out_grad: Any, threshold: Any = 40.0) -> Any:
    """out_grad·(1 − exp(−out)) where −threshold < out < threshold, else 0. As in Paddle, x is not read."""
    return _soft_relu.grad_from_output(out_grad, out, threshold)
