"""A formula with its signature, and its tracing into ops."""

from __future__ import annotations

import inspect
import itertools
import numbers
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nonlin._definition.vectors import MAX_ENTRIES, length_of
from nonlin._ir import primitives
from nonlin._ir.expr import BOOLEAN, TRUE, Expr, FormulaError, label, real, variable
from nonlin._ir.mistakes import advice
from nonlin._ir.reductions import knows_shapes
from nonlin._ir.tracing import MAX_OPERATIONS, MissingEntry, Requirement, Trace, too_large, tracing
from nonlin._ir.walk import inputs_of, length, substitute, topological, variables
from nonlin._kernels import dtypes
from nonlin._kernels.op import Op

RESERVED = ("out", "precision", "save", "wrt", "order")
_nested = itertools.count()


class _Marker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


MISSING = _Marker("MISSING")
RUNTIME = _Marker("RUNTIME")  # stands for any number or array among a call's selectors


class Variant(NamedTuple):
    """The formula traced for one choice of its strings, booleans, Nones, `dim`, static values and vectors' lengths."""

    op: Op
    data: tuple[int, ...]  # positions of the data inputs among the op's inputs
    draws: tuple[tuple[Expr, Expr], ...]  # (low, high) of each random input; these are the op's last inputs
    several: bool = False  # it returns a tuple
    vectors: tuple[tuple[int, int], ...] = ()  # (position, length) of each argument whose entries are the op's inputs
    updates: tuple[tuple[int, Expr], ...] = ()  # (position, new value) of each input that a call overwrites


def _outputs(returned: Any, trace: Trace) -> list[Expr]:
    """A lone comparison counts as 1 or 0, as it does inside a formula. Any other condition is a boolean result."""
    several = isinstance(returned, tuple | list)
    outputs = []
    for value in returned if several and returned else [returned]:
        if not isinstance(value, Expr | numbers.Real) and not hasattr(value, "shape"):
            raise FormulaError(f"a formula returns an expression or a tuple of them, got {type(value).__name__}")
        is_boolean = isinstance(value, Expr) and value.is_condition and (several or _is_of_booleans(value, trace))
        outputs.append(primitives.typed(value, dtypes.BOOL.name) if is_boolean else real(value))
    if length(outputs) > MAX_OPERATIONS:
        raise too_large()
    return trace.finish(outputs)


def _is_of_booleans(condition: Expr, trace: Trace) -> bool:
    terms = topological([condition], lambda expr: expr.args if expr.op in ("and", "or", "not") else ())
    return any(term in trace.translated or term.attr == BOOLEAN for term in terms)


def _signature(function: Any) -> inspect.Signature:
    """A module's is that of its forward. A ufunc takes its operands, and any other compiled function x."""
    if issubclass(type(function), getattr(sys.modules.get("torch.nn"), "Module", ())):
        return inspect.signature(function.forward)
    if not isinstance(function, np.ufunc):
        with suppress(ValueError):
            return inspect.signature(function)
    names = "xyz"[: getattr(function, "nin", 1)]
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _captures(op: Op) -> bool:
    """Whether it uses an argument or a draw of an enclosing formula."""
    return not set(op.inputs).issuperset(expr for expr in topological(op.outputs) if expr.op in ("var", "uniform"))


def _is_ambiguous(value: Any) -> bool:
    return any(map(_is_ambiguous, value)) if isinstance(value, tuple) else isinstance(value, bool | float)


def _explained(error: Exception) -> str | None:
    """What went wrong in a formula and what to write instead, if the error is one of tracing."""
    if isinstance(error, FormulaError):
        return str(error)
    if isinstance(error, RecursionError):
        return "a formula cannot call itself; to build on an earlier definition, keep that under another name"
    if isinstance(error, AttributeError) and isinstance(error.obj, Expr):
        return f"a formula's argument has no .{error.name}: {advice(error.name or '')}"
    if "'Expr' object cannot be interpreted as an integer" in str(error):
        return (
            "a number that is passed to a formula is a run-time value, so it cannot count a loop: "
            "list it in static=, or take the count from an enclosing function"
        )
    if re.search(r"\bExpr\b", str(error)):
        return f"a formula's argument is no array ({str(error).splitlines()[0]}): {advice()}"
    return None


@dataclass(eq=False)
class Formula:
    function: Callable[..., Any]
    name: str
    data_count: int = 1  # the first arguments are data, the rest parameters
    save: str | None = None
    integers: bool = False
    channelwise: tuple[str, ...] = ()
    examples: Mapping[str, Any] = field(default_factory=dict)
    static: tuple[str, ...] = ()
    variants: dict[tuple[Any, ...], Variant] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.signature = _signature(self.function)
        parameters = list(self.signature.parameters.values())
        self.names = tuple(each.name for each in parameters)
        self.defaults = tuple(MISSING if each.default is each.empty else each.default for each in parameters)
        self.positional = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
        self.inplace = self.names.index("inplace") if "inplace" in self.names else None
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise TypeError(f"{self.name}: a formula names each of its arguments, got {each}")
            if each.name in RESERVED:
                raise TypeError(
                    f"{self.name}: an argument cannot be named {each.name}; reserved: {', '.join(RESERVED)}"
                )
        if not 1 <= self.data_count <= self.positional:
            raise TypeError(f"{self.name}: a formula starts with {max(self.data_count, 1)} positional data input(s)")
        for name in (*self.channelwise, *self.examples, *self.static):
            if name not in self.names[self.data_count :]:
                raise TypeError(f"{self.name}: {name!r} is not one of its parameters {self.names[self.data_count :]}")

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A value for each argument, which is MISSING where the call leaves out one that has no default."""
        if len(args) > self.positional:
            raise TypeError(f"{self.name}: takes the arguments {', '.join(self.names)}, got {len(args)} of them")
        if not kwargs:
            return args + self.defaults[len(args) :]
        values = [*args, *self.defaults[len(args) :]]
        for name, value in kwargs.items():
            position = self._positions.get(name)
            if position is None:
                raise TypeError(f"{self.name}: takes the arguments {', '.join(self.names)}, got {name}=")
            if position < len(args):
                raise TypeError(f"{self.name}: takes one value for {name}, got two")
            values[position] = value
        return values

    def selects(self, position: int, kind: type) -> bool:
        """Whether an argument of this type selects a kernel, as opposed to being a run-time value."""
        if position == 0:
            return False
        return (
            self.names[position] in ("dim", "inplace", *self.static)
            or kind in (bool, type(None))
            or issubclass(kind, str)
        )

    def usual_selectors(self, given: Mapping[str, Any] | None = None) -> tuple[Any, ...]:
        """Those of a call with every data input, and with the defaults and examples for what is not `given`."""
        values = self.bind((), {**self.examples, **(given or {})})
        return tuple(
            value if position >= self.data_count and value is not MISSING and self.selects(position, type(value))
            else RUNTIME
            for position, value in enumerate(values)
        )  # fmt: skip

    def variant(
        self, selectors: tuple[Any, ...], precision: str = "default", values: Sequence[Any] | None = None
    ) -> Variant:
        """`selectors` has a value for each argument: the value itself, or RUNTIME. Of the call's `values`, by default
        the defaults and examples, only the lengths of those that the formula indexes matter."""
        values = self.bind((), self.examples) if values is None else values
        key, found = self._known(self._key(selectors, precision), values)
        if found is None:
            if precision != "default":
                plain = self.variant(selectors, "default", values)
                found = plain._replace(op=replace(plain.op, precision=precision))
            else:
                found = self._trace(selectors, values)
                if _captures(found.op):
                    raise FormulaError(f"{self.name}: uses an argument of another formula; pass that in as an argument")
            self.variants.setdefault(key, found)
            return self.variant(selectors, precision, values)  # another thread's may be there, even for other lengths
        return found

    def nested(self, selectors: tuple[Any, ...], values: Sequence[Any]) -> Variant:
        """For a call inside another formula, whose arguments this one may capture and may have the names of."""
        if (found := self._known(self._key(selectors, "default"), values)[1]) is not None:
            return found
        apart = self._trace(selectors, values, f"[{next(_nested)}]")
        lengths = [range(dict(apart.vectors).get(position, 0)) for position in range(len(values))]
        return apart if _captures(apart.op) else self.variant(selectors, "default", lengths)

    def vectors(self, given: Mapping[str, Any]) -> list[str]:
        """The arguments that are indexed, or are a norm's weights. The trace is not kept: globals may yet change."""
        values = self.bind((), {**self.examples, **given})
        values = [range(MAX_ENTRIES) if value is MISSING else value for value in values]
        try:
            variant = self._trace(self.usual_selectors(given), values)
        except Exception:  # whatever the user's code raises, as its first call will again
            return []
        marks = topological(variant.op.outputs)
        weights = [each.args[0] for each in marks if each.op == "per_channel" or (each.op == "shaped" and each.attr[2])]
        return [*(self.names[position] for position, _ in variant.vectors), *map(label, variables(weights))]

    def _key(self, selectors: tuple[Any, ...], precision: str) -> tuple[Any, ...]:
        """1, 1.0 and True are equal, and so are the two zeros, but a formula can tell them apart."""
        static = [selectors[self._positions[name]] for name in self.static]
        return (*selectors, precision, *map(repr, filter(_is_ambiguous, static)))

    def _known(self, key: tuple[Any, ...], values: Sequence[Any]) -> tuple[tuple[Any, ...], Variant | None]:
        """Only a trace can tell which lengths matter. Where they are not its own, they lengthen the key."""
        while (found := self.variants.get(key)) is not None:
            lengths = tuple((position, self._length(position, values)) for position, _ in found.vectors)
            if lengths == found.vectors:
                break
            key += lengths
        return key, found

    def _length(self, position: int, values: Sequence[Any]) -> int:
        value = values[position]
        return length_of(None if value is MISSING else value, f"{self.name}: {self.names[position]}")

    def _run(self, symbols: Sequence[Any], trace: Trace) -> tuple[list[Expr], bool]:
        """The function's results for expressions and selectors, and whether they are a tuple."""
        keywords = dict(zip(self.names[self.positional :], symbols[self.positional :], strict=True))
        trace.first = symbols[0]
        try:
            with tracing(trace):
                returned = self.function(*symbols[: self.positional], **keywords)
                return _outputs(returned, trace), isinstance(returned, tuple | list)
        except MissingEntry as error:
            raise MissingEntry(f"{self.name}: {error}").with_traceback(error.__traceback__) from None
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            if (explanation := _explained(error)) is None:
                raise
            prefix = "" if f"{self.name}: " in explanation else f"{self.name}: "
            raise FormulaError(prefix + explanation).with_traceback(error.__traceback__) from None

    def _run_with_shapes(
        self, symbols: Sequence[Any], length: Callable[[Expr], int | None]
    ) -> tuple[list[Expr], bool, Trace]:
        """A second run keeps the shapes that the first has simplified away, if they may matter."""
        trace = Trace(length)
        try:
            outputs, several = self._run(symbols, trace)
            if not (trace.has_lost_shapes and knows_shapes(outputs)):
                if trace.has_lost_shapes and trace.vectors:  # only that run can refuse w.expand_as(x)[1]
                    self._run(symbols, Trace(length, keeps_shapes=True))
                return outputs, several, trace
        except FormulaError:  # as from the sum of what has become a constant
            if not trace.has_lost_shapes:
                raise
        trace = Trace(length, keeps_shapes=True)
        return *self._run(symbols, trace), trace

    def _trace(self, selectors: Sequence[Any], values: Sequence[Any], suffix: str = "") -> Variant:
        own = {variable(self.names[k] + suffix): k for k, each in enumerate(selectors) if each is RUNTIME}
        symbols = [*(dict(enumerate(selectors)) | {k: leaf for leaf, k in own.items()}).values()]
        first_draw = primitives.uniform(0, 1).attr  # any before it are captured
        outputs, several, trace = self._run_with_shapes(
            symbols, lambda leaf: self._length(own[leaf], values) if leaf in own else None
        )
        count, outputs = len(outputs), [*outputs, *self._updates(trace, outputs)]
        for leaf in trace.vectors.keys() & variables(outputs):
            raise FormulaError(f"{self.name}: {label(leaf)} is indexed, so it cannot be used as a whole too")
        inputs = [each for leaf in own for each in trace.vectors.get(leaf, [leaf])]
        data = tuple(range(sum(len(trace.vectors.get(leaf, [leaf])) for leaf in own if own[leaf] < self.data_count)))

        draws = [expr for expr in topological(outputs) if expr.op == "uniform" and expr.attr > first_draw]
        random = {expr: variable(f"slopes{suffix}[{k}]") for k, expr in enumerate(draws)}
        outputs = substitute(outputs, random)
        positions = {leaf: position for position, leaf in enumerate(inputs)}
        if not positions.keys() >= trace.updates.keys():
            raise FormulaError(f"{self.name}: updates an argument of another formula; pass that in as an argument")
        outputs, updates = (
            outputs[:count],
            tuple(zip(map(positions.__getitem__, trace.updates), outputs[count:], strict=True)),
        )
        inputs += random.values()
        axes = self._packed_axes(inputs, outputs)
        op = self.op_of(inputs, outputs, axes, len(data), self._checkable(trace.requirements, inputs[len(data) :]))
        vectors = tuple((own[leaf], len(entries)) for leaf, entries in trace.vectors.items())
        return Variant(op, data, tuple((expr.args[0], expr.args[1]) for expr in random), several, vectors, updates)

    def op_of(
        self, inputs: Sequence[Expr], outputs: Sequence[Expr], axes: tuple[int | None, ...], data: int,
        requirements: Sequence[Requirement],
    ) -> Op:  # fmt: skip
        """That of a trace, new or stored. `data` says how many of the inputs are no parameters."""
        return Op(
            self.name,
            tuple(inputs),
            tuple(outputs),
            like=(None,) * len(outputs),
            axes=axes,
            parameters=tuple(range(data, len(inputs))),
            requirements=tuple(requirements),
            integers=self.integers,
            save=self.save,
        )

    def _updates(self, trace: Trace, outputs: Sequence[Expr]) -> list[Expr]:
        """The new values. A formula has no order in time, so nothing else may read what is updated."""
        for target in trace.updates:
            if target in set(
                variables([*outputs, *(new for each, new in trace.updates.items() if each is not target)])
            ):
                raise FormulaError(
                    f"{self.name}: {label(target)} is updated, so the formula cannot use it elsewhere too"
                )
        return trace.finish([*trace.updates.values()])

    def _packed_axes(self, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> tuple[int | None, ...]:
        leaves = inputs_of(outputs)
        axes = {(leaf.args[0], leaf.attr[1]) for leaf in leaves if leaf.op == "half"}
        if len(axes) > 1 or any(packed is not inputs[0] or packed in set(leaves) for packed, _ in axes):
            raise FormulaError(f"{self.name}: m.halves splits the first argument, once, and nothing else may use it")
        return (next((axis for _, axis in axes), None), *[None] * (len(inputs) - 1))

    def _checkable(self, requirements: Sequence[Requirement], parameters: Sequence[Expr]) -> list[Requirement]:
        """Those about parameters alone. Data or a sum that another formula gets as a parameter is not checked."""
        checkable = []
        for each in dict.fromkeys(requirements):
            subjects = inputs_of([each.condition])
            if any(expr.op in ("sum", "amax", "count") for expr in topological([each.condition])):
                continue
            if each.condition.op == "truth" and each.condition is not TRUE:
                raise ValueError(f"{self.name}: {each.message}")
            if subjects and set(parameters).issuperset(subjects):
                checkable.append(each)
        return checkable
