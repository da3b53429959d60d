"""The README's figures. A figure for several models or functions is their geometric mean."""

import textwrap
from statistics import geometric_mean

from generated import table

from reporting import kernels, models
from reporting.runs import BOTH, FORWARD, times

_WAYS = {"backend": "nonlin's backend", "recompute": "`patch`, with recompute", "inductor": "Inductor"}


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent)


def gain() -> str:
    peaks, speeds = models.shares("backend", models.peak), models.shares("backend", models.speed)
    return _paragraph(
        f"Over {len(peaks)} models on a CPU, a training step peaks at **{geometric_mean(peaks.values()):.0%} of eager "
        f"PyTorch's memory**, weights aside, and runs **{geometric_mean(speeds.values()):.2f}× as fast**."
    )


def ways() -> str:
    rows = []
    for variant, title in _WAYS.items():
        peaks, speeds = ([*models.shares(variant, each).values()] for each in (models.peak, models.speed))
        first = models.shares(variant, lambda own, _: own["first_step_s"]).values()
        rows.append([
            title,
            f"{geometric_mean(peaks):.0%} ({min(peaks):.0%} to {max(peaks):.0%})",
            f"{geometric_mean(speeds):.2f}× ({min(speeds):.2f} to {max(speeds):.2f})",
            f"{min(first):.0f} to {max(first):.0f} s",
        ])  # fmt: skip
    return table(["Beside eager PyTorch", "Peak memory", "Speed of a step", "The first step takes"], rows)


def functions() -> str:
    found, layers = times("float32", "types"), times("layers")
    forward, both = (kernels.smooth_mean(found, "float32", mode) for mode in (FORWARD, BOTH))
    norms = [kernels.over(layers[name, "float32", 2**21, BOTH]) for name in ("rms_norm", "layer_norm", "dropout")]
    return _paragraph(
        f"Called alone on a million float32 elements, ten smooth activations are {forward:.1f}× as fast as PyTorch's, "
        f"and {both:.1f}× with their backward pass. On two million and with backward, rms_norm is {norms[0]:.1f}×, "
        f"layer_norm {norms[1]:.1f}× and dropout {norms[2]:.0f}×."
    )


def sections() -> dict[str, str]:
    return {each.__name__: each() for each in (gain, ways, functions)}
