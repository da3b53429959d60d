"""One training step of whole models: eager, patched, patched with recompute, and under torch.compile.

    python benchmarks/models.py                                   # all but torch.compile, in about 3 minutes
    python benchmarks/models.py --models dac --variants compile

Results are merged into benchmarks/models.json, and the tables in docs/models.md are rewritten from that. Each variant
has a process of its own, and they take turns step by step. Eager always runs, and a speed-up is only ever a ratio to
the eager steps of the same run, so figures from different runs can stand in one table.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from models_zoo import MODELS, Task
from torch.multiprocessing.reductions import StorageWeakRef

HERE = Path(__file__).parent
VARIANTS = ("eager", "patched", "recompute", "compile")
MIB = 2**20

Figures = dict[str, Any]


def prepare(task: Task, variant: str) -> Callable[[], None]:
    run: Any = task.model.train()
    if variant == "compile":
        run = torch.compile(run)
    elif variant != "eager":
        from nonlin.torch import patch  # here, so that the first step pays for the import

        patch(run, recompute=variant == "recompute")

    def step() -> None:
        task.loss(run).backward()
        with torch.no_grad():
            for each in task.model.parameters():
                if each.grad is not None:
                    each.add_(each.grad, alpha=-1e-5)
                    each.grad = None

    return step


def memory(task: Task, step: Callable[[], None]) -> Figures:
    """Bytes saved for backward, parameters aside, and the most that the step's tensors take at once."""
    weights = {StorageWeakRef(each.untyped_storage()) for each in task.model.parameters()}
    saved: dict[StorageWeakRef, int] = {}  # an address could be used twice

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.profiler.profile(profile_memory=True) as profile:  # noqa: SIM117
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            step()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return {
        "saved_mib": round(sum(size for storage, size in saved.items() if storage not in weights) / MIB, 1),
        "peak_mib": round(max(itertools.accumulate(size for _, size in events)) / MIB, 1),
    }


def seconds(function: Callable[[], None]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def work(model: str, variant: str, pipe: Connection) -> None:
    """Send the figures that need no repeats, then time a step whenever asked."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    task = MODELS[model]()
    pipe.send("built")
    pipe.recv()  # the others are idle now
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # a first step with nothing compiled yet
        try:
            start = time.perf_counter()
            step = prepare(task, variant)
            step()
            pipe.send({"first_step_s": round(time.perf_counter() - start, 2), **memory(task, step)})
        except RuntimeError as error:
            if variant != "compile":
                raise
            pipe.send({"error": str(error).splitlines()[0]})
        while pipe.recv():
            pipe.send(seconds(step))


def measure(model: str, variants: list[str], budget: float) -> dict[str, Figures]:
    context = multiprocessing.get_context("spawn")  # in a forked process nonlin does not share PyTorch's threads
    pipes, workers, results = {}, [], {}
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(model, variant, theirs)))
        workers[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    for variant, pipe in pipes.items():
        pipe.send(True)
        results[variant] = pipe.recv()
    times: dict[str, list[float]] = {variant: [] for variant in variants if "error" not in results[variant]}
    deadline = time.perf_counter() + budget
    while len(times["eager"]) < 3 or time.perf_counter() < deadline:
        for variant, taken in times.items():
            pipes[variant].send(True)
            taken.append(pipes[variant].recv())
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    for variant, taken in times.items():
        ratios = [eager / own for eager, own in zip(times["eager"], taken, strict=True)]
        results[variant] |= {
            "step_ms": round(1000 * statistics.median(taken), 1),
            "speedup": round(statistics.median(ratios), 3),
            "speedup_quartiles": [round(each, 3) for each in statistics.quantiles(ratios, method="inclusive")[::2]],
            "steps": len(taken),
            "load_average": round(os.getloadavg()[0], 1),
            "threads": torch.get_num_threads(),
            "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
        }
    return results


def _mark(figures: Figures) -> str:
    """Flags a time that was taken while other work competed for the cores."""
    return " †" if figures["load_average"] > figures["threads"] + 1 else ""


def _speedup(figures: Figures) -> str:
    low, high = figures["speedup_quartiles"]
    return f"{figures['speedup']:.2f}× ({low:.2f}–{high:.2f})"


def table(results: dict[str, dict[str, Figures]], cell: Callable[[str, Figures], str]) -> str:
    rows = [["Model", "Eager", "Patched", "With recompute", "`torch.compile`"], ["---", *["---:"] * len(VARIANTS)]]
    for model in MODELS:
        found = [(variant, results.get(model, {}).get(variant)) for variant in VARIANTS]
        cells = [
            "not measured" if each is None else "fails" if "error" in each else cell(variant, each)
            for variant, each in found
        ]
        rows.append([str(MODELS[model].__doc__).replace("*", r"\*"), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def rewrite(page: Path, results: dict[str, dict[str, Figures]]) -> None:
    cells: dict[str, Callable[[str, Figures], str]] = {
        "step": lambda name, each: (f"{each['step_ms']:.0f} ms" if name == "eager" else _speedup(each)) + _mark(each),
        "memory": lambda _, each: f"{each['saved_mib']:.0f} / {each['peak_mib']:.0f}",
        "first-step": lambda _, each: f"{each['first_step_s']:.1f}" + _mark(each),
    }
    text = page.read_text(encoding="utf-8")
    for name, cell in cells.items():
        before, _, after = re.split(rf"(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", text, maxsplit=1, flags=re.S)
        text = before + table(results, cell) + after
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="none: just rewrite the page")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each model; at least 3 steps are timed")
    parser.add_argument("--json", type=Path, default=HERE / "models.json")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "models.md")
    options = parser.parse_args()

    results = json.loads(options.json.read_text(encoding="utf-8")) if options.json.exists() else {}
    variants = [variant for variant in VARIANTS if variant == "eager" or variant in options.variants]
    for model in options.models:
        measured, kept = measure(model, variants, options.seconds), results.setdefault(model, {})
        for variant, figures in measured.items():
            print(model, variant, figures, flush=True)
        if "patched" not in variants and "eager" in kept:
            del measured["eager"]  # the eager column stays the one that the patched column was timed beside
        kept |= measured
        options.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    rewrite(options.page, results)


if __name__ == "__main__":
    main()
