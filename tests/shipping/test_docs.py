"""Every ```python block of the documentation runs: those of a page in order, as one script."""

import re
import sys
import textwrap

import pytest
from support.processes import ROOT, run

from nonlin import math as m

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


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}


def prose_of(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_every_name_of_math_is_documented():
    text = read(ROOT / "docs/math.md")
    assert not [name for name in (*m.__all__, "sum") if not re.search(f"`{name}[`(]", text)]


def test_files_that_the_contributors_pages_name_exist():
    files = [
        each.as_posix() for folder in ("src", "tests", "tools", "benchmarks") for each in (ROOT / folder).rglob("*.py")
    ]
    for page in (ROOT / "CONTRIBUTING.md", ROOT / "docs/architecture.md"):
        named = re.findall(r"`([\w/]+\.py)`", read(page))
        assert named and not [name for name in named if not any(each.endswith(f"/{name}") for each in files)]
