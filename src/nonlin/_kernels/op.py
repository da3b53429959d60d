"""An operation with several inputs and outputs. Its derivatives are operations of the same kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from nonlin._ir import primitives
from nonlin._ir.derivative import cleared, derivative, flattened_by, product, total, with_shared_exponentials
from nonlin._ir.expr import BOOLEAN, FALSE, Expr, label, node, variable
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import inputs_of, topological, transform
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.frames import Frame, Spans, View
from nonlin._kernels.linear import Linear

P = ParamSpec("P")
T = TypeVar("T")
_ABSENT: Any = object()


def derived(make: Callable[Concatenate[Op, P], T]) -> Callable[Concatenate[Op, P], T]:
    """Remember a function's results on the op that they were derived from, so that they live as long as it does."""

    @wraps(make)
    def cached(op: Op, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (make, args, *kwargs.items())
        found: T = op.cache.get(key, _ABSENT)
        return op.cache.setdefault(key, make(op, *args, **kwargs)) if found is _ABSENT else found

    return cached


def parts(output: Expr) -> tuple[Expr, ...]:
    """The two halves of a packed output, or the output itself."""
    return output.args if output.op == "join" else (output,)


def _pieces(each: Expr, axis: int | None) -> tuple[Expr, ...]:
    return (each,) if axis is None else primitives.halves(each, axis)


def _pack(pieces: Sequence[Expr], axis: int | None) -> Expr:
    return pieces[0] if axis is None else node("join", tuple(pieces), axis)


@dataclass(frozen=True, eq=False)
class Op:
    """All inputs broadcast together. The first one gives the compute type and the order in which memory is walked.

    Output j has the broadcast shape and the first input's dtype, unless `like[j]` is an input's position: then it has
    that input's shape and dtype, and is summed over the axes along which that input was broadcast. An input that is
    read through `half` nodes is packed, and an output that is a `join` is packed along the same axis. An output that
    is a condition is a bit mask, and one that is `typed` has that dtype.

    An op with reductions or draws has a `frame`, which takes the place of broadcasting. It gives every shape, every sum
    is written out, and `like` gives only a dtype and a memory order.
    """

    name: str
    inputs: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    like: tuple[int | None, ...]
    axes: tuple[int | None, ...]  # for each input, the axis along which it is packed
    parameters: tuple[int, ...] = ()  # positions of the inputs that are parameters, not data
    unbroadcast: tuple[int, ...] = ()  # positions of the inputs that must have exactly the broadcast shape
    requirements: tuple[Requirement, ...] = ()
    precision: str = "default"
    integers: bool = False  # integer arrays stay integer
    save: str | None = None  # what autograd keeps by default, if not the smallest that gives the same bits
    frame: Frame | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # by the layouts of the arguments

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The graphs that release 0.1.0 pickled have a flag in place of the precision."""
        vars(self).update(state)
        if vars(self).pop("high", False):
            vars(self)["precision"] = "high"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The inputs' names, as errors give them."""
        return tuple(map(label, self.inputs))

    @cached_property
    def used(self) -> frozenset[int]:
        """Positions of the inputs whose values are read. Of the others only the layout matters."""
        read = set(topological(inputs_of(self.outputs)))
        return frozenset(position for position, each in enumerate(self.inputs) if each in read)

    @cached_property
    def booleans(self) -> frozenset[int]:
        """Positions of the inputs that serve as conditions."""
        tested = {expr.args[0] for expr in topological(self.outputs) if expr.op == "ne" and expr.attr == BOOLEAN}
        return frozenset(position for position, each in enumerate(self.inputs) if each in tested)

    @cached_property
    def reals(self) -> tuple[int, ...]:
        """Indices of the outputs that have derivatives."""
        pairs = enumerate(self.outputs)
        return tuple(k for k, output in pairs if not output.is_condition and self.own_type(k) is not dtypes.BOOL)

    @cached_property
    def spans(self) -> Spans:
        assert self.frame is not None
        return Spans(self.inputs, self.frame)

    def own_type(self, index: int) -> DType | None:
        output = self.outputs[index]
        return dtypes.BY_NAME[output.attr] if output.op == "typed" else None

    def pieces(self, position: int) -> tuple[Expr, ...]:
        """The leaves through which an input is read."""
        return _pieces(self.inputs[position], self.axes[position])

    def with_inputs(self, extra: Sequence[tuple[Expr, int | None]], **changes: Any) -> Op:
        """A copy with more (input, packed axis) after the existing ones."""
        inputs, axes = tuple(each for each, _ in extra), tuple(axis for _, axis in extra)
        return replace(self, inputs=self.inputs + inputs, axes=self.axes + axes, **changes)

    def reframed(self, inputs: Iterable[View], outputs: Iterable[View] = ()) -> Frame:
        """The frame, with more inputs and other outputs."""
        assert self.frame is not None
        return self.frame._replace(inputs=(*self.frame.inputs, *inputs), outputs=tuple(outputs))

    def output_axis(self, index: int) -> int | None:
        output = self.outputs[index]
        return int(output.attr) if output.op == "join" else None


@derived
def led_by(op: Op, position: int) -> Op:
    """The op with this input and the first in each other's places."""
    order = swapped(range(len(op.inputs)), position)
    return replace(
        op,
        inputs=tuple(op.inputs[k] for k in order),
        axes=tuple(op.axes[k] for k in order),
        like=tuple(None if k is None else order[k] for k in op.like),
        parameters=tuple(order[k] for k in op.parameters),
        unbroadcast=tuple(order[k] for k in op.unbroadcast),
        frame=op.frame and op.frame._replace(inputs=tuple(op.frame.inputs[k] for k in order)),
    )


def swapped(args: Sequence[T], position: int) -> list[T]:
    return [args[position if k == 0 else 0 if k == position else k] for k in range(len(args))]


@derived
def on_reals(op: Op) -> Op:
    """The op with 1 and 0 in place of booleans, among its inputs and its outputs."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "typed" and expr.attr == dtypes.BOOL.name:
            return args[0]
        return node(expr.op, tuple(args), None if expr.op == "ne" else expr.attr)

    return replace(op, outputs=tuple(transform(op.outputs, visit)))


def weighted(slope: Expr, g: Expr, op: Op) -> Expr:
    """g·slope, which is 0 on a flat piece whatever g holds."""
    return cleared(product(slope, g), flattened_by(slope, [op.inputs[position] for position in op.parameters]))


def _all_pieces(op: Op, positions: Iterable[int]) -> list[Expr]:
    return [piece for position in dict.fromkeys(positions) for piece in op.pieces(position)]


def _fresh(op: Op, stems: Sequence[str], axes: Sequence[int | None]) -> list[tuple[Expr, int | None]]:
    """New inputs. No argument of a formula can have their names, since those are identifiers."""
    return [(variable(f"{stems[k]}[{len(op.inputs) + k}]"), axis) for k, axis in enumerate(axes)]


@derived
def vjp(op: Op, wrt: tuple[int, ...], given: tuple[int, ...] = (0,), inner: tuple[int, ...] = ()) -> Op:
    """The gradients of inputs `wrt`. It takes `op`'s inputs, then the gradients of the outputs `given`.

    For the outputs `inner`, a gradient of 0 may mean that they are not used, so it wins over their slopes.
    """
    stems = ["g" if len(op.outputs) == 1 else f"g[#{index}]" for index in given]
    gradients = _fresh(op, stems, [op.output_axis(index) for index in given])
    flows = [
        (y, g, g == 0 if index in inner else FALSE)
        for index, gradient in zip(given, gradients, strict=True)
        for y, g in zip(parts(op.outputs[index]), _pieces(*gradient), strict=True)
    ]
    wider = op.with_inputs(gradients, parameters=(), requirements=(), integers=False)
    if op.frame is None:
        found = {
            piece: total(*(cleared(weighted(derivative(y, piece), g, op), dead) for y, g, dead in flows))
            for piece in _all_pieces(op, wrt)
        }
        wider = replace(wider, unbroadcast=tuple(len(op.inputs) + k for k, j in enumerate(given) if op.like[j] is None))
    else:
        views = (op.frame.outputs[index] for index in given), (op.frame.inputs[position] for position in wrt)
        wider = replace(wider, frame=op.reframed(*views))
        linear = Linear([y for y, _, _ in flows], _all_pieces(op, wrt), wider.spans)
        found = linear.gradients([flow[:2] for flow in flows], zeros_win=bool(inner))
    packed = [_pack([found[piece] for piece in op.pieces(position)], op.axes[position]) for position in wrt]
    return replace(wider, outputs=tuple(with_shared_exponentials(packed)), like=wrt)


@derived
def jvp(op: Op, given: tuple[int, ...]) -> Op:
    """The tangents of the real outputs. It takes `op`'s inputs, then the tangents of the inputs `given`."""
    tangents = _fresh(op, ["t"] * len(given), [op.axes[position] for position in given])
    flows = [
        flow
        for position, tangent in zip(given, tangents, strict=True)
        for flow in zip(op.pieces(position), _pieces(*tangent), strict=True)
    ]
    wider = op.with_inputs(tangents, parameters=(), requirements=(), integers=False)
    roots = [y for index in op.reals for y in parts(op.outputs[index])]
    if op.frame is None:
        found = {y: total(*(weighted(derivative(y, piece), t, op) for piece, t in flows)) for y in roots}
    else:
        views = (op.frame.inputs[position] for position in given), (op.frame.outputs[index] for index in op.reals)
        wider = replace(wider, frame=op.reframed(*views))
        found = Linear(roots, _all_pieces(op, given), wider.spans).tangents(dict(flows))

    def tangent_of(y: Expr) -> Expr:
        return primitives.typed(found[y], y.attr) if y.op == "typed" else found[y]

    outputs = tuple(_pack([*map(tangent_of, parts(op.outputs[k]))], op.output_axis(k)) for k in op.reals)
    return replace(wider, outputs=outputs, like=tuple(op.like[index] for index in op.reals))


@derived
def partials(op: Op, wrt: tuple[int, ...], order: int) -> Op:
    """For each output, and each input in `wrt`, the derivative of that order along it, element by element."""
    if op.frame is not None:
        raise TypeError(f"{op.name}: a formula with reductions has no derivative element by element; use grad")

    def partial(y: Expr, position: int) -> Expr:
        return _pack([derivative(y, piece, order) for piece in op.pieces(position)], op.axes[position])

    outputs = tuple(partial(y, position) for y in op.outputs for position in wrt)
    return replace(op, outputs=outputs, like=(None,) * len(outputs), integers=False)
