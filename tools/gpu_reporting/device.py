"""What sections need of a GPU, or of Triton's interpreter in its place."""

import gc
import importlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import PackageNotFoundError, version
from unittest import mock

import torch

import nonlin
from gpu_reporting import Figures, Item, Settings
from nonlin._backends.gpu.launch import Launch
from nonlin._cli.bench import contenders, session, timing
from nonlin._cli.bench.contenders import Problem
from nonlin._cli.bench.workloads import workloads
from nonlin._frontends.torch import devices

_DRAWN = 2**17  # elements of a large input that come from the host. The others repeat them.


@contextmanager
def entered(settings: Settings) -> Iterator[None]:
    """Around all of a worker's jobs."""
    nonlin.set_num_threads(1)
    with devices.interpreting() if settings.interpreted else nullcontext():
        yield


def describe(_: Item, settings: Settings) -> Figures:
    if not settings.interpreted and not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU")
    versions = {"Python": platform.python_version(), "nonlin": nonlin.__version__, "PyTorch": str(torch.__version__)}
    versions["Triton"] = importlib.import_module("triton").__version__
    for name in ("NumPy", "transformers"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    gpu = None if settings.interpreted else torch.cuda.get_device_name()
    return {"gpu": gpu, "host": session.processor(), "versions": versions}


def synchronize(settings: Settings) -> None:
    if not settings.interpreted:
        torch.cuda.synchronize()


def clock(settings: Settings) -> timing.Clock:
    return timing.host_clock if settings.interpreted else timing.device_clock


def reset(settings: Settings) -> bool:
    """Give back a job's memory. Returns whether the process can take another job.

    A kernel's fault breaks the context. A failed capture may leave its stream current, or the generator unusable.
    """
    try:
        torch.rand(1, device=settings.device).item()
        if settings.interpreted:
            return True
        if torch.cuda.memory_allocated() > 2**30:  # a collection takes a good part of a second
            gc.collect()
        torch.cuda.empty_cache()
        return bool(torch.cuda.current_stream() == torch.cuda.default_stream())
    except Exception:
        return False


@contextmanager
def launching() -> Iterator[list[Launch]]:
    """Gathers nonlin's launches, and raises if there are none: the portable backend must not pass for its kernels."""
    launched, run = [], Launch.run

    def counted(launch: Launch, *arguments: object) -> None:
        launched.append(launch)
        run(launch, *arguments)

    with mock.patch.object(Launch, "run", counted):
        yield launched
    if not launched:
        raise RuntimeError("nonlin launched no Triton kernel")


def problem(item: Item, size: int, settings: Settings) -> Problem:
    """The benchmark's problem for an item's function, dtype and mode. nonlin has run it once, so it is compiled."""
    (workload,), drawn = workloads([item["function"]]), min(size, _DRAWN)
    found = Problem(workload, *workload.arrays(drawn, item["dtype"]), item["mode"] != "forward", settings.device, 1)
    found.tensors = [each.repeat(1, 1, size // drawn) if each.ndim == 3 else each for each in found.tensors]
    with launching():
        contenders.nonlin_on_tensors(found)["nonlin"]()
    return found
