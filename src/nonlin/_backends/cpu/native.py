"""The runtime, loaded once, and words in memory for it to read."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.accumulators import accumulators_text
from nonlin._backends.cpu.blocks import blocks_text
from nonlin._backends.cpu.entry import entry_text
from nonlin._backends.cpu.runtime import runtime_text

T = TypeVar("T")
_METH_FASTCALL = 0x80


def immortal(value: T) -> T:
    """Keep `value` past the interpreter's shutdown, for the sake of native threads that outlive it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def runtime() -> jit.Code:
    return immortal(jit.Code(runtime_text(jit.host())))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _entry() -> _MethodDefinition:
    text = entry_text(runtime().address("launch"), lambda name: address_of(ctypes.pythonapi[name]), jit.host())
    return immortal(_MethodDefinition(b"launch", immortal(jit.Code(text)).address("enter"), _METH_FASTCALL))


@cache
def launcher(offset: int = 0) -> Callable[..., None]:
    """See `entry`."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., None] = make(ctypes.addressof(_entry()), offset, None)
    return function


@cache
def accumulator_functions() -> jit.Code:
    return jit.Code(accumulators_text(jit.host()))


@cache
def block_runner() -> jit.Code:
    return jit.Code(blocks_text(jit.host()))


class Words:
    __slots__ = ("values",)

    def __init__(self, values: Sequence[int]) -> None:
        try:
            self.values = array("q", values)
        except OverflowError:
            raise MemoryError("Unable to allocate an array whose size takes more than 63 bits") from None

    @property
    def address(self) -> int:
        return self.values.buffer_info()[0]


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
