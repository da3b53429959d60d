"""The benchmark's progress bar and table."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_OURS = ("nonlin", "nonlin out=", "copy")
_FAST = "nonlin fast"
_BAR = 30


def count(size: int) -> str:
    return f"2^{size.bit_length() - 1}" if size.bit_count() == 1 else str(size)


def progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """On stderr. A terminal gets one line that is redrawn, anything else a line for each tenth."""
    terminal = sys.stderr.isatty()
    for done, item in enumerate(items):
        line = f"[{'#' * (_BAR * done // len(items)):<{_BAR}}] {done}/{len(items)} {label(item)}"
        if terminal or not done or 10 * done // len(items) > 10 * (done - 1) // len(items):
            print(f"\r\033[K{line}" if terminal else line, end="" if terminal else "\n", file=sys.stderr, flush=True)
        yield item
    if terminal:
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def _cell(times: dict[str, float], name: str) -> str:
    if name not in times:
        return ""
    shown = f"{times[name]:.1f}" if times[name] < 100 else f"{times[name]:.0f}"
    return shown if name in (*_OURS, _FAST) else f"{shown} {times[name] / times['nonlin']:5.2f}x"


def table(results: dict[str, Any]) -> str:
    rows = results["rows"]
    names = [*_OURS, *dict.fromkeys(name for row in rows for name in row["microseconds"] if name not in _OURS)]
    lines = [["function", "dtype", "size", "pass", *names]]
    for row in rows:
        cells = [_cell(row["microseconds"], name) for name in names]
        lines.append([row["function"], row["dtype"], count(row["size"]), row["mode"], *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = [
        "  ".join(
            f"{cell:{'<' if k < 4 else '>'}{width}}" for k, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    ]
    where = results["hardware"] + (f", {results['threads']} threads" if results["device"] == "cpu" else "")
    legend = "Microseconds a call. Beside each peer, its time over nonlin's: above 1, nonlin is faster."
    return "\n".join([where, legend, "", *(line.rstrip() for line in aligned)])
