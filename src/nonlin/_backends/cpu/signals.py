"""Keep signals away from native code that cannot take them."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGACTION_BYTES = 256  # more than any system's struct


def _replace_python_handler(number: int, handler: Handler) -> None:
    """`signal.signal` also replaces the native handler and its flags, which may be another library's."""
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    sigaction, native = ctypes.PyDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, native)
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, native, None)


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run Python's signal handlers only afterwards. An exception at an arbitrary point in llvmlite, as from Ctrl-C, can
    leave its lock held or have it free an object twice."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Handler] = {n: h for n in range(1, signal.NSIG) if callable(h := signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived[number] = frame
        else:  # another signal has interrupted the restoring
            handlers[number](number, frame)

    try:
        for number in handlers:
            _replace_python_handler(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            _replace_python_handler(number, handler)
        _deliver([(handlers[number], number, frame) for number, frame in arrived.items()])


def _deliver(pending: list[tuple[Handler, int, FrameType | None]]) -> None:
    if pending:
        handler, number, frame = pending[0]
        try:
            handler(number, frame)
        finally:
            _deliver(pending[1:])


@contextmanager
def blocked() -> Iterator[None]:
    """For starting a thread, which inherits the mask. It must not take a signal that the program means to wait for."""
    if sys.platform == "win32":
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}  # left for faulthandler to report
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
