"""What a trace assumed of its module, as values that can be compared and hashed."""

import functools
import types
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from nonlin._frontends.torch import private
from nonlin.torch._patching.purity import CODE, CONSTANTS, is_the_modules, runs_the_module

Path = tuple[str, ...]  # attribute names, from the module down
ABSENT = object()

ORIGINAL = "_nonlin_original"  # on a patched class, the class that it was made from


def original_class(cls: type) -> Any:
    return cls.__dict__.get(ORIGINAL, cls)


@runs_the_module
def follow(module: Any, path: Path) -> Any:
    for name in path:
        # A child is looked for first, since nn.Module gets to it only after a failed lookup, at thrice the cost.
        child = private.children(module).get(name) if isinstance(module, nn.Module) else None
        module = getattr(module, name, ABSENT) if child is None or hasattr(type(module), name) else child
    return module


def is_constant(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return all(map(is_constant, (value.func, *value.args, *value.keywords.values())))
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, (*CONSTANTS, *CODE))


def fingerprint(value: Any) -> Any:
    """All that a trace can learn from reading an attribute, short of reading further into it."""
    kind: Any = type(value)
    if kind in CONSTANTS:
        return kind, value
    if isinstance(value, nn.Module):
        kind = kind.__dict__.get(ORIGINAL, kind)
        return kind, kind.forward
    if isinstance(value, Tensor):
        return Tensor
    if kind is types.MethodType:
        return kind, value.__func__
    if not is_constant(value):
        return kind
    return (kind, value.func, value.args, *value.keywords.items()) if kind is functools.partial else (kind, value)


def fingerprints(module: nn.Module, paths: Sequence[Path]) -> tuple[Hashable, ...]:
    try:
        return tuple([fingerprint(follow(module, path)) for path in paths])
    except Exception as error:
        if not is_the_modules(error):
            raise
        return ()  # a property raised, as it did in the trace, which was refused for that


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's forward, so that the call must not be left out."""
    return "forward" in module.__dict__ or private.has_hooks(module)
