"""A patched module keeps its class, so that whatever goes by its type gets the same answer. It gets bound methods."""

from __future__ import annotations

import copyreg
import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import may_have_tangents
from nonlin.torch import _recompute
from nonlin.torch._compiling import running
from nonlin.torch._compiling.profit import AMPLE
from nonlin.torch._patching.deferring import Run
from nonlin.torch._patching.interpreting import Keywords
from nonlin.torch._patching.launching import is_saving_watched
from nonlin.torch._patching.state import (
    DROPOUT,
    FEATURES,
    FUSED,
    RECOMPUTING,
    REGISTERED,
    features_of,
    is_ours,
    method_of,
    precision_in,
)

_MOST_CASES = 256
# By a module's id and its kinds of input, whether it is left to PyTorch: a lone relu is, and so is any module that has
# run no kernel in inference. Not under saved-tensor hooks: a checkpoint's two runs have to save in the same order.
_left: dict[int, tuple[dict[Any, bool], object]] = {}


@private.never_compiled
def _fused(module: nn.Module, cls: type[nn.Module], name: str, args: Any, kwargs: Keywords) -> Any:
    """A compiler, a tracer or a transform does best with the standard operations."""
    method, features = getattr(type(module), name), features_of(module)
    if FUSED not in features or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return method(module, *args, **kwargs)
    if cls in REGISTERED and name == "forward" and method is cls.forward:
        return REGISTERED[cls](module, *args, **kwargs)
    if private.is_transforming() or may_have_tangents():
        return method(module, *args, **kwargs)
    if private.modes is None:
        is_watched, defers = False, not (torch.overrides.has_torch_function((None,)) or private.is_intercepted())
    else:
        homes = {type(mode).__module__ for mode in private.modes.watching()} - {_recompute.__name__}
        is_selective = "torch.utils.checkpoint" in homes  # which watches both of its runs
        is_watched = bool(homes) and not is_selective and is_saving_watched()
        defers = is_watched or not homes
    if not defers and DROPOUT not in features:
        return method(module, *args, **kwargs)
    run = Run(own_dropout=DROPOUT in features, defers=defers, is_watched=is_watched, precision=precision_in(features))
    infers = not torch.is_grad_enabled()
    is_simple = len(args) == 1 and not (kwargs or DROPOUT in features) and (infers or not private.children(module))
    if not is_simple or type(x := args[0]) is not Tensor or x.is_nested or is_saving_watched():
        return run.result(method, [module, *args], kwargs)
    block = _recompute.current()
    cases, has_recipe = _cases_of(module), block and block.has_recipe(x)
    case = x.shape, x.dtype, x.device, x.requires_grad, infers, module.training, has_recipe
    if cases.get(case):
        return method(module, *args, **kwargs)
    y = run.result(method, [module, *args], kwargs)
    if len(cases) < _MOST_CASES:
        cases.setdefault(case, (infers or run.launches <= 1) and not run.kernels)
    return y


def _cases_of(module: nn.Module) -> dict[Any, bool]:
    if id(module) not in _left:
        _left[id(module)] = {}, weakref.ref(module, functools.partial(_left.pop, id(module)))
    return _left[id(module)][0]


def _fusing(cls: type[nn.Module], name: str) -> Callable[..., Any]:
    """A small model has only a fraction of a microsecond to spare, so the way to the original is short."""
    is_lone = str(getattr(cls, name).__module__).startswith(nn.modules.__name__) and not issubclass(cls, nn.Dropout)
    times, sizes, fused, registered = AMPLE if is_lone else 1, running, _fused, REGISTERED
    is_compiling, kind, tensor, first = torch.compiler.is_dynamo_compiling, type, Tensor, _first_tensor
    read, length, integer = getattr, len, int

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return read(kind(self), name)(self, *args, **kwargs)
        if kwargs or not args or kind(x := args[0]) is not tensor:
            x = first(*args, *kwargs.values())
        if (kind(count := x.numel()) is integer and count >= times * sizes.SMALLEST) or cls in registered:
            return fused(self, cls, name, args, kwargs)
        if kwargs or length(args) != 1:
            return read(kind(self), name)(self, *args, **kwargs)
        return read(kind(self), name)(self, args[0])

    return forward


def _first_tensor(*values: Any) -> Any:
    """Or else something small."""
    return next((each for each in values if type(each) in (Tensor, nn.Parameter)), torch.Size([0]))


def _recomputing(inner: Callable[..., Any] | None) -> Callable[..., Any]:
    is_compiling, has_gradients, kind = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled, type
    begin, features, feature = _recompute.begin, FEATURES, RECOMPUTING

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = inner or kind(self).forward
        if not has_gradients() or is_compiling() or feature not in self.__dict__.get(features, ()):
            return run(self, *args, **kwargs)
        block = begin()
        try:
            return run(self, *args, **kwargs)
        finally:
            if block:
                block.end()

    return forward


def _with_fast_path(inner: Callable[..., Any]) -> Callable[..., Any]:
    """In evaluation PyTorch's encoder gives zeros for padding, but only if it finds no mode."""
    is_compiling, aside = torch.compiler.is_dynamo_compiling, _recompute.aside

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.training or is_compiling():
            return inner(self, *args, **kwargs)
        with aside():
            return inner(self, *args, **kwargs)

    return forward


def _disguised(function: Any, original: Any) -> Any:
    """Libraries read a forward's signature, and TorchScript compiles its source against its globals, so these functions
    use none of their own. Dynamo limits how often it compiles one code object, so each class has a copy."""
    scope = getattr(original, "__globals__", {})
    return functools.wraps(original)(FunctionType(function.__code__.replace(), scope, closure=function.__closure__))


def _without_ours(module: nn.Module, state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {name: each for name, each in state.items() if name != FEATURES and not is_ours(each, module)}


def _reduce(self: nn.Module, protocol: SupportsIndex) -> Any:
    """For pickles and copies, which get methods of their own. A class that makes its own gets an unpatched copy."""
    reduced: Any = type(self).__reduce_ex__(self, max(int(protocol), 2))
    make, args, *rest = reduced
    if make is copyreg.__newobj__ and args == (type(self),):  # type: ignore[attr-defined]
        make, args = _new_patched, (type(self), *sorted(features_of(self)))
    return make, args, *[_without_ours(self, state) for state in rest[:1]], *rest[1:]


def _replicate(self: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and with them methods that are bound to the original."""
    replica: nn.Module = getattr(type(self), private.REPLICATE)(self)
    replica.__dict__ = _without_ours(self, vars(replica))
    bind(replica, features_of(self))
    return replica


def _new_patched(cls: Any, *features: str) -> nn.Module:
    """Pickles call this, as `nonlin.torch._new_patched`."""
    bind(module := object.__new__(cls), frozenset(features))
    return module  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def _functions(cls: Any, name: str | None, is_recomputing: bool) -> dict[str, Any]:
    made = {name: _fusing(cls, name)} if name else {}
    if is_recomputing:
        made["forward"] = _recomputing(made.get("forward"))
        if issubclass(cls, nn.TransformerEncoder):
            made["forward"] = _with_fast_path(made["forward"])
    made = {name: _disguised(each, getattr(cls, name)) for name, each in made.items()}
    made |= {"__reduce_ex__": _reduce, private.REPLICATE: _replicate}
    for each in made.values():
        setattr(each, FEATURES, each)
    return made


def bind(module: nn.Module, features: frozenset[str]) -> None:
    """Give it exactly these. A method that another library has wrapped meanwhile stays, and goes by the features."""
    own = vars(module)
    for name in [
        name for name, each in own.items() if name == FEATURES or (type(each) is MethodType and is_ours(each, module))
    ]:
        if name == FEATURES or hasattr(type(module), name):
            del own[name]
    if features:
        cls: Any = type(module)
        fused = method_of(cls) if FUSED in features else None
        for name, function in _functions(cls, fused, RECOMPUTING in features).items():
            own.setdefault(name, MethodType(function, module))
        own[FEATURES] = features
