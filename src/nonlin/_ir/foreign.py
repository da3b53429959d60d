"""How expressions reach the table of PyTorch's and NumPy's operations, which is above them and is loaded late."""

import importlib
from functools import cache
from typing import Any

from nonlin._locks import ForkSafeLock

_importing = ForkSafeLock()  # a child would wait for ever for a module that another thread was importing


@cache
def operations(module: str) -> Any:
    with _importing:
        return importlib.import_module(f"nonlin._operations.{module}")
