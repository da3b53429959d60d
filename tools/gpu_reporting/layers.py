"""Norms, softmax and dropout, alone and fused: held to the contract for reductions, and timed."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from generated import table

import nonlin
from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import timing
from nonlin._cli.bench.layers import LAYERS, Layer

Tensor = torch.Tensor
_LAYERS = {layer.name: layer for layer in LAYERS}
_PYTORCH = {**vars(F), "logsumexp": torch.logsumexp}
_SIZE = 2**25


def items(settings: Settings) -> list[Item]:
    if settings.interpreted:
        return [{"layer": "dropout_add_layer_norm", "dtype": "float32"}]
    return [{"layer": name, "dtype": dtype} for dtype in ("bfloat16", "float32") for name in _LAYERS]


def arguments(layer: Layer, size: int, make: Callable[[Sequence[int]], Tensor]) -> list[Tensor]:
    """The data, the weights and the running statistics."""
    shape = layer.shape(size)
    layout = torch.channels_last if layer.channels_last else torch.contiguous_format
    data = [make(shape).contiguous(memory_format=layout) for _ in range(layer.inputs)]
    return [*data, *(make(shape[1:2]).abs() for _ in range(layer.weights + layer.statistics))]


def step(layer: Layer, f: Callable[..., Tensor], args: Sequence[Tensor], g: Tensor | None = None) -> list[Tensor]:
    """The result, then the gradients. Without `g` the result is its own."""
    leaves = [each.detach().requires_grad_() for each in args[: layer.inputs + layer.weights]]
    y = f(*leaves, *args[len(leaves) :])
    return [y.detach(), *torch.autograd.grad(y, leaves, y.detach() if g is None else g.to(y.dtype))]


def _problem(item: Item, settings: Settings) -> tuple[Layer, list[Tensor], dict[str, Any]]:
    layer, dtype = _LAYERS[item["layer"]], getattr(torch, item["dtype"])
    torch.manual_seed(0)
    args = arguments(
        layer, 2048 if settings.interpreted else _SIZE, partial(torch.randn, dtype=dtype, device=settings.device)
    )
    width = args[0].shape[1]
    functions = {"nonlin": layer.function(width), "pytorch": layer.written(SimpleNamespace(**_PYTORCH), width)}
    if "compile" in settings.peers:
        torch.compiler.reset()
        functions["compile"] = torch.compile(functions["pytorch"], dynamic=False)
    return layer, args, functions


def warm(item: Item, settings: Settings) -> None:
    layer, args, functions = _problem(item, settings)
    for f in functions.values():
        step(layer, f, args)


def _seeded(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any) -> Tensor:
        torch.manual_seed(1)
        return f(*args)

    return call


def _as_nonlin_drops(x: Tensor, p: float) -> Tensor:
    kept = _seeded(nonlin.dropout)(torch.ones_like(x, dtype=torch.float32), p) != 0
    return x * kept / (1 - p)


def _check(layer: Layer, ours: Callable[..., Tensor], args: Sequence[Tensor]) -> Figures:
    """The error is the worst of the result's and the gradients', as a part of what the contract allows."""
    plain = layer.written(SimpleNamespace(**_PYTORCH | {"dropout": _as_nonlin_drops}), args[0].shape[1])
    ours, wide = _seeded(ours), [each.double() for each in args]
    y = ours(*args)
    # An element that rounding takes across relu's kink has another slope.
    g = torch.randn_like(y) * ((y == 0) == (plain(*wide) == 0))
    with device.launching() as launched:
        got = step(layer, ours, args, g)
    error = 0.0
    for a, eager, true in zip(got, step(layer, plain, args, g), step(layer, plain, wide, g), strict=True):
        allowed = max(2 * (eager - true).abs().max(), 4 * torch.finfo(a.dtype).eps * true.abs().max())
        error = max(error, float(((a - true).abs().max() / allowed).nan_to_num(torch.inf)))
    figures: Figures = {"error": error, "launches": len(launched)}
    if error > 1:
        figures["wrong"] = f"a result is {error:.3g} times as far from float64 as the contract allows"
    elif not all(map(torch.equal, got, step(layer, ours, args, g))):
        figures["wrong"] = "a second run has other bits"
    return figures


def measure(item: Item, settings: Settings) -> Figures:
    layer, args, functions = _problem(item, settings)
    figures = _check(layer, functions["nonlin"], args)
    g = torch.randn_like(functions["nonlin"](*args))
    steps = {name: partial(step, layer, f, args, g) for name, f in functions.items()}
    for each in steps.values():
        each()
    seconds = timing.interleaved(steps, 1 if settings.interpreted else 3, device.clock(settings))
    return figures | {"microseconds": {name: 1e6 * each for name, each in seconds.items()}}


def render(results: Results) -> str:
    def row(item: Item, figures: Figures) -> list[str]:
        times = figures["microseconds"]
        ratios = [f"{times[peer] / times['nonlin']:.1f}" if peer in times else "" for peer in ("pytorch", "compile")]
        return [*item.values(), str(figures["launches"]), f"{figures['error']:.2f}", f"{times['nonlin']:.0f}", *ratios]

    header = ["Function", "dtype", "Launches", "Error", "µs", "× eager", "× torch.compile"]
    return (
        "Forward plus backward on 2^25 elements. The error against float64 is a part of what is allowed: twice eager\n"
        "PyTorch's, or 4 ULP of the largest result.\n\n"
    ) + table(header, [row(*each) for each in results], labels=2)


SECTION = Section("Norms, softmax and dropout", items, measure, render, alone=8, warm=warm)
