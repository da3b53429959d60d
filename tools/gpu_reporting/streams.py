"""A forward and backward pass in a CUDA graph, and on a side stream."""

from collections.abc import Sequence

import torch
from generated import table

from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import contenders
from nonlin._cli.bench.contenders import Problem, Run

_FUNCTIONS = ("silu", "leaky_relu", "swiglu", "snake")  # with a number, two inputs, and a sum that needs scratch memory
_SIZE = 2**22
_DELAY = 500_000_000  # cycles: a quarter of a second, far longer than the host takes to queue both passes


def _warm_up(run: Run, x: torch.Tensor) -> torch.cuda.Stream:
    """A side stream on which a check has nothing left to allocate or load. Either could wait for the device."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        x.neg_()
        run()
    torch.cuda.synchronize()
    return stream


def _same(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(these, those, strict=True))


def _in_a_graph(run: Run, x: torch.Tensor) -> str | None:
    """The input changes after the capture, so a kernel that ran then and was not recorded leaves a stale result."""
    stream, graph = _warm_up(run, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = [each.detach() for each in run()]
    for _ in range(2):
        x.neg_()
        graph.replay()
        if not _same(captured, run()):
            return "a replay differs from a plain call"
    return None


def _on_a_side_stream(run: Run, x: torch.Tensor) -> str | None:
    """The stream changes the input after a delay, so a kernel on any other stream reads the old one."""
    stream = _warm_up(run, x)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_DELAY)
        delayed = stream.record_event()
        x.neg_()
        queued = [each.detach() for each in run()]
        waited = delayed.query()
    torch.cuda.synchronize()
    if not _same(queued, run()):
        return "a kernel did not wait for its stream"
    return "the host waited for the device" if waited else None


_CHECKS = {"CUDA graph": _in_a_graph, "side stream": _on_a_side_stream}


def items(settings: Settings) -> list[Item]:
    names = () if settings.interpreted else settings.functions or _FUNCTIONS
    return [{"function": name, "check": check} for name in names for check in _CHECKS]


def _problem(item: Item, settings: Settings) -> Problem:
    return device.problem(item | {"dtype": "bfloat16", "mode": "forward+backward"}, _SIZE, settings)


def warm(item: Item, settings: Settings) -> None:
    _problem(item, settings)


def measure(item: Item, settings: Settings) -> Figures:
    problem = _problem(item, settings)
    return {"wrong": _CHECKS[item["check"]](contenders.nonlin_on_tensors(problem)["nonlin"], problem.tensors[0])}


def render(results: Results) -> str:
    found = {(item["function"], item["check"]): figures["wrong"] or "passes" for item, figures in results}
    names = dict.fromkeys(name for name, _ in found)
    rows = [[name, *(found.get((name, check), "no result") for check in _CHECKS)] for name in names]
    return (
        "A forward and a backward pass must give the bits of a plain call when a graph replays them on new input, and\n"
        "when they are queued on a busy side stream, for which the host must not wait.\n\n"
    ) + table(["Function", "CUDA graph", "Side stream"], rows, labels=3)


SECTION = Section("Graphs and streams", items, measure, render, alone=3, warm=warm, limit=20)
