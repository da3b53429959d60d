"""Saved-tensor hooks that keep a recipe for a tensor in its place. They pass all else on to the hooks further out.

This runs for each saved tensor with cold caches, so it makes few objects and few calls.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nonlin._frontends.torch import private

_MOST_INPUTS = 48  # tensors that one call saves; any more are not shared with its recipes
_version, _is_at, _outer_hooks = private.saving

SHUT = nullcontext()

Keep = Callable[[Tensor], "Saved"]


class Saved:
    """What stands for a tensor until the backward pass."""

    __slots__ = ("__weakref__",)
    depth = 0  # recipes that have to run for it, one after another

    def unpack(self) -> Tensor:
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether a recipe could still start to read it."""
        return True

    def shared(self, keep: Keep) -> Saved:
        """For one more reader, which is a recipe."""
        return self


class Kept(Saved):
    """Autograd leaves the check for in-place changes to whoever installs hooks."""

    __slots__ = ("_saved_at", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor if tensor.is_leaf else tensor.detach()  # a grad_fn would make a cycle
        self._saved_at = _version(tensor)

    def unpack(self) -> Tensor:
        if not _is_at(self._tensor, self._saved_at):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._tensor.dtype} tensor of shape {tuple(self._tensor.shape)}"
            )
        return self._tensor


class _Unsaved(Kept):
    """A recipe's argument that goes to any hooks further out only if the recipe is saved."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._saved_at = tensor, _version(tensor)

    def is_current(self) -> bool:
        return _is_at(self._tensor, self._saved_at)

    def shared(self, keep: Keep) -> Saved:
        return keep(self._tensor).shared(keep)


class _Delegated(Saved):
    """A tensor saved by the hooks that were there first: a checkpoint's, or an offloader's."""

    __slots__ = ("_hooks", "_is_mask", "_is_shared", "_packed", "_unpacked")

    def __init__(self, hooks: private.Hooks, tensor: Tensor) -> None:
        self._packed, self._hooks = hooks[0](tensor), hooks
        self._is_mask, self._is_shared = tensor.dtype is torch.uint8, False
        self._unpacked: Kept | None = None

    def unpack(self) -> Tensor:
        if self._unpacked is not None:
            return self._unpacked.unpack()
        tensor = self._hooks[1](self._packed)
        if self._is_mask and tensor.dtype is not torch.uint8 and _outer_hooks and self._keeps_bytes(tensor.device):
            tensor = tensor.to(torch.uint8)
        if self._is_shared:  # a checkpoint gives each tensor out only once
            self._unpacked = Kept(tensor)
        return tensor

    def _keeps_bytes(self, device: torch.device) -> bool:
        """Whether hooks that cast all that they get, as with `half`, lose nothing of a mask."""
        every = torch.arange(256, dtype=torch.uint8, device=device)
        return bool((self._hooks[1](self._hooks[0](every)) == every).all())

    def shared(self, keep: Keep) -> Saved:
        self._is_shared = True
        return self


class _Recipe(Saved):
    """It runs once in a backward pass, and holds its result until the last reader has had that."""

    __slots__ = (
        "_args", "_dtype", "_function", "_layout", "_made_at", "_readers", "_result", "_served", "depth", "watch",
    )  # fmt: skip

    def __init__(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor, watch: object) -> None:
        self._function, self._args, self.watch = function, args, watch
        self._dtype, self._layout, self._made_at = y.dtype, (y.shape, y.stride(), 0), _version(y)
        self._readers = self._served = 0
        self.depth = 1 + max([arg.depth for arg in args if isinstance(arg, Saved)], default=0)
        self._result: Tensor | None = None

    def standing_for(self, tensor: Tensor) -> Saved | None:
        """For its result or a view of that, unless it has changed."""
        if tensor.is_nested or tensor.is_neg() or tensor.dtype is not self._dtype:
            return None
        if not (_is_at(tensor, self._made_at) and self.is_current()):
            return None
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return self if layout == self._layout else _View(self, layout)

    def is_current(self) -> bool:
        return bool(self._readers) or all(arg.is_current() for arg in self._args if isinstance(arg, Saved))

    def shared(self, keep: Keep) -> Saved:
        if not self._readers:
            self._args = [arg.shared(keep) if isinstance(arg, Saved) else arg for arg in self._args]
        self._readers += 1
        return self

    def unpack(self) -> Tensor:
        if (y := self._result) is None:
            if torch.is_grad_enabled():
                with torch.no_grad():
                    return self.unpack()
            y = self._function(*[arg.unpack() if isinstance(arg, Saved) else arg for arg in self._args])
            if y.stride() != (strides := self._layout[1]) or y.storage_offset():  # as other hooks may cause
                y = y.new_empty_strided(y.shape, strides).copy_(y)
        self._served = (self._served + 1) % self._readers
        self._result = y if self._served else None
        return y


class _View(Saved):
    """Of a recipe's result."""

    __slots__ = ("_layout", "_recipe", "depth")

    def __init__(self, recipe: _Recipe, layout: tuple[Any, Any, Any]) -> None:
        self._recipe, self._layout, self.depth = recipe, layout, recipe.depth

    def is_current(self) -> bool:
        return self._recipe.is_current()

    def shared(self, keep: Keep) -> Saved:
        self._recipe.shared(keep)
        return self

    def unpack(self) -> Tensor:
        return self._recipe.unpack().as_strided(*self._layout)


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


def _forget(recipes: dict[int, _Recipe], key: int, _: object) -> None:
    if (recipe := recipes.pop(key, None)) is not None:
        recipe.watch = None


class Ledger:
    """The recipes for the tensors that are alive. It acts while it is entered, which may be many times."""

    def __init__(self) -> None:
        self._keep: Keep = Kept
        self._hooks: saved_tensors_hooks | None = None
        self._recent: deque[tuple[weakref.ref[Tensor], Any, weakref.ref[Saved]]] = deque(maxlen=_MOST_INPUTS)
        self._recipes: dict[int, _Recipe] = {}  # by the id of a result, which each watches for its end

    def knows_any(self, args: Iterable[Any]) -> bool:
        """Whether one of them may have a recipe."""
        return not self._recipes.keys().isdisjoint([id(private.origin(arg)) for arg in args if type(arg) is Tensor])

    def can_stay_shut(self, args: Sequence[Any]) -> bool:
        """Whether a call that adds recipes has none to read, and no hooks further out would see a tensor twice."""
        return _outer_hooks is not None and _outer_hooks() is None and not self.knows_any(args)

    def around(self) -> AbstractContextManager[Any]:
        """As an observer it is entered already, where it has to be."""
        return SHUT

    def __enter__(self) -> bool:
        """False where hooks are disabled, as they are under torch.func."""
        outer = _outer_hooks() if _outer_hooks else (self._hold, _held)
        try:
            (hooks := saved_tensors_hooks(self._pack, unpack)).__enter__()
        except RuntimeError:
            return False
        self._hooks, self._keep = hooks, Kept if outer is None else partial(_Delegated, outer)
        return True

    def __exit__(self, *_: object) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
        self._hooks, self._keep = None, Kept
        self._recent.clear()

    def close(self) -> None:
        """Each saved tensor holds on to its hooks, and so to this."""
        for key in [*self._recipes]:
            _forget(self._recipes, key, None)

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

    def recomputed(self, tensor: Tensor) -> Saved | None:
        recipe = self._recipes.get(id(private.origin(tensor))) if type(tensor) is Tensor else None
        return recipe and recipe.standing_for(tensor)

    def _pack(self, tensor: Tensor) -> Saved:
        if recomputed := self.recomputed(tensor):
            return recomputed.shared(self._keep)
        saved = self._keep(tensor)
        self._recent.appendleft((weakref.ref(tensor), _version(tensor), weakref.ref(saved)))
        return saved

    def saved(self, tensor: Tensor) -> Saved | None:
        """The tensor as the latest calls have saved it, if they have."""
        for seen, version, saved in self._recent:
            if seen() is tensor and _is_at(tensor, version):
                return saved()
        return None

    def shared(self, tensor: Tensor) -> Saved | None:
        """For one more reader, if the tensor has a recipe or the latest calls have saved it."""
        return (found := self.recomputed(tensor) or self.saved(tensor)) and found.shared(self._keep)

    def latest(self) -> Saved | None:
        """What the present call has saved last."""
        return self._recent[0][2]() if self._recent else None

    def add(self, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        """`function(*args)` gives y again. Tensors among `args` are saved when the recipe is, if not before."""
        if type(y) is not Tensor or y.untyped_storage().nbytes() != y.nbytes:
            return  # a part of a buffer could not be laid out again
        args = [
            self.recomputed(arg) or self.saved(arg) or _Unsaved(arg) if isinstance(arg, Tensor) else arg for arg in args
        ]
        key = id(origin := private.origin(y))
        _forget(self._recipes, key, None)
        self._recipes[key] = _Recipe(function, args, y, weakref.ref(origin, partial(_forget, self._recipes, key)))

    def pass_on(self, old: Tensor, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
        """Where y takes the place of a tensor with a recipe, it gets one that counts as just as deep."""
        if recipe := self.recomputed(old):
            self.add(function, args, y)
            if isinstance(own := self.recomputed(y), _Recipe):
                own.depth = recipe.depth
