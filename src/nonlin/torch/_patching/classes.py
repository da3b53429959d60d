"""A patched module is the same object, with its class changed to a subclass. It has no state of its own."""

from __future__ import annotations

import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import nn

from nonlin.torch._patching.guards import ORIGINAL, follow, is_watched, original_class
from nonlin.torch._patching.program import has_kernel
from nonlin.torch._patching.recognition import method_of, verdicts_for
from nonlin.torch._patching.registry import REGISTERED
from nonlin.torch._recompute import recompute

FUSED, RECOMPUTING = "fused", "recomputing"  # these words are in pickles
_FEATURES = "_nonlin_features"


def _fusing(cls: type[nn.Module], method: str) -> Callable[..., Any]:
    verdicts = verdicts_for(cls)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A compiler or an exporter does best with the standard ops, which it can fuse with their neighbours.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            if method == "forward" and cls in REGISTERED:
                return REGISTERED[cls](self, *args, **kwargs)
            if len(args) == 1 and not kwargs and has_kernel(args[0]):
                program, _, inlined, _, _ = verdicts.of(self)
                if program and not (inlined and any(is_watched(follow(self, path)) for path in inlined)):
                    return program(self, args[0])
        return getattr(cls, method)(self, *args, **kwargs)

    return forward


def _recomputing(cls: type[nn.Module], inner: Callable[..., Any] | None) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return cls.forward(self, *args, **kwargs)
        with recompute():
            return (inner or cls.forward)(self, *args, **kwargs)

    return forward


def _disguised(run: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries read a forward's signature, and TorchScript compiles its source against its globals."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs)

    scope = getattr(original, "__globals__", {})
    return functools.wraps(original)(types.FunctionType(forward.__code__, scope, closure=forward.__closure__))


def _reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
    """As the original class would, but for the constructor. A class that makes its own gets an unpatched copy."""
    cls = next(each for each in type(self).__mro__ if ORIGINAL in vars(each))
    make, args, *state = original_class(cls).__reduce_ex__(self, max(int(protocol), 2))
    if make is copyreg.__newobj__ and args == (cls,):  # type: ignore[attr-defined]
        return _new_patched, (original_class(cls), *sorted(features_of(cls))), *state
    return make, tuple(original_class(cls) if each is cls else each for each in args), *state


def _new_patched(cls: Any, *features: str) -> nn.Module:
    """Pickles call this, as `nonlin.torch._new_patched`. What the module computes is found anew after loading."""
    return object.__new__(_subclass(cls, frozenset(features)))


@functools.cache
def _subclass(cls: type[nn.Module], features: frozenset[str]) -> type[nn.Module]:
    methods = {}
    if FUSED in features:
        name = "forward" if cls in REGISTERED else method_of(cls)
        methods[name] = _fusing(cls, name)
    if RECOMPUTING in features:
        methods["forward"] = _recomputing(cls, methods.get("forward"))
    namespace = {name: _disguised(method, getattr(cls, name)) for name, method in methods.items()} | {
        "__module__": cls.__module__,  # transformers and fx go by the class's name
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": _reduce,
        ORIGINAL: cls,
        _FEATURES: features,
    }
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(namespace))


def features_of(cls: type) -> frozenset[str]:
    return getattr(cls, _FEATURES, frozenset())


def with_features(cls: type[nn.Module], features: frozenset[str]) -> type[nn.Module]:
    """The class that has exactly these. One that FSDP or a parametrization has put over a patched class is rebuilt."""
    if features == features_of(cls):
        return cls
    if ORIGINAL in vars(cls) or not features_of(cls):
        return _subclass(original_class(cls), features) if features else original_class(cls)
    bases = tuple(with_features(base, features) if features_of(base) else base for base in cls.__bases__)
    return type(cls.__name__, bases, {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")})
