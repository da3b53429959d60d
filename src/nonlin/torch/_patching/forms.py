"""The functions that `patch` knows, in the spellings that models use, and the kernel for each."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from nonlin import _activations as catalog
from nonlin._definition import Activation, activation
from nonlin.math import Expr
from nonlin.torch._formulas import capped_xielu, scaled_snake
from nonlin.torch._patching.algebra import Coefficient, Sum, call, match, parameter
from nonlin.torch._patching.operations import ACTIVATIONS

_NAMES = {scaled_snake: "snake", capped_xielu: "xielu"}
_GATED = {catalog.silu: catalog.swiglu, catalog.gelu: catalog.geglu, catalog.relu: catalog.reglu}


class Kernel(NamedTuple):
    function: Activation
    arguments: dict[str, Any]  # constants and coefficients
    save: str | None = None

    def __str__(self) -> str:
        options = [value for value in self.arguments.values() if isinstance(value, str) and value != "none"]
        return _NAMES.get(self.function, self.function.__name__) + "".join(f" ({each})" for each in options)


def _spellings(x: Sum) -> list[tuple[Sum, Activation, dict[str, Any]]]:
    """A special case stands before the general one."""
    alpha, beta, gain, scale, bias = map(parameter, ("alpha", "beta", "gain", "scale", "bias"))
    alpha_p, alpha_n, eps = map(parameter, ("alpha_p", "alpha_n", "eps"))
    cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    ramp, step = call("relu", x, False), call("relu6", x + 3, False) / 6
    below = (call("expm1", call("min", x, eps)) - x) * alpha_n + beta * x
    return [
        (x * call("sigmoid", x), catalog.silu, {}),
        (x * call("sigmoid", 1.702 * x), catalog.quick_gelu, {}),
        (x * call("sigmoid", beta * x), catalog.swish, {}),
        (x * (1 + call("erf", x / math.sqrt(2))) / 2, catalog.gelu, {}),
        (x * (1 + call("tanh", cubic)) / 2, catalog.gelu, {"approximate": "tanh"}),
        (x * call("sigmoid", 2 * cubic), catalog.gelu, {"approximate": "tanh"}),
        (x * call("tanh", call("softplus", x, 1, 20)), catalog.mish, {}),
        (step, catalog.hardsigmoid, {}),
        (x * step, catalog.hardswish, {}),
        (ramp**2, catalog.squared_relu, {}),
        (scale * ramp**2 + bias, catalog.star_relu, {}),
        (x + gain * call("sin", alpha * x) ** 2, scaled_snake, {}),
        (call("where", call("gt", x, 0), alpha_p * x * x + beta * x, below), capped_xielu, {}),
    ]


def _as_little_as_torch(name: str, arguments: dict[str, Any]) -> str | None:
    """Where PyTorch keeps only the output, which the next layer holds anyway, anything else would be more."""
    in_place = arguments.get("inplace") and name in ("elu", "celu", "selu", "leaky_relu", "rrelu")
    return "output" if in_place or name in ("sigmoid", "tanh") else None


def kernel_for(found: Sum, x: Sum) -> Kernel | None:
    """The kernel that computes `found` from the variable x."""
    factor = found.factor()
    if factor is not None and factor.name in ACTIVATIONS and factor.args[0] == x:
        function = ACTIVATIONS[factor.name]
        values = [each.coefficient() if isinstance(each, Sum) else each for each in factor.args[1:]]
        if any(value is None for value in values):
            return None
        arguments = dict(zip(function._formula.names[1:], values, strict=True))
        return Kernel(function, arguments, _as_little_as_torch(factor.name, arguments))
    for form, function, options in _spellings(x):
        if (bound := match(form, found)) is not None:
            return Kernel(function, options | bound)
    return None


@functools.cache
def _gated(function: Activation, arguments: tuple[tuple[str, Any], ...]) -> Activation:
    def formula(gate: Expr, up: Expr) -> Any:
        return function(gate, **dict(arguments)) * up

    formula.__name__ = f"gated {Kernel(function, {})}"
    return activation(inputs=2)(formula)


def gated_kernel_for(found: Sum, gate: Sum, up: Sum) -> Kernel | None:
    """The kernel that computes `found` as f(gate)·up, for an f with no tensor among its parameters."""
    rest = found.without(up.factor())
    kernel = None if rest is None else kernel_for(rest, gate)
    if kernel is None or kernel.function in (catalog.glu, catalog.rrelu) or kernel.arguments.get("inplace"):
        return None
    arguments = {name: value for name, value in kernel.arguments.items() if name != "inplace"}
    if kernel.function in _GATED:
        return Kernel(_GATED[kernel.function], arguments)
    if any(isinstance(value, Coefficient) and (value.over or value.under) for value in arguments.values()):
        return None
    constants = tuple((name, getattr(value, "number", value)) for name, value in arguments.items())
    return Kernel(_gated(kernel.function, constants), {})
