"""A kernel's allocations and launch, for tensors of particular layouts, as a few lines of Python."""

from collections.abc import Sequence
from typing import Any

import torch

from nonlin._frontends.base import Site
from nonlin._frontends.shortcuts import Arrays, Lines, add_results, listed
from nonlin._frontends.torch import checks, devices, private
from nonlin._frontends.torch.library import operand_of
from nonlin._kernels.layout import Operand

_FARTHEST_VIEW = 1 << 40  # bytes into a storage


def _doubtful_address(tensor: torch.Tensor) -> int:
    """Once its storage is freed, a view's address is its offset. Up to this one an address may be such an offset, while
    memory that is allocated as this tensor's was lies above it."""
    return max(tensor.untyped_storage().nbytes(), min(tensor.data_ptr() // 2, _FARTHEST_VIEW))


def add_kernel(
    lines: Lines, site: Site, values: Sequence[Any], args: Sequence[Any], spare: Sequence[Operand] = (),
    layouts: Sequence[Operand] = (), spent: Sequence[int] = (),
) -> list[str] | None:  # fmt: skip
    """For values like these, whose tensors are plain. `args` are the op's inputs, and the lines have the site's names
    and addresses. Returns the results, then an empty tensor for each of `spare`; or None if no kernel runs there.
    Without an out, the first results may be given `layouts`. The very first then takes over the memory of one of the
    inputs `spent`, which nothing reads again, if that has its layout."""
    op, tensors = site.op, {position: values[position] for position in site.arrays}
    tensor, *others = tensors.values()
    # A kernel gets bare addresses, so nothing later would notice a second device. And under vmap a mask has been
    # unpacked into booleans, which no kernel reads.
    if any(each.device != tensor.device for each in others) or any(
        each.is_condition and arg.dtype is torch.bool for each, arg in zip(op.inputs, args, strict=True)
    ):
        return None
    if (device := devices.serving(tensor)) is None:
        return None
    assert not any(isinstance(args[k], Operand) for k in op.used), "an input that is read was not kept"
    operands = [operand_of(op, k, each) for k, each in enumerate((*args, *(values[k] for k in site.out)))]
    plan = device.plan(op, operands[: len(args)], operands[len(args) :] or layouts)
    filled = [position for position, each in tensors.items() if each.numel()]
    checks.memory(op, *(values[position] for position in filled))

    if doubts := " or ".join(f"a{k} <= {lines.name(_doubtful_address(values[k]))}" for k in filled):
        lines.add(f"if {doubts}: {lines.name(checks.memory)}({lines.name(op)}, {listed(f'v{k}' for k in filled)})")
    fitting = (k for k in spent if operands[k] == plan.results[0] and plan.aliasing.may_be_first_out(k))
    first = next((f"v{site.inputs[k]}.data" for k in fitting), None)  # which is no view, and has a version of its own
    words, results = add_results(lines, Arrays(device.allocator, "a{}", "r{}.data_ptr()"), site, plan, values, first)
    device.add_launch(lines, plan, words, results)
    if site.out:
        lines.add(f"{lines.name(private.increment_versions)}(({listed(results[: len(site.out)])}))")
    lines.add(*(f"spare{k} = {lines.name(device.allocator(each))}()" for k, each in enumerate(spare)))
    return [*results, *(f"spare{k}" for k in range(len(spare)))]
