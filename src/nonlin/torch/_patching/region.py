"""Find the arithmetic in a traced route, and the one kernel that does all of it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from nonlin.torch._patching import algebra
from nonlin.torch._patching.algebra import Sum
from nonlin.torch._patching.forms import Kernel, gated_kernel_for, kernel_for
from nonlin.torch._patching.operations import ACTIVATIONS, ARITHMETIC, PLUMBING
from nonlin.torch._patching.purity import refuse
from nonlin.torch._patching.tracing import Route, Step, is_number

_UNKNOWN = "its arithmetic is not exactly a known activation, or one times a second tensor"
_BINARY: dict[str, Callable[[Sum, Any], Sum]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}


class Region(NamedTuple):
    steps: list[Step]  # the last gives the result, and no other is used outside
    entries: list[Step]  # x, or gate and up
    kernel: Kernel


def _activation(step: Step, args: list[Any], kwargs: dict[str, Any]) -> Sum:
    formula = ACTIVATIONS[step.name]._formula
    kwargs = {formula.names[0] if name == "input" else name: value for name, value in kwargs.items()}
    if step.name == "softplus" and len(args) < 3:
        kwargs.setdefault("threshold", 20)
    try:
        values = formula.bind(tuple(args), kwargs)
    except TypeError:
        refuse(f"it passes {step.name} an argument that nonlin's lacks")
    return algebra.call(step.name, *values)


def _expanded(step: Step, value_of: Callable[[Any], Any]) -> Sum:
    args, kwargs = [*map(value_of, step.args)], {name: value_of(each) for name, each in step.kwargs.items()}
    if step.name in ACTIVATIONS:
        return _activation(step, args, kwargs)
    if kwargs:
        refuse(f"it passes {step.name} the keyword {next(iter(kwargs))}")
    if step.name in _BINARY and len(args) == 2:
        return _BINARY[step.name](algebra.as_sum(args[0]), args[1])
    if step.name in ("neg", "square"):
        return algebra.as_sum(args[0]) * (-1 if step.name == "neg" else args[0])
    return algebra.call(step.name, *args)


def _variable(step: Step) -> Sum:
    return algebra.call("variable", step)


def find(route: Route) -> Region:
    data = [step for step in route.steps[2:-1] if step.kind == "data"]
    for step in data:
        if step.name not in PLUMBING and step.name not in ARITHMETIC and step.name not in ACTIVATIONS:
            refuse(f"it calls {step.name}")
    steps = [step for step in data if step.name not in PLUMBING]
    if not steps:
        refuse("it applies no activation")
    outside = [step for step in route.steps if step not in steps]
    if {each for step in outside for each in step.inputs if each in steps} != {steps[-1]}:
        refuse("it does more arithmetic than one activation, or uses a value from the middle of one")
    if any(steps[0].index < branch.index < steps[-1].index for branch in route.branches):
        refuse("it branches in the middle of the activation")
    if any(all(step not in later.inputs for later in steps) for step in steps[:-1]):
        refuse("it computes a value that it does not use")  # perhaps in place

    sums: dict[Step, Sum] = {}

    def value_of(value: Any) -> Any:
        if not isinstance(value, Step):
            return value.item() if is_number(value) else value
        if value.kind == "metadata":
            refuse("its arithmetic depends on a shape")
        return sums.get(value) or (_variable(value) if value.kind == "data" else algebra.parameter(value))

    for step in steps:
        sums[step] = _expanded(step, value_of)
    found = sums[steps[-1]]
    entries = [step for step in outside if step.kind == "data" and any(step in each.inputs for each in steps)]
    if len(entries) == 1 and (kernel := kernel_for(found, _variable(entries[0]))):
        return _checked(Region(steps, entries, kernel), outside)
    for gate, up in (entries, entries[::-1]) if len(entries) == 2 else ():
        if kernel := gated_kernel_for(found, _variable(gate), _variable(up)):
            return _checked(Region(steps, [gate, up], kernel), outside)
    refuse(_UNKNOWN)


def _checked(region: Region, outside: list[Step]) -> Region:
    """The kernel runs where the last step did. A child that gets an entry before then might change it in place."""
    for entry in region.entries:
        first = next(step.index for step in region.steps if entry in step.inputs)
        between = [step for step in outside if first < step.index < region.steps[-1].index]
        if any(entry in step.inputs and step.kind == "data" for step in between):
            refuse("it hands the activation's input on before it has the result")
    return region
