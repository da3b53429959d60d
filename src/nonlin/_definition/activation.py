"""The callable that a formula becomes."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nonlin._definition import handles, pickling
from nonlin._definition.arguments import variant_of
from nonlin._definition.calls import Resolver, spread
from nonlin._definition.derivatives import ORDER, G, Wrt, outs, request
from nonlin._definition.effects import Effects
from nonlin._definition.formula import Formula
from nonlin._definition.inlining import inlined
from nonlin._definition.routes import Choice, by_new_route, site_of, written_at
from nonlin._frontends import registry
from nonlin._frontends.keras_config import SavedByName
from nonlin._kernels.saving import check_save, required_preset


class Activation(SavedByName):
    """An activation: call it for its value, and see `grad`, `grad_from_output` and `derivative`.

    A call takes the formula's arguments, and these keywords:

    out        an array to write into, or a tuple of them; each is exactly an input or disjoint from all of them
    precision  "fast" is within 1e-5·max(1, |result|); "high" computes in float64 and rounds once
    save       what autograd keeps, if not the fewest bytes: "input", "output" or "mask"
    """

    __name__: str
    __qualname__: str

    def __init__(self, formula: Formula) -> None:
        functools.update_wrapper(self, formula.function, updated=())
        self.__name__ = formula.name
        self.__signature__ = _public_signature(formula.signature)
        self._formula = formula
        self._resolver = Resolver(formula)
        self._routes: dict[Any, Any] = {}
        self._handle = handles.register(self)

    def __repr__(self) -> str:
        return f"<activation {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduced(self, _unpickle)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._compiled("__call__", args, kwargs)
        if kwargs:
            values = (*args, *kwargs.values())
            key: Any = (*kwargs, *map(type, values))
        elif len(args) == 1:
            route = self._routes.get(key := type(args[0]))
            if route and type(route) is not Choice:
                return route(args[0])
            values = args
        else:
            values = args
            key = (type(args[0]), type(args[1])) if len(args) == 2 else (*map(type, args),)
        route = self._routes.get(key)
        function = route if type(route) is not Choice else route.find(values)
        return function(*values) if function else self._first_call(key, args, kwargs)

    def _first_call(self, key: Any, args: tuple[Any, ...], written: Mapping[str, Any]) -> Any:
        """Make a call that has no route. One whose arguments need no converting leaves a route for the next."""
        proxy, given = getattr(sys.modules.get("torch.fx"), "Proxy", ()), (*args, *written.values())
        for value in given:
            if issubclass(type(value), proxy):  # torch.fx gets one node, as for PyTorch's own functions
                return value.tracer.create_proxy("call_function", self, args, dict(written))
        kwargs = dict(written)
        out, precision, save = kwargs.pop("out", None), kwargs.pop("precision", None), kwargs.pop("save", None)
        formula = self._formula
        values = formula.bind(args, kwargs)
        pattern = self._resolver.pattern(registry.unwrapped(values))
        if pattern.frontend is None:
            if out is not None or save is not None:
                raise TypeError(
                    f"{formula.name}: inside a formula it takes no out or save; give those to the outer call"
                )
            variant = variant_of(formula, pattern, values)
            results: Sequence[Any] = inlined(formula, variant, spread(formula, pattern, variant, values))
            return tuple(results) if variant.several else results[0]
        call = self._resolver.resolve(values, precision, updating=True)
        frontend, op, several = call.frontend, call.op, call.variant.several
        inplace = formula.inplace is not None and bool(values[formula.inplace])
        if save is not None:
            check_save(save, op.name)
            required_preset(op, (0,), save)
        if inplace and (out is not None or 0 in pattern.foreign or 0 in dict(call.variant.vectors)):
            raise ValueError(f"{op.name}: inplace=True writes into {op.names[0]}, so it takes an array and no out")
        if inplace and several:
            raise ValueError(f"{op.name}: inplace=True writes one result into {op.names[0]}, got a tuple of them")
        if inplace and op.frame is None and op.outputs[0] is op.inputs[0]:
            from nonlin._frontends import requirements  # it imports a backend, which `import nonlin` does without

            requirements.check(op, call.args, wide=True, library=None)
            return values[0]  # as from dropout in evaluation; a write would spoil what autograd has kept of x
        if call.is_repeatable and (out is None or not several):
            site = site_of(call, op, range(len(call.args)), args, written)._replace(several=several)
            if out is None:
                site = site._replace(out=site.inputs[:1] if inplace else (), is_activation=True, save=save)
            vectors = [written_at(call, args, written)[k] for k, _ in sorted(call.variant.vectors)]
            return by_new_route(self._routes, key, given, call, site, vectors)
        targets = () if out is None else outs(op, out, len(call.variant.op.outputs)) if several else (out,)
        results = Effects(frontend, call.variant, op, call.is_seeded).run(call.args, targets, save, inplace)
        results = [each[()] for each in results] if pattern.scalar and out is None else results
        return tuple(results) if several else results[0]

    def _compiled(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
        from nonlin._definition import compiling  # it imports PyTorch

        return compiling.call(self._handle, method, args, {**kwargs, **options})

    def grad(
        self, g: Any, /, *args: Any, wrt: Wrt = None, out: Any = None, precision: str | None = None, **kwargs: Any
    ) -> Any:
        """The gradient at the call `f(*args, **kwargs)`, given the gradient `g` of its output, in one pass.

        `wrt` names the arguments: a string gives an array and a tuple a tuple. The default is the data inputs. Each
        gradient has its argument's shape, summed over the axes along which that was broadcast. For a tuple of results
        `g` is a tuple too, with None for those that have no gradient.
        """
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._compiled("grad", (g, *args), kwargs, wrt=wrt, out=out, precision=precision)
        return self._derived("grad", args, {**kwargs, G: g, "wrt": wrt, "out": out, "precision": precision})

    def grad_from_output(
        self, g: Any, y: Any, /, *args: Any, wrt: Wrt = None, out: Any = None, precision: str | None = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        """As `grad`, with the output `y` in place of x. ValueError where the output does not determine the gradient."""
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._compiled("grad_from_output", (g, y, *args), kwargs, wrt=wrt, out=out, precision=precision)
        options = {G: g, "wrt": wrt, "out": out, "precision": precision}
        return self._derived("grad_from_output", (y, *args), {**kwargs, **options})

    def derivative(
        self, /, *args: Any, order: int = 1, wrt: Wrt = None, out: Any = None, precision: str | None = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        """The derivative of this order along each argument in `wrt`, element by element: nothing is summed."""
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._compiled("derivative", args, kwargs, order=order, wrt=wrt, out=out, precision=precision)
        if isinstance(order, bool) or not hasattr(order, "__index__"):
            raise TypeError(f"{self.__name__}: order must be an integer, got {order!r}")
        if order < 0:
            raise ValueError(f"{self.__name__}: order must be at least 0, got {order}")
        return self._derived(
            "derivative", args, {**kwargs, ORDER: order, "wrt": wrt, "out": out, "precision": precision}
        )

    def _derived(self, method: str, args: tuple[Any, ...], written: Mapping[str, Any]) -> Any:
        """A call of one of the three methods above, by its route if it has one."""
        given = (*args, *written.values())
        route = self._routes.get(key := (f".{method}", *written, *map(type, given)))
        if function := route if type(route) is not Choice else route.find(given):
            return function(*given)
        asked = request(self._resolver, method, args, written)
        if not asked.is_repeatable:
            return asked.answer()
        site = site_of(asked.call, asked.op, asked.inputs, args, written)._replace(several=asked.is_several)
        return by_new_route(self._routes, key, given, asked.call, site)


def _unpickle(version: int, kind: str, /, *data: Any) -> Any:
    """Stored formulas call this, as `nonlin._unpickle`, in this release and in all later ones."""
    return pickling.restored(Activation, version, kind, data)


_unpickle.__module__ = "nonlin"


def _is_compiling() -> Any:
    """Whether torch.compile is reading this code, or has skipped this frame and would read those that it calls."""
    try:
        return sys.modules["torch.compiler"].is_dynamo_compiling() or _are_frames_exposed()
    except (AttributeError, KeyError):  # a PyTorch that is too old, as the first tensor will be told
        return False


def _are_frames_exposed() -> Any:
    """The first call loads the real one, out of Dynamo's sight."""
    load = sys.modules["torch.compiler"].disable(importlib.import_module)
    try:
        found = load("nonlin._frontends.torch.private").frames.are_exposed
    except ImportError:
        found = bool
    globals()["_are_frames_exposed"] = found
    return found()


def _public_signature(signature: inspect.Signature) -> inspect.Signature:
    """The formula's, without the annotations that describe its tracing, and with the keywords of a call."""
    own = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("out", "precision", "save")
    ]
    return inspect.Signature(own + added)
