"""Choose the backend for an op's tensors, below autograd."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from nonlin._backends.cpu.availability import can_compile
from nonlin._frontends.torch import cpu, portable
from nonlin._kernels.op import Op

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)

FORCE_GPU_BACKEND = False  # offer CPU tensors to the GPU backend too, for Triton's interpreter


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read the tensor's memory. A subclass, a wrapper or a lazy negation means something else."""
    return (
        type(tensor) in _PLAIN
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor())
    )


def execute(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    args = [arg.resolve_neg() if isinstance(arg, Tensor) else arg for arg in args]
    tensors = [each for each in (*args, *out) if isinstance(each, Tensor)]
    lead = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    if all(is_plain(tensor) and tensor.dtype is not torch.bool for tensor in tensors):
        if lead.is_cuda or FORCE_GPU_BACKEND:
            gpu = importlib.import_module("nonlin._frontends.torch.gpu")
            if gpu.accepts(lead):
                # A 0-d CPU tensor may stand beside a device's.
                if all(tensor.device == lead.device for tensor in tensors):
                    return list(gpu.run(op, args, out))
                return list(gpu.run(op, [a.to(lead.device) if isinstance(a, Tensor) else a for a in args], out))
        elif lead.is_cpu and can_compile():
            return cpu.run(op, args, out)
    return portable.run(op, args, out, lead.device)
