"""Choose the backend for an op's tensors, below autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.torch import cpu
from nonlin._kernels.op import Op

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read the tensor's memory. A subclass, a wrapper or a lazy negation means something else."""
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor())
    )


def execute(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    args = [arg.resolve_neg() if isinstance(arg, Tensor) else arg for arg in args]
    for name, value in zip((*op.names, *["out"] * len(out)), (*args, *out), strict=True):
        if isinstance(value, Tensor) and not is_plain(value):
            raise TypeError(
                f"{op.name}: {name} must be a plain CPU tensor, got {type(value).__name__} on {value.device}"
            )
    return cpu.run(op, args, out)
