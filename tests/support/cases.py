"""One record for each function and setting that the generic tests run over."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import nonlin
from support import references

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.float64)]
GATED = ("glu", "swiglu", "geglu", "reglu")
_DOUBLED_BOUNDS = ("gelu", "geglu", "quick_gelu")
_CORRECTLY_ROUNDED = (
    "relu",
    "relu6",
    "leaky_relu",
    "prelu",
    "hardtanh",
    "hardshrink",
    "softshrink",
    "threshold",
    "reglu",
)


@dataclass(frozen=True)
class Case:
    name: str
    parameters: dict = field(default_factory=dict, hash=False)
    kinks: tuple = ()

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.parameters.items())])

    @property
    def function(self):
        return nonlin.catalog()[self.name]

    def bound(self, order):
        """The contract's, in ULP, for float32 and float64."""
        if self.name in _CORRECTLY_ROUNDED:
            return 0.5
        return (4, 6, 16)[order] * (2 if self.name in _DOUBLED_BOUNDS else 1)

    def reach(self):
        """The largest |x| at which the bounds hold."""
        return 2.0**20 / abs(self.parameters["alpha"]) if self.name == "snake" and self.parameters["alpha"] else np.inf

    def evaluate(self, x, order=0, **options):
        """The value or a derivative along a 1-D x, which is the gate of a gated function, with up = 1."""
        f, options = self.function, self.parameters | options
        if self.name == "glu":
            packed = np.concatenate([np.ones_like(x), x])
            return f.derivative(packed, order=order, **options)[len(x) :] if order else f(packed, **options)
        inputs = (x, np.ones_like(x)) if self.name in GATED else (x,)
        first = "gate" if self.name in GATED else "x"
        return f.derivative(*inputs, order=order, wrt=first, **options) if order else f(*inputs, **options)

    def rounded_parameters(self, compute):
        """The numbers as the kernel sees them, defaults included."""
        defaults = {"leaky_relu": {"negative_slope": 0.01}, "rrelu": {"lower": 1 / 8, "upper": 1 / 3}}
        given = defaults.get(self.name, {}) | self.parameters
        return {key: float(compute(value)) if isinstance(value, float) else value for key, value in given.items()}

    def exact(self, x, orders, compute):
        """mpmath's values, one row an order."""
        parameters = self.rounded_parameters(compute)
        return np.array([references.exact(self.name, float(each), orders, **parameters) for each in x], dtype=object).T

    def near_a_zero(self, x, order):
        """Where the contract counts error in the ULP of at least 1/4."""
        x = np.asarray(x, np.float64)
        if self.name == "snake" and order:
            # At beta = alpha the slope touches 0 once a period. The curvature crosses it twice.
            alpha = self.parameters["alpha"] or 1e-300
            period, first = (
                (np.pi / alpha, -np.pi / (4 * alpha)) if order == 1 else (np.pi / (2 * alpha), np.pi / (4 * alpha))
            )
            return np.abs(x - first - period * np.round((x - first) / period)) <= 0.5 / min(abs(alpha), 1)
        zeros = references.zeros(self.name, order, tuple(self.parameters.items()))
        return np.any(np.abs(x[:, None] - np.array(zeros)) <= 0.5, axis=1)


# Every catalog entry at its defaults, or at the parameters that docs/accuracy.md lists.
CASES = [
    Case("celu", kinks=(0,)),
    Case("elu", kinks=(0,)),
    Case("geglu"),
    Case("geglu", {"approximate": "tanh"}),
    Case("gelu"),
    Case("gelu", {"approximate": "tanh"}),
    Case("glu"),
    Case("hardshrink", kinks=(-0.5, 0.5)),
    Case("hardsigmoid", kinks=(-3, 3)),
    Case("hardswish", kinks=(-3, 3)),
    Case("hardtanh", kinks=(-1, 1)),
    Case("leaky_relu", kinks=(0,)),
    Case("logsigmoid"),
    Case("mish"),
    Case("prelu", {"weight": 0.25}, kinks=(0,)),
    Case("quick_gelu"),
    Case("reglu", kinks=(0,)),
    Case("relu", kinks=(0,)),
    Case("relu6", kinks=(0, 6)),
    Case("rrelu", kinks=(0,)),
    Case("scaled_softplus", {"alpha": 0.5}),
    Case("scaled_softplus", {"alpha": 1.0, "clip": 6.0}),
    Case("selu", kinks=(0,)),
    Case("sigmoid"),
    Case("silu"),
    Case("snake", {"alpha": 1.0}),
    Case("soft_relu", kinks=(-40, 40)),
    Case("softplus"),
    Case("softshrink", kinks=(-0.5, 0.5)),
    Case("softsign", kinks=(0,)),
    Case("squared_relu", kinks=(0,)),
    Case("squareplus"),
    Case("star_relu", {"scale": 0.8944, "bias": -0.4472}, kinks=(0,)),
    Case("swiglu"),
    Case("swish"),
    Case("tanh"),
    Case("tanhshrink"),
    Case("threshold", {"threshold": 0.5, "value": -1.0}, kinks=(0.5,)),
    Case("xielu", {"alpha_p": 0.8, "alpha_n": 0.8}, kinks=(0,)),
]
MAGNIFYING = [  # parameters that scale a primitive's error up
    Case("celu", {"alpha": 100.0}),
    Case("elu", {"alpha": 30.0}),
    Case("scaled_softplus", {"alpha": 64.0}),
    Case("snake", {"alpha": 0.7}),
    Case("softplus", {"beta": 0.01}),
    Case("swish", {"beta": 0.03}),
]
