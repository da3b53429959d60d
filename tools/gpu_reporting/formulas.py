"""Users' formulas in plain PyTorch calls: tuples, coefficient vectors and saved cuts, checked and timed."""

from functools import partial
from typing import Any

import torch
from formulas import CASES, step
from generated import table

import nonlin
from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import timing

_NAMES = ("spiking neuron", "clamped SwiGLU", "DyT", "rational 5/4", "LSTM gates")
_TOLERANCE = 1e-5  # of a result's largest element


def items(settings: Settings) -> list[Item]:
    return [{"formula": name} for name in _NAMES[: 1 if settings.interpreted else None]]


def _steps(item: Item, settings: Settings) -> dict[str, Any]:
    case, shape = CASES[item["formula"]], (2, 4, 8) if settings.interpreted else (64, 1024, 512)
    torch.manual_seed(0)
    args = case.arguments(shape, device=settings.device)
    functions = {"nonlin": nonlin.activation(case.function), "pytorch": case.function}
    if "compile" in settings.peers:
        functions["compile"] = torch.compile(case.function, dynamic=False)
    g = torch.rand_like(args[0])
    return {name: partial(step, f, args, g) for name, f in functions.items()}


def warm(item: Item, settings: Settings) -> None:
    for each in _steps(item, settings).values():
        each()


def measure(item: Item, settings: Settings) -> Figures:
    steps = _steps(item, settings)
    with device.launching():
        ours = steps["nonlin"]()
    pairs = zip(ours, steps["pytorch"](), strict=True)
    difference = max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)
    seconds = timing.interleaved(steps, 1 if settings.interpreted else 3, device.clock(settings))
    figures: Figures = {"difference": difference, "microseconds": {name: 1e6 * each for name, each in seconds.items()}}
    if not difference <= _TOLERANCE:
        figures["wrong"] = f"a result differs from eager PyTorch's by {difference:.1e} of its largest element"
    return figures


def render(results: Results) -> str:
    def row(item: Item, figures: Figures) -> list[str]:
        times = figures["microseconds"]
        ratios = [f"{times[peer] / times['nonlin']:.1f}" if peer in times else "" for peer in ("pytorch", "compile")]
        return [item["formula"], f"{times['nonlin']:.0f}", *ratios]

    return "Forward plus backward on 2^25 elements of float32.\n\n" + table(
        ["Formula", "µs", "× eager", "× torch.compile"], [row(*each) for each in results]
    )


SECTION = Section("Formulas", items, measure, render, alone=3, warm=warm)
