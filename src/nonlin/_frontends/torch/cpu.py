"""Run an op on plain CPU tensors, below autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nonlin._backends.cpu.pages import WORTH_ASKING, ask_for_huge_pages
from nonlin._backends.cpu.plan import Plan
from nonlin._backends.cpu.threads import OpenMP
from nonlin._frontends.plans import remember
from nonlin._frontends.torch.context import PLAIN_TYPES
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op

Tensor = torch.Tensor
TEAM = OpenMP(Path(torch._C.__file__), torch.get_num_threads)
# Inductor's allocator. It skips the dispatcher, and takes half the time of empty_like.
_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
no_elements = partial(_empty, (0,), (1,), torch.float32)


class Launch(NamedTuple):
    plan: Plan
    allocators: list[Callable[[], Tensor]]  # for the results that no out stands for

    def run(self, words: list[Any], results: list[Tensor]) -> list[Tensor]:
        """`results` has any outs, and `words` the addresses or values of the arguments and outs. Both are extended."""
        for allocate in self.allocators:
            results.append(result := allocate())
            words.append(result.data_ptr())
        self.plan.run(words, TEAM)
        return results


def allocator(result: Operand) -> Callable[[], Tensor]:
    strides = tuple(stride // result.dtype.size for stride in result.strides)
    allocate: Callable[[], Tensor] = partial(_empty, result.shape, strides, TORCH_DTYPES[result.dtype])
    size = result.size * result.dtype.size

    def allocate_large() -> Tensor:
        tensor = allocate()
        ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate if size < WORTH_ASKING else allocate_large


def describe(values: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The layouts, for a key, and the addresses and numbers. None unless all tensors are plain, on a CPU or a GPU."""
    key: list[Any] = []
    words = []
    try:
        for value in values:
            kind = type(value)
            if kind in PLAIN_TYPES:
                if value.is_neg() or value._is_zerotensor():
                    return None
                if not value.is_cpu:
                    if not value.is_cuda:
                        return None
                    key.append(value.device)
                address = value.data_ptr()
                if not address and value.numel():
                    return None
                key += value.dtype, value.shape, value.stride()
                words.append(address)
            elif kind is Operand:
                key.append(value)
                words.append(0)
            elif isinstance(value, Tensor):
                return None
            else:
                key.append(float)
                words.append(value)
    except RuntimeError:  # a tensor without storage or strides
        return None
    return key, words


def _described(op: Op, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    described = describe(values)
    if described is None:
        raise ValueError(f"{op.name}: a tensor must have memory for its elements, got one whose storage is empty")
    return described


def launch_for(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Launch:
    launch: Launch | None = op.plans.get(key := tuple(_described(op, (*args, *out))[0]))
    if launch is None:
        operands = [operand_of(op, position, value) for position, value in enumerate((*args, *out))]
        plan = Plan(op, operands[: len(args)], operands[len(args) :])
        launch = remember(op, key, Launch(plan, [*map(allocator, plan.results[len(out) :])]))
    return launch


def _checked_run(launch: Launch, words: list[Any], out: Sequence[Tensor]) -> list[Tensor]:
    if out:
        launch.plan.aliasing.check(words)
    return launch.run(words, [*out])


def run_again(op: Op, layouts: list[Any], words: list[Any], out: Sequence[Tensor]) -> list[Tensor] | None:
    """The results for what `describe` found, if those layouts have been planned."""
    launch = op.plans.get(tuple(layouts))
    return None if launch is None else _checked_run(launch, words, out)


def run(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """`out` stands for the first results. The caller bumps its versions."""
    return _checked_run(launch_for(op, args, out), _described(op, (*args, *out))[1], out)
