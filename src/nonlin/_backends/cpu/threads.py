"""How many threads a call may use, and whose they are: a framework's OpenMP team, or nonlin's own pool."""

import ctypes
import operator
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nonlin._backends.cpu import runtime as layout
from nonlin._backends.cpu import signals
from nonlin._backends.cpu.cores import default_threads
from nonlin._backends.cpu.native import Words, address_of, immortal, runtime
from nonlin._backends.cpu.writer import WORD
from nonlin._locks import ForkSafeLock, on_fork

_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads in a CPU kernel. None restores the default.

    By default a call on tensors follows ``torch.get_num_threads()``. Any other uses the cores that CPU affinity, a
    container's quota, OMP_NUM_THREADS and PyTorch, if it is loaded, all allow.
    """
    global _chosen
    if count is not None and (isinstance(count, bool) or not hasattr(count, "__index__")):
        raise TypeError(f"set_num_threads: count must be an integer or None, got {count!r}")
    if count is not None and count < 1:
        raise ValueError(f"set_num_threads: count must be at least 1, got {count}")
    _chosen = None if count is None else operator.index(count)


def get_num_threads() -> int:
    """The most threads that a CPU kernel on NumPy arrays uses."""
    return _chosen or default_threads()


class Pool:
    """Native threads, started on first need. They never take the GIL, and sleep on CPython's portable locks."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._forget_workers()
        on_fork(in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._team = self._workers = 0

    def assemble(self, wanted: int) -> tuple[int, int]:
        """(threads, the address of the team) for a call that could use `wanted` threads."""
        return self.team_of(min(wanted, get_num_threads()))

    def team_of(self, threads: int) -> tuple[int, int]:
        if self._workers < threads - 1:
            self._grow(min(threads, layout.MAX_TASKS) - 1)
        return threads, self._team

    def _grow(self, workers: int) -> None:
        """A worker is counted before its thread starts. If Ctrl-C or the system prevents that, no harm is done: a
        caller takes back whatever job has not been picked up."""
        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        allocate = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, pointer, pointer)(("PyThread_start_new_thread", api))
        serve = runtime().address("serve")
        with self._lock, signals.blocked():
            if not self._team:
                self._pool = immortal(Words([0] * (layout.POOL_HEADER + layout.MAX_TASKS * layout.WORKER_WORDS)))
                self._pool.values[layout.ACQUIRE] = address_of(acquire)
                self._pool.values[layout.RELEASE] = address_of(api.PyThread_release_lock)
                self._pool.values[layout.YIELD] = address_of(_system_yield())
                self._team = immortal(Words([self._pool.address, 0])).address
            words = self._pool.values
            while self._workers < workers:
                if not (lock := allocate()):
                    raise MemoryError
                acquire(lock, 1)
                first = layout.POOL_HEADER + self._workers * layout.WORKER_WORDS
                words[first + layout.LOCK], words[first + layout.POOL] = lock, self._pool.address
                words[first + layout.NUMBER] = self._workers + 1
                words[layout.SIZE] = self._workers = self._workers + 1
                start(serve, self._pool.address + first * WORD)


def _system_yield() -> object:
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


POOL = Pool()


class OpenMP:
    """The team of the OpenMP runtime that `library` links to. Its threads are often still spinning after a matmul,
    so they start sooner than ours would, and do not compete with them. A forked child would hang in it."""

    def __init__(self, library: str, allowed: Callable[[], int]) -> None:
        self._allowed = allowed
        self._team = 0
        if not _is_forked_child():
            with suppress(OSError, AttributeError):  # a build without OpenMP, or without GNU's entry points
                linked = ctypes.CDLL(library, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
                entries = [address_of(linked.GOMP_parallel), address_of(linked.omp_get_thread_num)]
                self._team = immortal(Words(entries)).address
        on_fork(in_child=self._abandon)

    def _abandon(self) -> None:
        self._team = 0

    def assemble(self, wanted: int) -> tuple[int, int]:
        threads = self._allowed()
        if _chosen and _chosen < threads:
            threads = _chosen
        if not self._team:
            return POOL.team_of(min(wanted, threads))
        # libgomp ends the threads that a smaller team leaves out, so it gets the size that the framework asks for.
        return threads, self._team


def _is_forked_child() -> bool:
    """Whether this process was forked, perhaps before nonlin was imported, and has not called exec since."""
    forked_without_exec = 0x40
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & forked_without_exec)
    except (OSError, ValueError, IndexError):
        return False
