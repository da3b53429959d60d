"""How many threads a call may use, and whose they are: a framework's OpenMP team, or nonlin's own pool."""

import ctypes
import math
import operator
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from nonlin._backends.cpu import runtime as layout
from nonlin._backends.cpu.native import Words, address_of, immortal, runtime
from nonlin._backends.cpu.writer import WORD
from nonlin._locks import ForkSafeLock

_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads in a CPU kernel. None restores the default.

    By default a call on tensors follows ``torch.get_num_threads()``. Any other uses the cores that CPU affinity, a
    container's quota and OMP_NUM_THREADS allow.
    """
    global _chosen
    if count is not None and (isinstance(count, bool) or not hasattr(count, "__index__")):
        raise TypeError(f"set_num_threads: count must be an integer or None, got {count!r}")
    if count is not None and count < 1:
        raise ValueError(f"set_num_threads: count must be at least 1, got {count}")
    _chosen = None if count is None else operator.index(count)


def get_num_threads() -> int:
    """The most threads that a CPU kernel on NumPy arrays uses."""
    return _chosen or min(_affinity(), _fixed_limit())


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that this process's control groups allow, of version 2 or 1."""
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[-1].lstrip("/")) for line in membership.read_text().splitlines()]
    least = math.inf
    for group in {each for own in groups for each in (own, *own.parents)}:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / "cpu.cfs_quota_us", root / "cpu" / group / "cpu.cfs_period_us"],
        ):
            with suppress(OSError, ValueError):  # no such group, or "max"
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                least = min(least, allowed / period if allowed > 0 else math.inf)
    return least


@cache
def _fixed_limit() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limit = int(requested) if requested.isdecimal() and int(requested) else layout.MAX_TASKS
    return math.ceil(min(limit, quota()))


class Pool:
    """Native threads, started on first need. They never take the GIL, and sleep on CPython's portable locks."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._team: Words | None = None
        self._workers = 0

    def assemble(self, wanted: int) -> tuple[int, int]:
        """(threads, the address of the team) for a call that could use `wanted` threads."""
        return self.team_of(min(wanted, get_num_threads()))

    def team_of(self, threads: int) -> tuple[int, int]:
        if threads == 1:
            return 1, 0
        if self._workers < threads - 1:
            self._grow(threads - 1)
        assert self._team is not None
        return min(threads, self._workers + 1), self._team.address

    def _grow(self, workers: int) -> None:
        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        allocate = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(ctypes.c_long, pointer, pointer)(("PyThread_start_new_thread", api))
        serve = runtime().address("serve")
        with self._lock:
            if self._team is None:
                self._pool = immortal(Words([0] * (layout.POOL_HEADER + layout.MAX_TASKS * layout.WORKER_WORDS)))
                self._pool.values[1:3] = [address_of(acquire), address_of(api.PyThread_release_lock)]
                self._team = immortal(Words([self._pool.address, 0]))
            words = self._pool.values
            while self._workers < workers:
                first = layout.POOL_HEADER + self._workers * layout.WORKER_WORDS
                acquire(lock := allocate(), 1)
                words[first + layout.LOCK], words[first + layout.POOL] = lock, self._pool.address
                words[first + layout.NUMBER] = self._workers + 1
                if start(serve, self._pool.address + first * WORD) == -1:
                    return  # the system refuses more threads; those that we have will do
                words[0] = self._workers = self._workers + 1


POOL = Pool()


class OpenMP:
    """The team of the OpenMP runtime that `library` links to. Its threads are often still spinning after a matmul,
    so they start sooner than ours would, and do not compete with them. A forked child would hang in it."""

    def __init__(self, library: Path, allowed: Callable[[], int]) -> None:
        self._allowed = allowed
        self._team: Words | None = None
        if not _is_forked_child():
            with suppress(OSError, AttributeError):  # a build without OpenMP, or without GNU's entry points
                linked = ctypes.CDLL(str(library), mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
                self._team = Words([address_of(linked.GOMP_parallel), address_of(linked.omp_get_thread_num)])
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        self._team = None

    def assemble(self, wanted: int) -> tuple[int, int]:
        allowed = self._allowed()
        threads = min(allowed, _chosen or allowed)
        if self._team is None:
            return POOL.team_of(min(wanted, threads))
        # libgomp ends the threads that a smaller team leaves out, so it gets the size that the framework asks for.
        return threads, self._team.address


def _is_forked_child() -> bool:
    """Whether this process was forked, perhaps before nonlin was imported, and has not called exec since."""
    forked_without_exec = 0x40
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & forked_without_exec)
    except (OSError, ValueError, IndexError):
        return False
