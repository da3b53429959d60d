"""The activations of `tf.nn`, and the gradient ops of `tf.raw_ops`, which take the incoming gradient first."""

from typing import Any

import numpy as np

from nonlin import _activations as catalog
from nonlin import math as m
from nonlin._definition import activation
from nonlin.compat._naming import named

__all__ = [
    "elu",
    "elu_grad",
    "leaky_relu",
    "leaky_relu_grad",
    "relu",
    "relu6",
    "relu6_grad",
    "relu_grad",
    "scaled_softplus",
    "selu",
    "selu_grad",
    "softplus",
    "softplus_grad",
]

_SELU_SCALE = m.constant("1.0507009873554804934193349852946")
_SELU_FLOOR = m.constant("1.7580993408473768599402175208123")


@activation(name="tensorflow_selu")
def _selu(x: m.Expr) -> m.Expr:
    y = m.where(x < 0, catalog.selu(x), _SELU_SCALE * x)
    return m.from_output(y, {x: m.where(y < 0, m.wide(y + _SELU_FLOOR), _SELU_SCALE)})


def _attribute(alpha: Any) -> Any:
    """An op's attribute is a float32, whatever the tensor's dtype."""
    return float(np.float32(alpha)) if isinstance(alpha, int | float) else alpha


def relu(features: Any, name: str | None = None) -> Any:
    """max(features, 0). Slope 0 at 0."""
    return named(catalog.relu(features), name)


def relu_grad(gradients: Any, features: Any, name: str | None = None) -> Any:
    """`features` may be relu's input or its output."""
    return named(catalog.relu.grad(gradients, features), name)


def relu6(features: Any, name: str | None = None) -> Any:
    """min(max(features, 0), 6). Slope 0 at 0 and at 6."""
    return named(catalog.relu6(features), name)


def relu6_grad(gradients: Any, features: Any, name: str | None = None) -> Any:
    """`features` may be relu6's input or its output."""
    return named(catalog.relu6.grad(gradients, features), name)


def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Any:
    """features if positive, else alpha·features. Slope alpha at 0."""
    return named(catalog.leaky_relu(features, _attribute(alpha)), name)


def leaky_relu_grad(gradients: Any, features: Any, alpha: Any = 0.2, name: str | None = None) -> Any:
    """`features` is leaky_relu's input. Where alpha ≥ 0 it may be the output."""
    return named(catalog.leaky_relu.grad(gradients, features, _attribute(alpha)), name)


def elu(features: Any, name: str | None = None) -> Any:
    """features if positive, else exp(features) − 1. Slope 1 at 0."""
    return named(catalog.elu(features), name)


def elu_grad(gradients: Any, outputs: Any, name: str | None = None) -> Any:
    """The gradient from elu's output."""
    return named(catalog.elu.grad_from_output(gradients, outputs), name)


def selu(features: Any, name: str | None = None) -> Any:
    """`nonlin.selu`, but with slope 1.0507 at 0."""
    return named(_selu(features), name)


def selu_grad(gradients: Any, outputs: Any, name: str | None = None) -> Any:
    """The gradient from selu's output."""
    return named(_selu.grad_from_output(gradients, outputs), name)


def softplus(features: Any, name: str | None = None) -> Any:
    """ln(1 + exp(features))."""
    return named(catalog.softplus(features), name)


def softplus_grad(gradients: Any, features: Any, name: str | None = None) -> Any:
    """The gradient from softplus's input."""
    return named(catalog.softplus.grad(gradients, features), name)


def scaled_softplus(x: Any, alpha: Any, clip: Any = None, name: str | None = None) -> Any:
    """min(alpha·softplus(x/alpha), clip), as in tf.contrib.nn. All three broadcast, and each gets a gradient."""
    return named(catalog.scaled_softplus(x, alpha, clip), name)
