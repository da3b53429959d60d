"""The generated parts of docs/gpu.md."""

from collections import Counter
from pathlib import Path

from generated import replace_section

from gpu_reporting import load
from gpu_reporting.schedule import Report, Row

_NO_STATUS = (
    "**The GPU path is verified by Triton's interpreter and compiler only. Nothing has run on a GPU, and there are no\n"
    "GPU timings.**"
)
_NO_FIGURES = "There are none, since nothing has run on a GPU."
_LISTED = 10  # failures a section


def _on_a_gpu(report: Report) -> bool:
    return not report["interpreted"] and bool(report["machine"]["gpu"])


def status(report: Report | None) -> str:
    if report is None:
        return _NO_STATUS
    counts = Counter(row["status"] for rows in report["sections"].values() for row in rows)
    passed, unreached = counts["ok"], counts["not reached"]
    failed = counts.total() - passed - unreached
    tally = (
        f"Of {counts.total()} checks and timings, {passed} succeeded, {failed} failed and {unreached} were not reached."
    )
    if not _on_a_gpu(report):
        return f"**This was Triton's interpreter on the CPU, at tiny sizes. These are no GPU figures.**\n{tally}"
    return f"**The [figures](#figures) are from one {report['machine']['gpu']}. Other GPUs are untested.**\n{tally}"


def _failures(rows: list[Row]) -> list[str]:
    def line(row: Row) -> str:
        reason = (row.get("error") or row["figures"]["wrong"]).replace("`", "'")[:160]
        return f"- **Failed:** {', '.join(row['item'].values())}: `{reason}`"

    failed = [row for row in rows if row["status"] not in ("ok", "not reached")]
    lines = [*map(line, failed[:_LISTED])]
    if failed[_LISTED:]:
        lines.append(f"- **Failed:** {len(failed) - _LISTED} more.")
    if unreached := sum(row["status"] == "not reached" for row in rows):
        lines.append(f"- Time ran out with {unreached} of {len(rows)} items to go.")
    return lines


def figures(report: Report | None) -> str:
    if report is None:
        return _NO_FIGURES
    machine = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    where = machine["gpu"] if _on_a_gpu(report) else "Triton's interpreter, and no GPU"
    parts = [f"{where}. Host: {machine['host']}.\n{versions}."]
    for name, rows in report["sections"].items():
        section, results = load(name), [(row["item"], row["figures"]) for row in rows if "figures" in row]
        parts += [f"### {section.title}", section.render(results) if results else "No results."]
        parts.append("\n".join(_failures(rows)))
    return "\n\n".join(filter(None, parts))


def rewrite(page: Path, report: Report | None) -> None:
    if report is not None and not _on_a_gpu(report):
        raise ValueError("the page takes a GPU's figures only, and these are from Triton's interpreter")
    for name, text in {"status": status(report), "figures": figures(report)}.items():
        replace_section(page, name, text)
