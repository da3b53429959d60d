"""Each function's share of a copy's bandwidth, beside eager PyTorch and torch.compile."""

from statistics import median

import torch
from generated import table

from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import MODES, contenders, session
from nonlin._cli.bench.contenders import Problem
from nonlin._cli.bench.workloads import workloads

_DTYPES = ("bfloat16", "float32")
_FIRST = ("silu", "gelu", "gelu_tanh", "swiglu", "relu", "mish", "snake", "xielu", "prelu")
_CONTENDERS = ("nonlin", "pytorch", "compile")
_BYTES = 2**28  # of the output: several times any L2 cache, and long enough on the device to hide autograd's host time


def items(settings: Settings) -> list[Item]:
    names = [each.name for each in workloads(settings.functions)]
    groups = [name for name in _FIRST if name in names], [name for name in names if name not in _FIRST]
    dtypes = _DTYPES[:1] if settings.interpreted else _DTYPES
    return [{"function": n, "dtype": d, "mode": m} for group in groups for d in dtypes for n in group for m in MODES]


def _problem(item: Item, settings: Settings) -> Problem:
    if "compile" in settings.peers:
        from torch._inductor import config

        config.autotune_local_cache = False  # or it would keep a choice that it timed while the GPU was shared
    size = (2**11 if settings.interpreted else _BYTES) // getattr(torch, item["dtype"]).itemsize
    return device.problem(item, size, settings)


def warm(item: Item, settings: Settings) -> None:
    problem = _problem(item, settings)
    if "compile" in settings.peers:
        contenders.compile(problem)()


def measure(item: Item, settings: Settings) -> Figures:
    problem, rounds = _problem(item, settings), 1 if settings.interpreted else 3
    figures = session.measure(problem, settings.peers, rounds, device.clock(settings), on_tensors=True)
    *inputs, output = (each.nbytes for each in problem.tensors)
    forward = sum(inputs) + output
    moved = 2 * forward + sum(inputs) if problem.backward else forward
    return figures | {"bytes": moved, "copy_bytes": 2 * output}


def share(figures: Figures, contender: str) -> float:
    times = figures["microseconds"]
    return float(figures["bytes"] / times[contender] / (figures["copy_bytes"] / times["copy"]))


def render(results: Results) -> str:
    found = {(item["function"], item["dtype"], item["mode"]): figures for item, figures in results}

    def cell(figures: Figures | None) -> str:
        if figures is None:
            return "no result"
        timed = figures["microseconds"]
        return " / ".join(f"{100 * share(figures, each):.0f}" if each in timed else "–" for each in _CONTENDERS)

    columns = [(dtype, mode) for dtype in _DTYPES for mode in MODES]
    rows = [[name, *(cell(found.get((name, *each))) for each in columns)] for name in sorted({k[0] for k in found})]
    copy = median(each["copy_bytes"] / each["microseconds"]["copy"] for each in found.values()) / 1e3
    mebibytes = results[0][1]["copy_bytes"] / 2**21
    return (
        f"Each cell is **nonlin / eager PyTorch / `torch.compile`**, in percent of a copy's {copy:,.0f} GB/s, for an\n"
        f"output of {mebibytes:.3g} MiB. All are credited with the same bytes: a forward pass reads its inputs and\n"
        "writes its output, and a backward pass reads the inputs and a gradient and writes the inputs' gradients.\n"
        "One that keeps less than its inputs can exceed 100. A dash marks a peer that was left out, failed, or gave\n"
        "other results.\n\n"
    ) + table(["Function", *map(" ".join, columns)], rows)


SECTION = Section("Bandwidth", items, measure, render, alone=16, warm=warm)
