"""Stored format 2: formulas and expressions as plain data, which later releases have to read.

A key may be added if readers can do without it, and so may an op, since a reader refuses those that it lacks. Any other
change, as to what an op means, needs a new VERSION and code that upgrades the old records.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from nonlin._definition.formula import RUNTIME, Formula, Variant
from nonlin._ir.derivative import DIFFERENTIABLE
from nonlin._ir.expr import CONDITIONS, Expr, node
from nonlin._ir.reductions import SHAPE_AWARE
from nonlin._ir.tracing import Requirement
from nonlin._ir.walk import ANNOTATIONS, INPUTS, topological

VERSION = 2
OPS = (DIFFERENTIABLE | CONDITIONS | ANNOTATIONS | INPUTS | SHAPE_AWARE | {"const", "select", "uniform"}) - {"flag"}

Record: TypeAlias = dict[str, Any]
Row: TypeAlias = tuple[str, tuple[int, ...], Any]  # an op, the rows of its arguments, and its attribute
Key: TypeAlias = tuple[Any, ...]


def from_later_release(what: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(f"this formula was stored by a later release of nonlin, {what}: upgrade nonlin")


def plain(value: Any) -> Any:
    """A dict has one key, which says what it stands for. An object of the user's, such as an array, stays as it is."""
    if value is RUNTIME:
        return {"runtime": None}
    if isinstance(value, Expr):
        return {"expression": _table([value])[0]}
    if type(value) is Fraction:
        return {"fraction": (value.numerator, value.denominator)}
    if type(value) is dict:
        return {"dict": plain([*value.items()])}
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def value_of(stored: Any) -> Any:
    if type(stored) is not dict:
        return type(stored)(map(value_of, stored)) if type(stored) in (list, tuple) else stored
    match [*stored.items()]:
        case [("runtime", _)]:
            return RUNTIME
        case [("expression", table)]:
            return _nodes(table)[-1]
        case [("fraction", (numerator, denominator))]:
            return Fraction(numerator, denominator)
        case [("dict", items)]:
            return dict(value_of(items))
    raise from_later_release(f"with a value of the kind {', '.join(stored)}")


def _table(roots: Iterable[Expr]) -> tuple[list[Row], dict[Expr, int]]:
    """Each node after its arguments, and the row of each. Pickle itself would recurse as deep as the formula."""
    rows = {expr: row for row, expr in enumerate(topological(roots))}
    return [(expr.op, tuple(rows[arg] for arg in expr.args), plain(expr.attr)) for expr in rows], rows


def _nodes(table: Sequence[Row]) -> list[Expr]:
    nodes: list[Expr] = []
    for op, rows, attr in table:
        if op not in OPS:
            raise from_later_release(f"with the operation {op!r}")
        nodes.append(node(op, tuple(nodes[row] for row in rows), value_of(attr)))
    return nodes


def plain_signature(signature: inspect.Signature) -> list[Record]:
    parameters = signature.parameters.values()
    defaults = ({} if each.default is each.empty else {"default": plain(each.default)} for each in parameters)
    return [{"name": each.name, "kind": each.kind.name} | one for each, one in zip(parameters, defaults, strict=True)]


def signature_of(parameters: Sequence[Record]) -> inspect.Signature:
    kinds, empty = inspect.Parameter, inspect.Parameter.empty
    return inspect.Signature([
        inspect.Parameter(each["name"], getattr(kinds, each["kind"]), default=value_of(each.get("default", empty)))
        for each in parameters
    ])  # fmt: skip


def plain_expressions(
    inputs: Sequence[Expr], outputs: Sequence[Expr], requirements: Sequence[tuple[Expr, str]],
    draws: Sequence[tuple[Expr, Expr]], updates: Sequence[tuple[int, Expr]] = (),
) -> Record:  # fmt: skip
    """The part of a trace that is one table of nodes, and rows of it."""
    conditions, bounds = (each for each, _ in requirements), (bound for pair in draws for bound in pair)
    table, rows = _table([*inputs, *outputs, *conditions, *bounds, *(value for _, value in updates)])
    return {
        "nodes": table,
        "inputs": [rows[each] for each in inputs],
        "outputs": [rows[each] for each in outputs],
        "requirements": [(rows[condition], message) for condition, message in requirements],
        "draws": [(rows[low], rows[high]) for low, high in draws],
        "updates": [(position, rows[value]) for position, value in updates],
    }


def _plain_trace(selectors: Key, lengths: Key, variant: Variant) -> Record:
    op = variant.op
    return plain_expressions(op.inputs, op.outputs, op.requirements, variant.draws, variant.updates) | {
        "selectors": plain(selectors),
        # What sets it apart from other traces for equal selectors: reprs of static values, then (argument, length)s.
        "lengths": lengths,
        "vectors": variant.vectors,  # (argument, length) of each argument that it indexes
        "data": len(variant.data),  # how many of the inputs are data
        "axes": op.axes,
        "tuple": variant.several,
    }


def _variant_of(formula: Formula, trace: Record) -> Variant:
    nodes, data = _nodes(trace["nodes"]), trace["data"]
    inputs, outputs = (tuple(nodes[row] for row in trace[key]) for key in ("inputs", "outputs"))
    requirements = [Requirement(nodes[row], message) for row, message in trace["requirements"]]
    op = formula.op_of(inputs, outputs, trace["axes"], data, requirements)
    draws = tuple((nodes[low], nodes[high]) for low, high in trace["draws"])
    updates = tuple((position, nodes[row]) for position, row in trace.get("updates", ()))
    return Variant(op, tuple(range(data)), draws, trace["tuple"], trace["vectors"], updates)


def plain_formula(formula: Formula) -> Record:
    """Without its function. Traces for another precision are left out, since they follow from the default's."""
    count = len(formula.names)
    variants = [(key, each) for key, each in list(formula.variants.items()) if key[count] == "default"]
    return {
        "name": formula.name,
        "inputs": formula.data_count,
        "save": formula.save,
        "integers": formula.integers,
        "channelwise": formula.channelwise,
        "examples": plain(dict(formula.examples)),
        "static": formula.static,
        "traces": [_plain_trace(key[:count], key[count + 1 :], each) for key, each in variants],
    }


def formula_of(record: Record, function: Any) -> Formula:
    formula = Formula(
        function,
        record["name"],
        data_count=record["inputs"],
        save=record["save"],
        integers=record["integers"],
        channelwise=record["channelwise"],
        examples=value_of(record["examples"]),
        static=record.get("static", ()),
    )
    for trace in record["traces"]:
        formula.variants[*value_of(trace["selectors"]), "default", *trace["lengths"]] = _variant_of(formula, trace)
    return formula
