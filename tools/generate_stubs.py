"""Write src/nonlin/_activations/__init__.pyi, from which editors and type checkers read the catalog's signatures."""

import inspect
import textwrap
from pathlib import Path

import nonlin

STUB = Path(__file__).parents[1] / "src" / "nonlin" / "_activations" / "__init__.pyi"
WIDTH = 120

HEADER = '''\
# Generated from the definitions by tools/generate_stubs.py. Do not edit.
# ruff: noqa: E501
# fmt: off
# mypy: disable-error-code="override"

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, Protocol, TypeAlias

from typing_extensions import TypeVar

from nonlin._definition import Activation
from nonlin.math import Expr, Real

class Array(Protocol):
    """An array of any supported library."""
    @property
    def shape(self) -> Any: ...

ArrayT = TypeVar("ArrayT", bound=Array | Expr, default=Any)
Plain: TypeAlias = float | Fraction | Sequence[Any]
Values: TypeAlias = Real | Sequence[Any]
Wrt: TypeAlias = str | Sequence[str] | None
Precision: TypeAlias = Literal["fast", "default", "high"] | None
Save: TypeAlias = Literal["input", "output", "mask"] | None
'''
OUT_AND_PRECISION = ["out: Any = None", "precision: Precision = None"]


def declared(parameter: inspect.Parameter, first: bool) -> str:
    """A number or an expression in the formula is a number or an array in a call."""
    if first:
        return f"{parameter.name}: ArrayT | Plain"
    default = parameter.default
    selects = isinstance(default, bool | str) or parameter.name == "dim"
    kind = type(default).__name__ if selects else "Array | Values" + " | None" * (default is None)
    return f"{parameter.name}: {kind}" + ("" if default is parameter.empty else f" = {default!r}")


def method(name: str, parameters: list[str], result: str, docstring: str = "") -> str:
    """One without a docstring inherits that of `Activation`."""
    words = " ".join(each.replace(" ", "\0") + "," for each in ["self", *parameters])
    lines = textwrap.fill(words, WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False)
    body = f"\n{quoted(docstring, 8)}" if docstring else " ..."
    return f"    def {name}(\n{lines}\n    ) -> {result}:{body}".replace("\0", " ")


def quoted(docstring: str, indent: int) -> str:
    escaped = docstring.replace("\\", "\\\\").replace('"', '\\"' if docstring.endswith('"') else '"')
    return textwrap.indent(f'"""{escaped}\n"""' if "\n" in docstring else f'"""{escaped}"""', " " * indent)


def entry(name: str, activation: nonlin.Activation) -> str:
    """Editors differ in which of the three docstrings they show."""
    own = inspect.signature(activation._formula.function).parameters.values()
    x, *rest = (declared(each, not k) for k, each in enumerate(own))
    parameters = [each for each in rest if not each.startswith("inplace:")]
    docstring, derived = inspect.getdoc(activation) or "", ["wrt: Wrt = None", *OUT_AND_PRECISION]
    any_x = x.replace("ArrayT | Plain", "Array | Values")
    lines = [
        f"class _{name}(Activation):",
        quoted(docstring, 4),
        method("__call__", [x, *rest, "*", *OUT_AND_PRECISION, "save: Save = None"], "ArrayT", docstring),
        method("grad", ["g: Array | Values", "/", any_x, *parameters, "*", *derived], "Any"),
        method("grad_from_output", ["g: Array | Values", "y: Array | Values", "/", *parameters, "*", *derived], "Any"),
        method("derivative", [any_x, *parameters, "*", "order: int = 1", *derived], "Any"),
        "",
        f"{name}: _{name}",
        quoted(docstring, 0),
    ]
    return "\n".join(lines) + "\n"


def text() -> str:
    catalog = nonlin.catalog()
    names = "__all__ = [\n" + "".join(f'    "{name}",\n' for name in catalog) + "]\n"
    return "\n".join([HEADER, names, *(entry(name, each) for name, each in catalog.items())])


if __name__ == "__main__":
    STUB.write_text(text(), encoding="utf-8")
