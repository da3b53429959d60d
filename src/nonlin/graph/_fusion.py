"""Cut a graph into passes over memory, once its shapes and dtypes are known.

A node's expression is substituted into those of its readers wherever they run over the same elements in the same type.
A value is stored only if it is an output, a sum, a smaller array that is broadcast, or the end of a chain that has
reached the size limit. Stored values that do not depend on each other share a pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from nonlin._ir.expr import Expr, variable
from nonlin._ir.tracing import MAX_OPERATIONS, Requirement
from nonlin._ir.walk import inputs_of, substitute, topological, values_only
from nonlin._kernels.layout import broadcast_shape
from nonlin._kernels.op import Op, derived
from nonlin.graph._devices import Device, Spec
from nonlin.graph._node import Node, Source
from nonlin.graph._operation import Operation, checked_inputs

FUSED = "graph"  # the name of every fused op, which may serve many nodes
_MAX_OPERANDS = 64  # of one pass; each is a stream through the cache

Argument: TypeAlias = Node | float | Spec  # a Spec stands for an array whose values are not read


class Pass(NamedTuple):
    """One kernel, or without `op` the `compute` of a node of the user's own."""

    results: tuple[Node, ...]
    op: Op | None
    args: tuple[Argument, ...]
    device: Device
    loop: Spec  # the elements that it runs over, and the dtype of its arithmetic


class _Loop(NamedTuple):
    spec: Spec
    high: bool
    device: Device


class _Chain(NamedTuple):
    """A node with everything that is substituted into it."""

    loop: _Loop
    expr: Expr
    members: frozenset[Node]
    leaves: frozenset[Expr]
    requirements: tuple[Requirement, ...]


@derived
def _value(op: Op) -> tuple[Expr, int, bool]:
    """The op's value, its count of operations, and whether it needs its inputs rounded as they are in memory."""
    (value,) = values_only(op.outputs)
    exprs = topological([value])
    return value, sum(bool(expr.args) for expr in exprs), any(expr.op == "stored" for expr in exprs)


@lru_cache(maxsize=256)
def _shared_op(
    inputs: tuple[Expr, ...], outputs: tuple[Expr, ...], like: tuple[int | None, ...],
    requirements: tuple[Requirement, ...], high: bool,
) -> Op:  # fmt: skip
    """Kernels are kept on their op, so a new plan or a rebuilt graph compiles nothing that it has met before."""
    return Op(FUSED, inputs, outputs, like, (None,) * len(inputs), requirements=requirements, high=high)


class _Fusion:
    def __init__(self, specs: Mapping[Node, Spec], devices: Mapping[Node, Device]) -> None:
        self.specs, self.devices = specs, devices
        self.chains: dict[Node, _Chain] = {}
        self.costs: dict[Node, int] = {}
        self.behind: dict[Expr, Node | float] = {}
        self.labels: dict[Expr, str] = {}  # of the leaves that errors name

    def leaf(self, arg: Node | float) -> Expr:
        leaf = variable(f"node[{id(arg)}]" if isinstance(arg, Node) else f"number[{float(arg).hex()}]")
        self.behind[leaf] = arg
        return leaf

    def cost(self, members: Iterable[Node]) -> int:
        return sum(map(self.costs.__getitem__, members))

    def visit(self, node: Operation) -> None:
        op = node._op
        result = node._result_type([self.specs[each] for each in node.inputs])
        if result.kind != "float" or any(axis is not None for axis in op.axes):
            return
        shapes = [self.specs[arg].shape if isinstance(arg, Node) else () for arg in node._args]
        loop = _Loop(Spec(broadcast_shape(op, shapes), result), op.high, self.devices[node])
        value, self.costs[node], needs_rounding = _value(op)
        read = {position: node._args[position] for position in op.used | checked_inputs(op)}
        inlined = {
            position: self.chains[arg]
            for position, arg in read.items()
            if isinstance(arg, Node) and arg in self.chains and self.chains[arg].loop == loop
            and self.specs[arg] == loop.spec and position not in checked_inputs(op)
            and not (needs_rounding and result.size == 2)
        }  # fmt: skip
        while True:
            own = {position: self.leaf(arg) for position, arg in read.items() if position not in inlined}
            members = frozenset({node}).union(*(chain.members for chain in inlined.values()))
            leaves = frozenset(own.values()).union(*(chain.leaves for chain in inlined.values()))
            if not inlined or (self.cost(members) <= MAX_OPERATIONS and len(leaves) < _MAX_OPERANDS):
                break
            del inlined[max(inlined, key=lambda position: len(inlined[position].members))]

        given = {op.inputs[k]: own[k] if k in own else inlined[k].expr for k in read}
        self.labels.update({own[position]: op.names[position] for position in checked_inputs(op)})
        expr, *conditions = substitute([value, *(each.condition for each in op.requirements)], given)
        requirements = [each for chain in inlined.values() for each in chain.requirements]
        for condition, each in zip(conditions, op.requirements, strict=True):
            requirements.append(Requirement(condition, f"in {op.name}, {each.message}"))
        self.chains[node] = _Chain(loop, expr, members, leaves, tuple(dict.fromkeys(requirements)))

    def stored_inputs(self, node: Node) -> list[Node]:
        if node not in self.chains:
            return [each for position, each in enumerate(node.inputs) if node._reads(position)]
        return [arg for leaf in self.chains[node].leaves if isinstance(arg := self.behind[leaf], Node)]

    def fit(self, nodes: Sequence[Node]) -> bool:
        chains = [self.chains[node] for node in nodes]
        members = frozenset().union(*(chain.members for chain in chains))
        leaves = frozenset().union(*(chain.leaves for chain in chains))
        return self.cost(members) <= MAX_OPERATIONS and len(leaves) + len(nodes) <= _MAX_OPERANDS

    def fused(self, nodes: Sequence[Node]) -> Pass:
        chains = [self.chains[node] for node in nodes]
        loop, requirements = chains[0].loop, dict.fromkeys(each for chain in chains for each in chain.requirements)
        roots = [*(chain.expr for chain in chains), *(each.condition for each in requirements)]
        operands: dict[Expr, Argument] = {leaf: self.behind[leaf] for leaf in inputs_of(roots)}

        # An op's first input gives its dtype and memory order, and the model of a sum gives that its shape.
        spanning = (leaf for leaf, arg in operands.items() if isinstance(arg, Node) and self.specs[arg] == loop.spec)
        lead = next(spanning, variable("lead"))
        operands = {lead: loop.spec} | operands
        like: list[int | None] = []
        for node in nodes:
            like.append(None if self.specs[node] == loop.spec else len(operands))
            if like[-1] is not None:
                operands[variable(f"model[{len(like)}]")] = self.specs[node]

        names = {leaf: variable(f"{self.labels.get(leaf, 'input')}[{k}]") for k, leaf in enumerate(operands)}
        roots = substitute(roots, names)
        checks = tuple(map(Requirement, roots[len(nodes) :], (each.message for each in requirements)))
        op = _shared_op(tuple(names.values()), tuple(roots[: len(nodes)]), tuple(like), checks, loop.high)
        return Pass(tuple(nodes), op, tuple(operands.values()), loop.device, loop.spec)

    def alone(self, node: Node) -> Pass:
        """A packed or integer op, or one of the user's own."""
        inputs = iter([each if node._reads(k) else self.specs[each] for k, each in enumerate(node.inputs)])
        if not isinstance(node, Operation):
            return Pass((node,), None, tuple(inputs), self.devices[node], self.specs[node])
        args = tuple(next(inputs) if isinstance(arg, Node) else arg for arg in node._args)
        return Pass((node,), node._op, args, self.devices[node], self.specs[node])


def passes(
    outputs: Sequence[Node], order: Sequence[Node], specs: Mapping[Node, Spec], devices: Mapping[Node, Device]
) -> list[Pass]:
    """What to run for `outputs`, in order. `order` has every node of the graph, inputs first."""
    fusion = _Fusion(specs, devices)
    for node in order:
        if isinstance(node, Operation):
            fusion.visit(node)
    stored = set(outputs)
    for node in reversed(order):
        if node in stored:
            stored.update(fusion.stored_inputs(node))

    stages: dict[Node, int] = {}
    groups: list[list[Node]] = []
    latest: dict[tuple[int, _Loop], list[Node]] = {}
    for node in order:
        if node not in stored or isinstance(node, Source):
            continue
        stages[node] = 1 + max((stages.get(each, 0) for each in fusion.stored_inputs(node)), default=0)
        key = (stages[node], fusion.chains[node].loop) if node in fusion.chains else None
        if key in latest and fusion.fit([*latest[key], node]):
            latest[key].append(node)
            continue
        groups.append([node])
        if key is not None:
            latest[key] = groups[-1]
    groups.sort(key=lambda group: stages[group[0]])
    return [fusion.fused(group) if group[0] in fusion.chains else fusion.alone(group[0]) for group in groups]
