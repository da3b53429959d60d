"""The parts of tools/report_performance.py.

runs       the benchmarks' commands, and their JSON
kernels    the tables of docs/performance.md
models     those of docs/model-performance.md
headlines  the README's figures
charts     the pictures
"""

from pathlib import Path

from reporting import headlines, kernels, models
from reporting.runs import DOCS, ROOT


def sections() -> dict[tuple[Path, str], str]:
    """The text of each generated section, by its page and its name."""
    pages = {ROOT / "README.md": headlines, DOCS / "performance.md": kernels, DOCS / "model-performance.md": models}
    return {(page, name): text for page, module in pages.items() for name, text in module.sections().items()}
