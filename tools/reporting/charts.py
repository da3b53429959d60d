"""The charts. Each file holds a digest of its data, by which a test knows that it is current."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from reporting import models
from reporting.runs import DOCS, times

_BARS = {
    "eager": ("Eager PyTorch", "#b5b5b5"),
    "inductor": ("Inductor", "#e69f00"),
    "recompute": ("nonlin, patch(recompute=True, dropout=True)", "#56b4e9"),
    "backend": ("nonlin, backend", "#00568a"),
}
_LONGEST = 1.4  # a longer bar is cut, and labelled


def _model_shares() -> dict[str, dict[str, dict[str, float]]]:
    figures = {"Peak memory of a training step": models.peak, "Time of a step": lambda *each: 1 / models.speed(*each)}
    return {title: {variant: models.shares(variant, each) for variant in _BARS} for title, each in figures.items()}


def _whole_models(panels: dict[str, dict[str, dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    for axes, (title, variants) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        names = [*variants["eager"]]
        rows = [*range(len(names)), len(names) + 0.4]
        for k, (variant, shares) in enumerate(variants.items()):
            values = [*map(shares.get, names), geometric_mean(shares.values())]
            places, (label, color) = [row + 0.2 * (k - 1.5) for row in rows], _BARS[variant]
            axes.barh(places, [min(each or 0, _LONGEST) for each in values], 0.2, label=label, color=color)
            for place, each in zip(places, values, strict=True):
                if each is None or each > _LONGEST:
                    text, x = ("fails", 0.01) if each is None else (f"{each:.0%}", _LONGEST + 0.01)
                    axes.text(x, place, text, fontsize=6.5, va="center")
        axes.set_yticks(rows, [*(name.partition(" (")[0].replace("`", "") for name in names), "Geometric mean"])
        axes.set(xlim=(0, _LONGEST + 0.12), ylim=(rows[-1] + 0.6, -0.6), title=title)
        axes.set_xlabel("of eager PyTorch's; shorter is better")
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.axvline(1, color="0.4", linewidth=0.7)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].get_yticklabels()[-1].set_fontweight("bold")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return figure


def _silu_times() -> dict[int, dict[str, float]]:
    return {key[2]: row for key, row in times("sizes").items()}


def _throughput(found: dict[int, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    styles: dict[str, Any] = {"copy": {"color": "0.6", "linestyle": ":"}, "nonlin": {"color": "k", "linewidth": 2.2}}
    styles["nonlin out="] = {"color": "k", "linestyle": "--"}
    for name in found[2**20]:
        rates = [size / row[name] / 1e3 for size, row in found.items()]
        axes.plot(list(found), rates, label=name, **styles.get(name, {}))
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="elements", ylabel="elements a nanosecond", title="silu, float32, forward")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", ncols=2)
    return figure


_CHARTS: dict[Path, tuple[Callable[[], Any], Callable[[Any], Figure]]] = {
    DOCS / "models.png": (_model_shares, _whole_models),
    DOCS / "performance.png": (_silu_times, _throughput),
}


def digests() -> dict[Path, str]:
    return {path: hashlib.sha256(json.dumps(data()).encode()).hexdigest() for path, (data, _) in _CHARTS.items()}


def draw() -> None:
    for path, (data, chart) in _CHARTS.items():
        chart(data()).savefig(path, dpi=110, metadata={"Description": digests()[path], "Software": None})
