"""What the backend did with one call, as a user reads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple


class Stretch(NamedTuple):
    calls: tuple[str, ...]  # that one kernel stands for
    shape: tuple[int, ...]
    places: tuple[str, ...]  # of each call: "file:line", or "module:name" where it has no line


class Call(NamedTuple):
    name: str
    place: str
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """The bytes are those of the storages that autograd saves, parameters aside."""

    fused: tuple[Stretch, ...]
    left: tuple[Call, ...]
    graphs: int  # that ran; the code between two is not compiled
    saved_before: int
    saved_after: int

    def __repr__(self) -> str:
        calls = sum(len(each.calls) for each in self.fused)
        lines = [
            f"nonlin.torch.explain: {_counted(len(self.fused), 'kernel')} for {_counted(calls, 'call')}, "
            f"in {_counted(self.graphs, 'graph')}",
            f"saved for backward: {_bytes(self.saved_before)} before, {_bytes(self.saved_after)} after",
        ]
        if self.graphs != 1:
            lines.append(
                "nothing is fused from one graph to the next; TORCH_LOGS=graph_breaks shows what ends them"
                if self.graphs
                else "torch.compile captured nothing; TORCH_LOGS=graph_breaks,recompiles shows why"
            )
        return "\n".join([*lines, *_section("fused", self._fused_rows()), *_section("left", self._left_rows())])

    def _fused_rows(self) -> Iterator[tuple[str, ...]]:
        shapes: dict[tuple[tuple[str, ...], tuple[str, ...]], list[tuple[int, ...]]] = {}
        for each in self.fused:
            shapes.setdefault((each.calls, each.places), []).append(each.shape)
        for (calls, places), (first, *others) in shapes.items():
            shape = "×".join(map(str, first)) + ", ..." * any(each != first for each in others)
            yield f"{1 + len(others)} × {', '.join(calls)}", shape, _lines(places)

    def _left_rows(self) -> Iterator[tuple[str, ...]]:
        places: dict[tuple[str, str], Counter[str]] = {}
        for name, place, reason in self.left:
            places.setdefault((name, reason), Counter())[place] += 1
        for (name, reason), counts in places.items():
            yield f"{counts.total()} × {name}", _lines([*counts][:1]) + ", ..." * (len(counts) > 1), reason


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _bytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _lines(places: Sequence[str]) -> str:
    lines: dict[str, dict[str, None]] = {}
    for file, _, line in (place.rpartition(":") for place in places):
        lines.setdefault(PurePath(file).name, {})[line] = None
    return " ".join(f"{file}:{','.join(numbers)}" if file else "?" for file, numbers in lines.items())


def _section(title: str, rows: Iterable[tuple[str, ...]]) -> list[str]:
    """A cell that is very long does not widen its column."""
    rows = [*rows]
    widths = [max((len(cell) for cell in column if len(cell) <= 48), default=0) for column in zip(*rows, strict=True)]
    return [title] * bool(rows) + ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
