"""Keep the recipe for an activation's output in place of the output, since autograd holds its inputs anyway."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nonlin._frontends.torch import private
from nonlin._frontends.torch.recording import OBSERVER
from nonlin.torch._recipes import Kept, Ledger, unpack

_SMALL = 8  # an input with this many times fewer elements than the output is worth a copy, if nothing else keeps it


def _observe(ledger: Ledger, function: Callable[..., Tensor], args: Sequence[Any], y: Tensor) -> None:
    """There is no recipe where a large input is not kept, went to hooks further in, or is a recipe itself."""
    missing = [k for k, arg in enumerate(args) if isinstance(arg, Tensor) and ledger.saved(arg) is None]
    if type(y) is Tensor and not any(args[k].ndim and _SMALL * args[k].numel() > y.numel() for k in missing):
        ledger.add(function, [Kept(arg.detach().clone()) if k in missing else arg for k, arg in enumerate(args)], y)


def _is_nested() -> bool:
    hooks = private.saving.hooks() if private.saving.hooks else None
    return hooks is not None and hooks[1] is unpack


@contextmanager
def recompute() -> Iterator[None]:
    """Within this block, a layer that would save an activation's output runs the activation again in the backward pass.

    Gradients keep their bits. It does nothing under torch.compile, where the backend makes this choice, or torch.func.
    """
    if torch.compiler.is_compiling() or _is_nested():
        yield
        return
    with ExitStack() as stack:
        if stack.enter_context(ledger := stack.enter_context(closing(Ledger()))):
            stack.callback(OBSERVER.reset, OBSERVER.set(partial(_observe, ledger)))
        yield
