"""A traced forward as a Python function, with one kernel in place of its arithmetic.

For `self.down(self.act(self.gate(x)) * self.up(x))`, where each c is a constant or one of the traced functions:

    def program(v0, v1):
        v2 = c0(v0, (c1, ))    # self.gate
        v3 = c2(v2, v1)
        ...
        v7 = c9([v3, v6], {})  # the kernel, or None
        if v7 is None:
            v4 = c10(v3, **{c11: c12})
            v7 = c13(v4, v6)
        ...
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nonlin import _activations as catalog
from nonlin._frontends.torch import devices
from nonlin._frontends.torch.context import PLAIN_TYPES
from nonlin.torch._patching.algebra import Coefficient
from nonlin.torch._patching.forms import Kernel
from nonlin.torch._patching.region import Region
from nonlin.torch._patching.tracing import Route, Step

Program = Callable[[nn.Module, Tensor], Any]

_FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))


def has_kernel(x: Any) -> bool:
    """On anything else nonlin would be a chain of PyTorch's ops, no better than the module's own."""
    return (
        type(x) in PLAIN_TYPES
        and x.dtype in _FLOATS
        and devices.serving(x) is not None
        and x.layout is torch.strided
        and not x.is_nested
    )


def _is_gating(gate: Tensor, up: Any) -> bool:
    """A gate that is broadcast is cheaper to activate first, and one without a gradient need not be kept."""
    alike = has_kernel(up) and (up.shape, up.dtype, up.device) == (gate.shape, gate.dtype, gate.device)
    return alike and (gate.requires_grad or not up.requires_grad)


def _result_type(kernel: Kernel, x: Tensor, parameters: dict[str, Any]) -> torch.dtype | None:
    """PyTorch's, which a wider parameter raises where nonlin's is always x's. None for a call that is left to it."""
    dtype = x.dtype
    for value in parameters.values():
        if isinstance(value, Tensor):
            if not has_kernel(value) or value.device != x.device or not x.ndim:
                return None
            dtype = torch.promote_types(dtype, value.dtype) if value.ndim else dtype
    if kernel.function is catalog.prelu and (dtype is not x.dtype or torch.is_autocast_enabled(x.device.type)):
        return None  # PyTorch casts down here, or refuses
    return dtype


def _launcher(kernel: Kernel, checked: bool) -> Callable[[list[Any], dict[str, Any]], Any]:
    """It gives None wherever the kernel would differ from the module's own steps, keep more, or refuse the call.

    `checked` says that x is the module's input, which has passed `has_kernel`.
    """
    function, arguments, save = kernel
    call = partial(function, save=save) if save else function
    tensors = any(isinstance(each, Coefficient) and (each.over or each.under) for each in arguments.values())

    def launch(data: list[Any], parameters: dict[str, Any]) -> Any:
        x = data[0]
        if not (checked or has_kernel(x)) or (len(data) == 2 and not _is_gating(x, data[1])):
            return None
        if tensors:
            if (dtype := _result_type(kernel, x, parameters)) is None:
                return None
            data = [x if dtype is x.dtype else x.to(dtype)]
        try:
            return call(*data, **parameters)
        except ValueError as error:
            if not str(error).startswith(f"{function.__name__}: "):
                raise
            return None  # a refusal, before anything is written; PyTorch either accepts the call or says why not

    return launch


class _Writer:
    """Only numbered names reach the source. Every value goes through `constants`."""

    def __init__(self, routes: Sequence[tuple[Route, Region]]) -> None:
        self.routes = {route.choices: (route, region) for route, region in routes}
        self.constants: dict[str, Any] = {}

    def value(self, value: Any) -> str:
        if isinstance(value, Step):
            return f"v{value.index}"
        if isinstance(value, Coefficient):
            number = [] if value.number == 1 and value.over else [value.number]
            return " / ".join([" * ".join(map(self.value, [*number, *value.over])), *map(self.value, value.under)])
        if type(value) in (tuple, list):
            items = "".join(f"{self.value(each)}, " for each in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is slice:
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.value(key)}: {self.value(each)}" for key, each in value.items()) + "}"
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def step(self, step: Step) -> str:
        keywords = [f"**{self.value(step.kwargs)}"] if step.kwargs else []
        return f"v{step.index} = {self.value(step.function)}({', '.join([*map(self.value, step.args), *keywords])})"

    def region(self, region: Region) -> Iterator[str]:
        *inner, last = region.steps
        launch = _launcher(region.kernel, checked=region.entries[0].name == "input")
        yield f"v{last.index} = {self.value(launch)}{self.value((region.entries, region.kernel.arguments))}"
        yield f"if v{last.index} is None:"
        yield from (f"    {self.step(step)}" for step in region.steps)
        yield from (f"    del v{step.index}" for step in inner)

    def lines(self, choices: tuple[bool, ...], start: int) -> Iterator[str]:
        """Routes agree up to the branch at which they part, so another can take over from there."""
        route, region = self.routes[choices]
        last_use: dict[Step, int] = {}
        for step in route.steps:
            runs_at = region.steps[-1].index if step in region.steps else step.index
            last_use |= {each: max(runs_at, last_use.get(each, 0)) for each in step.inputs}
        for step in route.steps[start:]:
            if step is region.steps[-1]:
                yield from self.region(region)
            elif step not in region.steps:
                yield self.step(step)
            if step in route.branches:
                turn = (*(*choices, *[False] * len(route.branches))[: route.branches.index(step)], True)
                yield f"if v{step.index}:"
                yield from (f"    {line}" for line in self.lines(turn, step.index + 1))
            elif all(branch.index < step.index for branch in route.branches):  # no other route needs them now
                dead = [each for each, at in last_use.items() if at == step.index and each not in region.steps[:-1]]
                yield from (f"del v{each.index}" for each in dead if each.kind == "data")
        yield f"return v{step.index}"


def program_for(routes: Sequence[tuple[Route, Region]]) -> Program:
    writer = _Writer(routes)
    source = "\n    ".join(["def program(v0, v1):", *writer.lines((), 2)])
    exec(compile(source, "<patched forward>", "exec"), writer.constants)
    program: Program = writer.constants["program"]
    return program
