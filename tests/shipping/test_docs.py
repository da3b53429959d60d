"""Every ```python block of the documentation runs: those of a page in order, as one script."""

import re
import sys
import textwrap

import pytest
from support.processes import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def script_of(text):
    """Each statement keeps its line number."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def read(page):
    return page.read_text(encoding="utf-8")


def test_blocks_are_found():
    text = "Text\n```python\na = 1\n```\n```py\nskipped\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert script_of(text).splitlines() == ["", "", "a = 1", *[""] * 6, "b = 2"]


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(read(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(read(page)), encoding="utf-8")
    run([sys.executable, script], cwd=tmp_path, env={"MPLBACKEND": "agg"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
