"""A Python function packed by value, with the globals and helpers that it uses."""

from __future__ import annotations

import builtins
import contextlib
import dis
import importlib
import importlib.util
import inspect
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from nonlin._definition.records import VERSION, Record, plain, plain_signature, signature_of
from nonlin._ir.expr import Expr

Unpickle: TypeAlias = Callable[..., Any]  # `nonlin._unpickle`, the one name of nonlin's own that a record needs

_packing: ContextVar[tuple[int, ...]] = ContextVar("packing", default=())


def is_importable(value: Any) -> bool:
    """Whether its module and name lead another process to it. After a redefinition they lead to its successor."""
    name = getattr(value, "__module__", None) or "__main__"
    found: Any = sys.modules.get(name)
    if name in ("__main__", "__mp_main__") or getattr(found, "__spec__", None) is None:
        return False
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


def by_public_name(value: Any) -> tuple[Any, ...] | None:
    """How to pickle one of nonlin's own classes and functions, whose private module may move."""
    name = value.__name__
    for module in (sys.modules["nonlin"], sys.modules["nonlin.math"]):
        found = vars(module).get(name) if name in module.__all__ else None
        if found is value or getattr(found, "__wrapped__", None) is value:  # a built-in that was decorated again
            return pkgutil.resolve_name, (f"{module.__name__}:{name}{'' if found is value else '.__wrapped__'}",)
    return None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def empty_function(code: bytes) -> FunctionType:
    loaded = marshal.loads(code)
    return FunctionType(loaded, {"__builtins__": builtins}, closure=tuple(CellType() for _ in loaded.co_freevars))


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    """A second step, since a function's globals and cells may lead back to it."""
    used, cells, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for position, value in cells.items():
        (function.__closure__ or ())[position].cell_contents = value


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, unpickle: Unpickle) -> None:
        super().__init__(stream)
        self._unpickle = unpickle

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, Expr):
            return self._unpickle, (VERSION, "value", plain(value))
        if isinstance(value, Sealed):
            record = sealed(value, value.__name__, value.__doc__, value.__signature__, self._unpickle)
            return self._unpickle, (VERSION, "sealed", record)
        if isinstance(value, type | FunctionType) and (by_name := by_public_name(value)):
            return by_name
        if not isinstance(value, FunctionType) or is_importable(value):
            return NotImplemented
        used = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        cells = {}
        for position, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not yet assigned
                cells[position] = cell.cell_contents
        code, scope = marshal.dumps(value.__code__), (used, cells, value.__defaults__, value.__kwdefaults__)
        return self._unpickle, (VERSION, "code", code), scope, None, None, partial(self._unpickle, VERSION, "scope")


class Sealed:
    """Stands in for the function of a formula that was pickled by value."""

    def __init__(self, record: Record) -> None:
        self.__name__ = self.__qualname__ = record["name"]
        self.__doc__ = record["doc"]
        self.__signature__ = signature_of(record["parameters"])
        self._parcel: Record = record["parcel"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opened()(*args, **kwargs)

    def _opened(self) -> Any:
        fault = self._parcel["fault"]
        if self._parcel["python"] != importlib.util.MAGIC_NUMBER:
            fault = "it was pickled by another version of Python"
        elif self._parcel["contents"]:
            try:
                return pickle.loads(self._parcel["contents"])
            except (AttributeError, ImportError, pickle.UnpicklingError) as error:
                fault = str(error)
        raise ValueError(
            f"{self.__name__}: this copy has no trace for these options, and its function could not come with it "
            f"({fault}); call it once with them before pickling, or define it in an importable module"
        )


def sealed(function: Any, name: str, doc: str | None, signature: inspect.Signature, unpickle: Unpickle) -> Record:
    """What a `Sealed` is made of. Packing never fails: what went wrong is told to whoever needs the contents."""
    parcel = {"format": VERSION, "python": importlib.util.MAGIC_NUMBER, "contents": b"", "fault": "it calls itself"}
    if isinstance(function, Sealed) and function._parcel["format"] == VERSION:
        parcel = function._parcel
    elif id(function) not in _packing.get():
        token, stream = _packing.set((*_packing.get(), id(function))), io.BytesIO()
        try:
            _Pickler(stream, unpickle).dump(function._opened() if isinstance(function, Sealed) else function)
            parcel |= {"contents": stream.getvalue(), "fault": ""}
        except Exception as error:  # whatever a captured object's __reduce__ raises
            # An older parcel that does not open here may still open elsewhere.
            parcel = function._parcel if isinstance(function, Sealed) else parcel | {"fault": str(error)}
        finally:
            _packing.reset(token)
    return {"name": name, "doc": doc, "parameters": plain_signature(signature), "parcel": parcel}


class Parcel:
    """Format 1 names this, and the two below."""


_empty_function, _fill_function = empty_function, fill_function
