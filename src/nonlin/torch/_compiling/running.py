"""A stretch at run time. Plain tensors that are large enough go to its kernel, and all else to its original calls."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin._frontends import requirements
from nonlin._frontends.base import Function, Site
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch import checks, private
from nonlin._frontends.torch.context import are_plain, may_have_tangents, needing_grad
from nonlin._frontends.torch.frontend import FRONTEND
from nonlin._frontends.torch.guards import Decision, Prepared, with_addresses
from nonlin._frontends.torch.launching import add_kernel
from nonlin._frontends.torch.library import device_of, operand_of, shape_of
from nonlin._frontends.torch.recording import ANCHOR, Kept, record_of
from nonlin._kernels import dtypes, layout, neighbours
from nonlin._kernels.frames import shape_in
from nonlin._kernels.layout import Operand, Shape
from nonlin._kernels.op import Op
from nonlin._kernels.paths import Paths
from nonlin._kernels.prices import Weight
from nonlin._kernels.saving import repeats
from nonlin.torch._compiling import layouts
from nonlin.torch._compiling.stretches import Stretch

SMALLEST = 4096  # elements. For fewer, PyTorch's calls take about as long as the way to a kernel.
_COPIED = 1.1  # the price of a tensor that has to be copied, over that of keeping it


class Role(enum.Enum):
    """What keeping an input or an output for the backward pass would mean."""

    PRIVATE = enum.auto()  # it costs its bytes
    FREE = enum.auto()  # it is held anyway, or has a recipe
    WANTED = enum.auto()  # a later call keeps this output, or else its recipe
    FORBIDDEN = enum.auto()  # it may change, so only a copy can be kept


class Keeping(NamedTuple):
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    may_repeat: bool


class Held(NamedTuple):
    """What a call keeps. Inputs and outputs are numbered as the stretch's are."""

    kept: Kept
    size: float  # bytes for each element of the lead
    inputs: frozenset[int]
    outputs: tuple[int, ...]
    repeated: tuple[int, ...]
    copied: frozenset[int]


def _use(dtype: dtypes.DType, role: Role, share: float) -> neighbours.Use:
    size = {Role.FREE: 0, Role.FORBIDDEN: math.inf}.get(role, dtype.size * share)
    return neighbours.Use(size, role is Role.WANTED)


def runner_of(stretch: Stretch, roles: Keeping, shapes: Sequence[Shape], order: Sequence[int], high: bool) -> Runner:
    """`shapes` are the lead's and the inputs', in the call that is being compiled. Later calls keep the same values."""
    op = stretch.op(shapes, order, high)
    sizes = layout.broadcast_shape(op, [*shapes, ()][: len(op.inputs)])
    loops = tuple(0.5 ** min(size.bit_length() - 1, 12) for size in sizes) if op.frame else ()
    whole = math.prod(shapes[0])
    results = [shape_in(view, sizes) for view in op.frame.outputs] if op.frame else [shapes[0]] * len(op.outputs)
    shares = [0.5 ** min((whole // math.prod(each)).bit_length() - 1, 12) for each in (*shapes, *results)]
    pattern = tuple(tuple(size == 1 for size in each) for each in shapes)
    return _shared(stretch, roles, op, pattern, tuple(shares), loops)


class Runner:
    """Equal stretches share one, and so what it has prepared for each layout."""

    def __init__(
        self, stretch: Stretch, roles: Keeping, op: Op, pattern: tuple[tuple[bool, ...], ...], shares: Sequence[float],
        loops: tuple[float, ...],
    ) -> None:  # fmt: skip
        self.stretch, self._roles, self._op = stretch, roles, op
        self._pattern, self._shares, self._loops = pattern, shares, loops
        self._held: dict[tuple[int, ...], Held] = {}
        kinds = tuple(float if kind is dtypes.NUMBER else Tensor for kind in stretch.kinds)
        outer = Site(op, kinds, (), tuple(range(len(kinds))), several=True)
        self.call = Prepared(outer, self._check).call
        self._site = Site.in_order(op, (Operand, *kinds, Tensor)[: len(op.inputs)])._replace(is_activation=True)

    def kept(self, needing: Sequence[int]) -> Held | None:
        """For a call in which these of the op's inputs need gradients."""
        wrt = tuple(k for k in needing if any(k in each for each in self.stretch.reach))
        if wrt and wrt not in self._held:
            self._held[wrt] = self._cut(wrt)
        return self._held.get(wrt)

    def _cut(self, wrt: tuple[int, ...]) -> Held:
        op, stretch, roles, count = self._op, self.stretch, self._roles, len(self.stretch.kinds)
        factors = {Role.FREE: 0, Role.FORBIDDEN: _COPIED}
        weights = [Weight(dtypes.NUMBER, 0)] * len(op.inputs)
        for k, (kind, role) in enumerate(zip(stretch.kinds, roles.inputs, strict=True), 1):
            weights[k] = Weight(
                kind if self._pattern[k] else dtypes.NUMBER, kind.size * self._shares[k] * factors.get(role, 1)
            )
        uses = tuple(map(_use, stretch.dtypes, roles.outputs, self._shares[count + 1 :]))
        large = frozenset(k for k in range(1, count + 1) if self._shares[k] == 1)
        scheme, size, repeated = neighbours.shared(op, wrt, tuple(weights), uses, stretch.lead, self._loops, large)
        allowed = [k for k in repeated if roles.may_repeat and roles.outputs[k] in (Role.PRIVATE, Role.WANTED)]
        recipes = repeats(op, wrt, scheme, tuple(allowed))
        read = {k - 1 for k in scheme.inputs.union(*(again.used for _, again, _ in recipes)) if 0 < k <= count}
        leads_back = scheme.inputs.issuperset(wrt) or any(index in scheme.forward.reals for index in scheme.results)
        alike = [*zip(self._pattern, (None, *stretch.kinds), strict=True)]
        paths = Paths(stretch.reach, tuple(alike), self._output_kinds())
        repeated = tuple(index for index, _, _ in recipes)
        kept = Kept(wrt, scheme, not leads_back, paths=paths, repeated=repeated)
        copied = frozenset(k for k in read if roles.inputs[k] is Role.FORBIDDEN)
        outputs = tuple(index for index in scheme.results if index < len(stretch.outputs))
        return Held(kept, size, frozenset(read - copied), outputs, repeated, copied)

    def _output_kinds(self) -> tuple[Any, ...]:
        frame, own = self._op.frame, self.stretch.dtypes
        if frame is None:
            return tuple((self._pattern[0], dtype) for dtype in own)
        return tuple((tuple(not axis for axis in view), dtype) for view, dtype in zip(frame.outputs, own, strict=False))

    def _check(self, prepared: Prepared, values: Sequence[Any]) -> Any:
        original, count = self.stretch.original, len(values)
        if private.is_intercepted() or may_have_tangents() or not are_plain(values):
            return original(*values)
        run = self._prepare(values) if self._is_valid(values) else None
        run = run or (lambda *given: original(*given[:count]))
        subjects = [values[k - 1] for k in requirements.subjects(self._op)]
        by_numbers = not any(isinstance(each, Tensor) for each in subjects)
        prepared.add(values, run, Decision(self._is_valid, self._is_valid(values), by_numbers) if subjects else None)
        return run(*with_addresses(prepared.site, values))

    def _is_valid(self, values: Sequence[Any]) -> bool:
        """What PyTorch makes of a parameter that nonlin would refuse is up to PyTorch."""
        return not checks.violation(self._op, [Operand(self.stretch.lead), *values, 0][: len(self._op.inputs)])

    def _lead_shape(self, given: Sequence[Shape]) -> Shape:
        if (frame := self._op.frame) is None:
            return layout.broadcast_shape(self._op, [(), *given])
        others = frame._replace(inputs=((), *frame.inputs[1 : len(given) + 1]))
        return shape_in(frame.inputs[0], others.sizes([(), *given]))

    def _prepare(self, values: Sequence[Any]) -> Function | None:
        """A function of values like these, then of their addresses."""
        stretch, site, given = self.stretch, self._site, [*map(shape_of, values)]
        is_as_compiled = tuple(tuple(size == 1 for size in each) for each in given) == self._pattern[1:] and all(
            operand_of(self._op, k, x).dtype is kind
            for k, (x, kind) in enumerate(zip(values, stretch.kinds, strict=True), 1)
        )
        if not is_as_compiled or math.prod(whole := self._lead_shape(given)) < SMALLEST:
            return None
        if (orders := layouts.result_orders(stretch, values, device := device_of(values))) is None:
            return None
        held = self.kept([k + 1 for k in needing_grad(values)])
        copied = held.copied if held else ()
        args = [x.clone() if k in copied else x for k, x in enumerate(values)]
        args = [self._lead(whole, orders, args), *args]
        args += [torch.zeros((), dtype=torch.int64, device=device)] * bool(stretch.variant.draws)
        if (inner := self._kernel(args, orders, held)) is None:
            return None

        outer = Site.in_order(self._op, site.kinds[1 : len(values) + 1])
        lines, names = (
            Lines([*outer.names, *(f"a{k}" for k, x in enumerate(values) if isinstance(x, Tensor))]),
            outer.names,
        )
        lines.add(*(f"v{k} = v{k}.clone(); a{k} = v{k}.data_ptr()" for k in copied))
        if stretch.variant.draws:
            lines.add(f"v{len(values)} = {lines.name(partial(torch.randint, 2**63 - 1, (), device=device))}()")
            lines.add(f"a{len(values)} = v{len(values)}.data_ptr()")
            names = [*names, f"v{len(values)}"]
        lines.add(
            f"y = {lines.name(inner)}({lines.name(args[0])}, {listed(names)}{listed(f'a{k - 1}' for k in site.arrays)})"
        )
        is_attached = [not held or not reach.isdisjoint(held.kept.wrt) for reach in stretch.reach]
        return lines.returning(listed(f"y[{k}]" if each else f"y[{k}].detach()" for k, each in enumerate(is_attached)))

    def _lead(self, whole: Shape, orders: Sequence[layouts.Order], values: Sequence[Any]) -> Operand:
        """In the memory order that most of the large tensors have."""
        frame = self._op.frame
        large = [order for k, order in enumerate(orders) if frame is None or frame.outputs[k] == frame.inputs[0]]
        large += [layouts.order_of(x) for x in values if shape_of(x) == whole and 0 not in x.stride()]
        return layout.dense(self.stretch.lead, whole, max(large, key=large.count, default=range(len(whole))))

    def _kernel(self, args: Sequence[Any], orders: Sequence[layouts.Order], held: Held | None) -> Function | None:
        site, kept = self._site, held and held.kept
        forward = site._replace(op=kept.scheme.forward) if kept and kept.scheme else site
        results = layout.results_of(site.op, [operand_of(site.op, k, arg) for k, arg in enumerate(args)])
        laid_out = [layout.dense(each.dtype, each.shape, order) for each, order in zip(results, orders, strict=False)]
        lines = Lines([*site.names, *site.addresses])
        if (names := add_kernel(lines, forward, args, args, [ANCHOR] * bool(kept and kept.anchored), laid_out)) is None:
            return None
        # As PyTorch writes running statistics: with no new version, and before a checkpoint can stop the call.
        lines.add(
            *(f"v{k + 1}.data.copy_({names[index]})" for index, k in enumerate(self.stretch.updated, len(orders)))
        )
        if not kept:
            return lines.returning(listed(names))
        return record_of(site.op, FRONTEND, site, kept).function(lines, names, args)


_shared = lru_cache(maxsize=4096)(Runner)
