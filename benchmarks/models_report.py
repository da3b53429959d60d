"""The tables of benchmarks/models.py, and the backend's targets."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from models_zoo import MODELS

Figures = dict[str, Any]
Results = dict[str, dict[str, Figures]]

STEADY = "steady "  # before a task that is timed once glibc has been told to keep freed memory
TITLES = {
    "eager": "Eager", "backend": "Backend", "inductor": "Inductor", "patched": "`patch`", "recompute": "With recompute",
}  # fmt: skip
INFERRING = {variant: TITLES[variant] for variant in ("eager", "backend", "patched")}
# MiB saved if only the results of heavy operations and of residual sums are kept.
FLOORS = {
    "efficientnet": 109, "mobilenet": 108, "resnet": 265, "convnext": 240, "vae": 116, "hifigan": 128, "encoder": 327,
    "distilgpt2": 298, "smollm2": 218, "lstm": 48,
}  # fmt: skip
SPEEDUPS = {
    "efficientnet": 1.3, "mobilenet": 1.3, "distilgpt2": 1.12, "smollm2": 1.12, "encoder": 1.12, "lstm": 1.12,
    "apertus": 1.4, "pinn": 1.5,
}  # fmt: skip


def misses(model: str, measured: dict[str, Figures]) -> Iterator[str]:
    """Each of the backend's targets that these figures, from one run, do not meet."""
    if (own := measured.get("backend")) is None:
        return
    limits = [
        ("MiB saved", own["saved_mib"], 1.1 * FLOORS.get(model, float("inf"))),
        ("MiB at the peak", own["peak_mib"], measured["eager"]["peak_mib"]),
    ]
    ratios = [(task, own[task]["speedup"], 1.0) for task in ("infer", "decode") if task in own]
    ratios.append(("step", own["step"]["speedup"], SPEEDUPS.get(model, 1.0)))
    if "error" not in (peer := measured.get("inductor", {"error": None})):
        limits.append(("MiB saved, beside Inductor", own["saved_mib"], peer["saved_mib"]))
        limits.append(("s for the first step", own["first_step_s"], peer["first_step_s"] / 4))
        ratios.append(("step over Inductor", own["step"]["over_inductor"], 1.0))
    yield from (f"{found:g} {what}, for at most {limit:.1f}" for what, found, limit in limits if found > limit)
    yield from (f"{what} {found:.2f}×, for at least {least}×" for what, found, least in ratios if found < least)


def _mark(figures: Figures) -> str:
    """Flags a time that was taken while other work competed for the cores."""
    return " †" if figures["load_average"] > figures["threads"] + 1 else ""


def _time(variant: str, figures: Figures, task: str) -> str:
    if (timed := figures.get(task)) is None:
        return ""
    low, high = timed["quartiles"]
    cell = f"{timed['ms']:.0f} ms" if variant == "eager" else f"{timed['speedup']:.2f}× ({low:.2f}–{high:.2f})"
    return cell + _mark(figures)


Column = tuple[str, str, Callable[[Figures], str]]  # a title, a variant, and its cell


def _table(results: Results, columns: Sequence[Column]) -> str:
    rows = [["Model", *(title for title, _, _ in columns)], ["---", *["---:"] * len(columns)]]
    for model, build in MODELS.items():
        found = [(results.get(model, {}).get(variant), cell) for _, variant, cell in columns]
        cells = ["not measured" if each is None else "fails" if "error" in each else cell(each) for each, cell in found]
        rows.append([str(build.__doc__), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _times(task: str, titles: dict[str, str]) -> list[Column]:
    return [(title, name, lambda each, name=name: _time(name, each, task)) for name, title in titles.items()]


def _everyone(cell: Callable[[Figures], str]) -> list[Column]:
    return [(title, name, cell) for name, title in TITLES.items()]


def rewrite(page: Path, results: Results) -> None:
    tables = {
        "step": _times("step", TITLES),
        "memory": _everyone(lambda each: f"{each['saved_mib']:.0f} / {each['peak_mib']:.0f}"),
        "inference": _times("infer", INFERRING) + _times("decode", INFERRING | {"eager": "Eager, 16 tokens"}),
        "steady": _times(f"{STEADY}step", TITLES | {"eager": "Eager, a step"})
        + _times(f"{STEADY}infer", {"eager": "Eager, inference", "backend": "Backend"}),
        "first-step": _everyone(lambda each: f"{each['first_step_s']:.1f}" + _mark(each)),
    }
    text = page.read_text(encoding="utf-8")
    for name, columns in tables.items():
        before, _, after = re.split(rf"(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", text, maxsplit=1, flags=re.S)
        text = before + _table(results, columns) + after
    page.write_text(text, encoding="utf-8")
