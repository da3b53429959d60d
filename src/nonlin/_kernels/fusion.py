"""Composition: apply an op to expressions, close expressions into an op, and cut a graph of ops into passes.

A step's expression is substituted into those of its readers wherever they run over the same elements in the same type.
A value is stored only if it is an output, a sum, a smaller array that is broadcast, or the end of a chain that has
reached the size limit. Stored values that do not depend on each other share a pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from nonlin._ir.expr import Expr, variable
from nonlin._ir.tracing import MAX_OPERATIONS, Requirement
from nonlin._ir.walk import inputs_of, substitute, topological, values_only
from nonlin._kernels.dtypes import DType
from nonlin._kernels.integers import needs_an_array
from nonlin._kernels.layout import Shape, broadcast_shape
from nonlin._kernels.op import Op, derived

N = TypeVar("N")  # the caller's node, which is hashable, and neither a number nor a Spec

FUSED = "graph"  # the name of every fused op, which may serve many nodes
_MAX_OPERANDS = 64  # of one pass; each is a stream through the cache


def applied(op: Op, given: Mapping[Expr, Expr], *, declarations: bool = True) -> tuple[list[Expr], list[Requirement]]:
    """The op's outputs and requirements, with expressions in place of its inputs.

    Without `declarations` the outputs have the same values, but must not be differentiated.
    """
    outputs = op.outputs if declarations else _values(op)
    roots = substitute([*outputs, *(each.condition for each in op.requirements)], given)
    messages = (f"in {op.name}, {each.message}" for each in op.requirements)
    return roots[: len(outputs)], [*map(Requirement, roots[len(outputs) :], messages)]


def closed(
    inputs: Mapping[Expr, str], outputs: Sequence[Expr], like: Sequence[int | None],
    requirements: Sequence[Requirement], precision: str,
) -> Op:  # fmt: skip
    """The op that computes `outputs` from these leaves, each of which has the name that errors give it.

    Kernels are kept on their op. So expressions that differ only in their leaves get the same op, and compile once.
    """
    names = {leaf: variable(f"{label}[{k}]") for k, (leaf, label) in enumerate(inputs.items())}
    roots = substitute([*outputs, *(each.condition for each in requirements)], names)
    checks = tuple(map(Requirement, roots[len(outputs) :], (each.message for each in requirements)))
    return _shared(tuple(names.values()), tuple(roots[: len(outputs)]), tuple(like), checks, precision)


@lru_cache(maxsize=256)
def _shared(
    inputs: tuple[Expr, ...], outputs: tuple[Expr, ...], like: tuple[int | None, ...],
    requirements: tuple[Requirement, ...], precision: str,
) -> Op:  # fmt: skip
    return Op(FUSED, inputs, outputs, like, (None,) * len(inputs), requirements=requirements, precision=precision)


@derived
def _values(op: Op) -> tuple[Expr, ...]:
    return tuple(values_only(op.outputs))


@derived
def _profile(op: Op) -> tuple[int, bool]:
    """The op's count of operations, and whether it needs its inputs rounded as they are in memory."""
    exprs = topological(_values(op))
    return sum(bool(expr.args) for expr in exprs), any(expr.op == "stored" for expr in exprs)


@derived
def _checked_inputs(op: Op) -> frozenset[int]:
    """Positions of the inputs that the op's requirements are about."""
    return replace(op, outputs=tuple(each.condition for each in op.requirements)).used


def read_inputs(op: Op) -> frozenset[int]:
    """Positions of the inputs that are computed with or checked."""
    return op.used | _checked_inputs(op)


class Spec(NamedTuple):
    """What a plan needs to know of a value. Among arguments, it stands for an array whose values are not read."""

    shape: Shape
    dtype: DType


class Step(NamedTuple, Generic[N]):
    """How one node is computed: as the one output of `op`, or without that by the caller."""

    op: Op | None
    args: tuple[N | float | Spec, ...]
    dtype: DType  # of its arithmetic
    device: Any


class Pass(NamedTuple, Generic[N]):
    """One kernel, or without `op` a step that is the caller's."""

    results: tuple[N, ...]
    op: Op | None
    args: tuple[N | float | Spec, ...]
    device: Any
    loop: Spec  # the elements that it runs over, and the dtype of its arithmetic


def nodes_among(args: Iterable[N | float | Spec]) -> list[N]:
    return [arg for arg in args if not isinstance(arg, int | float | Spec)]


class _Loop(NamedTuple):
    spec: Spec
    precision: str
    device: Any


class _Chain(NamedTuple):
    """A node with everything that is substituted into it."""

    loop: _Loop
    expr: Expr
    members: frozenset[Any]
    leaves: frozenset[Expr]
    requirements: tuple[Requirement, ...]


class _Chains(Generic[N]):
    def __init__(self, steps: Mapping[N, Step[N]], specs: Mapping[N, Spec]) -> None:
        self.steps, self.specs = steps, specs
        self.of: dict[N, _Chain] = {}
        self.costs: dict[N, int] = {}
        self.leaves: dict[N | str, Expr] = {}
        self.behind: dict[Expr, N | float | Spec] = {}
        self.labels: dict[Expr, str] = {}  # of the leaves that errors name
        for node, step in steps.items():
            if step.op is not None and step.dtype.kind == "float" and all(axis is None for axis in step.op.axes):
                self.of[node] = self.chain(node, step.op)

    def leaf(self, arg: Any) -> Expr:
        is_float = isinstance(arg, int | float) and not needs_an_array(arg)
        key = float(arg).hex() if is_float else arg  # since 0.0 == -0.0
        leaf = self.leaves.setdefault(key, variable(f"operand[{len(self.leaves)}]"))
        self.behind[leaf] = arg
        return leaf

    def spec(self, arg: N | float | Spec) -> Spec | None:
        return None if isinstance(arg, int | float) else arg if isinstance(arg, Spec) else self.specs[arg]

    def cost(self, members: Iterable[N]) -> int:
        return sum(map(self.costs.__getitem__, members))

    def chain(self, node: N, op: Op) -> _Chain:
        step, checked = self.steps[node], _checked_inputs(op)
        shapes = [spec.shape if spec else () for spec in map(self.spec, step.args)]
        loop = _Loop(Spec(broadcast_shape(op, shapes), step.dtype), op.precision, step.device)
        self.costs[node], needs_rounding = _profile(op)
        read: dict[int, Any] = {position: step.args[position] for position in read_inputs(op)}
        inlined = {
            position: self.of[arg]
            for position, arg in read.items()
            if arg in self.of and self.of[arg].loop == loop and self.specs[arg] == loop.spec
            and position not in checked and not (needs_rounding and step.dtype.size == 2)
        }  # fmt: skip
        while True:
            own = {position: self.leaf(arg) for position, arg in read.items() if position not in inlined}
            members = frozenset({node}).union(*(chain.members for chain in inlined.values()))
            leaves = frozenset(own.values()).union(*(chain.leaves for chain in inlined.values()))
            if not inlined or (self.cost(members) <= MAX_OPERATIONS and len(leaves) < _MAX_OPERANDS):
                break
            del inlined[max(inlined, key=lambda position: len(inlined[position].members))]

        self.labels.update({own[position]: op.names[position] for position in checked})
        given = {op.inputs[k]: own[k] if k in own else inlined[k].expr for k in read}
        (expr,), requirements = applied(op, given, declarations=False)
        inherited = [each for chain in inlined.values() for each in chain.requirements]
        return _Chain(loop, expr, members, leaves, tuple(dict.fromkeys(inherited + requirements)))

    def stored_inputs(self, node: N) -> list[N]:
        if node not in self.of:
            return nodes_among(self.steps[node].args)
        return nodes_among(self.behind[leaf] for leaf in self.of[node].leaves)

    def fit(self, nodes: Sequence[N]) -> bool:
        chains = [self.of[node] for node in nodes]
        members = frozenset().union(*(chain.members for chain in chains))
        leaves = frozenset().union(*(chain.leaves for chain in chains))
        return self.cost(members) <= MAX_OPERATIONS and len(leaves) + len(nodes) <= _MAX_OPERANDS

    def fused(self, nodes: Sequence[N]) -> Pass[N]:
        chains = [self.of[node] for node in nodes]
        loop, outputs = chains[0].loop, [chain.expr for chain in chains]
        requirements = [*dict.fromkeys(each for chain in chains for each in chain.requirements)]
        leaves = inputs_of([*outputs, *(each.condition for each in requirements)])

        # An op's first input gives its dtype and memory order, and the model of a sum gives that its shape.
        lead = next((leaf for leaf in leaves if self.spec(self.behind[leaf]) == loop.spec), variable("lead"))
        operands = {lead: loop.spec} | {leaf: self.behind[leaf] for leaf in leaves}
        like: list[int | None] = []
        for node in nodes:
            like.append(None if self.specs[node] == loop.spec else len(operands))
            if like[-1] is not None:
                operands[variable(f"model[{len(like)}]")] = self.specs[node]

        inputs = {leaf: self.labels.get(leaf, "input") for leaf in operands}
        op = closed(inputs, outputs, like, requirements, loop.precision)
        return Pass(tuple(nodes), op, tuple(operands.values()), loop.device, loop.spec)

    def alone(self, node: N) -> Pass[N]:
        """A packed or integer op, or a step of the caller's."""
        step = self.steps[node]
        return Pass((node,), step.op, step.args, step.device, self.specs[node])


def passes(outputs: Iterable[N], steps: Mapping[N, Step[N]], specs: Mapping[N, Spec]) -> list[Pass[N]]:
    """What to run for `outputs`, in order. `steps` has each node after those that it reads; the others are given."""
    chains, stored = _Chains(steps, specs), set(outputs)
    for node in reversed([*steps]):
        if node in stored:
            stored.update(chains.stored_inputs(node))

    stages: dict[N, int] = {}
    groups: list[list[N]] = []
    latest: dict[tuple[int, _Loop], list[N]] = {}
    for node in filter(stored.__contains__, steps):
        stages[node] = 1 + max((stages.get(each, 0) for each in chains.stored_inputs(node)), default=0)
        key = (stages[node], chains.of[node].loop) if node in chains.of else None
        if key in latest and chains.fit([*latest[key], node]):
            latest[key].append(node)
            continue
        groups.append([node])
        if key is not None:
            latest[key] = groups[-1]
    groups.sort(key=lambda group: stages[group[0]])
    return [chains.fused(group) if group[0] in chains.of else chains.alone(group[0]) for group in groups]
