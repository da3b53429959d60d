"""A string for each live activation, since a graph of torch.compile can hold strings but no other objects."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

BY_HANDLE: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serial = itertools.count()


def register(activation: Any) -> str:
    """A handle is never used again, so Dynamo's guard on it tells any two activations apart."""
    handle = f"{activation.__name__}#{next(_serial)}"
    BY_HANDLE[handle] = activation
    return handle
