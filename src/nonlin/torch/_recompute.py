"""Keep the recipe for an activation's output in place of the output, since autograd holds its inputs anyway.

Autograd hands back another object for whatever passes through saved-tensor hooks, without its attributes. So the hooks
are on only around nonlin's calls, and around those of PyTorch that read a tensor with a recipe, which a mode finds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

from nonlin._frontends.torch import private
from nonlin._frontends.torch.recording import OBSERVER
from nonlin.torch._compiling import nodes
from nonlin.torch._recipes import SHUT, Kept, Ledger

_SMALL = 8  # an input with this many times fewer elements than the output is worth a copy
_DEEPEST = 5  # recipes that have to run, one after another, for one tensor
_CASTS = frozenset({"float", "double", "half", "bfloat16", "type"})
_MODES: Any = private.modes
_innermost_hooks: Any = private.saving.hooks

SEES_MODES_AND_HOOKS = _MODES is not None and _innermost_hooks is not None


class Recomputing(TorchFunctionMode):
    """A block within which tensors have recipes. It becomes a mode with the first one, so a small model pays nothing.

    It leaves alone what runs under other saved-tensor hooks than it began under, since a checkpoint's second run has to
    save what its first did. Where those cannot be found, its own hooks are on throughout.
    """

    _ledger: Ledger | None = None
    _is_mode = False

    def __init__(self) -> None:
        self._token = OBSERVER.set(self)
        if SEES_MODES_AND_HOOKS:
            self._depth, self._hooks = _MODES.depth(), _innermost_hooks()
        else:
            self.ledger.__enter__()

    def end(self) -> None:
        OBSERVER.reset(self._token)
        if self._is_mode:
            self.__exit__(None, None, None)
        if self._ledger is not None:
            self._ledger.__exit__()
            self._ledger.close()

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = Ledger()
        return self._ledger

    def acts(self) -> bool:
        return SEES_MODES_AND_HOOKS and _innermost_hooks() == self._hooks

    def has_recipe(self, x: Any) -> bool:
        """One that another may read."""
        found = self._ledger.recomputed(x) if self._ledger else None
        return found is not None and found.depth < _DEEPEST

    def around(self) -> AbstractContextManager[Any]:
        return self.ledger if self.acts() else SHUT

    def add(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        """A recipe reads no weight, which may be freed or swapped before it runs, but a copy of one that is small.
        There is none where a large input is not kept, or went to hooks further in."""
        if type(y) is not Tensor:
            return
        ledger, args, most = self.ledger, [*args], y.numel() / _SMALL
        for k, arg in enumerate(args):
            if not isinstance(arg, Tensor):
                continue
            if arg.ndim and arg.numel() > most:
                found = ledger.recomputed(arg) or ledger.saved(arg)
                if found is None or found.depth >= _DEEPEST or isinstance(private.origin(arg), Parameter):
                    return
            else:  # a result of the call itself, such as a mean, is no weight
                is_own = arg.grad_fn is not None and private.origin(arg) is arg
                found = (ledger.saved(arg) if is_own else None) or Kept(arg.detach().clone())
            args[k] = found
        ledger.add(function, args, y)
        if not self._is_mode and SEES_MODES_AND_HOOKS and _MODES.depth() == self._depth:
            self._is_mode = True
            self.__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (_is_pytorchs(function) and torch.is_grad_enabled()):
            return function(*args, **kwargs or {})
        if not (self.ledger.knows_any([*args, *kwargs.values()] if kwargs else args) and self.acts()):
            return function(*args, **kwargs or {})
        with self.ledger:
            return self._reading(function, args, kwargs or {})

    def _reading(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A copy of a tensor with a recipe gets one too."""
        name = function.__name__
        if name in nodes.PRODUCTS:
            return function(*map(self._as_autocast_would, args), **kwargs)
        y = function(*args, **kwargs)
        if type(y) is not Tensor or not (args and y.is_floating_point() and self.has_recipe(x := args[0])):
            return y
        rest, is_new = args[1:], y.device == x.device and private.origin(y) is y and y is not x
        if not is_new or any(isinstance(each, Tensor | list) for each in (*rest, *kwargs.values())):
            return y
        if name in nodes.COPIES or name in _CASTS:
            self.add(lambda x, dtype: function(x, *rest, **kwargs).to(dtype), [x, y.dtype], y)
        elif function is functional.dropout and y.grad_fn and y.grad_fn.name() == "MulBackward0":
            self.add(torch.mul, [x, noise], y) if (noise := self.ledger.latest()) else None
        return y

    def _as_autocast_would(self, x: Any) -> Any:
        if self.has_recipe(x) and x.dtype is not torch.float64 and torch.is_autocast_enabled(x.device.type):
            return self._reading(Tensor.to, (x, torch.get_autocast_dtype(x.device.type)), {})
        return x


@lru_cache(maxsize=4096)
def _is_pytorchs(function: Any) -> bool:
    """Whether it is one of PyTorch's operations, and so runs nobody's autograd Function."""
    name = getattr(function, "__name__", "")
    is_operator = getattr(Tensor, f"__{name.strip('_')}__", None) is function
    return name != "backward" and (is_operator or nodes.home(function) is not None)


def keeper() -> Recomputing | None:
    """The block in which a kernel's result gets its recipe here: one that acts, or whose hooks are on throughout."""
    block = OBSERVER.get()
    return block if type(block) is Recomputing and (not SEES_MODES_AND_HOOKS or block.acts()) else None


def current() -> Recomputing | None:
    """The block that acts here. One whose hooks are on throughout never does."""
    return keeper() if SEES_MODES_AND_HOOKS else None


@contextmanager
def aside() -> Iterator[None]:
    """Without the block's mode, if that is the only one."""
    modes = _MODES.watching() if _MODES else []
    if not (len(modes) == 1 and type(mode := modes[0]) is Recomputing):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def begin() -> Recomputing | None:
    """None within a block that acts already."""
    return None if OBSERVER.get() and current() else Recomputing()


@contextmanager
def recompute() -> Iterator[None]:
    """Within this block, a layer that would save an activation's output runs the activation again in the backward pass.

    It does nothing under torch.compile, where the backend makes this choice, or torch.func.
    """
    block = None if torch.compiler.is_compiling() else begin()
    try:
        yield
    finally:
        if block:
            block.end()
