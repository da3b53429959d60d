"""Activations and their parameters, as a command line names them."""

import argparse
import ast
import difflib
import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from nonlin import _functions
from nonlin._catalog import catalog
from nonlin._definition import Activation, activation
from nonlin._kernels.dtypes import FLOATS

NAME_HELP = "a built-in such as gelu, or your own as module:name or file.py:name"
DTYPE_NAMES = [dtype.name for dtype in FLOATS]


def _namespace(source: str) -> dict[str, Any]:
    """Run a file as Python would, or import a module that may be in the working directory."""
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    sys.path.insert(0, str((Path(source).parent if source.endswith(".py") else Path()).resolve()))
    try:
        return runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:  # the user's code, which may raise anything
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == source]
        place = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{source} does not run{place}: {type(error).__name__}: {error}".splitlines()[0]) from None


def find(name: str) -> Activation:
    source, _, attribute = name.rpartition(":")
    known = _namespace(source) if source else {**catalog(), **vars(_functions)}
    if not callable(found := known.get(attribute)):
        close = difflib.get_close_matches(attribute, [key for key in known if isinstance(known[key], Activation)], 1)
        hint = f"did you mean {close[0]}?" if close else f"give {NAME_HELP}"
        raise ValueError(f"{source or 'the catalog'} has no activation {attribute!r}; {hint}")
    return found if isinstance(found, Activation) else activation(found)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, float(value) if value in ("inf", "-inf") else value


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", type=_setting, action="append", default=[], dest="settings", metavar="NAME=VALUE",
        help="a parameter or option, such as beta=2 or approximate=tanh; may be repeated",
    )  # fmt: skip
