"""Tables that a tool writes into a page of the docs, between `<!-- name -->` and `<!-- /name -->`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def _found(page: Path, name: str) -> re.Match[str]:
    found = [*re.finditer(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", page.read_text(encoding="utf-8"), re.S)]
    if len(found) != 1:
        raise ValueError(f"{page} must have one section named {name}, has {len(found)}")
    return found[0]


def section(page: Path, name: str) -> str:
    return _found(page, name)[0].removesuffix("\n")


def replace_section(page: Path, name: str, text: str) -> None:
    old = _found(page, name)
    page.write_text(f"{old.string[: old.start()]}{text}\n{old.string[old.end() :]}", encoding="utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """The columns after the first `labels` hold numbers. A float is a ratio."""

    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(f"{each:.2f}×" if isinstance(each, float) else str(each) for each in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * labels + "--:|" * (len(header) - labels), *map(line, rows)])
