"""Neural-network activations and their gradients, compiled from one formula to fused kernels."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from nonlin import math
from nonlin._activations import (
    celu,
    elu,
    geglu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    quick_gelu,
    reglu,
    relu,
    relu6,
    rrelu,
    scaled_softplus,
    selu,
    sigmoid,
    silu,
    snake,
    soft_relu,
    softplus,
    softshrink,
    softsign,
    squared_relu,
    squareplus,
    star_relu,
    swiglu,
    swish,
    tanh,
    tanhshrink,
    threshold,
    xielu,
)
from nonlin._backends.cpu.threads import get_num_threads, set_num_threads
from nonlin._catalog import catalog
from nonlin._definition import Activation, activation
from nonlin._definition.activation import _unpickle as _unpickle
from nonlin._functions import batch_norm, dropout, group_norm, layer_norm, log_softmax, logsumexp, rms_norm, softmax

if _TYPE_CHECKING:
    from nonlin._checking.check import check
    from nonlin._checking.jacobian import gradient_error

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "activation",
    "batch_norm",
    "catalog",
    "celu",
    "check",
    "dropout",
    "elu",
    "geglu",
    "gelu",
    "get_num_threads",
    "glu",
    "gradient_error",
    "group_norm",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "math",
    "mish",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rms_norm",
    "rrelu",
    "scaled_softplus",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "snake",
    "soft_relu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "squareplus",
    "star_relu",
    "swiglu",
    "swish",
    "tanh",
    "tanhshrink",
    "threshold",
    "xielu",
]

_ON_FIRST_USE = {"check": "nonlin._checking.check", "gradient_error": "nonlin._checking.jacobian"}

if not _TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'nonlin' has no attribute {name!r}")
        return getattr(_import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]
