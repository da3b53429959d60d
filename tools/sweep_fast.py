"""Measure precision="fast" on all 2^32 float32 inputs, and write its table in docs/accuracy.md.

    python tools/sweep_fast.py [--jobs N]

The truth is that of sweep.py, and results go beside its own. A function is swept if its fast program is not the
default's, and has changed. The peers are measured by the same rule, on every 251st input.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numba
import numpy as np
from generated import replace_section
from sweep import CASES, HUGE, RESULTS, ROOT, Array, Case, fingerprint, is_near_the_clip, truths

import nonlin
from nonlin._cli.bench import contenders
from nonlin._cli.bench.workloads import chosen

BOUND, STRIDE = 1e-5, 251
PEERS = {"pytorch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}
BENCHMARKED = {name: name for name in ("elu", "selu", "softplus", "sigmoid", "logsigmoid", "tanh", "silu", "mish")}
BENCHMARKED |= {"gelu": "gelu", "gelu-approximate=tanh": "gelu_tanh"}
Record = dict[str, Any]


@numba.njit
def errors(got: Array, true: Array, out: Array) -> float:
    """Returns the largest. An infinity counts as 2^128, and NaN is infinitely far off."""
    worst = 0
    for i in range(len(got)):
        limited, exact = min(max(np.float64(got[i]), -HUGE), HUGE), min(max(true[i], -HUGE), HUGE)
        out[i] = np.inf if got[i] != got[i] else abs(limited - exact) / max(abs(exact), 1.0)
        worst = max(worst, np.float64(out[i]).view(np.int64))
    return np.int64(worst).view(np.float64)


def worse(record: Record | None, x: Array, got: Array, true: Array) -> Record | None:
    largest = errors(got, true, each := np.empty(len(x)))
    return record if record and largest <= record["error"] else {"error": largest, "x": float(x[each.argmax()]).hex()}


def peer(name: str, case: Case, x: Array, true: Array) -> list[Record | None]:
    (workload,) = chosen([BENCHMARKED[str(case)]])
    problem = contenders.Problem(workload, [x], np.ones_like(x), name != "onnxruntime", "cpu", 1)
    run = contenders.PEERS[name][0](problem)
    found = [each.detach() if hasattr(each, "detach") else each for each in run()] if run else []
    return [worse(None, x, np.array(got), exact) for got, exact in zip(found, true, strict=False)]


def sweep(case: Case) -> Record:
    nonlin.set_num_threads(1)
    worst, least, greatest, samples = [None, None], np.inf, -np.inf, []
    for x, true in truths(case):
        y, slope = (case.evaluate(x, order, precision="fast") for order in (0, 1))
        if (near := is_near_the_clip(case, x)) is not None:
            slope[near] = true[1, near]
        worst = [worse(*each) for each in zip(worst, (x, x), (y, slope), true, strict=True)]
        least, greatest = min(least, float(y.min())), max(greatest, float(y.max()))
        samples += [np.vstack([x[::STRIDE], true[:, ::STRIDE]])] if str(case) in BENCHMARKED else []
    found = {"program": fingerprint(case, "fast"), "nonlin": worst, "least": least, "greatest": greatest}
    if samples:
        x, *true = np.hstack(samples)
        found |= {name: peer(name, case, x.astype(np.float32), true) for name in PEERS}
    return found


def cell(records: list[Record]) -> str:
    shown = ("NaN" if np.isinf(error := each["error"]) else f"{error * 1e6:.2g}" for each in records)
    return " / ".join(f"{float(each):g}" if each != "NaN" else each for each in shown)


def table(results: Record) -> str:
    lines = [f"| Function | nonlin | {' | '.join(PEERS.values())} |", "|---|" + "--:|" * (1 + len(PEERS))]
    for case in CASES:
        if found := results["cases"][str(case)].get("fast"):
            given = ", ".join(f"{name}={value!r}" for name, value in case.parameters.items())
            cells = [cell(found.get(name, [])) for name in ("nonlin", *PEERS)]
            lines.append(f"| {case.name}{f' ({given})' if given else ''} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=nonlin.get_num_threads())
    jobs, results = parser.parse_args().jobs, json.loads(RESULTS.read_text())
    programs = {case: fingerprint(case, "fast") for case in CASES if fingerprint(case, "fast") != fingerprint(case)}
    known = results["cases"]
    stale = [case for case, program in programs.items() if known[str(case)].get("fast", {}).get("program") != program]
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for case, found in zip(stale, pool.map(sweep, stale), strict=True):
            known[str(case)]["fast"] = found
            RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
            print(case, cell(found["nonlin"]), flush=True)
    replace_section(ROOT / "docs/accuracy.md", "fast", table(results))
    beyond = [case for case in programs if any(each["error"] > BOUND for each in known[str(case)]["fast"]["nonlin"])]
    if beyond:
        print("beyond the bound:", *beyond)
    return bool(beyond)


if __name__ == "__main__":
    sys.exit(main())
