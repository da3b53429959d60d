"""Tables that a tool writes into a page of the docs."""

import re
from pathlib import Path


def replace_section(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    pattern = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    updated, count = pattern.subn(lambda _: text + "\n", page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} must have one section named {name}, has {count}")
    page.write_text(updated, encoding="utf-8")
