"""Run jobs in other processes, so that an exception, a crash, a hang or a broken CUDA context loses one job."""

import faulthandler
import json
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from gpu_reporting import Item, Settings

Outcome = dict[str, Any]  # a status, and figures or an error


class Job(NamedTuple):
    function: Callable[[Item, Settings], object]
    item: Item
    limit: float  # seconds, not counting a worker's start


def _serve(pipe: Connection, settings: Settings) -> None:
    os.setsid()  # so that a compiler which it started ends with it
    faulthandler.enable()
    from gpu_reporting import device

    with device.entered(settings), suppress(EOFError):
        while True:
            job = pipe.recv()
            pipe.send(None)
            faulthandler.dump_traceback_later(0.95 * job.limit)  # shows where it hangs
            try:
                figures = json.loads(json.dumps(job.function(job.item, settings), allow_nan=False))
                device.synchronize(settings)  # a kernel's fault belongs to the job that launched it
                outcome = {"status": "wrong" if figures and figures.get("wrong") else "ok", "figures": figures}
            except Exception as error:
                summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                outcome = {"status": "error", "error": summary, "traceback": traceback.format_exc()[-4000:]}
            usable = device.reset(settings)
            faulthandler.cancel_dump_traceback_later()
            pipe.send((outcome, usable))


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings))
        self.process.start()
        theirs.close()
        self.usable = True

    def begin(self, number: int, job: Job) -> None:
        self.number, self.limit, self.started = number, job.limit, math.inf
        with suppress(OSError):  # `outcome` will find that it has died
            self.pipe.send(job)

    def outcome(self) -> Outcome | None:
        """None while the job runs."""
        try:
            while self.pipe.poll():
                if (message := self.pipe.recv()) is None:
                    self.started = time.monotonic()
                    continue
                outcome, self.usable = message
                return {**outcome, "seconds": round(time.monotonic() - self.started, 2)}
        except (EOFError, OSError):
            self.usable = False
            self.process.join(2)
            return {"status": "crash", "error": f"its process ended with status {self.process.exitcode}"}
        if time.monotonic() < self.started + self.limit:
            return None
        self.usable = False
        return {"status": "timeout", "error": f"no end after {self.limit:g} s"}


def _end(workers: list[_Worker]) -> None:
    """A process that is stuck in the driver may not die, so the wait is limited."""
    for worker in workers:
        with suppress(ProcessLookupError):  # it may not have its group yet
            os.killpg(worker.process.pid, signal.SIGKILL)
        worker.process.kill()
        worker.pipe.close()
    deadline = time.monotonic() + 5
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))


class Pool:
    """Workers are kept from one `run` to the next, since importing PyTorch takes seconds."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def close(self) -> None:
        _end(self._idle + self._busy)
        self._idle, self._busy = [], []

    def run(self, jobs: Iterable[Job], size: int, deadline: float) -> Iterator[tuple[int, Outcome]]:
        """Each job's number and outcome, as it ends. Those that the deadline stops or precedes have none."""
        _end(self._idle[size:])
        del self._idle[size:]
        waiting = deque(enumerate(jobs))
        while (waiting or self._busy) and time.monotonic() < deadline:
            while waiting and len(self._busy) < size:
                self._busy.append(self._idle.pop() if self._idle else _Worker(self._settings))
                self._busy[-1].begin(*waiting.popleft())
            wait([worker.pipe for worker in self._busy], timeout=0.25)
            for worker in list(self._busy):
                if (outcome := worker.outcome()) is not None:
                    self._busy.remove(worker)
                    if worker.usable:
                        self._idle.append(worker)
                    else:
                        _end([worker])
                    yield worker.number, outcome
        _end(self._busy)
        self._busy = []
