"""What `patch` did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    name: str  # as `named_modules` gives it
    kind: str  # the module's class
    detail: str  # the calls of each kernel that it now runs, or why it was skipped


@dataclass(frozen=True, repr=False)
class Report:
    """The modules that were replaced, and those with an activation that was not reached."""

    replaced: tuple[Entry, ...]
    skipped: tuple[Entry, ...]
    recompute: bool = False

    def __repr__(self) -> str:
        summary = f"replaced {len(self.replaced)}, skipped {len(self.skipped)}" + ", recomputing" * self.recompute
        rows = [*_rows("replaced", self.replaced), *_rows("skipped", self.skipped)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"nonlin.torch.patch: {summary}", *lines])


def _rows(outcome: str, entries: tuple[Entry, ...]) -> Iterator[tuple[str, ...]]:
    """One for all modules of a class that fared alike."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, kind, detail in entries:
        groups.setdefault((kind, detail), []).append(name or "(the model)")
    for (kind, detail), names in groups.items():
        yield outcome, f"{len(names)} × {kind}", names[0] + ", ..." * (len(names) > 1), detail
