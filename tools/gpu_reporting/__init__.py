"""The parts of tools/gpu_report.py.

`schedule` decides what runs when, `workers` runs it in other processes, and `page` writes the results up. `device` has
what differs between a GPU and the interpreter.

To add a section, write a module with a `SECTION`, and name it in `SECTIONS`. It runs in the interpreter too, where
`settings.interpreted` should make it tiny.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

# Those that need the GPU to themselves run in this order. The last has the most items, and gets the time that is left.
SECTIONS = ("bits", "streams", "host", "training", "formulas", "layers", "bandwidth")

Item = dict[str, str]  # what is measured, such as a function and a dtype
Figures = dict[str, Any]  # for JSON. An entry "wrong" says how a check failed.
Results = list[tuple[Item, Figures]]


class Settings(NamedTuple):
    interpreted: bool
    functions: tuple[str, ...]  # none stands for each section's own choice, here and in `models`
    models: tuple[str, ...]
    peers: tuple[str, ...]

    @property
    def device(self) -> str:
        return "cpu" if self.interpreted else "cuda"


class Section(NamedTuple):
    """A failure loses one item. Items are dropped from the end when time runs out, so the important ones come first."""

    title: str
    items: Callable[[Settings], list[Item]]
    measure: Callable[[Item, Settings], Figures]
    render: Callable[[Results], str]  # Markdown, for the items that gave figures
    alone: float = 0  # if its items need an idle GPU, its claim on the time, relative to other such sections
    warm: Callable[[Item, Settings], object] | None = None  # fills the compilers' disk caches, beside other work
    limit: float = 60  # seconds an item


def load(name: str) -> Section:
    if "." not in name and name not in SECTIONS:
        raise ValueError(f"a section must be one of {', '.join(SECTIONS)}, or package.module, got {name!r}")
    section: Section = importlib.import_module(name if "." in name else f"{__name__}.{name}").SECTION
    return section
