"""Hetu's operators. Its gradient ops take the input first and the incoming gradient second."""

from collections.abc import Callable
from typing import Any

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._definition import activation
from nonlin.graph import Node, _devices

__all__ = ["leaky_relu_gradient_op", "leaky_relu_op", "relu_gradient_op", "relu_op"]


@activation(name="hetu_relu", integers=True)
def _relu(x: m.Expr) -> m.Expr:
    return m.with_derivative(catalog.relu(x), {x: m.where(x < 0, 0, m.where(x == 0, 0.5, 1))})


@activation(name="hetu_leaky_relu")
def _leaky_relu(x: m.Expr, alpha: m.Expr) -> m.Expr:
    return m.where(x < 0, m.scale(alpha, x), x)


def _on(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """A node is marked to run on `ctx`. Arrays go there now."""
    if _devices.checked_ctx(ctx) is None:
        return function(*args)
    if any(isinstance(arg, Node) for arg in args):
        node = function(*args)
        node.ctx = ctx
        return node
    device = _devices.device_for(ctx, _devices.device_of(args))
    return function(*(_devices.moved(arg, device) if hasattr(arg, "shape") else arg for arg in args))


def relu_op(node: Any, ctx: Any = None) -> Any:
    """max(node, 0). Slope 0.5 at 0."""
    return _on(ctx, _relu, node)


def relu_gradient_op(x: Any, g: Any, ctx: Any = None) -> Any:
    """g where x > 0, g/2 where x = 0, and 0 elsewhere."""
    return _on(ctx, _relu.grad, g, x)


def leaky_relu_op(node: Any, alpha: Any, ctx: Any = None) -> Any:
    """alpha·node if negative, else node. Slope 1 at 0."""
    return _on(ctx, _leaky_relu, node, alpha)


def leaky_relu_gradient_op(x: Any, g: Any, alpha: Any, ctx: Any = None) -> Any:
    """alpha·g where x < 0, and g elsewhere."""
    return _on(ctx, _leaky_relu.grad, g, x, alpha)
