"""The callable that a formula becomes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nonlin._definition import handles, pickling
from nonlin._definition.arguments import Pattern, adopted, pattern_of, variant_of
from nonlin._definition.formula import Formula, Variant
from nonlin._definition.routes import Choice, add_route
from nonlin._frontends import requirements
from nonlin._frontends.base import Frontend
from nonlin._frontends.keras_config import SavedByName
from nonlin._ir import tracing
from nonlin._ir.expr import Expr, apply, real
from nonlin._ir.walk import substitute
from nonlin._kernels.op import Op, derived, partials, vjp
from nonlin._kernels.saving import required_scheme

Wrt = str | Sequence[str] | None


class _Call(NamedTuple):
    frontend: Frontend
    variant: Variant
    args: list[Any]  # the op's inputs, then any gradient
    pattern: Pattern
    values: Sequence[Any]  # as the caller gave them


@derived
def _checked(op: Op, source: Op) -> Op:
    """A gradient op that users call has to check the parameters that autograd's forward pass would have."""
    return replace(op, requirements=source.requirements + op.requirements)


class Activation(SavedByName):
    """An activation: call it for its value, and see `grad`, `grad_from_output` and `derivative`.

    A call takes the formula's arguments, and these keywords:

    out        an array to write into, which is exactly an input or disjoint from all of them
    precision  "high" computes in float64 and rounds once
    save       what autograd keeps: "input", "output" or "mask"
    """

    __name__: str
    __qualname__: str

    def __init__(self, formula: Formula) -> None:
        functools.update_wrapper(self, formula.function, updated=())
        self.__name__ = formula.name
        self.__signature__ = _public_signature(formula.signature)
        self._formula = formula
        self._patterns: dict[tuple[type, ...], Pattern] = {}
        self._routes: dict[Any, Any] = {}
        self._handle = handles.register(self)

    def __repr__(self) -> str:
        return f"<activation {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduced(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._compiled("__call__", args, kwargs)
        if kwargs:
            values = (*args, *kwargs.values())
            route = self._routes.get((*kwargs, *map(type, values)))
        else:
            values = args
            route = self._routes.get(type(args[0]) if len(args) == 1 else (*map(type, args),))
        function = route if type(route) is not Choice else route.find(values)
        return function(*values) if function else self._first_call(args, kwargs)

    def _first_call(self, args: tuple[Any, ...], written: Mapping[str, Any]) -> Any:
        """Check the call and make it. Where its arguments need no converting, the next like it takes a shortcut."""
        proxy = getattr(sys.modules.get("torch.fx"), "Proxy", ())
        for value in (*args, *written.values()):
            if issubclass(type(value), proxy):  # torch.fx gets one node, as for PyTorch's own functions
                return value.tracer.create_proxy("call_function", self, args, dict(written))
        kwargs = dict(written)
        out, precision, save = kwargs.pop("out", None), kwargs.pop("precision", None), kwargs.pop("save", None)
        formula = self._formula
        values = formula.bind(args, kwargs)
        pattern = self._pattern(values)
        if pattern.frontend is None:
            return self._inline(pattern, values)
        call = self._resolve(pattern, values, precision)
        op, inplace = call.variant.op, formula.inplace is not None and bool(values[formula.inplace])
        if save is not None:
            self._check_save(op, save)
        if inplace and (out is not None or 0 in pattern.foreign):
            raise ValueError(f"{op.name}: inplace=True writes into {op.names[0]}, so it takes an array and no out")
        if call.variant.draws:
            call.args.extend(self._draw(call))
        if out is not None:
            return call.frontend.apply(op, call.args, (out,))[0]
        result = call.frontend.activate(op, call.args, save, inplace)
        if not (pattern.numbers or pattern.foreign or call.variant.draws):
            function = call.frontend.prepare(op, [type(values[k]) for k in pattern.runtime], save, inplace)
            add_route(self._routes, formula, pattern, args, written, function)
        return result[()] if pattern.scalar else result

    def _compiled(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
        from nonlin._definition import compiling  # it imports PyTorch

        return compiling.call(self._handle, method, args, {**kwargs, **options})

    def grad(
        self, g: Any, /, *args: Any, wrt: Wrt = None, out: Any = None, precision: str | None = None, **kwargs: Any
    ) -> Any:
        """The gradient at the call `f(*args, **kwargs)`, given the gradient `g` of its output, in one pass.

        `wrt` names the arguments: a string gives an array and a tuple a tuple. The default is the data inputs. Each
        gradient has its argument's shape, summed over the axes along which that was broadcast.
        """
        if _is_compiling():
            return self._compiled("grad", (g, *args), kwargs, wrt=wrt, out=out, precision=precision)
        call = self._resolve_derivative(args, kwargs, precision, g)
        op, positions = call.variant.op, self._positions(call.variant, wrt)
        return self._gradients(call, _checked(vjp(op, positions), op), call.args, wrt, out)

    def grad_from_output(
        self, g: Any, y: Any, /, *args: Any, wrt: Wrt = None, out: Any = None, precision: str | None = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        """As `grad`, with the output `y` in place of x. ValueError where the output does not determine the gradient."""
        if _is_compiling():
            return self._compiled("grad_from_output", (g, y, *args), kwargs, wrt=wrt, out=out, precision=precision)
        call = self._resolve_derivative((y, *args), kwargs, precision, g)
        op, (*inputs, g) = call.variant.op, call.args
        backward = required_scheme(op, self._positions(call.variant, wrt), "output").backward
        return self._gradients(call, _checked(backward, op), [*inputs, inputs[0], g], wrt, out)

    def derivative(
        self, /, *args: Any, order: int = 1, wrt: Wrt = None, out: Any = None, precision: str | None = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        """The derivative of this order along each argument in `wrt`, element by element: nothing is summed."""
        if _is_compiling():
            return self._compiled("derivative", args, kwargs, order=order, wrt=wrt, out=out, precision=precision)
        if isinstance(order, bool) or not hasattr(order, "__index__"):
            raise TypeError(f"{self.__name__}: order must be an integer, got {order!r}")
        if order < 0:
            raise ValueError(f"{self.__name__}: order must be at least 0, got {order}")
        call = self._resolve_derivative(args, kwargs, precision)
        op = partials(call.variant.op, self._positions(call.variant, wrt), int(order))
        return self._packaged(self._apply(call, op, call.args, out), wrt)

    def _pattern(self, values: Sequence[Any]) -> Pattern:
        kinds = tuple(map(type, values))
        pattern = self._patterns.get(kinds)
        if pattern is None:
            pattern = self._patterns[kinds] = pattern_of(self._formula, kinds, self._names(values))
        return pattern

    def _names(self, values: Sequence[Any]) -> tuple[str, ...]:
        return (*self._formula.names, "g")[: len(values)]

    def _resolve(self, pattern: Pattern, values: Sequence[Any], precision: str | None) -> _Call:
        if pattern.frontend is None:
            raise TypeError(f"{self.__name__}: a formula can call an activation, but not its gradient or derivative")
        if precision is not None and precision not in ("default", "high"):
            raise ValueError(f"{self.__name__}: precision must be 'default' or 'high', got {precision!r}")
        key = (precision, *[values[k] for k in pattern.selectors])
        variant = pattern.variants.get(key)
        if variant is None:
            variant = pattern.variants[key] = variant_of(self._formula, pattern, values, precision == "high")
        ready = values
        if pattern.numbers or pattern.foreign or pattern.channelwise:
            ready = adopted(self._formula, pattern, values, self._names(values))
        return _Call(pattern.frontend, variant, [ready[k] for k in pattern.runtime], pattern, values)

    def _resolve_derivative(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], precision: str | None, *g: Any
    ) -> _Call:
        values = (*self._formula.bind(args, kwargs), *g)
        call = self._resolve(self._pattern(values), values, precision)
        if call.variant.draws:
            raise ValueError(f"{self.__name__}: this call draws random slopes, so only autograd can differentiate it")
        return call

    def _inline(self, pattern: Pattern, values: Sequence[Any]) -> Expr:
        """Called inside another formula. The trace is on variables of its own, so that what it declares about one
        argument cannot touch another that happens to be built from it."""
        variant = variant_of(self._formula, pattern, values, high=False)
        op = variant.op
        given = dict(zip(op.inputs, (real(values[k]) for k in pattern.runtime), strict=False))
        for slopes, bounds in zip(op.inputs[len(given) :], variant.draws, strict=True):
            given[slopes] = apply("uniform", *substitute(bounds, given))
        result, *conditions = substitute([op.outputs[0], *(each.condition for each in op.requirements)], given)
        for condition, requirement in zip(conditions, op.requirements, strict=True):
            tracing.require(condition, f"in {op.name}, {requirement.message}")
        return result

    def _draw(self, call: _Call) -> list[Any]:
        op = call.variant.op
        known: dict[Expr, Any] = dict(zip(op.inputs, call.args, strict=False))
        requirements.check(op, call.args, wide=True, library=None)
        draws = []
        for bounds in call.variant.draws:
            if not all(bound.op == "const" or bound in known for bound in bounds):
                raise TypeError(f"{op.name}: the bounds of m.uniform must be numbers or arguments, got expressions")
            low, high = (known[bound] if bound in known else float(bound.attr) for bound in bounds)
            draws.append(call.frontend.uniform(op, call.args[0], low, high))
        return draws

    def _check_save(self, op: Op, save: str) -> None:
        if save not in ("input", "output", "mask"):
            raise ValueError(f"{op.name}: save must be 'input', 'output' or 'mask', got {save!r}")
        required_scheme(op, (0,), save)

    def _positions(self, variant: Variant, wrt: Wrt) -> tuple[int, ...]:
        if wrt is None:
            return variant.data
        names = variant.op.names
        wanted = (wrt,) if isinstance(wrt, str) else wrt
        if not isinstance(wanted, tuple | list) or not wanted or not all(name in names for name in wanted):
            raise ValueError(f"{self.__name__}: wrt must be one of {names} or a tuple of them, got {wrt!r}")
        return tuple(map(names.index, wanted))

    def _apply(self, call: _Call, op: Op, args: Sequence[Any], out: Any) -> Sequence[Any]:
        outs = () if out is None else tuple(out) if type(out) is tuple else (out,)
        if out is not None and len(outs) != len(op.outputs):
            raise ValueError(
                f"{op.name}: out must have an array for each of {len(op.outputs)} results, got {len(outs)}"
            )
        results = call.frontend.apply(op, args, outs)
        return [result[()] for result in results] if call.pattern.scalar and not outs else results

    def _gradients(self, call: _Call, op: Op, args: Sequence[Any], wrt: Wrt, out: Any) -> Any:
        """A channelwise parameter has been reshaped to broadcast, and its gradient is reshaped back."""
        given = [call.values[call.pattern.runtime[position or 0]] for position in op.like]
        flat = [
            op.names[position or 0] in self._formula.channelwise and _rank(value) == 1
            for position, value in zip(op.like, given, strict=True)
        ]
        if not any(flat):
            return self._packaged(self._apply(call, op, args, out), wrt)
        outs = out if type(out) is tuple else (out,)
        if out is not None and len(outs) == len(flat):
            out = tuple(
                call.frontend.reshape(each, tuple(args[position or 0].shape)) if reshaped and _rank(each) == 1 else each
                for each, position, reshaped in zip(outs, op.like, flat, strict=True)
            )
        results = self._apply(call, op, args, out)
        if out is None:
            outs = tuple(call.frontend.reshape(r, (-1,)) if f else r for r, f in zip(results, flat, strict=True))
        return self._packaged(outs, wrt)

    @staticmethod
    def _packaged(results: Sequence[Any], wrt: Wrt) -> Any:
        return results[0] if isinstance(wrt, str) or (wrt is None and len(results) == 1) else tuple(results)


def _is_compiling() -> bool:
    """Whether torch.compile is reading this code, or has skipped this frame and would read those that it calls."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))


def _public_signature(signature: inspect.Signature) -> inspect.Signature:
    """The formula's, without the annotations that describe its tracing, and with the keywords of a call."""
    own = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("out", "precision", "save")
    ]
    return inspect.Signature(own + added)
