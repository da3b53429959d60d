"""Autograd, in both directions. A derivative is itself an op, so it is differentiable in the same way, to any order.

The kernel runs inside the Function's forward, so that the profiler books it under the activation's name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch

from nonlin._frontends.base import Frontend, Function, Site
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch import private
from nonlin._frontends.torch.context import PLAIN_TYPES
from nonlin._frontends.torch.guards import event_name
from nonlin._frontends.torch.library import TORCH_DTYPES, operand_of
from nonlin._kernels import dtypes
from nonlin._kernels.framing import SEED
from nonlin._kernels.layout import Operand
from nonlin._kernels.op import Op, derived, jvp
from nonlin._kernels.paths import Paths, pruned
from nonlin._kernels.saving import Scheme, everything, repeats

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, ...]

# What is not kept is cut off from the backward pass, so that PyTorch would refuse to differentiate that along it. An
# empty last output, the anchor, is saved too and leads back to it instead, with a gradient of zeros.
ANCHOR = Operand(dtypes.FLOAT32, (0,), (4,))


class Observer(Protocol):
    """Of the activations that autograd records."""

    def around(self) -> AbstractContextManager[Any]:
        """Entered for each call."""

    def add(self, function: Function, args: Sequence[Any], y: Tensor, /) -> None:
        """Told there of each output, with a function and its arguments that give that again."""


OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)


class Kept(NamedTuple):
    """What is kept of a call, and why."""

    wrt: tuple[int, ...]  # the op's inputs that need gradients
    scheme: Scheme | None = None  # None keeps all the inputs of any op
    anchored: bool = False
    for_tangents: bool = False
    paths: Paths | None = None
    repeated: tuple[int, ...] | None = None  # the outputs of which an observer is told, if not the usual ones


class Record:
    """How autograd records the calls at one site, whatever their layouts. For `leaky_relu(x, 0.2)` it writes:

        def compute(ctx, call):
            _, x, slope, address = call
            <the forward op's launch, which gives y, mask and anchor>
            ctx.record, ctx.others = record, (<x's layout>, slope)
            ctx.save_for_backward(mask, anchor)
            return y, anchor

        def run(x, slope, address):
            return Function.apply(x, (compute, x, slope, address))[0]

    The backward op is called as any other is, with the others, then the saved tensors, then the gradients.
    """

    def __init__(self, frontend: Frontend, site: Site, kept: Kept) -> None:
        self._frontend, self._site, self._kept = frontend, site, kept
        self._scheme = scheme = kept.scheme or everything(site.op)
        self._outputs = len({*range(len(site.op.outputs)), *scheme.forward.reals})  # the Function's; masks are not
        self._routes: dict[tuple[int, ...], Function] = {}
        tensors = [k for k, at in enumerate(site.inputs) if at in site.arrays]
        self._unread = [k for k in tensors if k not in scheme.inputs and k not in site.channelwise]
        self._unread += [0] * scheme.last
        self._connected = tuple(k for k in tensors if k in kept.wrt or kept.for_tangents or (k == 0 and site.out))

        # A subclass tells a route not to guard.
        self._tensor = next((site.kinds[k] for k in site.arrays if site.kinds[k] not in PLAIN_TYPES), Tensor)
        # The row of what is kept: the op's inputs, any results, x if it comes last, any anchors.
        self._kinds = [
            Operand if k in self._unread or at in site.layouts else self._tensor if k in tensors else float
            for k, at in enumerate(site.inputs)
        ]
        self._anchors = kept.anchored + len(site.anchors)
        self._kinds += [self._tensor] * (len(scheme.results) + scheme.last + self._anchors)

    def function(self, lines: Lines, results: Sequence[str], args: Sequence[Any], apply: Any = None) -> Function:
        """The recorded call. `lines` give the forward op's results and any anchor, for inputs like `args`."""
        site, run, anchored = self._site, Lines(lines.parameters), self._kept.anchored
        if copies := bool(site.out and self._kept.scheme) and 0 in self._scheme.inputs:
            run.add(f"copy = v{site.out[0]}.clone()")

        def inputs(into: Lines) -> list[str]:
            names = [*site.names, *map(into.name, site.constants)]
            return ["copy" if copies and not k else names[at] for k, at in enumerate(site.inputs)]

        anchors = [site.names[at] for at in site.anchors]
        anchor = results[-1:] if anchored else []
        row = [*inputs(lines), *(results[index] for index in self._scheme.results)]
        row += [*row[: self._scheme.last], *anchor, *anchors]
        for k in self._unread:
            row[k] = lines.name(operand_of(site.op, k, args[k]))
        others, saved = (listed(row[k] for k in each) for each in self._apart)
        lines.add(f"ctx.record, ctx.others = {lines.name(self)}, ({others})")
        lines.add(private.save_statement.format(saved))
        lines.add(*[f"ctx.mark_dirty({results[0]})"] * len(site.out))
        lines.add(*[f"ctx.save_for_forward({saved})"] * self._kept.for_tangents)
        passed = [*lines.parameters, *["copy"] * copies]
        lines.take(["ctx", "call"], f"_, {listed(passed)}= call")
        outputs, count = [*results[: self._outputs], *anchor], len(site.op.outputs)
        is_tuple = site.several or len(outputs) > 1
        compute = lines.returning(listed(outputs) if is_tuple else outputs[0])

        connected = listed([*(site.names[site.inputs[k]] for k in self._connected), *anchors])
        apply = run.name(apply or _function(event_name(site.op)))
        call = f"y = {apply}({connected}({run.name(compute)}, {listed(passed)}))"
        first = "y[0]" if is_tuple else "y"
        if self._kept.scheme and (copies or not site.out):
            tell = (
                f"{run.name(_Teller(self.repeats))}(observer, ({listed(inputs(run))}), {'y' if is_tuple else '(y,)'})"
            )
            run.add(f"if observer := {run.name(OBSERVER.get)}():", f"    with observer.around(): {call}; {tell}")
            call = f"else: {call}"
        run.add(call)
        return run.returning(first if not site.several else "y" if len(outputs) == count else f"y[:{count}]")

    @cached_property
    def _apart(self) -> tuple[list[int], list[int]]:
        """The places in the row of the numbers and layouts, and of the tensors. A seed counts as a number, so that no
        hook on saved tensors can round it."""
        seeds = [k for k, each in enumerate(self._site.op.inputs) if each is SEED and not self._kept.for_tangents]
        saved = [k for k, kind in enumerate(self._kinds) if kind is self._tensor and k not in seeds]
        return [k for k in range(len(self._kinds)) if k not in saved], saved

    def _route(self, op: Op, more: int) -> Function:
        """For an op of what is kept, then of `more` tensors."""
        order, count = [*self._apart[0], *self._apart[1]], len(self._kinds)
        inputs = *map(order.index, range(count - self._anchors)), *range(count, count + more)
        kinds, anchors = (*[self._kinds[k] for k in order], *[self._tensor] * more), range(count - self._anchors, count)
        site = Site(op, kinds, (), inputs, channelwise=self._site.channelwise, several=True, is_inner=True)
        return self._frontend.prepare(site._replace(anchors=tuple(anchors)))

    def _backward_route(self, given: tuple[int, ...]) -> Function:
        if (route := self._routes.get(given)) is None:
            wrt, paths, count = self._kept.wrt, self._kept.paths, len(given)
            op, places = pruned(self._scheme, wrt, given, paths) if paths else (self._scheme.backward(wrt, given), None)
            route = self._route(op, count) if op.outputs else lambda *_: ()
            route = self._routes[given] = route if places is None else partial(_picked, route, count, _items(places))
        return route

    @cached_property
    def usual_route(self) -> Function | None:
        """To the gradients of all the Function's tensors from that of the first output, if there is no more to it."""
        is_usual = self._connected == self._kept.wrt and not self._site.anchors
        return self._backward_route((0,)) if is_usual and self._connected else None

    def backward(self, ctx: Any, gradients: Gradients) -> Gradients:
        """One for each of the Function's arguments, though outputs may lack theirs and inputs need none."""
        wrt, anchors = self._kept.wrt, len(self._site.anchors)
        given = {k: gradients[k] for k in self._scheme.forward.reals if gradients[k] is not None}
        if not given:
            zeros = {}
            if self._kept.anchored and (anchor := gradients[-1]) is not None:
                layouts = {k: each for k, each in zip(self._apart[0], ctx.others, strict=True) if k in wrt}
                zeros = {k: anchor.new_zeros(each.shape, dtype=TORCH_DTYPES[each.dtype]) for k, each in layouts.items()}
            return *map(zeros.get, self._connected), *[None] * (anchors + 1)
        saved = ctx.saved_tensors
        found: Any = self._backward_route(tuple(given))(*ctx.others, *saved, *given.values()) if wrt else ()
        if self._connected != wrt:
            found = map(dict(zip(wrt, found, strict=True)).get, self._connected)
        return *found, *saved[len(saved) - anchors :], None

    def jvp(self, others: Sequence[Any], saved: Sequence[Tensor], tangents: Gradients) -> Gradients:
        op = self._site.op
        given = {k: tangent for k, tangent in zip(self._connected, tangents, strict=False) if tangent is not None}
        found = iter(self._route(jvp(op, tuple(given)), len(given))(*others, *saved, *given.values()))
        return tuple(next(found) if index in op.reals else None for index in range(len(op.outputs)))

    def repeats(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> list[_Repeat]:
        """For calls with these layouts."""
        found, kept, channelwise, values = [], self._kept, self._site.channelwise, (*inputs, *outputs)
        for index, op, results in repeats(self._site.op, kept.wrt, self._scheme, kept.repeated):
            places = [*range(len(inputs)), *(len(inputs) + k for k in results)]
            unread = [
                k for k, at in enumerate(places) if isinstance(values[at], Tensor) and k not in {*op.used, *channelwise}
            ]
            layouts = tuple(operand_of(op, k, values[places[k]]) for k in unread)
            pick = _items([len(values) + unread.index(k) if k in unread else at for k, at in enumerate(places)])
            site = Site.in_order(op, tuple(map(type, pick((*values, *layouts)))))
            route = self._frontend.prepare(site._replace(channelwise=channelwise, several=False))
            found.append(_Repeat(index, route, pick, layouts))
        return found


class _Repeat(NamedTuple):
    output: int
    route: Function
    pick: Function  # the route's arguments, from the op's inputs, its results and `layouts`
    layouts: tuple[Operand, ...]


class _Teller:
    """Tells an observer how to compute the outputs of one prepared call again. Most calls never have one."""

    def __init__(self, find: Callable[[Sequence[Any], Sequence[Tensor]], list[_Repeat]]) -> None:
        self._find = find
        self._repeats: list[_Repeat] | None = None

    def __call__(self, observer: Observer, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        if self._repeats is None:
            self._repeats = self._find(inputs, outputs)
        for output, route, pick, layouts in self._repeats:
            observer.add(route, pick(inputs + outputs + layouts), outputs[output])


def _items(places: Sequence[int]) -> Function:
    """It gives a tuple, even of one."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1 or None))


def _picked(route: Function, count: int, pick: Function, *values: Any) -> Any:
    return pick((*route(*values), *values[-count:], None))


@derived
def record_of(op: Op, frontend: Frontend, site: Site, kept: Kept) -> Record:
    return Record(frontend, site, kept)


def _forward(ctx: Any, *tensors_and_call: Any) -> Any:
    call = tensors_and_call[-1]
    return call[0](ctx, call)


def _backward(ctx: Any, g: Tensor | None, *more: Tensor | None) -> Gradients:
    record: Record = ctx.record
    for other in more:
        if other is not None:
            return record.backward(ctx, (g, *more))
    if g is None or (route := record.usual_route) is None:
        return record.backward(ctx, (g, *more))
    return *route(*ctx.others, *ctx.saved_tensors, g), None


def _jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
    record: Record = ctx.record
    return record.jvp(ctx.others, ctx.saved_tensors, tangents)


METHODS: private.Methods = {"forward": _forward, "backward": _backward, "jvp": _jvp}


@lru_cache(maxsize=256)
def _function(name: str) -> private.Apply:
    """The one Function, under each activation's name."""
    return private.function(name, METHODS)
