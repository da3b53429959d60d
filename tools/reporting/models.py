"""The tables of docs/model-performance.md."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from generated import table

from reporting import runs

Figures = dict[str, Any]  # of one model in one variant
Column = tuple[str, str, Callable[[Figures], str]]  # a title, a variant, and its cell

_TITLES = {
    "eager": "Eager", "backend": "Backend", "inductor": "Inductor", "patched": "`patch`", "recompute": "With recompute",
}  # fmt: skip
_INFERRING = {variant: _TITLES[variant] for variant in ("eager", "backend", "patched")}


def shares(variant: str, figure: Callable[[Figures, Figures], float]) -> dict[str, float]:
    """`figure(own, eager)` by the title of each model that the variant can train."""
    models = [each for each in runs.results("models").values() if "error" not in each[variant]]
    return {each["eager"]["title"]: figure(each[variant], each["eager"]) for each in models}


def peak(own: Figures, eager: Figures) -> float:
    return float(own["peak_mib"] / eager["peak_mib"])


def speed(own: Figures, eager: Figures) -> float:
    """Over the eager steps that it took turns with."""
    return float(own["step"]["speedup"])


def _mark(figures: Figures) -> str:
    """Flags a time that was taken while other work competed for the cores."""
    return " †" if figures["load_average"] > figures["threads"] + 1 else ""


def _time(variant: str, task: str, figures: Figures) -> str:
    if (timed := figures.get(task)) is None:
        return ""
    low, high = timed["quartiles"]
    cell = f"{timed['ms']:.0f} ms" if variant == "eager" else f"{timed['speedup']:.2f}× ({low:.2f}–{high:.2f})"
    return cell + _mark(figures)


def _times(task: str, titles: dict[str, str]) -> list[Column]:
    return [(title, variant, partial(_time, variant, task)) for variant, title in titles.items()]


def _everyone(cell: Callable[[Figures], str]) -> list[Column]:
    return [(title, variant, cell) for variant, title in _TITLES.items()]


def _table(results: dict[str, dict[str, Figures]], columns: Sequence[Column]) -> str:
    def text(figures: Figures | None, cell: Callable[[Figures], str]) -> str:
        return "not measured" if figures is None else "fails" if "error" in figures else cell(figures)

    rows = [[own["eager"]["title"], *(text(own.get(k), cell) for _, k, cell in columns)] for own in results.values()]
    return table(["Model", *(title for title, _, _ in columns)], [row for row in rows if row[1]])


def sections(results: dict[str, dict[str, Figures]] | None = None) -> dict[str, str]:
    tables = {
        "step": _times("step", _TITLES),
        "memory": _everyone(lambda each: f"{each['saved_mib']:.0f} / {each['peak_mib']:.0f}"),
        "inference": _times("infer", _INFERRING),
        "decoding": _times("decode", _INFERRING),
        "steady": _times("steady step", _TITLES | {"eager": "Eager, a step"})
        + _times("steady infer", {"backend": "Backend, inference"}),
        "first-step": _everyone(lambda each: f"{each['first_step_s']:.1f}" + _mark(each)),
    }
    return {name: _table(results or runs.results("models"), columns) for name, columns in tables.items()}
