"""A Python function packed by value, with the globals and helpers that it uses."""

from __future__ import annotations

import builtins
import contextlib
import dis
import importlib
import importlib.util
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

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


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _empty_function(code: bytes) -> FunctionType:
    loaded = marshal.loads(code)
    return FunctionType(loaded, {"__builtins__": builtins}, closure=tuple(CellType() for _ in loaded.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    """A second step, since a function's globals and cells may lead back to it."""
    used, cells, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for position, value in cells.items():
        (function.__closure__ or ())[position].cell_contents = value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, FunctionType) or is_importable(value):
            return NotImplemented
        used = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        cells = {}
        for position, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not yet assigned
                cells[position] = cell.cell_contents
        state = used, cells, value.__defaults__, value.__kwdefaults__
        return _empty_function, (marshal.dumps(value.__code__),), state, None, None, _fill_function


class Parcel:
    """Packing never fails. What went wrong is told to whoever needs the contents."""

    def __init__(self, function: Any) -> None:
        self._magic, self._contents, self._fault = importlib.util.MAGIC_NUMBER, b"", "it calls itself"
        if id(function) in _packing.get():
            return
        token, stream = _packing.set((*_packing.get(), id(function))), io.BytesIO()
        try:
            _Pickler(stream).dump(function)
            self._contents = stream.getvalue()
        except Exception as error:  # whatever a captured object's __reduce__ raises
            self._fault = str(error)
        finally:
            _packing.reset(token)

    def open(self, name: str) -> Any:
        fault = self._fault
        if self._magic != importlib.util.MAGIC_NUMBER:
            fault = "it was pickled by another version of Python"
        elif self._contents:
            try:
                return pickle.loads(self._contents)
            except (AttributeError, ImportError) as error:
                fault = str(error)
        raise ValueError(
            f"{name}: this copy has no trace for these options, and its function could not come with it ({fault}); "
            "call it once with them before pickling, or define it in an importable module"
        )
