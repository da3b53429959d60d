"""Values and gradients on the device against those of the CPU backend."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from generated import table

import nonlin
from gpu_reporting import Figures, Item, Results, Section, Settings, device
from nonlin._backends.cpu.availability import can_compile
from nonlin._cli.bench.contenders import Problem
from nonlin._cli.bench.workloads import CHANNELS, Workload, workloads

_DTYPES = ("bfloat16", "float32", "float16", "float64")
_ORDINARY = CHANNELS // 2  # channels whose tiles take a kernel's usual form, and whose sums are finite
_LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "contiguous": lambda a: a,
    "misaligned": lambda a: a[..., 1:],
    "strided": lambda a: a[..., ::2],
    "ragged": lambda a: a.reshape(1, 1, -1)[..., :-3],
}
_IN_EVERY_LAYOUT = ("silu", "swiglu")
_SUMMING = ("prelu", "snake")


def items(settings: Settings) -> list[Item]:
    def layouts(name: str) -> Sequence[str]:
        return list(_LAYOUTS)[: 4 if name in _IN_EVERY_LAYOUT else 3 if name in _SUMMING else 1]

    names = [each.name for each in workloads(settings.functions)]
    dtypes = _DTYPES[:2] if settings.interpreted else _DTYPES
    return [{"function": n, "dtype": d, "layout": layout} for d in dtypes for n in names for layout in layouts(n)]


def _whole_line(dtype: Any, count: int) -> Any:
    """Every value of a 16-bit type, if `count` allows. Else special values, the tails and random bit patterns."""
    if dtype.itemsize == 2 and count >= 2**16:
        return np.resize(np.arange(2**16, dtype=np.uint16), count).view(dtype)
    random, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    special = np.array([0, 0.5, 1, 3, 6, 40, np.inf, np.nan, info.max, info.smallest_subnormal], np.float64)
    tails = random.uniform(-1, 1, count // 2) * (800 if dtype.itemsize == 8 else 120)
    patterns = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    return np.concatenate([np.concatenate([special, -special, tails]).astype(dtype), patterns])[:count]


def _results(workload: Workload, operands: Sequence[Any], layout: str) -> list[Any]:
    *inputs, g = (_LAYOUTS[layout](each) if each.ndim == 3 else each for each in operands)
    f, numbers = nonlin.catalog()[workload.entry or workload.name], workload.numbers
    return [f(*inputs, **numbers), *f.grad(g, *inputs, wrt=f._formula.names[: len(inputs)], **numbers)]


def _to_numpy(tensor: torch.Tensor, dtype: Any) -> Any:
    return tensor.cpu().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def differing(got: Any, expected: Any) -> Any:
    """Where the bits differ, NaN payloads aside."""
    words = f"u{got.itemsize}"
    return (got.view(words) != expected.view(words)) & ~((got != got) & (expected != expected))


def _differing_sums(got: Any, expected: Any) -> Any:
    """The order of a float64 sum is not the CPU's, which may move its last few bits, or its rounding by one unit."""
    tolerance = max(float(ml_dtypes.finfo(got.dtype).eps), 1e-12)
    got, expected = (each[:_ORDINARY].astype(np.float64) for each in (got, expected))
    return ~(np.abs(got - expected) <= tolerance * np.abs(expected).max())


@np.errstate(all="ignore")
def measure(item: Item, settings: Settings) -> Figures:
    if not can_compile():
        raise RuntimeError("the CPU backend cannot run here, so there is nothing to compare with")
    (workload,) = workloads([item["function"]])
    arrays, g = workload.arrays(2**9 if settings.interpreted else 2**18, item["dtype"])
    line = _whole_line(g.dtype, g[0, _ORDINARY:].size).reshape(-1, g.shape[-1])
    arrays[0][0, _ORDINARY:] = np.tile(line, arrays[0].shape[-1] // g.shape[-1])  # into both halves of a packed input
    with device.launching():
        ours = _results(workload, Problem(workload, arrays, g, True, settings.device, 1).tensors, item["layout"])

    figures: Figures = {"compared": {}, "differing": {}, "examples": []}
    kinds = ["values", *["gradients"] * workload.inputs, *["sums"] * len(workload.learned)]
    for kind, tensor, expected in zip(kinds, ours, _results(workload, [*arrays, g], item["layout"]), strict=True):
        got = _to_numpy(tensor, expected.dtype)
        wrong = (_differing_sums if kind == "sums" else differing)(got, expected)
        for key, count in (("compared", wrong.size), ("differing", int(wrong.sum()))):
            figures[key][kind] = figures[key].get(kind, 0) + count
        for at in map(tuple, np.argwhere(wrong)[:3].tolist()):
            x = {} if kind == "sums" else {"x": _LAYOUTS[item["layout"]](arrays[0])[at]}
            numbers = {name: float(each).hex() for name, each in (x | {"got": got[at], "cpu": expected[at]}).items()}
            figures["examples"].append({"of": kind, "at": at, **numbers})
    if counts := [f"{count} {kind}" for kind, count in figures["differing"].items() if count]:
        figures["wrong"] = f"{' and '.join(counts)} differ from the CPU's"
    return figures


def render(results: Results) -> str:
    def cell(chosen: Sequence[Figures], kind: str) -> str:
        wrong, total = (sum(each[key].get(kind, 0) for each in chosen) for key in ("differing", "compared"))
        return f"{wrong:,} of {total:,}"

    rows = []
    for dtype in dict.fromkeys(item["dtype"] for item, _ in results):
        chosen = [figures for item, figures in results if item["dtype"] == dtype]
        functions = {item["function"] for item, _ in results if item["dtype"] == dtype}
        rows.append([dtype, str(len(functions)), *(cell(chosen, kind) for kind in ("values", "gradients", "sums"))])
    return (
        "Results that differ from the CPU backend's. Half of the inputs are ordinary. The others are every value of a\n"
        "16-bit type, or special values, far tails and random bit patterns. A few functions also run on misaligned,\n"
        "strided and ragged arrays. A parameter's gradient is a sum in another order, so it counts only if it differs\n"
        "by more than a rounding.\n\n"
    ) + table(["dtype", "Functions", "Values", "Gradients", "Parameter gradients"], rows)


SECTION = Section("Bits", items, measure, render)
