"""What `nonlin.check` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Measurement(NamedTuple):
    """The worst error of one quantity in one dtype, and the input that has it."""

    dtype: str
    quantity: str
    ulp: float
    argument: str
    at: float


class Finding(NamedTuple):
    """Inputs at which one quantity goes wrong in one way."""

    kind: str  # "nan", "overflow", "cancellation", "underflow", "error", "sensitivity", "gradient" or "limit"
    dtype: str
    quantity: str
    inputs: tuple[float, ...]
    detail: str
    is_fault: bool

    def __str__(self) -> str:
        return f"{'NaN' if self.kind == 'nan' else self.kind} in {self.quantity}, {self.dtype}: {self.detail}"


@dataclass(frozen=True, repr=False)
class Report:
    """Print it, or read `ok`, `errors`, `faults` and `notes`."""

    name: str
    parameters: Mapping[str, Any]
    errors: Sequence[Measurement]
    faults: Sequence[Finding]
    notes: Sequence[Finding]

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        verdict = "ok" if self.ok else f"{len(self.faults)} fault{'s' * (len(self.faults) > 1)}"
        lines = [f"{self.name}{f' at {settings}' if settings else ''}: {verdict}", "", *self._table()]
        for title, findings in (("Faults", self.faults), ("Notes", self.notes)):
            if findings:
                lines += ["", title, *_paragraphs(findings)]
        return "\n".join(lines)

    def _table(self) -> Iterator[str]:
        cells = {(each.dtype, each.quantity): f"{each.ulp:.3g} at {each.at:.4g}" for each in self.errors}
        dtypes, quantities = (dict.fromkeys(key[k] for key in cells) for k in (0, 1))
        rows = [["worst ULP", *dtypes]]
        rows += [[quantity, *(cells.get((dtype, quantity), "") for dtype in dtypes)] for quantity in quantities]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _paragraphs(findings: Sequence[Finding]) -> Iterator[str]:
    """One dtype's account of each finding, float32's where there is one, and the others by name."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for each in findings:
        groups.setdefault((each.kind, each.quantity), []).append(each)
    for group in groups.values():
        shown = min(group, key=lambda each: each.dtype != "float32")
        others = dict.fromkeys(each.dtype for each in group if each.dtype != shown.dtype)
        first, *rest = str(shown).split("; ")
        yield f"- {first} (also in {', '.join(others)})" if others else f"- {first}"
        yield from (f"    {line}" for line in rest)
