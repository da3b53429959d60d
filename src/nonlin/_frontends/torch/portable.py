"""Run an op with PyTorch's own operations, for the devices and tensor subclasses that have no compiled kernel."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from nonlin._backends.portable import evaluate
from nonlin._frontends.torch.library import TorchLibrary, operand_of
from nonlin._kernels.layout import _spread, axis_order, broadcast_shape, check_out, results_of
from nonlin._kernels.op import Op

Tensor = torch.Tensor


def _unpacked(op: Op, args: Sequence[Any], bits: Tensor) -> Tensor:
    """A kernel's mask as booleans of the broadcast shape."""
    operands = [operand_of(op, position, arg) for position, arg in enumerate(args)]
    shape = broadcast_shape(op, [operand.shape for operand in operands])
    order = axis_order(shape, _spread(operands[0], len(shape)))
    flat = (bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).view(-1)[: prod(shape)]
    return flat.bool().view([shape[axis] for axis in order]).permute([*map(order.index, range(len(shape)))])


def run(op: Op, args: Sequence[Any], out: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    operands = [operand_of(op, position, arg) for position, arg in enumerate((*args, *out))]
    check_out(op, operands[len(args) :], results_of(op, operands[: len(args)]))
    args = [
        _unpacked(op, args, arg) if each.is_condition and arg.dtype is torch.uint8 else arg
        for each, arg in zip(op.inputs, args, strict=True)
    ]
    results = evaluate(op, args, TorchLibrary(device))
    return [*map(Tensor.copy_, out, results), *(result.clone() for result in results[len(out) :])]
