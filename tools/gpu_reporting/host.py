"""What a call costs the host, on a tensor so small that the device keeps up."""

from generated import table

from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._cli.bench import MODES, session, timing

_FUNCTIONS = ("relu", "silu", "gelu", "leaky_relu", "prelu", "swiglu")
_SIZE = 1024


def items(settings: Settings) -> list[Item]:
    names = settings.functions or _FUNCTIONS
    return [{"function": name, "dtype": "bfloat16", "mode": mode} for name in names for mode in MODES]


def warm(item: Item, settings: Settings) -> None:
    device.problem(item, _SIZE, settings)


def measure(item: Item, settings: Settings) -> Figures:
    problem, rounds = device.problem(item, _SIZE, settings), 1 if settings.interpreted else 9
    return session.measure(problem, ["pytorch"], rounds, timing.host_clock, on_tensors=True)


def render(results: Results) -> str:
    times = {(item["function"], item["mode"]): figures["microseconds"] for item, figures in results}

    def cell(name: str, mode: str, contender: str) -> str:
        found = times.get((name, mode), {}).get(contender)
        return "no result" if found is None else f"{found:.1f}"

    names = dict.fromkeys(name for name, _ in times)
    rows = [[name, *(cell(name, mode, each) for mode in MODES for each in ("nonlin", "pytorch"))] for name in names]
    return f"Microseconds of the host's time a call, on {_SIZE} elements of bfloat16.\n\n" + table(
        ["Function", "Forward", "PyTorch's", "With backward", "PyTorch's"], rows
    )


SECTION = Section("The host's cost", items, measure, render, alone=3, warm=warm, limit=20)
