"""From a call of PyTorch or NumPy to its entry in the tables, and through that to an expression."""

import inspect
import operator
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from nonlin._ir import tracing
from nonlin._ir.expr import Expr, FormulaError, condition, real
from nonlin._ir.mistakes import IN_PLACE, advice
from nonlin._operations import casts, numpy, pytorch
from nonlin._operations.pytorch import Entry

# An entry gets these parameters as they were given, and every other as an expression.
_OPTIONS = frozenset({
    "approximate", "axis", "chunks", "copy", "decimals", "device", "dim", "dtype", "equal_nan", "inplace",
    "non_blocking", "rounding_mode", "size", "training",
})  # fmt: skip
_UNCONVERTED = frozenset({"choicelist", "condlist", "max", "min", "other_or_dim", "targets"})
_POSITIONS = {"input": 0, "self": 0, "other": 1}
METHODS = pytorch.METHODS | numpy.METHODS


@cache
def _signature(entry: Entry) -> inspect.Signature:
    """With a keyword for every parameter, which the functions of `operator` lack."""
    parameters = inspect.signature(entry).parameters.values()
    return inspect.Signature([
        each.replace(kind=each.POSITIONAL_OR_KEYWORD) if each.kind is each.POSITIONAL_ONLY else each
        for each in parameters
    ])  # fmt: skip


def _reflected(entry: Entry) -> Entry:
    return lambda x, other: entry(other, x)


@cache
def _torch_entries() -> dict[Any, Entry]:
    import torch

    operators = {f"__{name}__": pytorch.METHODS[entry] for name, entry in pytorch.OPERATORS.items()}
    reflected = {f"__r{name[2:]}": _reflected(entry) for name, entry in operators.items()}
    homes: list[tuple[Any, Mapping[str, Entry]]] = [
        *((module, pytorch.FUNCTIONS) for module in (torch, torch.special, torch.nn.functional)),
        (torch, pytorch.FACTORIES),
        (torch.Tensor, pytorch.METHODS | operators | reflected),
        (operator, operators),
    ]
    return {getattr(home, name): entry for home, table in homes for name, entry in table.items() if hasattr(home, name)}


def torch_entry(function: Any) -> Entry | None:
    """The entry for this very function of PyTorch, method of its tensors or operator of Python."""
    return _torch_entries().get(function)


def numpy_entry(function: Any) -> Entry | None:
    name = getattr(function, "__name__", "")
    for module, table in (("numpy", numpy.FUNCTIONS), ("scipy.special", numpy.SPECIAL)):
        if name in table and getattr(sys.modules.get(module), name, None) is function:
            return table[name]
    return None


def torch_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(function, "__name__", "function").removeprefix("special_")
    return translate(f"PyTorch's {name}", torch_entry(function), *args, **kwargs)


def numpy_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    library = "SciPy" if getattr(sys.modules.get("scipy.special"), function.__name__, None) is function else "NumPy"
    if type(function).__name__ == "ufunc" and kwargs.get("dtype") is casts.DTYPE:
        kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
    return translate(f"{library}'s {function.__name__}", numpy_entry(function), *args, **kwargs)


def attribute(x: Expr, name: str) -> Any:
    if name in pytorch.ATTRIBUTES:
        return pytorch.ATTRIBUTES[name](x)
    if name not in METHODS:
        raise AttributeError(f"'Expr' object has no attribute {name!r}", name=name, obj=x)
    return partial(translate, f".{name}()", METHODS[name], x)


def translate(label: str, entry: Entry | None, /, *args: Any, **kwargs: Any) -> Any:
    """What the call gives: an expression or a tuple of them. A FormulaError starts with `label`."""
    trace = tracing.current(f"{label} of an expression")
    if entry is None:
        raise FormulaError(f"{label} cannot take a formula's argument: {advice(label)}")
    trace.check()
    try:
        bound = _bound(entry, args, kwargs)
        result = entry(*bound.args, **bound.kwargs)
    except FormulaError as error:
        raise FormulaError(f"{label}: {error}") from None
    trace.translated.update(result if isinstance(result, tuple) else [result])
    return result


def _changes_nothing(name: str, value: Any) -> bool:
    """A formula's values have no layout of their own."""
    return name == "memory_format" or (name == "out" and value is None) or (name == "requires_grad" and value is False)


def _bound(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = _signature(entry)
    names, given = [*signature.parameters], {}
    for name, value in kwargs.items():
        if name not in names and _POSITIONS.get(name, len(names)) < len(names):
            name = names[_POSITIONS[name]]
        if not _changes_nothing(name, value):
            if name not in names or name == "out":
                raise FormulaError(f"a formula has no use for {name}=")
            given[name] = value
    try:
        bound = signature.bind(*args, **given)
    except TypeError as error:
        raise FormulaError(f"a formula does not know it with these arguments ({error})") from None
    for name, value in bound.arguments.items():
        if name in _OPTIONS and isinstance(value, Expr):
            raise FormulaError(f"{name} must be known when the formula is traced, so it cannot be a run-time value")
        if name not in _OPTIONS | _UNCONVERTED and not (value is None is signature.parameters[name].default):
            bound.arguments[name] = _operand(value)
    if bound.arguments.get("inplace"):
        raise FormulaError(f"{IN_PLACE}: drop inplace=True, and use the result")
    return bound


def _operand(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    return condition(value) if type(value).__name__ in ("bool", "bool_") else real(value)
