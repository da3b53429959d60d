"""The backend's targets in benchmarks/models.py."""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]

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
