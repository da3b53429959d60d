"""A training step of whole models, and inference: eager, with nonlin's backend, with Inductor, and patched.

    python benchmarks/models.py                                    # eager and the backend
    python benchmarks/models.py --models dac --variants backend inductor patched recompute

Results are merged into benchmarks/models.json, the tables in docs/model-performance.md are rewritten from that, and
missed targets are printed. `make generate` then brings the README and its chart up to date.

Each variant has a process of its own, and they take turns step by step. Eager always runs, and a speed-up is only ever
a ratio to the steps of the same run, so figures from different runs can stand in one table.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from models_targets import Figures, misses
from models_zoo import MODELS, Task
from torch.multiprocessing.reductions import StorageWeakRef

HERE = Path(__file__).parent
MIB = 2**20
VARIANTS = "eager", "backend", "inductor", "patched", "recompute"
INFERRING = "eager", "backend", "patched"
STEADY = "steady "  # before a task that is timed once glibc has been told to keep freed memory
BACKENDS = {"backend": "nonlin", "inductor": "inductor"}


def prepare(task: Task, variant: str, *, dropout: bool = True) -> dict[str, Callable[[], None]]:
    run: Any = task.model.train()
    if variant in BACKENDS:
        run = torch.compile(run, backend=BACKENDS[variant])
    elif variant != "eager":
        from nonlin.torch import patch  # here, so that the first step pays for the import

        patch(run, recompute=variant == "recompute", dropout=dropout and variant == "recompute")

    def step() -> None:
        if not task.model.training:
            task.model.train()
        task.loss(run).backward()
        with torch.no_grad():
            for each in task.model.parameters():
                if each.grad is not None:
                    each.add_(each.grad, alpha=-1e-5)
                    each.grad = None

    def evaluate(function: Callable[[Any], object]) -> None:
        if task.model.training:
            task.model.eval()
        with torch.no_grad():
            function(run)

    found = {"step": step, "infer": partial(evaluate, task.infer or task.loss)}
    return found | ({"decode": partial(evaluate, task.decode)} if task.decode else {})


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
    """Send the figures that need no repeats, then time whatever is asked for."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    task = MODELS[model]()
    pipe.send("built")
    pipe.recv()  # the others are idle now
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # a first step with nothing compiled yet
        try:
            start = time.perf_counter()
            tasks = prepare(task, variant)
            tasks["step"]()
            pipe.send({"first_step_s": round(time.perf_counter() - start, 2), **memory(task, tasks["step"])})
        except RuntimeError as error:
            if variant != "inductor":
                raise
            pipe.send({"error": str(error).splitlines()[0]})
        while asked := pipe.recv():
            if asked.startswith(STEADY):
                from nonlin._cli.bench.timing import steady_the_allocator

                steady_the_allocator(any_size=True)
                asked = asked.removeprefix(STEADY)
            pipe.send(seconds(tasks[asked]) if asked in tasks else None)


def timed(task: str, pipes: dict[str, Connection], budget: float) -> dict[str, Figures]:
    """After one round that warms up, and compiles for inference."""

    def turn(variant: str) -> float:
        pipes[variant].send(task)
        return pipes[variant].recv()

    def ratios(peer: str, variant: str) -> list[float]:
        return [theirs / own for theirs, own in zip(times[peer], times[variant], strict=True)]

    if None in [*map(turn, pipes)]:
        return {}
    times: dict[str, list[float]] = {variant: [] for variant in pipes}
    deadline = time.perf_counter() + budget
    while len(times["eager"]) < 3 or time.perf_counter() < deadline:
        for variant, taken in times.items():
            taken.append(turn(variant))
    return {
        variant: {
            "ms": round(1000 * statistics.median(taken), 1),
            "speedup": round(statistics.median(ratios("eager", variant)), 3),
            "quartiles": [round(q, 3) for q in statistics.quantiles(ratios("eager", variant), method="inclusive")[::2]],
            "rounds": len(taken),
        }
        | ({"over_inductor": round(statistics.median(ratios("inductor", variant)), 3)} if "inductor" in times else {})
        for variant, taken in times.items()
    }


def measure(model: str, variants: list[str], budget: float) -> dict[str, Figures]:
    context = multiprocessing.get_context("spawn")  # in a forked process nonlin does not share PyTorch's threads
    pipes, workers, results = {}, [], {}
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(model, variant, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    for variant, pipe in pipes.items():
        pipe.send(True)
        results[variant] = pipe.recv()
    working = {variant: pipe for variant, pipe in pipes.items() if "error" not in results[variant]}
    inferring = {variant: pipes[variant] for variant in INFERRING if variant in pipes}
    turns = [("step", working, 1), ("infer", inferring, 0.2), ("decode", inferring, 0.2)]
    for task, among, share in [*turns, (f"{STEADY}step", working, 0.8), (f"{STEADY}infer", inferring, 0.2)]:
        for variant, figures in timed(task, among, share * budget).items():
            results[variant][task] = figures
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    for variant in working:
        results[variant] |= {
            "load_average": round(os.getloadavg()[0], 1),
            "threads": torch.get_num_threads(),
            "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
        }
    from nonlin._cli.bench.session import host  # not at the top, where each worker would import nonlin early

    results["eager"] |= {"title": MODELS[model].__doc__, "hardware": host()}
    return results


def rewrite(page: Path, results: dict[str, dict[str, Figures]]) -> None:
    sys.path.insert(0, str(HERE.parent / "tools"))
    from generated import replace_section
    from reporting.models import sections

    for name, text in sections(results).items():
        replace_section(page, name, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="none: just rewrite the page")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["backend"])
    parser.add_argument(
        "--seconds", type=float, default=15, help="of timing for each model; at least 3 steps are timed"
    )
    parser.add_argument("--json", type=Path, default=HERE / "models.json")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "model-performance.md")
    options = parser.parse_args()

    results = json.loads(options.json.read_text(encoding="utf-8")) if options.json.exists() else {}
    variants = [variant for variant in VARIANTS if variant == "eager" or variant in options.variants]
    for model in options.models:
        measured, kept = measure(model, variants, options.seconds), results.setdefault(model, {})
        for variant, figures in measured.items():
            print(model, variant, figures, flush=True)
        for miss in misses(model, measured):
            print(model, "misses a target:", miss, flush=True)
        if "backend" not in variants and "eager" in kept:
            del measured["eager"]  # the eager column stays the one that the backend was timed beside
        kept |= measured
        options.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    rewrite(options.page, results)


if __name__ == "__main__":
    main()
