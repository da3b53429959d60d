"""Check and time nonlin on a GPU, write the results as JSON, and from that the figures of docs/gpu.md.

    python tools/gpu_report.py                               docs/data/gpu.json and the page, within 8 minutes
    python tools/gpu_report.py --json FILE --sections bits   another file, and the page stays as it is
    python tools/gpu_report.py --page-only                   the page, from the JSON
    python tools/gpu_report.py --interpreter --json FILE     a trial of this script without a GPU, at tiny sizes

It runs from a checkout in which nonlin is not installed, and downloads nothing. The exit status is 1 if any item was
wrong, failed or was not reached, and 2 if there is no GPU. gpu_reporting/__init__.py says how to add a section.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE, DATA = ROOT / "docs/gpu.md", ROOT / "docs/data/gpu.json"
sys.path[1:1] = [str(ROOT / "src"), str(ROOT / "benchmarks")]  # workers inherit the path

from gpu_reporting import SECTIONS, Settings, page, schedule  # noqa: E402

_MOST_WORKERS = 14  # each takes about 4 GiB of the GPU's memory while it warms the caches


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, default=DATA, metavar="FILE", help="default: docs/data/gpu.json")
    add("--page", type=Path, default=PAGE, metavar="FILE", help="default: docs/gpu.md")
    add("--page-only", action="store_true", help="measure nothing")
    add("--interpreter", action="store_true", help="CPU tensors in Triton's interpreter; never written to the page")
    add("--sections", nargs="+", default=SECTIONS, metavar="NAME", help=f"{', '.join(SECTIONS)}, or package.module")
    add("--functions", nargs="+", default=[], metavar="NAME", help="only these, as in nonlin bench")
    add("--models", nargs="+", default=[], metavar="NAME", help="only these, as in gpu_reporting/training.py")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--seconds", type=float, default=450, help="after which all work is stopped (default: 450)")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), _MOST_WORKERS), help="for untimed work")
    options = parser.parse_args()
    options.json = options.json.resolve()
    if options.interpreter and options.json == DATA:
        parser.error("--interpreter needs a --json of its own, since docs/data/gpu.json is for a GPU's figures")
    if options.page_only and options.json != DATA and not options.json.exists():
        parser.error(f"--json must exist for --page-only, got {options.json}")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    return options


def measure(options: argparse.Namespace) -> schedule.Report:
    deadline = time.monotonic() + options.seconds
    peers = ("pytorch",) if options.no_compile else ("pytorch", "compile")
    settings = Settings(options.interpreter, tuple(options.functions), tuple(options.models), peers)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the workers are ended too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.setdefault("TRITON_CACHE_DIR", f"{cache}/triton")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{cache}/inductor")
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        # A worker has one core.
        os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], "1")
        return schedule.run(options.sections, settings, options.workers, deadline, options.json)


def main() -> int:
    options = parse()
    try:
        if options.page_only:
            found = json.loads(options.json.read_text(encoding="utf-8")) if options.json.exists() else None
            page.rewrite(options.page, found)
            return 0
        report = measure(options)
    except ValueError as error:
        print(f"gpu_report: {error}", file=sys.stderr)
        return 2
    print(page.figures(report), page.status(report), sep="\n\n")
    if options.json == DATA:
        page.rewrite(options.page, report)
    return int(any(row["status"] != "ok" for rows in report["sections"].values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
