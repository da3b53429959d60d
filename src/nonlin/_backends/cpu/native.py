"""The runtime, loaded once, and words in memory for it to read."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from nonlin._backends.cpu import jit
from nonlin._backends.cpu.runtime import add_rows_text, runtime_text

T = TypeVar("T")


def immortal(value: T) -> T:
    """Keep `value` past the interpreter's shutdown, for the sake of native threads that outlive it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def runtime() -> jit.Code:
    return immortal(jit.Code(runtime_text(jit.host())))


@cache
def launcher() -> Callable[[bytes], None]:
    """ctypes releases the GIL for the length of the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(runtime().address("launch"))


@cache
def row_adder() -> Callable[[int, int, int], None]:
    """NumPy's own sum would follow the caller's rounding and flush-to-zero modes."""
    code = immortal(jit.Code(add_rows_text(jit.host())))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 3)(code.address("add_rows"))


class Words:
    def __init__(self, values: Sequence[int]) -> None:
        self.values = (ctypes.c_int64 * len(values))(*values)
        self.address = ctypes.addressof(self.values)


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
