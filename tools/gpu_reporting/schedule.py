"""Untimed checks and compilation run side by side. Then each other section gets the GPU to itself."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gpu_reporting import Settings, load
from gpu_reporting.workers import Job, Pool

Report = dict[str, Any]
Row = dict[str, Any]  # an item, with its `Outcome`

_SIDE_BY_SIDE = 0.4  # the most of the time that it may take, if anything follows


def _save(report: Report, path: Path) -> None:
    """Whole or not at all, whenever the script is ended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def _machine(pool: Pool, deadline: float) -> dict[str, Any]:
    from gpu_reporting import device

    outcome = dict(pool.run([Job(device.describe, {}, 120)], 1, deadline)).get(0, {"error": "time ran out"})
    if "error" in outcome:
        raise ValueError(f"nothing was measured: {outcome['error']}")
    return dict(outcome["figures"])


def run(names: Sequence[str], settings: Settings, workers: int, deadline: float, path: Path) -> Report:
    """`path` is rewritten after each item. It is left alone if there is no GPU."""
    start, sections = time.monotonic(), {name: load(name) for name in names}
    rows = {name: [{"item": i, "status": "not reached"} for i in s.items(settings)] for name, s in sections.items()}
    alone = [name for name, section in sections.items() if section.alone and rows[name]]

    def jobs(name: str, *, warming: bool = False) -> list[tuple[str, Row, Job]]:
        """A warming job's row is in no report: if it fails for a lasting reason, so will the item itself."""
        section = sections[name]
        function, label = (section.warm, f"warming {name}") if warming else (section.measure, name)
        chosen = rows[name] if function else []
        return [(label, dict(row) if warming else row, Job(function, row["item"], section.limit)) for row in chosen]

    def work(title: str, chosen: Sequence[tuple[str, Row, Job]], size: int, share: float) -> None:
        now = time.monotonic()
        print(f"{now - start:4.0f} s  {title}: {len(chosen)} items", flush=True)
        for number, outcome in pool.run([job for _, _, job in chosen], size, now + share * (deadline - now)):
            label, row, _ = chosen[number]
            row |= outcome
            if row["status"] != "ok":
                print(f"        {label} {row['item']}: {row.get('error') or row['figures']['wrong']}", flush=True)
            _save(report, path)
        report["seconds"] = round(time.monotonic() - start)
        _save(report, path)

    with closing(Pool(settings)) as pool:
        report = {"interpreted": settings.interpreted, "machine": _machine(pool, deadline), "sections": rows}
        together = [each for name, section in sections.items() if not section.alone for each in jobs(name)]
        together += [each for name in alone for each in jobs(name, warming=True)]
        work("checks and compilation", together, workers, _SIDE_BY_SIDE if alone else 1)
        for k, name in enumerate(alone):
            work(name, jobs(name), 1, sections[name].alone / sum(sections[each].alone for each in alone[k:]))
    return report
