"""When a kernel may touch a tensor's memory: the tensor is plain, and PyTorch is not watching the calls."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.torch import private

Tensor = torch.Tensor
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values. A subclass, a wrapper or a lazy negation means something else."""
    return (
        type(tensor) in PLAIN_TYPES
        and not (tensor.is_neg() or tensor.is_nested or tensor.is_meta)
        and private.has_memory(tensor)
    )


def are_plain(values: Sequence[Any]) -> bool:
    return all(is_plain(value) for value in values if isinstance(value, Tensor))


def is_exporting() -> bool:
    """Whether this thread's operations are going into a program that has to run without nonlin."""
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and private.is_intercepted())


def is_distributed(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def needing_grad(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments whose gradients autograd would record."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([k for k, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad])


def may_have_tangents() -> bool:
    return bool(private.dual_level() >= 0)
