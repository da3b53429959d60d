"""What is timed: each catalog entry with its arguments, and how it is written where a library lacks it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

import nonlin
from nonlin._cli.bench.inputs import drawn
from nonlin._cli.bench.layers import LAYERS, Layer

T = TypeVar("T")

CHANNELS = 32


@dataclass(frozen=True)
class Workload:
    name: str
    numbers: Mapping[str, Any] = field(default_factory=dict)
    learned: Mapping[str, float] = field(default_factory=dict)  # one value a channel, each with a gradient
    inputs: int = 1
    entry: str = ""  # in the catalog, if its name is another

    def arrays(self, size: int, dtype: str) -> tuple[list[Any], Any]:
        """The inputs and learned parameters, and the output's gradient, which has `size` elements."""
        shape = (1, CHANNELS, size // CHANNELS) if size % CHANNELS == 0 else (1, 1, size)
        rng = np.random.default_rng(0)
        draw = partial(drawn, rng, dtype=dtype)
        data = [draw((*shape[:2], 2 * shape[2]) if self.name == "glu" else shape) for _ in range(self.inputs)]
        channels = shape[1:2] if self.name == "prelu" else (shape[1], 1)
        return data + [np.full(channels, value, data[0].dtype) for value in self.learned.values()], draw(shape)


_SPECIAL = [
    Workload("gelu_tanh", {"approximate": "tanh"}, entry="gelu"),
    Workload("scaled_softplus", {"alpha": 0.5, "clip": 6.0}),
    Workload("threshold", {"threshold": 0.5, "value": -1.0}),
    Workload("star_relu", {"scale": 0.8944, "bias": -0.4472}),
    Workload("prelu", learned={"weight": 0.25}),
    Workload("snake", learned={"alpha": 0.75}),
    Workload("xielu", learned={"alpha_p": 0.8, "alpha_n": 0.8}),
    *(Workload(name, inputs=2) for name in ("swiglu", "geglu", "reglu")),
]


def _named(name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise ValueError(f"bench: a function must be one of {', '.join(sorted(known))}, got {name!r}")
    return known[name]


def workloads(names: Sequence[str]) -> list[Workload]:
    """Of the catalog, by default all."""
    known = {name: Workload(name) for name in nonlin.catalog()} | {each.name: each for each in _SPECIAL}
    return [_named(name, known) for name in names or sorted(known)]


def chosen(names: Sequence[str]) -> list[Workload | Layer]:
    """By default the catalog. The name "layers" stands for all of `LAYERS`."""
    every: list[Workload | Layer] = [*workloads([]), *LAYERS]
    known = {each.name: [each] for each in every} | {"layers": every[-len(LAYERS) :]}
    return [each for name in names for each in _named(name, known)] or every[: -len(LAYERS)]


# Each takes the library's operations, as `Operations` below, and the workload's arrays.
COMPOSED: dict[str, Callable[..., Any]] = {
    "celu": lambda f, x: f.elu(x),
    "elu": lambda f, x: f.where(x > 0, x, f.expm1(f.clip(x, -np.inf, 0))),
    "geglu": lambda f, gate, up: f.gelu(gate) * up,
    "gelu_tanh": lambda f, x: 0.5 * x * (1 + f.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "glu": lambda f, x: x[..., : x.shape[-1] // 2] * f.sigmoid(x[..., x.shape[-1] // 2 :]),
    "hardshrink": lambda f, x: f.where(abs(x) > 0.5, x, 0 * x),
    "hardsigmoid": lambda f, x: f.relu6(x + 3) / 6,
    "hardswish": lambda f, x: x * f.hardsigmoid(x),
    "hardtanh": lambda f, x: f.clip(x, -1, 1),
    "leaky_relu": lambda f, x: f.where(x > 0, x, 0.01 * x),
    "logsigmoid": lambda f, x: -f.softplus(-x),
    "mish": lambda f, x: x * f.tanh(f.softplus(x)),
    "prelu": lambda f, x, weight: f.where(x > 0, x, weight[:, None] * x),
    "quick_gelu": lambda f, x: x * f.sigmoid(1.702 * x),
    "reglu": lambda f, gate, up: f.relu(gate) * up,
    "relu6": lambda f, x: f.clip(x, 0, 6),
    "rrelu": lambda f, x: f.where(x > 0, x, 11 / 48 * x),
    "scaled_softplus": lambda f, x: f.clip(0.5 * f.softplus(x / 0.5), -np.inf, 6),
    "selu": lambda f, x: 1.0507009873554805 * f.where(x > 0, x, 1.6732632423543772 * f.expm1(f.clip(x, -np.inf, 0))),
    "sigmoid": lambda f, x: 1 / (1 + f.exp(-x)),
    "silu": lambda f, x: x * f.sigmoid(x),
    "snake": lambda f, x, alpha: x + f.sin(alpha * x) ** 2 / alpha,
    "soft_relu": lambda f, x: f.softplus(f.clip(x, -40, 40)),
    "softplus": lambda f, x: f.relu(x) + f.log1p(f.exp(-abs(x))),
    "softshrink": lambda f, x: x - f.clip(x, -0.5, 0.5),
    "softsign": lambda f, x: x / (1 + abs(x)),
    "squared_relu": lambda f, x: f.relu(x) ** 2,
    "squareplus": lambda f, x: (x + f.sqrt(x * x + 4)) / 2,
    "star_relu": lambda f, x: 0.8944 * f.relu(x) ** 2 - 0.4472,
    "swiglu": lambda f, gate, up: f.silu(gate) * up,
    "swish": lambda f, x: f.silu(x),
    "tanhshrink": lambda f, x: x - f.tanh(x),
    "threshold": lambda f, x: f.where(x > 0.5, x, -1.0),
    "xielu": lambda f, x, p, n: f.where(x > 0, p * x * x, n * (f.expm1(f.clip(x, -np.inf, 0)) - x)) + 0.5 * x,
}


class Operations:
    """A library's own function of each name where it has one, and else the composed form."""

    def __init__(self, own: Mapping[str, Callable[..., Any]], *namespaces: Any) -> None:
        for name in (*COMPOSED, "gelu", "relu", "tanh", "where", "clip", "exp", "expm1", "log1p", "sin", "sqrt"):
            found = own.get(name) or next((getattr(each, name) for each in namespaces if hasattr(each, name)), None)
            if found is not None or name in COMPOSED:
                setattr(self, name, found or self._composed(COMPOSED[name]))

    def _composed(self, form: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: form(self, *arrays)
