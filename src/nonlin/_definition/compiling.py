"""Calls made while torch.compile traces Python. This module is imported by the first such call.

Dynamo puts the whole call into its graph unread. The later stages run it on fake tensors, and record only the
operator that it comes down to.
"""

from typing import Any

import torch

from nonlin._definition.handles import BY_HANDLE
from nonlin._frontends.torch.private import never_compiled

_CONSTANT: dict[type, type] = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}


def call(handle: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_tensors = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
    run = _in_graph if has_tensors and torch.compiler.is_dynamo_compiling() else _outside_graph
    return run(handle, method, args, kwargs)


def _constant(value: Any) -> Any:
    """Dynamo makes symbols of numbers that it has seen change. Converting one guards on it, as PyTorch's ops do."""
    if isinstance(value, list | tuple):  # a graph holds a list as a subclass
        return (list if isinstance(value, list) else tuple)(map(_constant, value))
    return _CONSTANT[type(value)](value) if type(value) in _CONSTANT else value


@never_compiled
def _run(handle: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(BY_HANDLE[handle], method)(*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(handle: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _run(handle, method, _constant(args), {name: _constant(value) for name, value in kwargs.items()})


_outside_graph = torch.compiler.disable(_run, reason="an activation of NumPy arrays or numbers runs outside the graph")


def activation_behind(function: Any, args: Any) -> Any:
    """The activation that a node of Dynamo's graph calls, or None. Its arguments are those of `_in_graph`."""
    return BY_HANDLE.get(args[0]) if function is _in_graph else None
