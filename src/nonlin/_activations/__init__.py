"""The catalog: one file a family, nothing but definitions."""

from nonlin._activations.clamps import hardshrink, hardsigmoid, hardswish, hardtanh, softshrink, threshold
from nonlin._activations.exponential import celu, elu, selu, xielu
from nonlin._activations.gated import geglu, glu, reglu, swiglu
from nonlin._activations.periodic import snake
from nonlin._activations.rectifiers import leaky_relu, prelu, relu, relu6, rrelu, squared_relu, star_relu
from nonlin._activations.self_gated import gelu, mish, quick_gelu, silu, swish
from nonlin._activations.sigmoids import sigmoid, softsign, tanh, tanhshrink
from nonlin._activations.softplus import logsigmoid, scaled_softplus, soft_relu, softplus, squareplus

__all__ = [
    "celu",
    "elu",
    "geglu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rrelu",
    "scaled_softplus",
    "selu",
    "sigmoid",
    "silu",
    "snake",
    "soft_relu",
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
