"""Replay a traced forward, with one kernel in place of its arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin import _activations as catalog
from nonlin._backends.cpu.availability import can_compile
from nonlin.torch._patching.algebra import Coefficient
from nonlin.torch._patching.region import Region
from nonlin.torch._patching.tracing import Route, Step, mapped

Values = dict[int, Any]  # by the index of a step
Evaluator = Callable[[Values], Any]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _has_gpu_backend(x: Tensor) -> bool:
    from nonlin._frontends.torch import gpu

    return gpu.accepts(x)


def has_kernel(x: Any) -> bool:
    """On anything else nonlin would be a chain of PyTorch's ops, no better than the module's own."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in _FLOATS
        and (can_compile() if x.is_cpu else x.is_cuda and _has_gpu_backend(x))
        and x.layout is torch.strided
        and not x.is_nested
    )


def _reader(argument: Any) -> Evaluator:
    if isinstance(argument, Step):
        return operator.itemgetter(argument.index)
    if isinstance(argument, Coefficient):
        return lambda values: _product(argument, values)
    leaves: list[Any] = []
    mapped(leaves.append, argument)
    if type(argument) is not list and not any(isinstance(leaf, Step) for leaf in leaves):
        return lambda _: argument
    return lambda values: mapped(lambda leaf: values[leaf.index] if isinstance(leaf, Step) else leaf, argument)


def _product(coefficient: Coefficient, values: Values) -> Any:
    number, over, under = coefficient
    result, others = (values[over[0].index], over[1:]) if over and number == 1 else (number, over)
    for step in others:
        result = result * values[step.index]
    for step in under:
        result = result / values[step.index]
    return result


def _plain(step: Step) -> Evaluator:
    function, args = step.function, [*map(_reader, step.args)]
    if not step.kwargs:
        return lambda values: function(*[read(values) for read in args])
    kwargs = _reader(step.kwargs)
    return lambda values: function(*[read(values) for read in args], **kwargs(values))


class _Fused:
    """A region. Its own steps run instead wherever the kernel would differ from them, keep more, or refuse the call."""

    def __init__(self, region: Region) -> None:
        self._function, arguments, self._save = region.kernel
        self._entries = [step.index for step in region.entries]
        self._steps = [(step.index, _plain(step)) for step in region.steps]
        self._constants = {name: value for name, value in arguments.items() if not isinstance(value, Coefficient)}
        self._parameters = {name: _reader(value) for name, value in arguments.items() if name not in self._constants}

    def __call__(self, values: Values) -> Any:
        parameters = {name: read(values) for name, read in self._parameters.items()} if self._parameters else {}
        if data := self._data([values[index] for index in self._entries], parameters):
            try:
                return self._function(*data, save=self._save, **self._constants, **parameters)
            except ValueError:  # raised before anything is written; PyTorch either accepts the call or says why not
                pass
        values = dict(values)
        for index, evaluate in self._steps:
            values[index] = evaluate(values)
        return values[index]

    def _data(self, data: list[Any], parameters: dict[str, Any]) -> list[Tensor] | None:
        x = data[0]
        if not has_kernel(x):
            return None
        if len(data) == 2:
            up = data[1]
            alike = has_kernel(up) and (up.shape, up.dtype, up.device) == (x.shape, x.dtype, x.device)
            return data if alike and (x.requires_grad or not up.requires_grad) else None
        dtype = x.dtype
        for value in parameters.values():
            if isinstance(value, Tensor):
                if not has_kernel(value) or value.device != x.device or not x.ndim:
                    return None
                dtype = torch.promote_types(dtype, value.dtype) if value.ndim else dtype
        if self._function is catalog.prelu and (dtype is not x.dtype or torch.is_autocast_enabled(x.device.type)):
            return None  # PyTorch casts down here, or refuses
        return data if dtype is x.dtype else [x.to(dtype)]


class _Instruction(NamedTuple):
    index: int  # type: ignore[assignment]
    evaluate: Evaluator
    dead: list[int]  # values that nothing needs afterwards
    turn: tuple[bool, ...] | None  # at a branch, the choices of the route to take if it is true


class Program:
    """Routes agree up to the branch at which they part, so a replay can change routes there and carry on."""

    def __init__(self, routes: Sequence[tuple[Route, Region]]) -> None:
        last_use: dict[int, int] = {}
        for route, region in routes:
            for step in route.steps:
                at = region.steps[-1].index if step in region.steps else step.index
                last_use |= {each.index: max(at, last_use.get(each.index, 0)) for each in step.inputs}
        self._routes = {route.choices: _instructions(route, region, last_use) for route, region in routes}

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        values: Values = {0: module, 1: x}
        instructions, position = self._routes[()], 0
        while position < len(instructions):
            index, evaluate, dead, turn = instructions[position]
            values[index] = evaluate(values)
            if turn is not None and values[index]:
                instructions = self._routes[turn]
            for each in dead:
                values.pop(each, None)
            position += 1
        return values[index]


def _instructions(route: Route, region: Region, last_use: dict[int, int]) -> list[_Instruction]:
    choices = (*route.choices, *[False] * len(route.branches))
    turns = {branch: (*choices[:k], True) for k, branch in enumerate(route.branches)}
    return [
        _Instruction(
            step.index,
            _Fused(region) if step is region.steps[-1] else _plain(step),
            [index for index, at in last_use.items() if at == step.index],
            turns.get(step),
        )
        for step in route.steps[2:]
        if step not in region.steps[:-1]
    ]
