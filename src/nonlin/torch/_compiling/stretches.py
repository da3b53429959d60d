"""Some calls of a graph as one op. Stretches that differ only in sizes and in their nodes' names are one object."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from nonlin._definition.compiling import activation_behind
from nonlin._definition.effects import with_updates
from nonlin._definition.formula import RUNTIME, Formula, Variant
from nonlin._definition.inlining import channel_uses
from nonlin._frontends.shortcuts import Lines, listed
from nonlin._frontends.torch.library import DTYPES
from nonlin._ir import primitives
from nonlin._ir.expr import Expr, FormulaError, condition, real
from nonlin._ir.reductions import SHAPE_AWARE, broadcast
from nonlin._ir.walk import rebuild, topological, transform
from nonlin._kernels import dtypes
from nonlin._kernels.dtypes import DType
from nonlin._kernels.framing import Seeding, framed, is_shape_aware
from nonlin._kernels.op import Op
from nonlin._operations import calls
from nonlin._operations.kinks import truth
from nonlin.torch._compiling import nodes

# They take a shape or a dtype from these arguments, but no gradient leads there.
_MODELS = dict.fromkeys(("detach", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"), 0)
_MODELS |= dict.fromkeys(("expand_as", "type_as", "to"), 1)
# They round their operands to one dtype before they compare them, so that 0.1 equals the bfloat16 nearest to it.
_COMPARING = frozenset({
    "eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal", "clamp", "clip",
    "clamp_min", "clamp_max", "maximum", "minimum", "fmax", "fmin",
})  # fmt: skip
_MAY_RETURN_ARGUMENT = frozenset({"detach", "dropout", "to", "pos", "positive", "conj", "real", "expand_as"})
_LAYOUT_ALONE = frozenset({"contiguous", "clone", "view", "reshape", "view_as", "reshape_as", "expand"})


class Slot(NamedTuple):
    """A value of a stretch. Its inputs come first, and then the result of each step."""

    number: int


class _Literal(NamedTuple):
    """A constant that equals only its very like: 1, 1.0 and True are equal, and so are the two zeros."""

    text: str
    value: Any


class Step(NamedTuple):
    """A call as the graph has it, and as a formula can make it."""

    original: tuple[Any, ...]  # a function or a method's name, the arguments and the keywords' items
    pure: tuple[Any, ...]  # likewise, but out of place, and with None for what only changes a layout
    dtype: DType
    is_rounded: bool  # to its dtype, as in eager code; other values stay in the compute type
    is_in_place: bool
    compares_in: DType | None


def _frozen(given: Any, slots: dict[Node, Slot]) -> Any:
    if isinstance(given, Node):
        return slots[given]
    if isinstance(given, dict):
        return dict, *((name, _frozen(each, slots)) for name, each in given.items())
    if isinstance(given, tuple | list):
        return list if isinstance(given, list) else tuple, *(_frozen(each, slots) for each in given)
    return _Literal(repr(given), given)


def _thawed(given: Any, values: Sequence[Any]) -> Any:
    if isinstance(given, Slot | _Literal):
        return values[given.number] if isinstance(given, Slot) else given.value
    kind, *parts = given
    if kind is dict:
        return {name: _thawed(each, values) for name, each in parts}
    return kind(_thawed(each, values) for each in parts)


def _source(given: Any, lines: Lines) -> str:
    if isinstance(given, Slot | _Literal):
        return f"v{given.number}" if isinstance(given, Slot) else lines.name(given.value)
    kind, *parts = given
    if kind is dict:
        return f"{{{listed(f'{lines.name(name)}: {_source(each, lines)}' for name, each in parts)}}}"
    return f"{lines.name(kind)}(({listed(_source(each, lines) for each in parts)}))"


def _slots(given: Any) -> list[int]:
    if isinstance(given, Slot):
        return [given.number]
    is_nested = isinstance(given, tuple) and not isinstance(given, _Literal)
    return [number for each in given for number in _slots(each)] if is_nested else []


def pure_call(node: Node) -> tuple[Any, Any, Any]:
    """The function, the arguments and the keywords that a formula would be written with."""
    if (activation := activation_behind(node.target, node.args)) is not None:
        return activation, node.args[2], node.args[3]
    if nodes.name(node) in _LAYOUT_ALONE and _is_alike(node, node.args[0]):
        return None, node.args[:1], {}
    return nodes.out_of_place(node) or (nodes.function(node), node.args, node.kwargs)


def _is_alike(node: Node, other: Any) -> bool:
    return nodes.shape(node) == nodes.shape(other) and nodes.value(node).dtype is nodes.value(other).dtype


def _compared_dtype(node: Node) -> DType | None:
    if nodes.name(node).strip("_") not in _COMPARING:
        return None
    floats = [x for x in map(nodes.tensor, node.all_input_nodes) if x is not None and x.is_floating_point()]
    deciding = {DTYPES[x.dtype] for x in [x for x in floats if x.ndim] or floats}
    return deciding.pop() if len(deciding) == 1 and dtypes.FLOAT64 not in deciding else None


def _kind(node: Node) -> DType:
    return dtypes.NUMBER if (x := nodes.tensor(node)) is None else DTYPES[x.dtype]


def stretch_of(
    members: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], rounded: Collection[Node] = ()
) -> Stretch:
    slots = {node: Slot(number) for number, node in enumerate((*inputs, *members))}
    steps = []
    for node in members:
        called, args, kwargs = pure_call(node)
        original = node.target, _frozen(node.args, slots), _frozen(node.kwargs, slots)
        pure = called, _frozen(args, slots), _frozen(kwargs, slots)
        is_rounded, is_in_place = node in rounded or node in outputs, nodes.out_of_place(node) is not None
        steps.append(Step(original, pure, _kind(node), is_rounded, is_in_place, _compared_dtype(node)))
    return _interned(tuple(map(_kind, inputs)), tuple(steps), tuple(slots[node].number for node in outputs))


def ones(shapes: Sequence[Sequence[int]]) -> tuple[tuple[bool, ...], ...]:
    return tuple(tuple(size == 1 for size in shape) for shape in shapes)


class Stretch:
    """Its op takes a lead, the inputs and any seed. The lead is a layout alone, which gives the type to compute in and
    the order in which to walk memory. The op gives the outputs, then the new values of the inputs that it updates."""

    def __init__(self, kinds: tuple[DType, ...], steps: tuple[Step, ...], outputs: tuple[int, ...]) -> None:
        self.kinds, self.steps, self.outputs = kinds, steps, outputs
        self.dtypes = [steps[number - len(kinds)].dtype for number in outputs]
        floats = {step.dtype for step in steps if step.dtype.kind == "float"}
        floats = floats or {each for each in kinds if each.kind == "float"}
        self.lead = floats.pop() if len(floats) == 1 else dtypes.FLOAT64 if dtypes.FLOAT64 in floats else dtypes.FLOAT32
        self._ops: dict[Any, Op] = {}

    @cached_property
    def name(self) -> str:
        called = (step.pure[0] for step in self.steps if step.pure[0] is not None)
        return "+".join(dict.fromkeys(each.__name__.strip("_") for each in called))

    @cached_property
    def original(self) -> Callable[..., tuple[Any, ...]]:
        """It holds the functions themselves, where a GraphModule would look up their names."""
        lines, numbered = (
            Lines(f"v{number}" for number in range(len(self.kinds))),
            [*enumerate(self.steps, len(self.kinds))],
        )
        last = {slot: number for number, step in numbered for slot in _slots(step.original[1:])}
        for number, (target, (_, *args), (_, *keywords)) in ((number, step.original) for number, step in numbered):
            given = [*(_source(each, lines) for each in args), *(f"{k}={_source(each, lines)}" for k, each in keywords)]
            called = f"{given.pop(0)}.{target}" if isinstance(target, str) else lines.name(target)
            lines.add(f"v{number} = {called}({listed(given)})")
            lines.add(*(f"del v{slot}" for slot, at in last.items() if at == number and slot not in self.outputs))
        return lines.returning(f"({listed(f'v{number}' for number in self.outputs)})")

    @cached_property
    def overwritten(self) -> frozenset[int]:
        """The inputs that the original may write to."""
        written = set(self.updated)
        for number, step in reversed([*enumerate(self.steps, len(self.kinds))]):
            may_be_view = step.pure[0] is None or step.pure[0].__name__ in _MAY_RETURN_ARGUMENT
            if step.is_in_place or (may_be_view and number in written):
                written.update(_slots(step.pure[1])[:1])
        return frozenset(number for number in written if number < len(self.kinds))

    @cached_property
    def updated(self) -> list[int]:
        return [position - 1 for position, _ in self.variant.updates]

    @cached_property
    def reach(self) -> tuple[frozenset[int], ...]:
        """For each output, the positions among the op's inputs to which autograd would lead its gradient."""
        reach = [frozenset({k + 1} if kind.kind == "float" else ()) for k, kind in enumerate(self.kinds)]
        for step in self.steps:
            called, (_, *args), kwargs = step.pure
            args = [arg for k, arg in enumerate(args) if k != _MODELS.get(getattr(called, "__name__", ""))]
            read = _slots((*args, kwargs)) if step.dtype.kind == "float" else []
            reach.append(frozenset().union(*(reach[number] for number in read)))
        return tuple(reach[number] - {position + 1 for position in self.updated} for number in self.outputs)

    @cached_property
    def variant(self) -> Variant:
        """Raises what a formula with these calls would."""
        function = partial(self._formula)
        names = [f"v{number}" for number in range(len(self.kinds) + 1)]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return Formula(function, self.name).variant((RUNTIME,) * len(names))

    def _formula(self, lead: Expr, *inputs: Expr) -> tuple[Expr, ...]:
        values = [condition(x) if kind is dtypes.BOOL else x for x, kind in zip(inputs, self.kinds, strict=True)]
        kinds = [*self.kinds, *(step.dtype for step in self.steps)]
        for step in self.steps:
            values.append(_evaluated(step, values, kinds))
        outputs = tuple(values[number] for number in self.outputs)
        if _reduces(values) and not _reduces(outputs):  # as in ones_like(x.sum(0)); a second trace keeps the shape
            raise FormulaError("no result depends on the values of its reduction")
        return outputs

    def op(self, shapes: Sequence[Sequence[int]], order: Sequence[int], precision: str) -> Op:
        """For inputs of these shapes, after the lead's. Any draws are numbered in this order of its axes."""
        variant = self.variant
        key = ones(shapes), tuple(order if variant.draws else ()), precision
        if key not in self._ops:
            op = with_updates(variant.op, variant.updates)
            if variant.draws or is_shape_aware(op) or channel_uses(op)[0]:
                op = self._framed(op, shapes, order)
            typed = [_typed(y, dtype) for y, dtype in zip(op.outputs, self.dtypes, strict=False)]
            op = replace(op, outputs=(*typed, *op.outputs[len(typed) :]), precision=precision)
            self._ops[key] = next((each for each in self._ops.values() if _is_same(each, op)), op)
        return self._ops[key]

    def _framed(self, op: Op, shapes: Sequence[Sequence[int]], order: Sequence[int]) -> Op:
        """One more output, which is dropped again, ties the lead's axes to the data's."""
        lead, whole = op.inputs[0], tuple(shapes[0])
        full = [each for each, shape in zip(op.inputs[1:], shapes[1:], strict=False) if tuple(shape) == whole]
        tied = replace(op, outputs=(*op.outputs, broadcast(lead, *full[:1] or op.outputs[:1])), like=(*op.like, None))
        seeding = Seeding(self.variant.draws, lambda _: order) if self.variant.draws else None
        op = framed(tied, shapes, lambda size: size == 1, seeding)
        assert op.frame is not None
        if op.frame.rank != sum(map(len, op.frame.inputs[0])):
            raise FormulaError("its operands do not run along the same axes")
        frame = op.frame._replace(outputs=op.frame.outputs[:-1])
        return replace(op, outputs=op.outputs[:-1], like=op.like[:-1], frame=frame)


_interned = lru_cache(maxsize=4096)(Stretch)


def _reduces(values: Sequence[Expr]) -> bool:
    return any(expr.op in SHAPE_AWARE - {"drawn_like", "broadcast"} for expr in topological(values))


def _is_same(a: Op, b: Op) -> bool:
    return (a.frame, a.precision) == (b.frame, b.precision) and [*map(id, a.outputs)] == [*map(id, b.outputs)]


def _typed(y: Expr, dtype: DType) -> Expr:
    return y if dtype is dtypes.BOOL else primitives.typed(y, dtype.name)


def _evaluated(step: Step, values: Sequence[Expr], kinds: Sequence[DType]) -> Expr:
    called, *given = step.pure
    if (dtype := step.compares_in) and dtype.size == 2:
        wider = {number for number in _slots(tuple(given)) if kinds[number] not in (dtype, dtypes.BOOL)}
        values = [primitives.rounded(x, dtype.name) if number in wider else x for number, x in enumerate(values)]
    args, kwargs = (_thawed(each, values) for each in given)
    if dtype:
        args, kwargs = [_nearest(x, dtype) for x in args], {name: _nearest(x, dtype) for name, x in kwargs.items()}
    if called is None:
        y = args[0]
    elif (entry := calls.torch_entry(called)) is not None:
        y = calls.translate(called.__name__, entry, *args, **kwargs)
    else:
        y = called(*args, **kwargs)
    if not isinstance(y, Expr):
        raise FormulaError("it gives no single tensor")
    if step.dtype is dtypes.BOOL:
        return truth(y)
    y = _with_own_dtype(real(y), step.dtype)
    is_rounded = y.op == "stored" and y.attr == step.dtype.name
    return primitives.rounded(y, step.dtype.name) if step.is_rounded and not is_rounded else y


def _nearest(number: Any, dtype: DType) -> Any:
    """Rounded by way of float32, as in PyTorch, if it is a number."""
    if type(number) not in (int, float):
        return number
    with np.errstate(over="ignore"):
        single = np.float32(number)
        if dtype is not dtypes.BFLOAT16 or not np.isfinite(single):
            return float(single.astype(np.float16) if dtype is dtypes.FLOAT16 else single)
    bits = int(single.view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


def _with_own_dtype(y: Expr, dtype: DType) -> Expr:
    """What a function would round to the dtype of its result is rounded to that of this step."""

    def is_open(expr: Expr) -> bool:
        return expr.op == "stored" and expr.attr is None

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        return primitives.rounded(args[0], dtype.name) if is_open(expr) else rebuild(expr, args)

    return transform([y], visit)[0] if any(map(is_open, topological([y]))) else y
