"""From a call of PyTorch or NumPy to its entry in the tables, and through that to an expression."""

import inspect
import operator
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from nonlin._ir import tracing
from nonlin._ir.expr import TRACE, Expr, FormulaError, condition, covering, is_boolean, real
from nonlin._ir.mistakes import IN_PLACE, advice
from nonlin._operations import axes, casts, numpy, pytorch
from nonlin._operations.pytorch import Entry

# An entry gets these parameters as they were given, and every other as an expression.
_OPTIONS = frozenset({
    "approximate", "axis", "chunks", "copy", "decimals", "device", "dim", "dtype", "equal_nan", "inplace",
    "keepdim", "keepdims", "non_blocking", "num_groups", "rounding_mode", "size", "training", "unbiased",
    "use_input_stats",
})  # fmt: skip
_UNCONVERTED = frozenset({
    "choicelist", "condlist", "max", "min", "normalized_shape", "ord", "other_or_dim", "p", "targets",
})  # fmt: skip
_POSITIONS = {"input": 0, "self": 0, "other": 1}
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's, which PyTorch takes too
METHODS = pytorch.METHODS | pytorch.SHAPED_METHODS | numpy.METHODS
# The result of any other entry has the shape to which its operands broadcast.
_OWN_SHAPE = frozenset({
    *pytorch.SHAPED_FUNCTIONS.values(), *pytorch.SHAPED_METHODS.values(), *pytorch.FUNCTIONAL.values(),
    *pytorch.LINALG.values(), *numpy.SHAPED_FUNCTIONS.values(), *numpy.LINALG.values(),
    *(entry for name, entry in pytorch.METHODS.items() if name in ("to", "type_as") or name.startswith("new_")),
})  # fmt: skip
_WITH_EFFECTS = frozenset({*pytorch.FUNCTIONAL.values(), pytorch.FUNCTIONS["rrelu"]})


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
    functions = pytorch.FUNCTIONS | pytorch.SHAPED_FUNCTIONS
    homes: list[tuple[Any, Mapping[str, Entry]]] = [
        *((module, functions) for module in (torch, torch.special, torch.nn.functional)),
        (torch.nn.functional, pytorch.FUNCTIONAL),
        (torch.linalg, pytorch.LINALG),
        (torch, pytorch.FACTORIES),
        (torch.Tensor, pytorch.METHODS | pytorch.SHAPED_METHODS | operators | reflected),
        (operator, operators),
    ]
    return {getattr(home, name): entry for home, table in homes for name, entry in table.items() if hasattr(home, name)}


def torch_entry(function: Any) -> Entry | None:
    """The entry for this very function of PyTorch, method of its tensors or operator of Python."""
    return _torch_entries().get(function)


def is_determined(function: Any) -> bool:
    """Whether it is known to draw no random numbers, and to write into none of its arguments."""
    return (entry := torch_entry(function)) is not None and entry not in _WITH_EFFECTS


def numpy_entry(function: Any) -> Entry | None:
    name = getattr(function, "__name__", "")
    for module, table in (
        ("numpy", numpy.FUNCTIONS), ("numpy", numpy.SHAPED_FUNCTIONS), ("numpy.linalg", numpy.LINALG),
        ("scipy.special", numpy.SPECIAL),
    ):  # fmt: skip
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
    is_traced = TRACE.get() is not None  # at any other time an expression must not pass for an array
    if name == "shape" and is_traced:
        return axes.Sizes(x)
    if name not in METHODS or (name == "size" and not is_traced):
        raise AttributeError(f"'Expr' object has no attribute {name!r}", name=name, obj=x)
    return lambda *args, **kwargs: translate(
        f".{name}()", numpy.method(name, kwargs) or METHODS[name], x, *args, **kwargs
    )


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
    trace.translated.update(each for each in (result if isinstance(result, tuple) else [result]) if type(each) is Expr)
    if isinstance(result, Expr) and entry not in _OWN_SHAPE:
        trace.translated.add(result := covering(result, *bound.args, *bound.kwargs.values()))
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
        if name not in names and _SPELLINGS.get(name) in names:
            name = _SPELLINGS[name]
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
    return condition(value) if is_boolean(value) else real(value)
