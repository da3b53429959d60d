"""ReLU and its piecewise-polynomial relatives."""

from nonlin import math as m
from nonlin._definition import activation
from nonlin.math import Expr, Real


@activation(save="output", integers=True)
def relu(x: Expr, inplace: bool = False) -> Expr:
    """max(x, 0). Slope 0 at 0. Tends to 0 and inf.

    Nair and Hinton, "Rectified Linear Units Improve Restricted Boltzmann Machines", 2010.
    """
    y = m.maximum(x, 0)
    return m.from_output(y, {x: m.where(y <= 0, 0, 1)})


@activation(integers=True)
def relu6(x: Expr, inplace: bool = False) -> Expr:
    """min(max(x, 0), 6). Slope 0 at 0 and at 6. Tends to 0 and 6.

    Krizhevsky, "Convolutional Deep Belief Networks on CIFAR-10", 2010.
    """
    y = m.where(x >= 6, 6, m.maximum(x, 0))
    return m.from_output(y, {x: m.where((y <= 0) | (y >= 6), 0, 1)})


def _leaky(x: Expr, slope: Real) -> Expr:
    y = m.where(x <= 0, m.scale(slope, x), x)
    return m.from_output(y, {x: m.where(y <= 0, slope, 1)}, when=slope >= 0)


@activation
def leaky_relu(x: Expr, negative_slope: Real = 0.01, inplace: bool = False) -> Expr:
    """x if x > 0, else negative_slope·x. Slope negative_slope at 0. Tends to −inf and inf.

    Maas, Hannun and Ng, "Rectifier Nonlinearities Improve Neural Network Acoustic Models", 2013.
    """
    return _leaky(x, negative_slope)


@activation(channelwise=["weight"], examples={"weight": 0.25})
def prelu(x: Expr, weight: Expr) -> Expr:
    """x if x > 0, else weight·x, where a 1-D weight runs along axis 1. Slope weight at 0. Tends to −inf and inf.

    He et al., "Delving Deep into Rectifiers", 2015.
    """
    return _leaky(x, weight)


@activation
def rrelu(x: Expr, lower: Real = 1 / 8, upper: Real = 1 / 3, training: bool = False, inplace: bool = False) -> Expr:
    """leaky_relu with a slope drawn from [lower, upper] for each element in training, and their mean otherwise.
    That slope at 0. Tends to −inf and inf.

    Xu et al., "Empirical Evaluation of Rectified Activations in Convolutional Network", 2015.
    """
    m.require(lower <= upper, "lower must not exceed upper")
    return _leaky(x, m.uniform(lower, upper) if training else (lower + upper) / 2)


@activation
def squared_relu(x: Expr) -> Expr:
    """max(x, 0)². Slope 0 at 0. Tends to 0 and inf.

    So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
    """
    y = m.where(x <= 0, 0, x * x)
    return m.from_output(y, {x: m.where(y <= 0, 0, 2 * m.sqrt(y))})


@activation(examples={"scale": 0.8944, "bias": -0.4472})
def star_relu(x: Expr, scale: Expr, bias: Expr) -> Expr:
    """scale·max(x, 0)² + bias. Slope 0 at 0. Tends to bias and inf.

    Yu et al., "MetaFormer Baselines for Vision", 2022.
    """
    return m.where(x <= 0, bias, m.scale(m.scale(scale, x), x, plus=bias))
