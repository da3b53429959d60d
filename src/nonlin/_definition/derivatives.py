"""`grad`, `grad_from_output` and `derivative`: which op answers a call, and the shape of its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from nonlin._definition.arguments import variant_of
from nonlin._definition.calls import Call, Resolver
from nonlin._definition.vectors import entries_of, stacked
from nonlin._frontends import registry
from nonlin._kernels.op import Op, derived, partials
from nonlin._kernels.saving import everything, required_preset

Wrt = str | Sequence[str] | None
G, ORDER = "[g]", "[order]"  # keywords that no argument of a formula can have


class Request(NamedTuple):
    call: Call
    op: Op
    inputs: list[int]  # the position in `call.args` of each of the op's inputs
    wrt: list[int]  # positions among the formula's arguments
    is_several: bool  # the answer for those is a tuple
    per_result: bool  # and there is one such answer for each of a tuple of results
    out: Any

    @property
    def is_repeatable(self) -> bool:
        one_out = type(self.out) is not tuple and len(self.op.outputs) == 1 and not self.call.pattern.channelwise
        is_plain = not (self.call.variant.several or self.call.variant.vectors)
        return self.call.is_repeatable and is_plain and (self.out is None or one_out)

    def answer(self) -> Any:
        call, width = self.call, len(self.wrt)
        sources = self.wrt * (len(call.variant.op.outputs) if self.per_result else 1)
        lengths, labels = dict(call.variant.vectors), [f"{self.op.name}: {call.formula.names[k]}" for k in sources]
        if self.out is None:
            results = iter(self._computed(()))
            answers = [
                stacked([*islice(results, lengths[k])], call.values[k], label) if k in lengths else next(results)
                for k, label in zip(sources, labels, strict=True)
            ]
        else:
            answers = [*outs(self.op, self.out, len(sources))]
            pieces = zip(answers, sources, labels, strict=True)
            self._computed(
                [one for out, k, label in pieces for one in (entries_of(out, label) if k in lengths else [out])]
            )
        groups = [
            tuple(answers[k : k + width]) if self.is_several else answers[k] for k in range(0, len(answers), width)
        ]
        return tuple(groups) if self.per_result else groups[0]

    def _computed(self, given: Sequence[Any]) -> Sequence[Any]:
        """A channelwise parameter has been reshaped to broadcast, and its gradient is reshaped back."""
        call, op, args = self.call, self.op, [self.call.args[k] for k in self.inputs]
        if given and len(given) != len(op.outputs):
            raise ValueError(f"{op.name}: out must have the length of the vector whose gradient it takes")
        sources, vectors = call.sources, dict(call.variant.vectors)
        flat = {
            index: args[like]
            for index, like in enumerate(op.like)
            if like is not None
            and (call.formula.names[sources[like]] in call.formula.channelwise or _rank(args[like]) > 1)
            and _rank(call.values[sources[like]]) - (sources[like] in vectors) == 1
        }
        reshape = call.frontend.reshape
        shaped = [reshape(a, tuple(flat[k].shape)) if k in flat and _rank(a) == 1 else a for k, a in enumerate(given)]
        results = call.frontend.apply(op, args, shaped)
        if given:
            return given
        results = [result[()] for result in results] if call.pattern.scalar else results
        return [reshape(result, (-1,)) if k in flat else result for k, result in enumerate(results)]


def outs(op: Op, out: Any, count: int) -> tuple[Any, ...]:
    given = out if type(out) is tuple else (out,)
    if len(given) != count:
        raise ValueError(f"{op.name}: out must have an array for each of {count} results, got {len(given)}")
    return given


def request(resolver: Resolver, method: str, args: tuple[Any, ...], written: Mapping[str, Any]) -> Request:
    """`written` has the call's keywords, with `wrt`, `out` and `precision`, and either `G` or `ORDER`."""
    kwargs = dict(written)
    wrt, out, precision, order = kwargs.pop("wrt"), kwargs.pop("out"), kwargs.pop("precision"), kwargs.pop(ORDER, None)
    g = [kwargs.pop(G)] if G in kwargs else []
    values = resolver.formula.bind(args, kwargs)
    given = _gradients(resolver, registry.unwrapped(values), *g) if g else {}
    call = resolver.resolve((*values, *given.values()), precision)
    if call.variant.draws:
        raise ValueError(f"{call.formula.name}: this call draws random numbers, so only autograd can differentiate it")
    source, wanted, inputs = call.op, _wanted(call, wrt), [*range(len(call.args))]
    positions = tuple(position for k in wanted for position, each in enumerate(call.sources) if each == k)
    if method == "derivative":
        op = partials(source, positions, int(order))
    elif method == "grad":
        op = _checked(everything(source).backward(positions, tuple(given)), source)
    else:
        scheme = required_preset(source, positions, "output")
        op = _checked(scheme.backward(positions), source, scheme.needs)
        inputs.insert(-1, 0)  # y is given in place of x, and stands for its layout too
    is_several = not isinstance(wrt, str) and (wrt is not None or len(wanted) > 1)
    return Request(call, op, inputs, wanted, is_several, call.variant.several and method == "derivative", out)


def _gradients(resolver: Resolver, values: Sequence[Any], g: Any) -> dict[int, Any]:
    """By the index of their result."""
    formula, pattern = resolver.formula, resolver.pattern(values)
    if pattern.frontend is None or not (variant := variant_of(formula, pattern, values)).several:
        return {0: g}
    count = len(variant.op.outputs)
    if not isinstance(g, tuple | list) or len(g) != count:
        given = f"{len(g)} of them" if isinstance(g, tuple | list) else type(g).__name__
        raise TypeError(
            f"{formula.name}: g must be a tuple with an array or None for each of {count} results, got {given}"
        )
    return {index: g[index] for index in variant.op.reals if g[index] is not None}


@derived
def _checked(op: Op, source: Op, needs: Op | None = None) -> Op:
    """A gradient op that users call has to check the parameters that autograd's forward pass would have."""
    return replace(op, requirements=source.requirements + (needs.requirements if needs else ()))


def _wanted(call: Call, wrt: Wrt) -> list[int]:
    """By default the data inputs, but for boolean ones."""
    sources, variant = call.sources, call.variant
    if wrt is None:
        return [*dict.fromkeys(sources[k] for k in variant.data if k not in variant.op.booleans)] or [0]
    positions = {call.formula.names[k]: k for k in sources[: len(variant.op.inputs)]}
    wanted = (wrt,) if isinstance(wrt, str) else wrt
    if not isinstance(wanted, tuple | list) or not wanted or not all(name in [*positions] for name in wanted):
        raise ValueError(f"{call.formula.name}: wrt must be one of {tuple(positions)} or a tuple of them, got {wrt!r}")
    return [positions[name] for name in wanted]


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))
