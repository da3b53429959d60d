"""A stretch at run time. Plain tensors that are large enough go to its kernel, and all else to its original calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from nonlin._frontends import requirements
from nonlin._frontends.base import Function, Site
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch import checks, private
from nonlin._frontends.torch.context import are_plain, may_have_tangents, needing_grad
from nonlin._frontends.torch.frontend import FRONTEND
from nonlin._frontends.torch.guards import Decision, Prepared, named, with_addresses
from nonlin._frontends.torch.launching import add_kernel
from nonlin._frontends.torch.library import device_of, operand_of, shape_of
from nonlin._frontends.torch.recording import ANCHOR, record_of
from nonlin._kernels import dtypes, layout
from nonlin._kernels.layout import Operand, Shape
from nonlin._kernels.op import Op
from nonlin.torch._compiling import keeping, layouts
from nonlin.torch._compiling.keeping import Held, Keeping, Proportions
from nonlin.torch._compiling.layouts import Order
from nonlin.torch._compiling.stretches import Stretch, ones

SMALLEST = 8192  # elements. For fewer, PyTorch's calls take about as long as the way to a kernel.

# A checkpoint's second run has to save what its first did, even if only the backward pass is watched.
UNWATCHED = ContextVar("unwatched", default=False)


def is_watched() -> bool:
    """Whether a mode or a transform has to see the original calls."""
    return private.is_transforming() if UNWATCHED.get() else private.is_intercepted()


def runner_of(
    stretch: Stretch, roles: Keeping, shapes: Sequence[Shape], order: Sequence[int], precision: str
) -> Runner:
    """`shapes` are the lead's and the inputs', in the call that is being compiled. Later calls keep the same values."""
    op = stretch.op(shapes, order, precision)
    return _shared(stretch, op, roles, keeping.proportions(op, shapes))


class Runner:
    """Equal stretches share one, and so what it has prepared for each layout. `call` takes the stretch's inputs."""

    def __init__(self, stretch: Stretch, op: Op, roles: Keeping, sizes: Proportions) -> None:
        self.stretch, self._op, self._roles, self._sizes = stretch, op, roles, sizes
        self._held: dict[tuple[int, ...], Held] = {}
        kinds = tuple(float if kind is dtypes.NUMBER else Tensor for kind in stretch.kinds)
        self._outer = Site(op, kinds, (), tuple(range(len(kinds))), several=True, is_inner=True)
        self._inner = Site.in_order(op, (Operand, *kinds, Tensor)[: len(op.inputs)])._replace(is_activation=True)
        self.call = Prepared(self._outer, self._check).call

    def kept(self, needing: Sequence[int]) -> Held | None:
        """For a call in which these of the op's inputs need gradients."""
        wrt = tuple(k for k in needing if any(k in each for each in self.stretch.reach))
        if wrt and wrt not in self._held:
            self._held[wrt] = keeping.held(self.stretch, self._op, self._roles, self._sizes, wrt)
        return self._held.get(wrt)

    def _check(self, prepared: Prepared, values: Sequence[Any]) -> Any:
        """Any call that nothing has been prepared for."""
        original, count = self.stretch.original, len(values)
        if is_watched() or may_have_tangents() or not are_plain(values):
            return original(*values)
        is_valid, subjects = self._is_valid(values), [values[k - 1] for k in requirements.subjects(self._op)]
        run = (is_valid and self._prepare(values)) or (lambda *given: original(*given[:count]))
        if not private.is_intercepted():
            by_numbers = not any(isinstance(each, Tensor) for each in subjects)
            prepared.add(values, run, Decision(self._is_valid, is_valid, by_numbers) if subjects else None)
        return run(*with_addresses(self._outer, values))

    def _is_valid(self, values: Sequence[Any]) -> bool:
        """What PyTorch makes of a parameter that nonlin would refuse is up to PyTorch."""
        return not checks.violation(self._op, [Operand(self.stretch.lead), *values, 0][: len(self._op.inputs)])

    def _is_as_compiled(self, values: Sequence[Any]) -> bool:
        kinds = tuple(operand_of(self._op, k, x).dtype for k, x in enumerate(values, 1))
        return (kinds, ones([*map(shape_of, values)])) == (self.stretch.kinds, self._sizes.ones[1:])

    def _prepare(self, values: Sequence[Any]) -> Function | None:
        """A function of values like these, then of their addresses."""
        if not self._is_as_compiled(values) or math.prod(whole := layouts.lead_shape(self._op, values)) < SMALLEST:
            return None
        if (orders := layouts.result_orders(self.stretch, values, device := device_of(values))) is None:
            return None
        held = self.kept([k + 1 for k in needing_grad(values)])
        lead = layout.dense(self.stretch.lead, whole, layouts.lead_order(self._op, whole, orders, values))
        lines, args = Lines([*self._outer.names, *self._outer.addresses]), [*values]
        for k in held.copied if held else ():
            lines.add(f"v{k} = v{k}.clone(); a{k} = v{k}.data_ptr()")
            args[k] = args[k].clone()
        if self.stretch.variant.draws:
            seed, k = partial(torch.randint, 2**63 - 1, (), device=device), len(values)
            lines.add(f"v{k} = {lines.name(seed)}(); a{k} = v{k}.data_ptr()")
            args.append(torch.zeros((), dtype=torch.int64, device=device))
        if (kernel := self._kernel([lead, *args], orders, held)) is None:
            return None

        passed = [lines.name(lead), *(f"v{k}" for k in range(len(args))), *(f"a{k - 1}" for k in self._inner.arrays)]
        call = f"{lines.name(kernel)}({listed(passed)})"
        if not held:  # a call that autograd records has an event already
            is_profiling = f"{lines.name(private.is_profiling.space)}[{lines.name(private.is_profiling.key)}]"
            call = f"{lines.name(partial(named, self._op, kernel))}({listed(passed)}) if {is_profiling} else {call}"
        lines.add(f"y = {call}")
        is_attached = [not held or not reach.isdisjoint(held.kept.wrt) for reach in self.stretch.reach]
        return lines.returning(listed(f"y[{k}]" if each else f"y[{k}].detach()" for k, each in enumerate(is_attached)))

    def _kernel(self, args: Sequence[Any], orders: Sequence[Order], held: Held | None) -> Function | None:
        """A function of the op's inputs and their addresses."""
        site, kept = self._inner, held and held.kept
        forward = site._replace(op=kept.scheme.forward) if kept and kept.scheme else site
        results = layout.results_of(site.op, [operand_of(site.op, k, arg) for k, arg in enumerate(args)])
        laid_out = [layout.dense(each.dtype, each.shape, order) for each, order in zip(results, orders, strict=False)]
        lines = Lines([*site.names, *site.addresses])
        anchors = [ANCHOR] * bool(kept and kept.anchored)
        spent = [k + 1 for k in self._roles.spent if not (held and k in held.inputs | held.copied)]
        if (names := add_kernel(lines, forward, args, args, anchors, laid_out, spent)) is None:
            return None
        # As PyTorch writes running statistics: with no new version, and before a checkpoint can stop the call.
        for name, k in zip(names[len(orders) :], self.stretch.updated, strict=False):
            lines.add(f"v{k + 1}.data.copy_({name})")
        if not kept:
            return lines.returning(listed(names))
        return record_of(site.op, FRONTEND, site, kept).function(lines, names, args)


_shared = lru_cache(maxsize=4096)(Runner)
