"""Saved-tensor hooks that keep a recipe for a tensor in its place. They pass all else on to the hooks further out."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nonlin._frontends.torch import private

_MOST_INPUTS = 48  # tensors that one call saves; any more are not shared with its recipes


class Kept:
    """A saved tensor. Autograd leaves the check for in-place changes to whoever installs hooks."""

    __slots__ = ("__weakref__", "_saved_at", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor if tensor.is_leaf else tensor.detach()  # a grad_fn would make a cycle
        self._saved_at = private.saving.version(tensor)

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
        self._unpacked: Kept | None = None
        self.shared = False  # with a recipe; a checkpoint gives each tensor out only once

    def unpack(self) -> Tensor:
        if self._unpacked is not None:
            return self._unpacked.unpack()
        tensor = self._unpack(self._packed)
        if self.shared:
            self._unpacked = Kept(tensor)
        return tensor


class _Unsaved(NamedTuple):
    """A recipe's argument that is saved only if the recipe is."""

    tensor: Tensor
    version: Any


class Recomputed(NamedTuple):
    """A recipe's result, or a view of it."""

    recipe: _Recipe
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def unpack(self) -> Tensor:
        return self.recipe.result().as_strided(self.shape, self.strides, self.offset)


Saved: TypeAlias = Kept | _Delegated | Recomputed


class _Recipe:
    """It runs once in a backward pass, and holds its result until the last reader has had that."""

    def __init__(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        self._function, self._args = function, args
        self._dtype, self._strides, self._made_at = y.dtype, y.stride(), private.saving.version(y)
        self._readers = self._served = 0
        self._result: Tensor | None = None

    def gives(self, tensor: Tensor) -> bool:
        is_same = private.saving.is_at(tensor, self._made_at) and tensor.dtype is self._dtype and not tensor.is_neg()
        return is_same and self.is_current()

    def is_current(self) -> bool:
        return bool(self._readers) or all(
            private.saving.is_at(*arg) if type(arg) is _Unsaved else arg.recipe.is_current()
            for arg in self._args
            if type(arg) in (_Unsaved, Recomputed)
        )

    def add_reader(self, keep: Callable[[Tensor], Saved]) -> None:
        if not self._readers:
            self._args = [keep(arg.tensor) if type(arg) is _Unsaved else arg for arg in self._args]
            for arg in self._args:
                if type(arg) is _Delegated:
                    arg.shared = True
                elif type(arg) is Recomputed:
                    arg.recipe.add_reader(keep)
        self._readers += 1

    def result(self) -> Tensor:
        if (y := self._result) is None:
            with torch.no_grad():
                y = self._function(*[arg.unpack() if isinstance(arg, Saved) else arg for arg in self._args])
                if y.stride() != self._strides or y.storage_offset():  # other hooks may change an input's layout
                    y = y.new_empty_strided(y.shape, self._strides).copy_(y)
        self._served = (self._served + 1) % self._readers
        self._result = y if self._served else None
        return y


@private.never_compiled
def unpack(saved: Saved) -> Tensor:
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


class Ledger:
    """The recipes for the tensors that are alive. It acts while it is entered, which may be many times."""

    def __init__(self) -> None:
        self._outer: private.Hooks | None = None
        self._hooks: torch.autograd.graph.saved_tensors_hooks | None = None
        self._recent: deque[tuple[weakref.ref[Tensor], Any, weakref.ref[Any]]] = deque(maxlen=_MOST_INPUTS)
        self._recipes = WeakIdKeyDictionary()

    def __enter__(self) -> bool:
        """False where hooks are disabled, as they are under torch.func."""
        self._outer = private.saving.hooks() if private.saving.hooks else (self._hold, _held)
        try:
            (hooks := torch.autograd.graph.saved_tensors_hooks(self._pack, unpack)).__enter__()
        except RuntimeError:
            return False
        self._hooks = hooks
        return True

    def __exit__(self, *_: object) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
        self._hooks = self._outer = None
        self._recent.clear()

    def close(self) -> None:
        """Each saved tensor holds on to its hooks, and so to this."""
        self._recipes.clear()

    def _hold(self, tensor: Tensor) -> Tensor:
        """Where the hooks further out cannot be found, stand aside and let autograd call them."""
        assert self._hooks is not None
        self._hooks.__exit__()
        try:
            with torch.enable_grad():
                held: Tensor = _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), tensor.detach())
                return held
        finally:
            self._hooks.__enter__()

    def _keep(self, tensor: Tensor) -> Kept | _Delegated:
        return Kept(tensor) if self._outer is None else _Delegated(tensor, *self._outer)

    def _recomputed(self, tensor: Tensor) -> Recomputed | None:
        recipe = self._recipes.get(private.origin(tensor)) if type(tensor) is Tensor and not tensor.is_nested else None
        if recipe is None or not recipe.gives(tensor):
            return None
        return Recomputed(recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _pack(self, tensor: Tensor) -> Saved:
        if recomputed := self._recomputed(tensor):
            recomputed.recipe.add_reader(self._keep)
            return recomputed
        saved = self._keep(tensor)
        self._recent.appendleft((weakref.ref(tensor), private.saving.version(tensor), weakref.ref(saved)))
        return saved

    def saved(self, tensor: Tensor) -> Saved | None:
        """The tensor as the latest calls have saved it, if they have."""
        for seen, version, saved in self._recent:
            if seen() is tensor and private.saving.is_at(tensor, version):
                return saved()
        return None

    def add(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        """`function(*args)` gives y again. Tensors among `args` are saved when the recipe is, if not before."""
        if (
            type(y) is Tensor and y.untyped_storage().nbytes() == y.nbytes
        ):  # a part of a buffer cannot be laid out again
            args = [self._referred(arg) if isinstance(arg, Tensor) else arg for arg in args]
            self._recipes[private.origin(y)] = _Recipe(function, args, y)

    def _referred(self, tensor: Tensor) -> Saved | _Unsaved:
        return self.saved(tensor) or self._recomputed(tensor) or _Unsaved(tensor, private.saving.version(tensor))
