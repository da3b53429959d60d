"""Calls that wait for their results to be needed, and the kernel for the ones that lead up to a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, fx

from nonlin.torch._compiling import nodes, profit, running
from nonlin.torch._compiling.keeping import Keeping, Role
from nonlin.torch._compiling.members import Member
from nonlin.torch._compiling.partition import Group, fits
from nonlin.torch._compiling.stretches import stretch_of
from nonlin.torch._patching.probing import Call, Form, placeholder

Wiring = tuple[tuple[Call, tuple[int, ...]], ...]  # each call with its operands: an input k, or the result of call ~k


@dataclass(eq=False, slots=True)
class Waiting:
    """It stands for a call's result in the interpreter's frames."""

    call: Call
    operands: list[Any]
    value: Tensor | None = None
    seen: Tensor | None = None  # what the original call has given, if somebody was watching that


class Chain(NamedTuple):
    """The calls that lead up to the last, and the values that they read."""

    members: list[Waiting]
    inputs: list[Any]
    wiring: Wiring


def chain_to(last: Waiting) -> Chain:
    members, inputs, wiring = list[Waiting](), list[Any](), list[Any]()
    _place(last, (members, inputs, wiring), {})
    return Chain(members, inputs, tuple(wiring))


def _place(value: Any, found: tuple[list[Waiting], list[Any], list[Any]], places: dict[int, int]) -> int:
    members, inputs, wiring = found
    if type(value) is Waiting and value.value is not None:
        value = value.value
    if id(value) in places and type(value) is not float:
        return places[id(value)]
    if type(value) is Waiting:
        wiring.append((value.call, tuple([_place(each, found, places) for each in value.operands])))
        members.append(value)
    else:
        inputs.append(value)
    places[id(value)] = -len(members) if type(value) is Waiting else len(inputs) - 1
    return places[id(value)]


class Fused(NamedTuple):
    run: Callable[..., tuple[Tensor, ...]]  # takes the inputs in `order`
    order: tuple[int, ...]
    is_kernel: bool
    updated: frozenset[int]  # the running statistics among them


def _apart(wiring: Wiring) -> tuple[int | None, Member]:
    """The first call whose result cannot stay within a kernel, and the member that has the kernel's domain."""
    models, members = list[Member](), list[Member]()
    for k, (call, operands) in enumerate(wiring):
        assert call.member is not None
        members.append(call.member)
        earlier = [~place for place in operands if place < 0]
        models.append(models[earlier[0]] if earlier else call.member)
        for j in earlier:
            if models[j].domain != models[k].domain or not call.member.takes((*wiring[j][0].result.shape,), models[j]):
                return j, models[j]
        if k and not fits(members, len({place for _, places in wiring[: k + 1] for place in places if place >= 0})):
            return k - 1, models[k]
    return None, models[-1]


@lru_cache(maxsize=4096)
def fused(wiring: Wiring, recipes: tuple[bool, ...] | None, may_overwrite: bool, precision: str) -> Fused | int:
    """Or else the position of a call that has to run first. `recipes` says of each input whether it has one, and is
    None where nothing is recomputed."""
    apart, model = _apart(wiring)
    if apart is not None:
        return apart
    graph, forms, kept, made = fx.Graph(), dict[int, Any](), set[int](), dict[int, fx.Node]()
    for k, (call, operands) in enumerate(wiring):
        forms |= {**dict(zip(operands, call.operands, strict=True)), ~k: call.result}
        made |= {place: placeholder(graph, forms[place]) for place in operands if place not in made}
        made[~k] = call.node(graph, [made[place] for place in operands])
        kept.update(operands[each] if each >= 0 else ~k for each in call.kept)
    graph.output(made[last := -len(wiring)])
    members = {made[~k]: call.member for k, (call, _) in enumerate(wiring) if call.member}
    group = Group(model, [*members])
    order = tuple({node: place for place, node in made.items()}[node] for node in group.inputs)

    def role(place: int) -> Role:
        """Keeping a tensor forbids writing to it, so only one that the original calls keep may be kept."""
        if (
            not isinstance(forms[place], Form)
            or (recipes and recipes[place])
            or (place in kept and forms[place].is_weight)
        ):
            return Role.FREE
        return Role.PRIVATE if place in kept else Role.FORBIDDEN

    # The next layer most often keeps the result. That costs nothing if it gets a recipe, or the original keeps it too.
    may_repeat = not profit.is_small(whole := profit.whole_of(group), profit.AMPLE)
    large = [place for place in order if getattr(forms[place], "shape", None) == nodes.value(whole).shape]
    is_chained = may_repeat and recipes and large and all(recipes[place] for place in large)
    result = Role.UNKEPT
    if last in kept and not (wiring[-1][0].writes and len(wiring) == 1):
        result = Role.WANTED if recipes and may_repeat else Role.FREE
    counted = {place for place in kept - {last} if place < 0 or role(place) is not Role.FREE}
    counted |= {last} if is_chained or result is Role.WANTED else set()
    eager = sum(forms[place].nbytes for place in counted) + sum(call.hidden for call, _ in wiring)
    roles = Keeping(tuple(map(role, order)), (result,), may_repeat, (0,) * may_overwrite)
    updated = frozenset(order.index(operands[k]) for call, operands in wiring for k in call.updates)
    if isinstance(found := profit.kernel_for(group, members, roles, eager, precision), str):
        return Fused(stretch_of(group.members, group.inputs, group.outputs).original, order, False, updated)
    return Fused(found.runner.call, order, True, updated)


def is_large(value: Any) -> bool:
    return type(value) is Waiting or (isinstance(value, Tensor) and value.numel() >= running.SMALLEST)
