"""Write docs/catalog.md and its picture from the definitions."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nonlin
from nonlin._definition.formula import MISSING, RUNTIME
from nonlin._kernels.op import Op
from nonlin._kernels.saving import PRESETS, preset

PAGE = Path(__file__).parents[1] / "docs" / "catalog.md"
PICTURE = PAGE.with_suffix(".png")
COLUMNS = 6

INTRODUCTION = """\
# Catalog

<!-- Generated from the definitions by tools/generate_catalog.py. Do not edit. -->

Every function also takes `out`, `precision` and `save`, and has `.grad`, `.grad_from_output` and `.derivative`.
σ is the logistic function and Φ the normal distribution function. "Tends to" gives the limits at −inf and inf.

![The value and slope of each activation](catalog.png)

Solid lines are values and dashed lines slopes, at the default parameters or those shown. Gated functions are drawn
along the gate, with the other half at 1.
"""


def op_at_defaults(activation: nonlin.Activation) -> Op:
    formula = activation._formula
    return formula.variant(
        tuple(each if formula.selects(k, type(each)) else RUNTIME for k, each in enumerate(formula.defaults))
    ).op


def call(name: str, activation: nonlin.Activation) -> str:
    def spelled(default: Any) -> str:
        return "1/3" if default == 1 / 3 else f'"{default}"' if isinstance(default, str) else repr(default)

    pairs = zip(activation._formula.names, activation._formula.defaults, strict=True)
    return (
        f"{name}({', '.join(each if default is MISSING else f'{each}={spelled(default)}' for each, default in pairs)})"
    )


def section(name: str, activation: nonlin.Activation) -> str:
    op = op_at_defaults(activation)
    ways = []
    for save in PRESETS:
        if (scheme := preset(op, (0,), save)) is None:
            continue
        conditions = [each.message.partition("only ")[2] for each in scheme.needs.requirements] if scheme.needs else []
        ways.append(" ".join([f'`"{save}"`', *(each.replace("when ", "when `") + "`" for each in conditions)]))
    facts = [f"`save` can be {', '.join(ways[:-1])}{' or ' * (len(ways) > 1)}{ways[-1]}."]
    facts += [f"{each.message}." for each in op.requirements]
    facts += ["Integer arrays stay integer."] * op.integers
    listed = "\n".join(f"- {fact}" for fact in facts)
    return f"### {name}\n\n`{call(name, activation)}`\n\n{inspect.getdoc(activation)}\n\n{listed}\n"


def families() -> dict[str, dict[str, nonlin.Activation]]:
    """By the first line of their file's docstring, in the order of definition."""
    found: dict[str, dict[str, nonlin.Activation]] = {}
    for name, each in sorted(nonlin.catalog().items(), key=lambda item: _place(item[1])):
        title = (sys.modules[_place(each)[0]].__doc__ or "").partition("\n")[0].rstrip(".")
        found.setdefault(title, {})[name] = each
    return found


def _place(activation: nonlin.Activation) -> tuple[str, int]:
    function = activation._formula.function
    return function.__module__, function.__code__.co_firstlineno


def text() -> str:
    index = ["| Family | Functions |", "|---|---|"]
    sections = []
    for title, members in families().items():
        index.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in members)} |")
        sections += [f"## {title}\n", *(section(name, each) for name, each in members.items())]
    return "\n".join([INTRODUCTION, *index, "", *sections])


def curves(activation: nonlin.Activation, x: Any) -> Sequence[Any]:
    """The value and the slope along x."""
    examples, ones = activation._formula.examples, np.ones_like(x)
    if op_at_defaults(activation).axes[0] is None:
        return activation(x, **examples), activation.derivative(x, **examples)
    gate = 0 if activation._formula.data_count == 2 else 1  # glu has its gate second
    packed = np.concatenate([ones, x] if gate else [x, ones])
    return activation(packed, **examples), np.split(activation.derivative(packed, **examples), 2)[gate]


def draw() -> None:
    from matplotlib.figure import Figure

    members = {name: each for family in families().values() for name, each in family.items()}
    rows, x = -(-len(members) // COLUMNS), np.linspace(-7, 7, 1401)
    figure = Figure((2.1 * COLUMNS, 1.75 * rows), layout="constrained")
    for position, (name, activation) in enumerate(members.items()):
        axes = figure.add_subplot(rows, COLUMNS, position + 1)
        value, slope = curves(activation, x)
        for draw_axis in (axes.axhline, axes.axvline):
            draw_axis(0, color="0.85", linewidth=0.8)
        for curve, style, color in ((slope, "--", "#d55e00"), (value, "-", "#0072b2")):
            jumps = np.abs(np.diff(curve, prepend=curve[0])) > 0.15
            axes.plot(x, np.where(jumps, np.nan, curve), style, color=color, linewidth=1.4)
        shown = ", ".join(f"{key}={each}" for key, each in activation._formula.examples.items())
        axes.text(0.03, 0.96, shown.replace(", ", "\n"), fontsize=7, color="0.35", va="top", transform=axes.transAxes)
        axes.set_title(name, fontsize=10)
        axes.set_xlim((-7, 7) if name == "relu6" else (-4, 4))
        seen = np.concatenate([each[np.abs(x) <= axes.get_xlim()[1]] for each in (value, slope)])
        axes.set_ylim(max(seen.min(), -4) - 0.25, min(seen.max(), 6.5) + 0.25)
        axes.tick_params(labelsize=7, length=2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=100, metadata={"Description": " ".join(nonlin.catalog()), "Software": None})


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
    draw()
