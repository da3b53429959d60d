"""Stop a traced forward before it does anything that a replay would leave out, or reads what no guard covers."""

from __future__ import annotations

import dis
import functools
import gc
import logging
import math
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import overrides

from nonlin._frontends.torch.private import on_a_new_thread
from nonlin.torch._patching.operations import FUNCTIONS

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)

_PURE = {
    *(isinstance, getattr, hasattr, len, min, max, abs, pow, torch.tensor),
    *(overrides.has_torch_function, overrides.has_torch_function_unary, overrides.has_torch_function_variadic),
    *filter(callable, vars(math).values()),
}
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR", "IMPORT_NAME")
_OWN_BACKWARD = "it has a backward pass of its own"
_BOUNDARIES: set[types.CodeType] = set()


class Refusal(BaseException):
    """Why a module is left alone. Not an Exception, so that no library on the way up takes it for its own."""


class Fault(BaseException):
    """Carries an error of nonlin's own past the traced code, in which a `hasattr` could swallow it."""


def runs_the_module(function: F) -> F:
    """Marks a function that only runs the module's code, or raises what Python would."""
    _BOUNDARIES.add(function.__code__)
    return function


def is_the_modules(error: Exception) -> bool:
    """Whether an error is the module's and not nonlin's, by the last function of this package that it came through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next(frame for frame in reversed(frames) if frame.f_globals.get("__package__") == __package__)
    return last.f_code in _BOUNDARIES or isinstance(error, ReferenceError)  # a dead proxy raises wherever it is seen


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> tuple[str | None, list[tuple[str, str | None]]]:
    """What is wrong with a function, if anything, and each global that it reads, with the attribute taken of it."""
    pairs = list(pairwise(dis.get_instructions(code)))
    fault = "has a try or a with block" if code.co_exceptiontable else None
    for before, each in pairs:
        if each.opname in _WRITES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars):
            fault = "changes state"
        elif each.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None):
            fault = "compares with `is`"  # which a symbol cannot intercept
    loads = [(each, after) for each, after in pairs if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF")]
    return fault, [
        (each.argval, after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else None) for each, after in loads
    ]


def _outside_values(frame: types.FrameType) -> Iterator[tuple[str, Any, Any]]:
    """(name, value, namespace) for what a function takes from its globals and, with no namespace, from its closure."""
    code = frame.f_code
    for name, attribute in _read(code)[1]:
        if name in code.co_freevars:
            yield name, frame.f_locals.get(name), None
        elif name in frame.f_globals and name not in code.co_cellvars:
            value = frame.f_globals[name]
            yield name, value, frame.f_globals
            if isinstance(value, types.ModuleType | type) and attribute:
                yield attribute, vars(value).get(attribute), vars(value)


def _hands_over(frame: types.FrameType) -> bool:
    """Whether it is on the way from one of PyTorch's Python functions to `__torch_function__`."""
    return frame.f_globals is vars(overrides) and frame.f_code.co_name == "handle_torch_function"


class Watch:
    """A profiler that sees each function before it runs. The tracer's own, and all below them, are exempt."""

    def __init__(self, exempt: dict[str, Any]) -> None:
        self._exempt = exempt  # the tracer's globals
        self._inside: types.FrameType | None = None
        self.builtin: Any = None  # the C function that the traced code is in
        self.globals: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # (namespace, name, value) of constants read

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        try:
            self._see(frame, event, arg)
        except Exception as error:
            raise Fault from error

    def _see(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if self._inside is not None:
            if event == "return" and frame is self._inside:
                self._inside = None
        elif event == "call":
            if frame.f_globals is self._exempt or _hands_over(frame):
                self._inside = frame
            else:
                self._check(frame)
        elif event == "c_call" and frame.f_globals is not globals():
            if isinstance(arg.__self__, type) and issubclass(arg.__self__, torch.autograd.Function):
                refuse(_OWN_BACKWARD)
            if arg not in _PURE and arg not in FUNCTIONS:
                refuse(f"it calls {arg.__name__}")
            self.builtin = arg
        else:
            self.builtin = None

    def _check(self, frame: types.FrameType) -> None:
        if frame.f_globals is vars(torch.nn.functional):
            return
        if frame.f_globals is vars(torch.autograd.function):
            refuse(_OWN_BACKWARD)
        if fault := _read(frame.f_code)[0]:
            refuse(f"its {frame.f_code.co_name} {fault}")
        for name, value, namespace in _outside_values(frame):
            if name == "random":  # NumPy's generators are compiled in a way that no profiler sees
                refuse("it draws random numbers")
            if not isinstance(value, (*CONSTANTS, *CODE, functools.partial, logging.Logger, np.ufunc)):
                refuse(f"it uses {name}, an object outside the module")
            elif namespace is not None and isinstance(value, CONSTANTS):
                self.globals[id(namespace), name] = namespace, name, value

    @runs_the_module
    def run(self, function: Callable[..., T], *args: Any) -> T:
        self._inside = None
        sys.setprofile(self)
        try:
            return function(*args)
        finally:
            sys.setprofile(None)

    @runs_the_module
    def nested(self, function: Callable[..., T], *args: Any) -> T:
        """Watch a call that the tracer makes from within `run`."""
        inside, self._inside = self._inside, None
        result = function(*args)
        self._inside = inside
        return result


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


def isolated(function: Callable[[], T]) -> T:
    """Call it on a new thread, which has none of the caller's profiler, torch modes or compiler, and with the garbage
    collector off, whose finalizers the watch would take for the traced code."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return on_a_new_thread(function)
    finally:
        if collecting:
            gc.enable()
