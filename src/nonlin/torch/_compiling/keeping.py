"""What a stretch keeps for the backward pass, given what keeping each of its inputs and outputs would mean."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin._frontends.torch.recording import Kept
from nonlin._kernels import dtypes, layout, neighbours
from nonlin._kernels.frames import shape_in
from nonlin._kernels.layout import Shape
from nonlin._kernels.op import Op
from nonlin._kernels.paths import Paths
from nonlin._kernels.prices import Weight
from nonlin._kernels.saving import repeats
from nonlin.torch._compiling.stretches import Stretch, ones

_COPIED = 1.1  # the price of a tensor that has to be copied, over that of keeping it
_MOST_HALVINGS = 12  # any smaller share of the elements is as good as none


class Role(enum.Enum):
    """What keeping an input or an output for the backward pass would mean."""

    PRIVATE = enum.auto()  # it costs its bytes
    FREE = enum.auto()  # it is held anyway, or has a recipe
    WANTED = enum.auto()  # a later call keeps this output, or else its recipe
    UNKEPT = enum.auto()  # this output may change, and until it does a recipe can stand for it
    FORBIDDEN = enum.auto()  # it may change, so only a copy can be kept


class Keeping(NamedTuple):
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    may_repeat: bool
    spent: tuple[int, ...]  # the inputs that no other call reads, so that a result may overwrite one that is not kept


class Held(NamedTuple):
    """What a call keeps. Inputs and outputs are numbered as the stretch's are."""

    kept: Kept
    size: float  # bytes for each element of the lead
    inputs: frozenset[int]
    outputs: tuple[int, ...]
    repeated: tuple[int, ...]
    copied: frozenset[int]


class Proportions(NamedTuple):
    """All that the choice depends on among the sizes. Shares are powers of two, so that like calls choose alike."""

    ones: tuple[tuple[bool, ...], ...]  # for the lead and each input, the axes of size 1
    inputs: tuple[float, ...]  # their shares of the lead's elements, which comes first
    outputs: tuple[float, ...]
    loops: tuple[float, ...]  # the share of one step along each axis of the op's frame


def proportions(op: Op, shapes: Sequence[Shape]) -> Proportions:
    """`shapes` are the lead's and the inputs'."""

    def shares(among: Sequence[Shape]) -> tuple[float, ...]:
        return tuple(_one_in(math.prod(shapes[0]) // math.prod(shape)) for shape in among)

    if op.frame is None:
        return Proportions(ones(shapes), shares(shapes), (1.0,) * len(op.outputs), ())
    sizes = layout.broadcast_shape(op, [*shapes, ()][: len(op.inputs)])
    results = [shape_in(view, sizes) for view in op.frame.outputs]
    return Proportions(ones(shapes), shares(shapes), shares(results), tuple(map(_one_in, sizes)))


def _one_in(count: int) -> float:
    return 0.5 ** min(count.bit_length() - 1, _MOST_HALVINGS)


def held(stretch: Stretch, op: Op, roles: Keeping, sizes: Proportions, wrt: tuple[int, ...]) -> Held:
    """The fewest bytes that give the gradients of the op's inputs `wrt`, and any outputs that are wanted."""
    positions = range(1, len(stretch.kinds) + 1)  # of the stretch's inputs among the op's
    weights = [Weight(dtypes.NUMBER, 0)] * len(op.inputs)
    for k, kind, role in zip(positions, stretch.kinds, roles.inputs, strict=True):
        factor = {Role.FREE: 0, Role.FORBIDDEN: _COPIED}.get(role, 1)
        weights[k] = Weight(kind if sizes.ones[k] else dtypes.NUMBER, kind.size * sizes.inputs[k] * factor)
    uses = tuple(map(_use, stretch.dtypes, roles.outputs, sizes.outputs))
    large = frozenset(k for k in positions if sizes.inputs[k] == 1)
    scheme, size, determined = neighbours.shared(op, wrt, tuple(weights), uses, stretch.lead, sizes.loops, large)

    allowed = [k for k in determined if roles.may_repeat and roles.outputs[k] not in (Role.FREE, Role.FORBIDDEN)]
    recipes = repeats(op, wrt, scheme, tuple(allowed))
    repeated = tuple(index for index, _, _ in recipes)
    leads_back = scheme.inputs.issuperset(wrt) or any(index in scheme.forward.reals for index in scheme.results)
    kept = Kept(wrt, scheme, not leads_back, paths=_paths(stretch, op, sizes), repeated=repeated)

    read = {k - 1 for k in scheme.inputs.union(*(again.used for _, again, _ in recipes)) if k in positions}
    copied = frozenset(k for k in read if roles.inputs[k] is Role.FORBIDDEN)
    outputs = tuple(index for index in scheme.results if index < len(stretch.outputs))
    return Held(kept, size, frozenset(read - copied), outputs, repeated, copied)


def _use(dtype: dtypes.DType, role: Role, share: float) -> neighbours.Use:
    size = {Role.FREE: 0, Role.UNKEPT: math.inf, Role.FORBIDDEN: math.inf}.get(role, dtype.size * share)
    return neighbours.Use(size, role is Role.WANTED)


def _paths(stretch: Stretch, op: Op, sizes: Proportions) -> Paths:
    if op.frame is None:
        results = [sizes.ones[0]] * len(stretch.dtypes)
    else:
        results = [tuple(not axis for axis in view) for view in op.frame.outputs]
    inputs = tuple(zip(sizes.ones, (None, *stretch.kinds), strict=True))
    return Paths(stretch.reach, inputs, tuple(zip(results, stretch.dtypes, strict=False)))
