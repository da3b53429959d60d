"""From a call's values to what was prepared for an earlier call like it.

For `leaky_relu(x, 0.2)` the way there reads:

    if <PyTorch is watching>: return check(x, slope)
    try: found, address = prepared[x.nbytes], x.data_ptr()
    except <no strides, or nothing there>: found = ()
    for is_like, grad_mode, decision, run in found:
        if is_like(x) and <grad mode is the same> and <the decision holds for this slope>: return run(x, slope, address)
    return check(x, slope)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from nonlin._frontends.base import Function, Site
from nonlin._frontends.plans import remember_in
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import PLAIN_TYPES
from nonlin._kernels.op import Op

_MOST_ALIKE = 64  # calls of one size, which differ in shape, dtype, requires_grad, autocast and the like
_MOST_NUMBERS = 256
_all: WeakSet[Prepared] = WeakSet()


class Decision(set[tuple[Any, ...]]):
    """For a call whose check looked at more than layouts. It holds the sets of numbers that have had the same outcome.

    If the outcome is `by_numbers` alone, it is worked out once for each. Otherwise it is at every call.
    """

    __slots__ = ("_by_numbers", "_decide", "_outcome")

    def __init__(self, decide: Callable[[Sequence[Any]], object], outcome: object, by_numbers: bool) -> None:
        self._decide, self._outcome, self._by_numbers = decide, outcome, by_numbers

    def holds(self, numbers: tuple[Any, ...], *values: Any) -> bool:
        if self._decide(values) != self._outcome:
            return False
        if self._by_numbers:
            if len(self) >= _MOST_NUMBERS:
                self.clear()
            self.add(numbers)
        return True


class Prepared:
    """The prepared calls of one site. `call` runs the one that fits, or else `check(self, values)`, which may `add`."""

    def __init__(
        self, site: Site, check: Callable[[Prepared, Sequence[Any]], Any], *, below_autograd: bool = False
    ) -> None:
        self.site, self._runs = site, dict[Any, tuple[tuple[Any, ...], ...]]()
        self.call: Function = lambda *values: check(self, values)
        if all(site.kinds[position] in PLAIN_TYPES for position in site.arrays):
            self.call = self._guarded(self.call, below_autograd)
        _all.add(self)

    def add(self, values: Sequence[Any], run: Function, decision: Decision | None = None) -> None:
        """`run` takes the values, then the tensors' addresses. Those must be plain, and PyTorch not be watching."""
        tensors, layouts = ([values[k] for k in each] for each in (self.site.arrays, self.site.layouts))
        key = (tensors[0].nbytes, *layouts) if layouts else tensors[0].nbytes
        may_record = any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
        tests = [*map(private.guards.like, tensors)]
        if self.site.out and torch.is_inference_mode_enabled():
            tests[0] = partial(_in_inference_mode, tests[0])
        entry = (*tests, torch.is_grad_enabled() if may_record else None, decision, run)
        remember_in(self._runs, key, (entry, *self._runs.get(key, ()))[:_MOST_ALIKE])

    def _guarded(self, check: Function, below_autograd: bool) -> Function:
        site, lines = self.site, Lines(self.site.names)
        arrays, given, name = site.arrays, listed(site.names), lines.name
        dual_level, profiling = (f"{name(v.space)}[{name(v.key)}]" for v in (private.dual_level, private.is_profiling))
        unusual = [f"{name(private.guards.is_blind)}()", *[f"{dual_level} >= 0"] * (not below_autograd)]
        unusual += [f"v{k}.is_nested" for k in arrays]
        key = ", ".join([f"v{arrays[0]}.nbytes", *(f"v{k}" for k in site.layouts)])  # a tracer would record numel()
        numbers = listed(f"v{k}" for k in site.numbers)
        tests = [
            *(f"is_like{k}(v{k})" for k in arrays),
            f"(mode is None or mode is {name(torch.is_grad_enabled)}())",
            f"(decision is None or ({numbers}) in decision or decision.holds(({numbers}), {given}))",
        ]
        passed = given + listed(site.addresses)
        run = f"run({passed})"
        if not site.is_inner:  # a call that autograd records has an event already
            run += f" if mode or not {profiling} else {name(partial(named, site.op))}(run, {passed})"
        lines.add(
            f"if {' or '.join(unusual)}:",
            f"    return {name(check)}({given})",
            "try:",
            f"    found = {name(self._runs)}[{key}]",
            *(f"    (a{k} := v{k}.data_ptr()) or v{k}.stride()" for k in arrays),
            "except (KeyError, RuntimeError):",
            "    found = ()",
            f"for {listed(f'is_like{k}' for k in arrays)}mode, decision, run in found:",
            f"    if {' and '.join(tests)}:",
            f"        return {run}",
        )
        return lines.returning(f"{name(check)}({given})")


def _in_inference_mode(is_like: Callable[[torch.Tensor], bool], tensor: torch.Tensor) -> bool:
    """To a guard, a tensor in that mode looks like an inference tensor outside it, which must not be written to."""
    return is_like(tensor) and torch.is_inference_mode_enabled()


def with_addresses(site: Site, values: Sequence[Any]) -> tuple[Any, ...]:
    return *values, *[values[position].data_ptr() for position in site.arrays]


def event_name(op: Op) -> str:
    """It is also the name of a class, which cannot hold every character."""
    return "nonlin::" + "".join(each if each.isprintable() else "?" for each in op.name)


def named(op: Op, run: Function, *values: Any) -> Any:
    """The call as an event for the profiler."""
    with torch.profiler.record_function(event_name(op)):
        return run(*values)


def forget() -> None:
    """Have every call checked and prepared again."""
    for each in list(_all):
        each._runs.clear()
