"""From the types of a call's arguments to its front end, which is imported only when such an array is seen."""

import importlib
import sys
from typing import NamedTuple

from nonlin._frontends.base import Frontend


class Entry(NamedTuple):
    library: str  # the module that defines the types; never imported from here
    types: tuple[str, ...]
    frontend: str  # a module with a FRONTEND


# When a call mixes types, the first entry that matches any of them gets the call, and adopts or refuses the rest.
ENTRIES = [
    Entry("nonlin.graph", ("Node",), "nonlin.graph._frontend"),
    Entry("torch", ("Tensor",), "nonlin._frontends.torch"),
    Entry("numpy", ("ndarray",), "nonlin._frontends.numpy"),
]
SUPPORTED = "a NumPy array, a PyTorch tensor, a list or a number"


def rank_of(kind: type) -> int | None:
    """The position of the entry for an array type."""
    for rank, entry in enumerate(ENTRIES):
        module = sys.modules.get(entry.library)
        if any(issubclass(kind, getattr(module, name, ())) for name in entry.types):
            return rank
    return None


def frontend_at(rank: int) -> Frontend:
    frontend: Frontend = importlib.import_module(ENTRIES[rank].frontend).FRONTEND
    return frontend
