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
_empty = torch._C._dynamo.guards._empty_strided_cpu
no_elements = partial(_empty, (0,), (1,), torch.float32)


class Launch(NamedTuple):
    plan: Plan
    start: Callable[[Sequence[Any]], None]  # takes the addresses or values of the arguments, then of the results
    allocators: list[Callable[[], Tensor]]  # for the results that no out stands for

    def run(self, words: list[Any], results: list[Tensor]) -> list[Tensor]:
        """`results` has any outs, and `words` the addresses or values of the arguments and outs. Both are extended."""
        for allocate in self.allocators:
            results.append(result := allocate())
            words.append(result.data_ptr())
        self.start(words)
        return results


def _starter(plan: Plan) -> Callable[[Sequence[Any]], None]:
    if not plan.is_simple:
        return lambda words: plan.run(words, TEAM)
    launch, pack = plan.launch, partial(plan.pack, plan.address, 1, 0)
    return lambda words: launch(pack(*words))


def _allocator(result: Operand) -> Callable[[], Tensor]:
    strides = tuple(stride // result.dtype.size for stride in result.strides)
    allocate: Callable[[], Tensor] = partial(_empty, result.shape, strides, TORCH_DTYPES[result.dtype])
    size = result.size * result.dtype.size

    def allocate_large() -> Tensor:
        tensor = allocate()
        ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate if size < WORTH_ASKING else allocate_large


def describe(values: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The layouts, for a key, and the addresses and numbers. None unless all tensors are plain and on the CPU."""
    key: list[Any] = []
    words = []
    try:
        for value in values:
            kind = type(value)
            if kind in PLAIN_TYPES:
                if not value.is_cpu or value.is_neg() or value._is_zerotensor():
                    return None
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


def launch_for(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> Launch:
    described = describe((*args, *out))
    if described is None:
        raise ValueError(f"{op.name}: a tensor must have memory for its elements, got one whose storage is empty")
    launch: Launch | None = op.plans.get(key := tuple(described[0]))
    if launch is None:
        operands = [operand_of(op, position, value) for position, value in enumerate((*args, *out))]
        plan = Plan(op, operands[: len(args)], operands[len(args) :])
        allocators = [*map(_allocator, plan.results[len(out) :])]
        launch = remember(op, key, Launch(plan, _starter(plan), allocators))
    return launch


def run_again(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> list[Tensor] | None:
    """The results, if the arguments are plain CPU tensors of layouts that have been planned."""
    described = describe((*args, *out) if out else args)
    launch: Launch | None = None if described is None else op.plans.get(tuple(described[0]))
    if described is None or launch is None:
        return None
    if out:
        launch.plan.aliasing.check(described[1])
    return launch.run(described[1], [*out])


def run(op: Op, args: Sequence[Any], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """`out` stands for the first results. The caller bumps its versions."""
    while (results := run_again(op, args, out)) is None:  # another thread may have emptied the cache in between
        launch_for(op, args, out)
    return results
