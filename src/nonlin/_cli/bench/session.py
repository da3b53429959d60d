"""One run of the benchmark: choose the peers, check that results agree, time, and describe the machine."""

import argparse
import importlib.util
import itertools
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nonlin
from nonlin._backends.cpu import jit
from nonlin._backends.cpu.availability import can_compile
from nonlin._cli.bench import MODES, contenders, report, timing
from nonlin._cli.bench.contenders import PEERS, Problem
from nonlin._cli.bench.layers import Layer
from nonlin._cli.bench.workloads import chosen
from nonlin._extras import optional

# Relative to the largest result. Peers round every intermediate of a composed form to the dtype.
_AGREEMENT = {"float64": 1e-6, "float32": 1e-4, "float16": 2e-2, "bfloat16": 6e-2}
_COMPARED = 1 << 17  # elements, which include every value of the repeating input
_HAVE_LAYERS = ("pytorch", "compile")


def _peers(args: argparse.Namespace, only_layers: bool) -> list[str]:
    installed = [name for name, (_, modules) in PEERS.items() if all(map(importlib.util.find_spec, modules))]
    usable = installed if args.device == "cpu" else ["pytorch", "compile"]
    if args.peers is None and only_layers:
        return [name for name in usable if name in _HAVE_LAYERS]
    if args.peers is None:
        return [name for name in usable if name != "compile" or args.device != "cpu"]
    for name in args.peers:
        if name not in usable:
            raise ValueError(
                f"bench: a peer must be installed and run on {args.device} ({', '.join(usable)}), got {name}"
            )
    return list(args.peers)


def _sample(array: Any) -> Any:
    if hasattr(array, "detach"):
        return array.detach().flatten()[:_COMPARED].double().cpu().numpy()
    return np.asarray(array).ravel()[:_COMPARED].astype(np.float64)


def disagreement(ours: Sequence[Any], theirs: Sequence[Any], dtype: str) -> str | None:
    """One element in a hundred may differ in 16 bits, where rounding moves a composed form's kinks."""
    for index, (a, b) in enumerate(zip(map(_sample, ours), map(_sample, theirs), strict=True)):
        differing = ~(np.abs(a - b) <= _AGREEMENT[dtype] * np.abs(a).max())
        if differing.mean() > (0.01 if dtype.endswith("16") else 0):
            return f"its {'gradient' if index else 'output'} differs from nonlin's by {np.abs(a - b).max():.2g}"
    return None


def layer_disagreement(ours: Sequence[Any], theirs: Sequence[Any], dtype: str, is_random: bool) -> str | None:
    """By the norm of the difference, since one element across a kink shows in a weight's whole gradient. Draws differ,
    so for those only the norms themselves can agree, within their scatter."""
    for index, (a, b) in enumerate(zip(map(_sample, ours), map(_sample, theirs), strict=True)):
        gap = abs(np.linalg.norm(a) - np.linalg.norm(b)) if is_random else np.linalg.norm(a - b)
        allowed = (0.2 if dtype.endswith("16") else 0.01) + is_random * 3 / np.sqrt(a.size)
        if not gap <= allowed * np.linalg.norm(a):
            return f"its {'gradient' if index else 'output'} differs from nonlin's by {gap / np.linalg.norm(a):.0%}"
    return None


def measure(
    problem: Problem, peers: Sequence[str], rounds: int, clock: timing.Clock, *, on_tensors: bool
) -> dict[str, Any]:
    runs = (contenders.nonlin_on_tensors if on_tensors else contenders.nonlin_on_arrays)(problem)
    ours, dropped = runs["nonlin"](), {}
    for run in runs.values():
        run()
    differs: Callable[..., str | None] = disagreement
    if isinstance(problem.workload, Layer):
        differs = partial(layer_disagreement, is_random=problem.workload.is_random)
        peers = [name for name in peers if name in _HAVE_LAYERS]
    for name in peers:
        try:
            peer = PEERS[name][0](problem)
            reason = peer and differs(ours, peer(), problem.g.dtype.name)
        except Exception as error:  # a peer that lacks a dtype, or a compiler, fails in a way of its own
            peer, reason = None, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        if reason:
            dropped[name] = reason
        elif peer is not None:
            runs[name] = peer
    del ours
    seconds = timing.interleaved(runs, rounds, clock)
    return {"microseconds": {name: float(f"{each * 1e6:.4g}") for name, each in seconds.items()}, "dropped": dropped}


def processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def host() -> str:
    return f"{processor()} ({f'{jit.host().cpu}, {jit.host().name}' if can_compile() else 'portable backend'})"


def _prepare_gpu(device: str, sizes: Sequence[int]) -> str:
    torch = optional("torch", "torch", "bench --device")
    if device.partition(":")[0] != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"bench: device must be cpu, or cuda where PyTorch finds a GPU, got {device!r}")
    torch.cuda.set_device(torch.device(device).index or 0)
    properties = torch.cuda.get_device_properties()
    if 2 * min(sizes) <= properties.L2_cache_size:
        print(
            f"nonlin: inputs that fit the L2 cache ({properties.L2_cache_size} bytes) overstate speed", file=sys.stderr
        )
    return str(properties.name)


def run(args: argparse.Namespace) -> dict[str, Any]:
    workloads, on_cpu = chosen(args.functions), args.device == "cpu"
    layers = [each for each in workloads if isinstance(each, Layer)]
    only_layers = len(layers) == len(workloads)
    sizes = args.sizes or ([2**26] if not on_cpu else [2**21] if only_layers else [2**10, 2**16, 2**20, 2**24])
    dtypes = args.dtype or (["float32", "bfloat16"] if only_layers else ["float32"])
    modes = args.modes or (MODES[1:] if only_layers else MODES)
    hardware = host() if on_cpu else _prepare_gpu(args.device, sizes)
    peers, threads = _peers(args, only_layers), args.threads or nonlin.get_num_threads()
    on_tensors = not on_cpu or "pytorch" in peers or "compile" in peers
    if MODES[1] in modes and any(each.is_random for each in layers):  # only autograd differentiates a draw
        on_tensors = bool(optional("torch", "torch", "bench with dropout's gradient"))
    clock = timing.host_clock if on_cpu else timing.device_clock
    timing.steady_the_allocator()
    nonlin.set_num_threads(threads)
    if on_tensors:
        importlib.import_module("torch").set_num_threads(threads)

    rows, cells = [], list(itertools.product(dtypes, workloads, sizes))
    for dtype, workload, size in report.progress(
        cells, lambda cell: f"{cell[1].name} {cell[0]} {report.count(cell[2])}"
    ):
        arrays, g = workload.arrays(size, dtype)
        for mode in modes:
            problem = Problem(workload, arrays, g, mode != "forward", args.device, threads, args.fast)
            with np.errstate(all="ignore"):
                measured = measure(problem, peers, args.rounds, clock, on_tensors=on_tensors)
            rows.append({"function": workload.name, "dtype": dtype, "size": size, "mode": mode, **measured})
    modules = ["nonlin", "llvmlite", *(PEERS[name][1][0] for name in peers)]
    return {
        "hardware": hardware,
        "device": args.device,
        "threads": threads,
        "arrays": "torch" if on_tensors else "numpy",
        "versions": {name: str(importlib.import_module(name).__version__) for name in modules},
        "rows": rows,
    }
