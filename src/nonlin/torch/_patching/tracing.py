"""Run a module's forward on symbols. No tensor is computed, so a clamp is seen however wide its limits are."""

from __future__ import annotations

import dis
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nonlin.torch._patching import operations
from nonlin.torch._patching.guards import ABSENT, Path, follow, is_constant, original_class
from nonlin.torch._patching.purity import Fault, Refusal, Watch, is_the_modules, refuse, runs_the_module

_MOST_STEPS = 200
_MOST_ROUTES = 16


@dataclass(eq=False)
class Step:
    """One operation. Its arguments are constants and earlier steps, perhaps inside tuples, lists and slices."""

    index: int
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    kind: str = "data"  # or "parameter", which does not depend on the input, or "metadata", such as a shape
    inputs: list[Step] = field(default_factory=list)
    inlined: bool = False  # it belongs to a child's forward


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([mapped(function, each) for each in value])
    if type(value) is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    return function(value)


def is_number(value: Any) -> bool:
    """Whether it is a constant written as `torch.tensor(2.0)`."""
    return type(value) is Tensor and not value.ndim and not value.requires_grad


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    found = tuple(values)
    if len(found) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(found)}")
    return found


def _method(name: str) -> Callable[..., Any]:
    return lambda target, /, *args, **kwargs: getattr(target, name)(*args, **kwargs)


def _identity(value: Any) -> Any:
    return value


class Route:
    """One way through a forward. Step 0 is the module, step 1 its input, and the last step returns."""

    def __init__(self, trace: Trace, choices: tuple[bool, ...]) -> None:
        self.trace, self.choices = trace, choices  # at branches past these, it goes the way of False
        self.steps = [Step(0, "module", _identity, kind="parameter"), Step(1, "input", _identity)]
        self.branches: list[Step] = []
        self.depth = 0
        self._attributes: dict[Path, Any] = {}

    def record(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Step] = []

        def argument(value: Any) -> Any:
            step = value._step if type(value) is Symbol else value
            if type(step) is Step:
                inputs.append(step)
                return step
            if type(value) is StandIn or not (value is ... or is_constant(value) or is_number(value)):
                refuse(f"it passes {name} a value that cannot be traced")
            return value

        if len(self.steps) > _MOST_STEPS:
            refuse("it is too long for an activation")
        args, kwargs = mapped(argument, (args, kwargs))
        kinds = {each.kind for each in inputs}
        kind = "data" if "data" in kinds or name == "call" else "parameter" if "parameter" in kinds else "metadata"
        if name in operations.METADATA_PROPERTIES or name in operations.METADATA_METHODS:
            kind = "metadata"
        self.steps.append(Step(len(self.steps), name, function, args, kwargs, kind, inputs, self.depth > 0))
        return self.symbol(self.steps[-1])

    def symbol(self, step: Step) -> Any:
        symbol = torch.empty(0).as_subclass(Symbol)
        symbol._step, symbol._route = step, self
        return symbol

    def attribute(self, path: Path) -> Any:
        """A tensor is read afresh in each replay. Anything else is a constant of the trace, and is guarded."""
        if path not in self._attributes:
            self.trace.reads[path] = None
            value, owner = follow(self.trace.module, path), follow(self.trace.module, path[:-1])
            if isinstance(value, Tensor):
                value = self.record("attribute", follow, self.steps[0], path)
            elif isinstance(value, types.MethodType):
                if value.__self__ is not owner:
                    refuse(f"its {path[-1]} belongs to another object")
                value = types.MethodType(value.__func__, StandIn(self, path[:-1]))
            elif value is not ABSENT and not is_constant(value):
                value = StandIn(self, path)
            self._attributes[path] = value
        return self._attributes[path]

    def branch(self, condition: Symbol) -> bool:
        if condition._step.kind == "data":
            refuse("it branches on its input's values")
        self.branches.append(self.record("branch", bool, condition)._step)
        return len(self.branches) <= len(self.choices) and self.choices[len(self.branches) - 1]


class Symbol(Tensor):
    """The result of a step. It is a Tensor so that `isinstance` says what it would in a real call."""

    _step: Step
    _route: Route

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in operations.FUNCTIONS:
            refuse(f"it calls {function.__name__}")
        symbols: list[Symbol] = []
        mapped(lambda each: type(each) is Symbol and symbols.append(each), (args, kwargs))  # type: ignore[func-returns-value]
        return symbols[0]._route.record(operations.FUNCTIONS[function], function, *args, **(kwargs or {}))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" and self._route.trace.watch.builtin is isinstance:
            refuse("it depends on the type of a value")
        if name.startswith("__") or name in ("_step", "_route"):
            return object.__getattribute__(self, name) if name in dir(Symbol) or name[1] != "_" else _absent(name)
        if name in operations.METADATA_PROPERTIES:
            return self._route.record(name, operator.attrgetter(name), self)
        if name.endswith("_"):
            refuse(f"it calls {name}, in place")
        if not callable(getattr(Tensor, name, None)):
            refuse(f"it reads a tensor's {name}")
        known = operations.SYNONYMS.get(name, name)
        return lambda *args, **kwargs: self._route.record(known, _method(name), self, *args, **kwargs)

    def __bool__(self) -> bool:
        return self._route.branch(self)

    def __iter__(self) -> Iterator[Any]:
        """Only for `a, b = value`, where the instruction that asks tells how many there are."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            refuse("it loops over a tensor or a shape")
        values = self._route.record("unpack", _unpacked, self, count)
        return iter([values[k] for k in range(count)])

    def __neg__(self) -> Any:
        return self._route.record("neg", operator.neg, self)


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    function, known = getattr(operator, name), operations.SYNONYMS.get(name, name)
    return lambda self, other: self._route.record(known, function, *((other, self) if reflected else (self, other)))


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda *_: refuse(reason)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Symbol, f"__i{_name}__", _refusing("it does arithmetic in place"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in ("hash", "len", "index", "int", "float", "repr", "format", "array"):
    setattr(Symbol, f"__{_name}__", _refusing("it makes a Python value of a tensor or a shape"))


@runs_the_module
def _absent(name: str) -> NoReturn:
    raise AttributeError(name)


class StandIn:
    """The module, or an object reached from it. It notes what is read, and cannot be written to."""

    __slots__ = ("_place",)

    def __init__(self, route: Route, path: Path) -> None:
        self._place = route, path

    def __getattribute__(self, name: str) -> Any:
        route, path = object.__getattribute__(self, "_place")
        if name == "__class__":  # for `isinstance` and `super`
            return original_class(type(follow(route.trace.module, path)))
        try:
            value = route.attribute((*path, name))
        except AttributeError as error:
            raise Fault from error
        return _absent(name) if value is ABSENT else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, path = object.__getattribute__(self, "_place")
        trace, child = route.trace, follow(route.trace.module, path)
        if not isinstance(child, nn.Module):
            refuse(f"it calls {path[-1]}, which is not a module")
        if path not in trace.inlinable or kwargs or len(args) != 1:
            return route.record(
                "call", operator.call, route.record("child", follow, route.steps[0], path), *args, **kwargs
            )
        trace.inlined.add(path)
        route.depth += 1
        result = trace.watch.nested(original_class(type(child)).forward, self, *args)
        route.depth -= 1
        return result

    __bool__ = __eq__ = __iter__ = __getitem__ = _refusing("it looks into a container or an object")


class Trace:
    """Every route through one method of a module. The children in `inlinable` are traced too, others only called."""

    def __init__(self, module: nn.Module, inlinable: Collection[Path]) -> None:
        self.module, self.inlinable = module, inlinable
        self.reads: dict[Path, None] = {(): None}
        self.inlined: set[Path] = set()
        self.watch = Watch(globals())

    def routes(self, method: Callable[..., Any]) -> list[Route]:
        routes: list[Route] = []
        waiting: list[tuple[bool, ...]] = [()]
        while waiting:
            route = Route(self, waiting.pop())
            try:
                result = self.watch.run(method, StandIn(route, ()), route.symbol(route.steps[1]))
            except Fault as fault:
                raise fault.__cause__ or fault from None
            except Exception as error:
                if not is_the_modules(error):
                    raise
                raise Refusal(f"it cannot be traced on one tensor ({type(error).__name__})") from None
            route.record("return", _identity, result)
            routes.append(route)
            extra = len(route.branches) - len(route.choices)
            waiting += [(*route.choices, *[False] * k, True) for k in range(extra)]
            if len(routes) + len(waiting) > _MOST_ROUTES:
                refuse("it has too many branches")
        return routes
