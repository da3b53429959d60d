"""Time several functions in turns, so that a noisy machine treats them alike."""

import ctypes
import platform
from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter, process_time, sleep

Timed = Callable[[], object]
Clock = Callable[[Timed, int], float]

_SETTLE = 0.004  # seconds of untimed calls, which wake the threads and warm the caches
_LONGEST_SPIN = 0.5
_TURN = 0.012
_SAMPLE = 0.0002  # calls shorter than this are timed in batches


def steady_the_allocator(*, any_size: bool = False) -> None:
    """Have glibc keep freed blocks below 32 MiB, or of any size. Left alone, it returns them to the system or not by
    the accidents of the heap, and the page faults make any contender's time two or three times as long, at random."""
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(*(mmap_max, 0) if any_size else (mmap_threshold, 32 << 20))
        mallopt(trim_threshold, -1 if any_size else 1 << 30)


def host_clock(f: Timed, calls: int) -> float:
    start = perf_counter()
    for _ in range(calls):
        f()
    return (perf_counter() - start) / calls


def device_clock(f: Timed, calls: int) -> float:
    """Events on PyTorch's current stream. An untimed call keeps the device busy while the first is being launched."""
    import torch

    calls = max(calls, 10)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    f()
    start.record()
    for _ in range(calls):
        f()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def _wait_for_idle_threads() -> None:
    """Each library's workers spin for a while after its last call, and would take cores from the next contender."""
    deadline = perf_counter() + _LONGEST_SPIN
    while perf_counter() < deadline:
        used = process_time()
        sleep(0.005)  # a running thread's time is booked at each tick of the kernel, 4 ms apart or less
        if process_time() - used < 0.001:
            return


def _turn(f: Timed, clock: Clock) -> float:
    _wait_for_idle_threads()
    deadline = perf_counter() + _SETTLE
    estimate = clock(f, 1)
    if estimate > 4 * _TURN:  # too long for a cold start to matter
        return estimate
    while perf_counter() < deadline:
        estimate = clock(f, 1)
    calls, deadline = max(int(_SAMPLE / estimate), 1), perf_counter() + _TURN
    samples = [clock(f, calls)]
    while perf_counter() < deadline:
        samples.append(clock(f, calls))
    return median(samples)


def interleaved(functions: Mapping[str, Timed], rounds: int, clock: Clock = host_clock) -> dict[str, float]:
    """Seconds a call: the median over `rounds` turns of each turn's median."""
    turns = [{name: _turn(f, clock) for name, f in functions.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in functions}
