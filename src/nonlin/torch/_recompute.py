"""Keep the recipe for an activation's output in place of the output, since autograd holds its inputs anyway."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nonlin._frontends.torch.execute import execute
from nonlin._frontends.torch.observer import OBSERVER
from nonlin._kernels.op import Op
from nonlin._kernels.saving import Scheme

_MOST_INPUTS = 32  # tensors that one activation saves; with more, its output is kept as usual


class _Kept:
    """A saved tensor. Autograd leaves the check for in-place changes to whoever installs hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def unpack(self) -> Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._tensor.dtype} tensor is at version {self._tensor._version}; expected version {self._version}"
            )
        return self._tensor


class _Delegated:
    """A tensor saved by the hooks that were there first: a checkpoint's, or an offloader's."""

    def __init__(self, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._unpack = pack(tensor), unpack
        self._unpacked: Tensor | None = None
        self.shared = False  # with a recipe; a checkpoint gives each tensor out only once

    def unpack(self) -> Tensor:
        tensor = self._unpack(self._packed) if self._unpacked is None else self._unpacked
        if self.shared:
            self._unpacked = tensor
        return tensor


class _Recipe(NamedTuple):
    op: Op
    args: Sequence[Any]  # numbers and saved tensors
    strides: tuple[int, ...]
    version: int


class _Recomputed(NamedTuple):
    """An activation's output, or a view of it."""

    recipe: _Recipe
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def unpack(self) -> Tensor:
        op, args, strides, _ = self.recipe
        with torch.no_grad():
            y = execute(op, [arg.unpack() if isinstance(arg, _Kept | _Delegated) else arg for arg in args])[0]
            if y.stride() != strides:  # other hooks may give an input back in another layout
                y = y.new_empty_strided(y.shape, strides).copy_(y)
            return y.as_strided(self.shape, self.strides, self.offset)


def _unpack(saved: _Kept | _Delegated | _Recomputed) -> Tensor:
    return saved.unpack()


class _Scope:
    """The hooks of one `with` block. It holds nothing alive that autograd would not."""

    def __init__(self, outer: tuple[Any, Any] | None) -> None:
        self._outer = outer
        self._recent: deque[tuple[weakref.ref[Tensor], int, weakref.ref[Any]]] = deque(maxlen=_MOST_INPUTS)
        self._recipes = WeakIdKeyDictionary()

    def pack(self, tensor: Tensor) -> _Kept | _Delegated | _Recomputed:
        base = tensor if tensor._base is None else tensor._base
        recipe = self._recipes.get(base)
        if recipe and recipe.version == tensor._version and tensor.dtype is base.dtype and not tensor.is_neg():
            return _Recomputed(recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        saved = _Kept(tensor) if self._outer is None else _Delegated(tensor, *self._outer)
        self._recent.appendleft((weakref.ref(tensor), tensor._version, weakref.ref(saved)))
        return saved

    def _saved(self, tensor: Tensor) -> Any:
        return next((saved() for seen, at, saved in self._recent if seen() is tensor and at == tensor._version), None)

    def observe(self, scheme: Scheme, args: Sequence[Any], y: Tensor) -> None:
        """There is no recipe where the inputs went to hooks further in, or are recipes themselves."""
        if scheme.save != "input" or type(y) is not Tensor or y.untyped_storage().nbytes() != y.nbytes:
            return  # the last is an in-place result in part of a buffer, which a recipe could not lay out again
        saved = [self._saved(arg) if isinstance(arg, Tensor) else arg for arg in args]
        if any(each is None for each in saved):
            return
        for each in saved:
            if isinstance(each, _Delegated):
                each.shared = True
        self._recipes[y] = _Recipe(scheme.forward, saved, y.stride(), y._version)

    def close(self) -> None:
        self._recent.clear()
        self._recipes.clear()


@contextmanager
def recompute() -> Iterator[None]:
    """Within this block, a layer that would save an activation's output runs the activation again in the backward pass.

    Gradients keep their bits. It does nothing under torch.compile, which makes this choice itself, or under torch.func.
    """
    if torch.compiler.is_compiling() or torch._C._autograd._saved_tensors_hooks_get_disabled_error_message():
        yield
        return
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if outer is not None and outer[1] is _unpack:
        yield
        return
    scope = _Scope(outer)
    token = OBSERVER.set(scope.observe)
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.pack, _unpack):
            yield
    finally:
        OBSERVER.reset(token)
        scope.close()
