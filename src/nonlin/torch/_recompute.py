"""Keep the recipe for an activation's output in place of the output, since autograd holds its inputs anyway."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nonlin._frontends.torch import private
from nonlin._frontends.torch.recording import OBSERVER

_MOST_INPUTS = 32  # tensors that one activation saves; with more, its output is kept as usual
_SMALL = 8  # an input with this many times fewer elements than the output is worth a copy, if nothing else keeps it


class _Kept:
    """A saved tensor. Autograd leaves the check for in-place changes to whoever installs hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._saved_at = tensor.detach(), private.saving.version(tensor)

    def unpack(self) -> Tensor:
        if not private.saving.is_at(self._tensor, self._saved_at):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._tensor.dtype} tensor of shape {tuple(self._tensor.shape)}"
            )
        return self._tensor


class _Delegated:
    """A tensor saved by the hooks that were there first: a checkpoint's, or an offloader's."""

    def __init__(self, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._unpack = pack(tensor), unpack
        self._unpacked: _Kept | None = None
        self.shared = False  # with a recipe; a checkpoint gives each tensor out only once

    def unpack(self) -> Tensor:
        if self._unpacked is not None:
            return self._unpacked.unpack()
        tensor = self._unpack(self._packed)
        if self.shared:
            self._unpacked = _Kept(tensor)
        return tensor


class _Recipe(NamedTuple):
    function: Callable[..., Tensor]
    args: Sequence[Any]  # numbers and saved tensors
    dtype: torch.dtype
    strides: tuple[int, ...]
    version: Any


class _Recomputed(NamedTuple):
    """An activation's output, or a view of it."""

    recipe: _Recipe
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def unpack(self) -> Tensor:
        function, args, _, strides, _ = self.recipe
        with torch.no_grad():
            y = function(*[arg.unpack() if isinstance(arg, _Kept | _Delegated) else arg for arg in args])
            if y.stride() != strides:  # other hooks may give an input back in another layout
                y = y.new_empty_strided(y.shape, strides).copy_(y)
            return y.as_strided(self.shape, self.strides, self.offset)


def _unpack(saved: _Kept | _Delegated | _Recomputed) -> Tensor:
    return saved.unpack()


class _Holder(torch.autograd.Function):
    """Has autograd save a tensor, through whatever hooks are active."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return leaf.clone()


def _held(holder: Any) -> Tensor:
    tensor: Tensor = holder.grad_fn.saved_tensors[0]
    return tensor


class _Scope:
    """The hooks of one `with` block. It holds nothing alive that autograd would not."""

    def __init__(self) -> None:
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, _unpack)
        self._outer = private.saving.hooks() if private.saving.hooks else (self._hold, _held)
        self._recent: deque[tuple[weakref.ref[Tensor], Any, weakref.ref[Any]]] = deque(maxlen=_MOST_INPUTS)
        self._recipes = WeakIdKeyDictionary()

    @property
    def is_nested(self) -> bool:
        return self._outer is not None and self._outer[1] is _unpack

    def _hold(self, tensor: Tensor) -> Tensor:
        """Where the hooks further out cannot be found, stand aside and let autograd call them."""
        self.hooks.__exit__()
        try:
            with torch.enable_grad():
                held: Tensor = _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), tensor.detach())
                return held
        finally:
            self.hooks.__enter__()

    def pack(self, tensor: Tensor) -> _Kept | _Delegated | _Recomputed:
        recipe = self._recipes.get(private.origin(tensor)) if type(tensor) is Tensor and not tensor.is_nested else None
        if (
            recipe
            and private.saving.is_at(tensor, recipe.version)
            and tensor.dtype is recipe.dtype
            and not tensor.is_neg()
        ):
            return _Recomputed(recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        saved = _Kept(tensor) if self._outer is None else _Delegated(tensor, *self._outer)
        self._recent.appendleft((weakref.ref(tensor), private.saving.version(tensor), weakref.ref(saved)))
        return saved

    def _saved(self, tensor: Tensor) -> Any:
        found = (saved() for seen, at, saved in self._recent if seen() is tensor and private.saving.is_at(tensor, at))
        return next(found, None)

    def observe(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        """There is no recipe where a large input is not kept, went to hooks further in, or is a recipe itself."""
        if type(y) is not Tensor or y.untyped_storage().nbytes() != y.nbytes:
            return  # the last is an in-place result in part of a buffer, which a recipe could not lay out again
        saved = [self._saved(arg) if isinstance(arg, Tensor) else arg for arg in args]
        missing = [k for k, each in enumerate(saved) if each is None]
        if any(args[k].ndim and _SMALL * args[k].numel() > y.numel() for k in missing):
            return
        for k in missing:
            saved[k] = _Kept(args[k].detach().clone())
        for each in saved:
            if isinstance(each, _Delegated):
                each.shared = True
        self._recipes[private.origin(y)] = _Recipe(function, saved, y.dtype, y.stride(), private.saving.version(y))

    def close(self) -> None:
        self._recent.clear()
        self._recipes.clear()


@contextmanager
def recompute() -> Iterator[None]:
    """Within this block, a layer that would save an activation's output runs the activation again in the backward pass.

    Gradients keep their bits. It does nothing under torch.compile, which makes this choice itself, or under torch.func.
    """
    if torch.compiler.is_compiling() or (scope := _Scope()).is_nested:
        yield
        return
    with ExitStack() as stack:
        stack.callback(scope.close)
        with suppress(RuntimeError):  # torch.func disables hooks
            stack.enter_context(scope.hooks)
            stack.callback(OBSERVER.reset, OBSERVER.set(scope.observe))
        yield
