"""`grad`, `grad_from_output` and `derivative`: which op answers a call, and the shape of its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nonlin._definition.calls import Call, Resolver
from nonlin._kernels.op import Op, derived, partials, vjp
from nonlin._kernels.saving import required_scheme

Wrt = str | Sequence[str] | None
G, ORDER = "[g]", "[order]"  # keywords that no argument of a formula can have


class Request(NamedTuple):
    call: Call
    op: Op
    inputs: list[int]  # the position in `call.args` of each of the op's inputs
    wrt: Wrt
    out: Any

    @property
    def is_repeatable(self) -> bool:
        one_out = type(self.out) is not tuple and len(self.op.outputs) == 1 and not self.call.pattern.channelwise
        return self.call.is_repeatable and (self.out is None or one_out)

    @property
    def is_several(self) -> bool:
        """Whether the answer is a tuple."""
        return not isinstance(self.wrt, str) and (self.wrt is not None or len(self.op.outputs) > 1)

    def answer(self) -> Any:
        """A channelwise parameter has been reshaped to broadcast, and its gradient is reshaped back."""
        call, op, args = self.call, self.op, [self.call.args[k] for k in self.inputs]
        given = () if self.out is None else self.out if type(self.out) is tuple else (self.out,)
        if self.out is not None and len(given) != len(op.outputs):
            raise ValueError(
                f"{op.name}: out must have an array for each of {len(op.outputs)} results, got {len(given)}"
            )
        flat = {
            index: args[like]
            for index, like in enumerate(op.like)
            if like is not None
            and (op.names[like] in call.formula.channelwise or _rank(args[like]) > 1)
            and _rank(call.values[call.pattern.runtime[like]]) == 1
        }
        reshape = call.frontend.reshape
        outs = tuple(
            reshape(each, tuple(flat[k].shape)) if k in flat and _rank(each) == 1 else each
            for k, each in enumerate(given)
        )
        results = call.frontend.apply(op, args, outs)
        if given and flat:
            results = given
        elif not given:
            results = [result[()] for result in results] if call.pattern.scalar else results
            results = [reshape(result, (-1,)) if k in flat else result for k, result in enumerate(results)]
        return tuple(results) if self.is_several else results[0]


def request(resolver: Resolver, method: str, args: tuple[Any, ...], written: Mapping[str, Any]) -> Request:
    """`written` has the call's keywords, with `wrt`, `out` and `precision`, and either `G` or `ORDER`."""
    kwargs = dict(written)
    wrt, out, precision, order = kwargs.pop("wrt"), kwargs.pop("out"), kwargs.pop("precision"), kwargs.pop(ORDER, None)
    g = [kwargs.pop(G)] if G in kwargs else []
    call = resolver.resolve((*resolver.formula.bind(args, kwargs), *g), precision)
    if call.variant.draws:
        raise ValueError(f"{call.formula.name}: this call draws random slopes, so only autograd can differentiate it")
    source, positions, inputs = call.variant.op, _positions(call, wrt), [*range(len(call.args))]
    if method == "derivative":
        op = partials(source, positions, int(order))
    elif method == "grad":
        op = _checked(vjp(source, positions), source)
    else:
        op = _checked(required_scheme(source, positions, "output").backward, source)
        inputs.insert(-1, 0)  # y is given in place of x, and stands for its layout too
    return Request(call, op, inputs, wrt, out)


@derived
def _checked(op: Op, source: Op) -> Op:
    """A gradient op that users call has to check the parameters that autograd's forward pass would have."""
    return replace(op, requirements=source.requirements + op.requirements)


def _positions(call: Call, wrt: Wrt) -> tuple[int, ...]:
    if wrt is None:
        return call.variant.data
    names = call.variant.op.names
    wanted = (wrt,) if isinstance(wrt, str) else wrt
    if not isinstance(wanted, tuple | list) or not wanted or not all(name in names for name in wanted):
        raise ValueError(f"{call.formula.name}: wrt must be one of {names} or a tuple of them, got {wrt!r}")
    return tuple(map(names.index, wanted))


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))
