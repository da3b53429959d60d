"""Run an op on plain CPU tensors, below autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nonlin._backends.cpu.pages import WORTH_ASKING, ask_for_huge_pages
from nonlin._backends.cpu.plan import Plan
from nonlin._backends.cpu.threads import OpenMP
from nonlin._frontends.plans import remember
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor
TEAM = OpenMP(Path(torch._C.__file__), torch.get_num_threads)


def _allocator(result: Operand) -> Callable[[], Tensor]:
    strides = [stride // result.dtype.size for stride in result.strides]
    allocate = partial(torch.empty_strided, result.shape, strides, dtype=TORCH_DTYPES[result.dtype], device="cpu")
    size = result.size * result.dtype.size
    if size < WORTH_ASKING:
        return allocate

    def allocate_large() -> Tensor:
        tensor = allocate()
        ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate_large


def run(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """`out` stands for the first results. The caller bumps its versions."""
    key = tuple([(a.dtype, a.shape, a.stride()) if isinstance(a, Tensor) else a if type(a) is Operand else 0
                 for a in (*args, *out)])  # fmt: skip
    found = op.plans.get(key)
    if found is None:
        operands = [operand_of(op, position, value) for position, value in enumerate((*args, *out))]
        plan = Plan(op, operands[: len(args)], operands[len(args) :])
        found = remember(op, key, (plan, [*map(_allocator, plan.results[len(out) :])]))
    plan, allocators = found
    results = [*out, *[allocate() for allocate in allocators]]
    values = [a.data_ptr() if isinstance(a, Tensor) else 0 if type(a) is Operand else a for a in (*args, *results)]
    if out:
        plan.aliasing.check(values)
    plan.run(values, TEAM)
    return results
