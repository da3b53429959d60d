# Generated from the definitions by tools/generate_stubs.py. Do not edit.
# ruff: noqa: E501
# fmt: off
# mypy: disable-error-code="override"

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, Protocol, TypeAlias

from typing_extensions import TypeVar

from nonlin._definition import Activation
from nonlin.math import Expr, Real

class Array(Protocol):
    """An array of any supported library."""
    @property
    def shape(self) -> Any: ...

ArrayT = TypeVar("ArrayT", bound=Array | Expr, default=Any)
Plain: TypeAlias = float | Fraction | Sequence[Any]
Values: TypeAlias = Real | Sequence[Any]
Wrt: TypeAlias = str | Sequence[str] | None
Precision: TypeAlias = Literal["fast", "default", "high"] | None
Save: TypeAlias = Literal["input", "output", "mask"] | None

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

class _celu(Activation):
    """x if x > 0, else alpha·(exp(x/alpha) − 1). Slope 1 at 0. Tends to −alpha and inf.

    Barron, "Continuously Differentiable Exponential Linear Units", 2017.
    """
    def __call__(
        self, x: ArrayT | Plain, alpha: Array | Values = 1.0, inplace: bool = False, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x if x > 0, else alpha·(exp(x/alpha) − 1). Slope 1 at 0. Tends to −alpha and inf.

        Barron, "Continuously Differentiable Exponential Linear Units", 2017.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, alpha: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, alpha: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, alpha: Array | Values = 1.0, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

celu: _celu
"""x if x > 0, else alpha·(exp(x/alpha) − 1). Slope 1 at 0. Tends to −alpha and inf.

Barron, "Continuously Differentiable Exponential Linear Units", 2017.
"""

class _elu(Activation):
    """x if x > 0, else alpha·(eˣ − 1). Slope alpha at 0. Tends to −alpha and inf.

    Clevert, Unterthiner and Hochreiter, "Fast and Accurate Deep Network Learning by Exponential Linear Units", 2015.
    """
    def __call__(
        self, x: ArrayT | Plain, alpha: Array | Values = 1.0, inplace: bool = False, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x if x > 0, else alpha·(eˣ − 1). Slope alpha at 0. Tends to −alpha and inf.

        Clevert, Unterthiner and Hochreiter, "Fast and Accurate Deep Network Learning by Exponential Linear Units", 2015.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, alpha: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, alpha: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, alpha: Array | Values = 1.0, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

elu: _elu
"""x if x > 0, else alpha·(eˣ − 1). Slope alpha at 0. Tends to −alpha and inf.

Clevert, Unterthiner and Hochreiter, "Fast and Accurate Deep Network Learning by Exponential Linear Units", 2015.
"""

class _geglu(Activation):
    """gelu(gate, approximate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    def __call__(
        self, gate: ArrayT | Plain, up: Array | Values | None = None, approximate: str = 'none', *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """gelu(gate, approximate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

        Shazeer, "GLU Variants Improve Transformer", 2020.
        """
    def grad(
        self, g: Array | Values, /, gate: Array | Values, up: Array | Values | None = None, approximate: str = 'none',
        *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, up: Array | Values | None = None, approximate: str = 'none', *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, gate: Array | Values, up: Array | Values | None = None, approximate: str = 'none', *, order: int = 1,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

geglu: _geglu
"""gelu(gate, approximate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

Shazeer, "GLU Variants Improve Transformer", 2020.
"""

class _gelu(Activation):
    """x·Φ(x), or with approximate="tanh", x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2. Smooth. Tends to 0 and inf.

    Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
    """
    def __call__(
        self, x: ArrayT | Plain, approximate: str = 'none', *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x·Φ(x), or with approximate="tanh", x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2. Smooth. Tends to 0 and inf.

        Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, approximate: str = 'none', *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, approximate: str = 'none', *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, approximate: str = 'none', *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

gelu: _gelu
"""x·Φ(x), or with approximate="tanh", x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2. Smooth. Tends to 0 and inf.

Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
"""

class _glu(Activation):
    """The first half of x along `dim`, times σ of the second half. Smooth. Tends to 0 and to the first half.

    Dauphin et al., "Language Modeling with Gated Convolutional Networks", 2016.
    """
    def __call__(
        self, x: ArrayT | Plain, dim: int = -1, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """The first half of x along `dim`, times σ of the second half. Smooth. Tends to 0 and to the first half.

        Dauphin et al., "Language Modeling with Gated Convolutional Networks", 2016.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, dim: int = -1, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, dim: int = -1, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, dim: int = -1, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

glu: _glu
"""The first half of x along `dim`, times σ of the second half. Smooth. Tends to 0 and to the first half.

Dauphin et al., "Language Modeling with Gated Convolutional Networks", 2016.
"""

class _hardshrink(Activation):
    """0 if |x| ≤ lambd, else x. Slope 0 at ±lambd. Tends to −inf and inf.

    Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
    """
    def __call__(
        self, x: ArrayT | Plain, lambd: Array | Values = 0.5, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """0 if |x| ≤ lambd, else x. Slope 0 at ±lambd. Tends to −inf and inf.

        Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, lambd: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, lambd: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, lambd: Array | Values = 0.5, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

hardshrink: _hardshrink
"""0 if |x| ≤ lambd, else x. Slope 0 at ±lambd. Tends to −inf and inf.

Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
"""

class _hardsigmoid(Activation):
    """(x + 3)/6, limited to [0, 1]. Slope 0 at ±3. Tends to 0 and 1.

    Howard et al., "Searching for MobileNetV3", 2019.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """(x + 3)/6, limited to [0, 1]. Slope 0 at ±3. Tends to 0 and 1.

        Howard et al., "Searching for MobileNetV3", 2019.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

hardsigmoid: _hardsigmoid
"""(x + 3)/6, limited to [0, 1]. Slope 0 at ±3. Tends to 0 and 1.

Howard et al., "Searching for MobileNetV3", 2019.
"""

class _hardswish(Activation):
    """x·hardsigmoid(x). Slope 0 at −3 and 1 at 3. Tends to 0 and inf.

    Howard et al., "Searching for MobileNetV3", 2019.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x·hardsigmoid(x). Slope 0 at −3 and 1 at 3. Tends to 0 and inf.

        Howard et al., "Searching for MobileNetV3", 2019.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

hardswish: _hardswish
"""x·hardsigmoid(x). Slope 0 at −3 and 1 at 3. Tends to 0 and inf.

Howard et al., "Searching for MobileNetV3", 2019.
"""

class _hardtanh(Activation):
    """x limited to [min_val, max_val]. Slope 0 at both ends. Tends to min_val and max_val.

    Collobert, "Large Scale Machine Learning", 2004.
    """
    def __call__(
        self, x: ArrayT | Plain, min_val: Array | Values = -1.0, max_val: Array | Values = 1.0, inplace: bool = False,
        *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x limited to [min_val, max_val]. Slope 0 at both ends. Tends to min_val and max_val.

        Collobert, "Large Scale Machine Learning", 2004.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, min_val: Array | Values = -1.0, max_val: Array | Values = 1.0, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, min_val: Array | Values = -1.0, max_val: Array | Values = 1.0, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, min_val: Array | Values = -1.0, max_val: Array | Values = 1.0, *, order: int = 1,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

hardtanh: _hardtanh
"""x limited to [min_val, max_val]. Slope 0 at both ends. Tends to min_val and max_val.

Collobert, "Large Scale Machine Learning", 2004.
"""

class _leaky_relu(Activation):
    """x if x > 0, else negative_slope·x. Slope negative_slope at 0. Tends to −inf and inf.

    Maas, Hannun and Ng, "Rectifier Nonlinearities Improve Neural Network Acoustic Models", 2013.
    """
    def __call__(
        self, x: ArrayT | Plain, negative_slope: Array | Values = 0.01, inplace: bool = False, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x if x > 0, else negative_slope·x. Slope negative_slope at 0. Tends to −inf and inf.

        Maas, Hannun and Ng, "Rectifier Nonlinearities Improve Neural Network Acoustic Models", 2013.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, negative_slope: Array | Values = 0.01, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, negative_slope: Array | Values = 0.01, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, negative_slope: Array | Values = 0.01, *, order: int = 1, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...

leaky_relu: _leaky_relu
"""x if x > 0, else negative_slope·x. Slope negative_slope at 0. Tends to −inf and inf.

Maas, Hannun and Ng, "Rectifier Nonlinearities Improve Neural Network Acoustic Models", 2013.
"""

class _logsigmoid(Activation):
    """ln σ(x) = −softplus(−x), the log-likelihood of logistic regression. Smooth. Tends to −inf and 0."""
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """ln σ(x) = −softplus(−x), the log-likelihood of logistic regression. Smooth. Tends to −inf and 0."""
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

logsigmoid: _logsigmoid
"""ln σ(x) = −softplus(−x), the log-likelihood of logistic regression. Smooth. Tends to −inf and 0."""

class _mish(Activation):
    """x·tanh(softplus(x)). Smooth. Tends to 0 and inf.

    Misra, "Mish: A Self Regularized Non-Monotonic Activation Function", 2019.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x·tanh(softplus(x)). Smooth. Tends to 0 and inf.

        Misra, "Mish: A Self Regularized Non-Monotonic Activation Function", 2019.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

mish: _mish
"""x·tanh(softplus(x)). Smooth. Tends to 0 and inf.

Misra, "Mish: A Self Regularized Non-Monotonic Activation Function", 2019.
"""

class _prelu(Activation):
    """x if x > 0, else weight·x, where a 1-D weight runs along axis 1. Slope weight at 0. Tends to −inf and inf.

    He et al., "Delving Deep into Rectifiers", 2015.
    """
    def __call__(
        self, x: ArrayT | Plain, weight: Array | Values, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x if x > 0, else weight·x, where a 1-D weight runs along axis 1. Slope weight at 0. Tends to −inf and inf.

        He et al., "Delving Deep into Rectifiers", 2015.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, weight: Array | Values, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, weight: Array | Values, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, weight: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

prelu: _prelu
"""x if x > 0, else weight·x, where a 1-D weight runs along axis 1. Slope weight at 0. Tends to −inf and inf.

He et al., "Delving Deep into Rectifiers", 2015.
"""

class _quick_gelu(Activation):
    """x·σ(1.702·x). Smooth. Tends to 0 and inf.

    Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
    """
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x·σ(1.702·x). Smooth. Tends to 0 and inf.

        Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

quick_gelu: _quick_gelu
"""x·σ(1.702·x). Smooth. Tends to 0 and inf.

Hendrycks and Gimpel, "Gaussian Error Linear Units", 2016.
"""

class _reglu(Activation):
    """relu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Slope 0 at gate = 0.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    def __call__(
        self, gate: ArrayT | Plain, up: Array | Values | None = None, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """relu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Slope 0 at gate = 0.

        Shazeer, "GLU Variants Improve Transformer", 2020.
        """
    def grad(
        self, g: Array | Values, /, gate: Array | Values, up: Array | Values | None = None, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, up: Array | Values | None = None, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, gate: Array | Values, up: Array | Values | None = None, *, order: int = 1, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...

reglu: _reglu
"""relu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Slope 0 at gate = 0.

Shazeer, "GLU Variants Improve Transformer", 2020.
"""

class _relu(Activation):
    """max(x, 0). Slope 0 at 0. Tends to 0 and inf.

    Nair and Hinton, "Rectified Linear Units Improve Restricted Boltzmann Machines", 2010.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """max(x, 0). Slope 0 at 0. Tends to 0 and inf.

        Nair and Hinton, "Rectified Linear Units Improve Restricted Boltzmann Machines", 2010.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

relu: _relu
"""max(x, 0). Slope 0 at 0. Tends to 0 and inf.

Nair and Hinton, "Rectified Linear Units Improve Restricted Boltzmann Machines", 2010.
"""

class _relu6(Activation):
    """min(max(x, 0), 6). Slope 0 at 0 and at 6. Tends to 0 and 6.

    Krizhevsky, "Convolutional Deep Belief Networks on CIFAR-10", 2010.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """min(max(x, 0), 6). Slope 0 at 0 and at 6. Tends to 0 and 6.

        Krizhevsky, "Convolutional Deep Belief Networks on CIFAR-10", 2010.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

relu6: _relu6
"""min(max(x, 0), 6). Slope 0 at 0 and at 6. Tends to 0 and 6.

Krizhevsky, "Convolutional Deep Belief Networks on CIFAR-10", 2010.
"""

class _rrelu(Activation):
    """leaky_relu with a slope drawn from [lower, upper] for each element in training, and their mean otherwise.
    That slope at 0. Tends to −inf and inf.

    Xu et al., "Empirical Evaluation of Rectified Activations in Convolutional Network", 2015.
    """
    def __call__(
        self, x: ArrayT | Plain, lower: Array | Values = 0.125, upper: Array | Values = 0.3333333333333333,
        training: bool = False, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """leaky_relu with a slope drawn from [lower, upper] for each element in training, and their mean otherwise.
        That slope at 0. Tends to −inf and inf.

        Xu et al., "Empirical Evaluation of Rectified Activations in Convolutional Network", 2015.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, lower: Array | Values = 0.125,
        upper: Array | Values = 0.3333333333333333, training: bool = False, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, lower: Array | Values = 0.125,
        upper: Array | Values = 0.3333333333333333, training: bool = False, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, lower: Array | Values = 0.125, upper: Array | Values = 0.3333333333333333,
        training: bool = False, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

rrelu: _rrelu
"""leaky_relu with a slope drawn from [lower, upper] for each element in training, and their mean otherwise.
That slope at 0. Tends to −inf and inf.

Xu et al., "Empirical Evaluation of Rectified Activations in Convolutional Network", 2015.
"""

class _scaled_softplus(Activation):
    """min(alpha·ln(1 + exp(x/alpha)), clip), which tends to relu as alpha → 0. Where it reaches clip, the gradient goes
    to clip alone. Tends to 0, and to clip or inf.

    TensorFlow 1's tf.contrib.nn.scaled_softplus.
    """
    def __call__(
        self, x: ArrayT | Plain, alpha: Array | Values, clip: Array | Values | None = None, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """min(alpha·ln(1 + exp(x/alpha)), clip), which tends to relu as alpha → 0. Where it reaches clip, the gradient goes
        to clip alone. Tends to 0, and to clip or inf.

        TensorFlow 1's tf.contrib.nn.scaled_softplus.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, alpha: Array | Values, clip: Array | Values | None = None, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, alpha: Array | Values, clip: Array | Values | None = None, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, alpha: Array | Values, clip: Array | Values | None = None, *, order: int = 1,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

scaled_softplus: _scaled_softplus
"""min(alpha·ln(1 + exp(x/alpha)), clip), which tends to relu as alpha → 0. Where it reaches clip, the gradient goes
to clip alone. Tends to 0, and to clip or inf.

TensorFlow 1's tf.contrib.nn.scaled_softplus.
"""

class _selu(Activation):
    """1.0507·elu(x, 1.6733). Slope 1.7581 at 0. Tends to −1.7581 and inf.

    Klambauer et al., "Self-Normalizing Neural Networks", 2017.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """1.0507·elu(x, 1.6733). Slope 1.7581 at 0. Tends to −1.7581 and inf.

        Klambauer et al., "Self-Normalizing Neural Networks", 2017.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

selu: _selu
"""1.0507·elu(x, 1.6733). Slope 1.7581 at 0. Tends to −1.7581 and inf.

Klambauer et al., "Self-Normalizing Neural Networks", 2017.
"""

class _sigmoid(Activation):
    """σ(x) = 1/(1 + e⁻ˣ), Verhulst's logistic function. Smooth. Tends to 0 and 1."""
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """σ(x) = 1/(1 + e⁻ˣ), Verhulst's logistic function. Smooth. Tends to 0 and 1."""
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

sigmoid: _sigmoid
"""σ(x) = 1/(1 + e⁻ˣ), Verhulst's logistic function. Smooth. Tends to 0 and 1."""

class _silu(Activation):
    """x·σ(x). Smooth. Tends to 0 and inf.

    Elfwing, Uchibe and Doya, "Sigmoid-Weighted Linear Units for Neural Network Function Approximation", 2017.
    """
    def __call__(
        self, x: ArrayT | Plain, inplace: bool = False, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x·σ(x). Smooth. Tends to 0 and inf.

        Elfwing, Uchibe and Doya, "Sigmoid-Weighted Linear Units for Neural Network Function Approximation", 2017.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

silu: _silu
"""x·σ(x). Smooth. Tends to 0 and inf.

Elfwing, Uchibe and Doya, "Sigmoid-Weighted Linear Units for Neural Network Function Approximation", 2017.
"""

class _snake(Activation):
    """x + sin²(alpha·x)/beta. beta defaults to alpha, and then alpha = 0 gives the limit x. Smooth. Tends to −inf and
    inf. Accurate up to |alpha·x| = 2²⁰; beyond that the periodic part is only bounded.

    Ziyin, Hartwig and Ueda, "Neural Networks Fail to Learn Periodic Functions and How to Fix It", 2020.
    """
    def __call__(
        self, x: ArrayT | Plain, alpha: Array | Values, beta: Array | Values | None = None, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x + sin²(alpha·x)/beta. beta defaults to alpha, and then alpha = 0 gives the limit x. Smooth. Tends to −inf and
        inf. Accurate up to |alpha·x| = 2²⁰; beyond that the periodic part is only bounded.

        Ziyin, Hartwig and Ueda, "Neural Networks Fail to Learn Periodic Functions and How to Fix It", 2020.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, alpha: Array | Values, beta: Array | Values | None = None, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, alpha: Array | Values, beta: Array | Values | None = None, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, alpha: Array | Values, beta: Array | Values | None = None, *, order: int = 1,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

snake: _snake
"""x + sin²(alpha·x)/beta. beta defaults to alpha, and then alpha = 0 gives the limit x. Smooth. Tends to −inf and
inf. Accurate up to |alpha·x| = 2²⁰; beyond that the periodic part is only bounded.

Ziyin, Hartwig and Ueda, "Neural Networks Fail to Learn Periodic Functions and How to Fix It", 2020.
"""

class _soft_relu(Activation):
    """softplus of x limited to [−threshold, threshold]. Slope 0 at both ends. Tends to softplus(∓threshold).

    PaddlePaddle's soft_relu, with the true derivative.
    """
    def __call__(
        self, x: ArrayT | Plain, threshold: Array | Values = 40.0, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """softplus of x limited to [−threshold, threshold]. Slope 0 at both ends. Tends to softplus(∓threshold).

        PaddlePaddle's soft_relu, with the true derivative.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, threshold: Array | Values = 40.0, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, threshold: Array | Values = 40.0, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, threshold: Array | Values = 40.0, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

soft_relu: _soft_relu
"""softplus of x limited to [−threshold, threshold]. Slope 0 at both ends. Tends to softplus(∓threshold).

PaddlePaddle's soft_relu, with the true derivative.
"""

class _softplus(Activation):
    """ln(1 + exp(beta·x))/beta, or x where beta·x > threshold if that is given. Smooth. Tends to 0 and inf.

    Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing", 2000.
    """
    def __call__(
        self, x: ArrayT | Plain, beta: Array | Values = 1.0, threshold: Array | Values | None = None, *,
        out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """ln(1 + exp(beta·x))/beta, or x where beta·x > threshold if that is given. Smooth. Tends to 0 and inf.

        Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing", 2000.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, beta: Array | Values = 1.0,
        threshold: Array | Values | None = None, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, beta: Array | Values = 1.0,
        threshold: Array | Values | None = None, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, beta: Array | Values = 1.0, threshold: Array | Values | None = None, *, order: int = 1,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

softplus: _softplus
"""ln(1 + exp(beta·x))/beta, or x where beta·x > threshold if that is given. Smooth. Tends to 0 and inf.

Dugas et al., "Incorporating Second-Order Functional Knowledge for Better Option Pricing", 2000.
"""

class _softshrink(Activation):
    """0 if |x| ≤ lambd, else x moved toward 0 by lambd. Slope 0 at ±lambd. Tends to −inf and inf.

    Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
    """
    def __call__(
        self, x: ArrayT | Plain, lambd: Array | Values = 0.5, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """0 if |x| ≤ lambd, else x moved toward 0 by lambd. Slope 0 at ±lambd. Tends to −inf and inf.

        Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, lambd: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, lambd: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, lambd: Array | Values = 0.5, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

softshrink: _softshrink
"""0 if |x| ≤ lambd, else x moved toward 0 by lambd. Slope 0 at ±lambd. Tends to −inf and inf.

Donoho and Johnstone, "Ideal Spatial Adaptation by Wavelet Shrinkage", 1994.
"""

class _softsign(Activation):
    """x/(1 + |x|), a sigmoid with polynomial tails. Slope 1 at 0. Tends to −1 and 1.

    Bergstra et al., "Quadratic Polynomials Learn Better Image Features", 2009.
    """
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x/(1 + |x|), a sigmoid with polynomial tails. Slope 1 at 0. Tends to −1 and 1.

        Bergstra et al., "Quadratic Polynomials Learn Better Image Features", 2009.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

softsign: _softsign
"""x/(1 + |x|), a sigmoid with polynomial tails. Slope 1 at 0. Tends to −1 and 1.

Bergstra et al., "Quadratic Polynomials Learn Better Image Features", 2009.
"""

class _squared_relu(Activation):
    """max(x, 0)². Slope 0 at 0. Tends to 0 and inf.

    So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
    """
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """max(x, 0)². Slope 0 at 0. Tends to 0 and inf.

        So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

squared_relu: _squared_relu
"""max(x, 0)². Slope 0 at 0. Tends to 0 and inf.

So et al., "Primer: Searching for Efficient Transformers for Language Modeling", 2021.
"""

class _squareplus(Activation):
    """(x + √(x² + b))/2. Smooth, or relu with slope 0 at 0 when b is 0. Tends to 0 and inf.

    Barron, "Squareplus: A Softplus-Like Algebraic Rectifier", 2021.
    """
    def __call__(
        self, x: ArrayT | Plain, b: Array | Values = 4.0, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """(x + √(x² + b))/2. Smooth, or relu with slope 0 at 0 when b is 0. Tends to 0 and inf.

        Barron, "Squareplus: A Softplus-Like Algebraic Rectifier", 2021.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, b: Array | Values = 4.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, b: Array | Values = 4.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, b: Array | Values = 4.0, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

squareplus: _squareplus
"""(x + √(x² + b))/2. Smooth, or relu with slope 0 at 0 when b is 0. Tends to 0 and inf.

Barron, "Squareplus: A Softplus-Like Algebraic Rectifier", 2021.
"""

class _star_relu(Activation):
    """scale·max(x, 0)² + bias. Slope 0 at 0. Tends to bias and inf.

    Yu et al., "MetaFormer Baselines for Vision", 2022.
    """
    def __call__(
        self, x: ArrayT | Plain, scale: Array | Values, bias: Array | Values, *, out: Any = None,
        precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """scale·max(x, 0)² + bias. Slope 0 at 0. Tends to bias and inf.

        Yu et al., "MetaFormer Baselines for Vision", 2022.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, scale: Array | Values, bias: Array | Values, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, scale: Array | Values, bias: Array | Values, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, scale: Array | Values, bias: Array | Values, *, order: int = 1, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...

star_relu: _star_relu
"""scale·max(x, 0)² + bias. Slope 0 at 0. Tends to bias and inf.

Yu et al., "MetaFormer Baselines for Vision", 2022.
"""

class _swiglu(Activation):
    """silu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

    Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    def __call__(
        self, gate: ArrayT | Plain, up: Array | Values | None = None, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """silu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

        Shazeer, "GLU Variants Improve Transformer", 2020.
        """
    def grad(
        self, g: Array | Values, /, gate: Array | Values, up: Array | Values | None = None, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, up: Array | Values | None = None, *, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, gate: Array | Values, up: Array | Values | None = None, *, order: int = 1, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...

swiglu: _swiglu
"""silu(gate)·up. Given one array, gate is the first half of its last axis and up the second. Smooth.

Shazeer, "GLU Variants Improve Transformer", 2020.
"""

class _swish(Activation):
    """x·σ(beta·x). Smooth. Tends to 0 and inf.

    Ramachandran, Zoph and Le, "Searching for Activation Functions", 2017.
    """
    def __call__(
        self, x: ArrayT | Plain, beta: Array | Values = 1.0, *, out: Any = None, precision: Precision = None,
        save: Save = None,
    ) -> ArrayT:
        """x·σ(beta·x). Smooth. Tends to 0 and inf.

        Ramachandran, Zoph and Le, "Searching for Activation Functions", 2017.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, beta: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, beta: Array | Values = 1.0, *, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, beta: Array | Values = 1.0, *, order: int = 1, wrt: Wrt = None, out: Any = None,
        precision: Precision = None,
    ) -> Any: ...

swish: _swish
"""x·σ(beta·x). Smooth. Tends to 0 and inf.

Ramachandran, Zoph and Le, "Searching for Activation Functions", 2017.
"""

class _tanh(Activation):
    """The hyperbolic tangent. Smooth. Tends to −1 and 1.

    LeCun et al., "Efficient BackProp", 1998.
    """
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """The hyperbolic tangent. Smooth. Tends to −1 and 1.

        LeCun et al., "Efficient BackProp", 1998.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

tanh: _tanh
"""The hyperbolic tangent. Smooth. Tends to −1 and 1.

LeCun et al., "Efficient BackProp", 1998.
"""

class _tanhshrink(Activation):
    """x − tanh(x), as in Torch's nn.TanhShrink. Smooth. Tends to −inf and inf."""
    def __call__(
        self, x: ArrayT | Plain, *, out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x − tanh(x), as in Torch's nn.TanhShrink. Smooth. Tends to −inf and inf."""
    def grad(
        self, g: Array | Values, /, x: Array | Values, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, *, order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

tanhshrink: _tanhshrink
"""x − tanh(x), as in Torch's nn.TanhShrink. Smooth. Tends to −inf and inf."""

class _threshold(Activation):
    """x if x > threshold, else value. Slope 0 at the threshold. Tends to value and inf.

    Konda, Memisevic and Krueger, "Zero-Bias Autoencoders and the Benefits of Co-adapting Features", 2014.
    """
    def __call__(
        self, x: ArrayT | Plain, threshold: Array | Values, value: Array | Values, inplace: bool = False, *,
        out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """x if x > threshold, else value. Slope 0 at the threshold. Tends to value and inf.

        Konda, Memisevic and Krueger, "Zero-Bias Autoencoders and the Benefits of Co-adapting Features", 2014.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, threshold: Array | Values, value: Array | Values, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, threshold: Array | Values, value: Array | Values, *,
        wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, threshold: Array | Values, value: Array | Values, *, order: int = 1, wrt: Wrt = None,
        out: Any = None, precision: Precision = None,
    ) -> Any: ...

threshold: _threshold
"""x if x > threshold, else value. Slope 0 at the threshold. Tends to value and inf.

Konda, Memisevic and Krueger, "Zero-Bias Autoencoders and the Benefits of Co-adapting Features", 2014.
"""

class _xielu(Activation):
    """alpha_p·x² + beta·x if x > 0, else alpha_n·(eˣ − 1 − x) + beta·x. Slope beta at 0.
    Tends to inf on both sides when alpha_n > beta.

    Huang and Schlag, "Deriving Activation Functions Using Integration", 2024.
    """
    def __call__(
        self, x: ArrayT | Plain, alpha_p: Array | Values, alpha_n: Array | Values, beta: Array | Values = 0.5, *,
        out: Any = None, precision: Precision = None, save: Save = None,
    ) -> ArrayT:
        """alpha_p·x² + beta·x if x > 0, else alpha_n·(eˣ − 1 − x) + beta·x. Slope beta at 0.
        Tends to inf on both sides when alpha_n > beta.

        Huang and Schlag, "Deriving Activation Functions Using Integration", 2024.
        """
    def grad(
        self, g: Array | Values, /, x: Array | Values, alpha_p: Array | Values, alpha_n: Array | Values,
        beta: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def grad_from_output(
        self, g: Array | Values, y: Array | Values, /, alpha_p: Array | Values, alpha_n: Array | Values,
        beta: Array | Values = 0.5, *, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...
    def derivative(
        self, x: Array | Values, alpha_p: Array | Values, alpha_n: Array | Values, beta: Array | Values = 0.5, *,
        order: int = 1, wrt: Wrt = None, out: Any = None, precision: Precision = None,
    ) -> Any: ...

xielu: _xielu
"""alpha_p·x² + beta·x if x > 0, else alpha_n·(eˣ − 1 − x) + beta·x. Slope beta at 0.
Tends to inf on both sides when alpha_n > beta.

Huang and Schlag, "Deriving Activation Functions Using Integration", 2024.
"""
