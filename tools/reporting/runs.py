"""The benchmarks behind the docs' figures, and the JSON that each leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
SMOOTH = ["elu", "selu", "softplus", "sigmoid", "logsigmoid", "tanh", "silu", "mish", "gelu", "gelu_tanh"]
DTYPES = "float32", "bfloat16", "float16", "float64"
FORWARD, BOTH = MODES = "forward", "forward+backward"

_BENCH, _PEERS = "python -m nonlin bench --threads 2 --rounds 9", "--peers pytorch jax onnxruntime"
_AVX2 = "NONLIN_CPU=avx2 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2"
_POWERS = " ".join(f"2^{k}" for k in range(8, 25, 2))
_WITH_ROWS = {
    "float32": f"{_BENCH} --sizes 2^20 {_PEERS}",
    "small": f"{_BENCH} --sizes 2^10 2^16 {_PEERS}",
    "types": f"{_BENCH} $SMOOTH relu swiglu --dtype {' '.join(DTYPES[1:])} --sizes 2^20 {_PEERS}",
    "fast": f"{_BENCH} $SMOOTH --fast --dtype {' '.join(DTYPES[:3])} --sizes 2^20 --peers pytorch",
    "fast_peers": f"{_BENCH} $SMOOTH --fast --sizes 2^20 --modes forward {_PEERS} compile",
    "avx2": f"{_AVX2} {_BENCH} $SMOOTH --dtype {' '.join(DTYPES)} --sizes 2^20 --peers pytorch",
    "large": f"{_BENCH} relu elu softplus silu mish gelu --sizes 2^24 --peers pytorch",
    "sizes": f"{_BENCH} silu --sizes {_POWERS} --modes forward {_PEERS} numpy",
    "layers": f"{_BENCH} layers",
    "layouts": "python benchmarks/layouts.py",
}
WITH_TABLES = {  # they print their own
    "formulas": "python benchmarks/definitions.py",
    "calls": "python benchmarks/calls.py",
    "small_models": "python benchmarks/small_models.py",
    "jax": "python benchmarks/jax_nn.py --rounds 101",
    "graphs": "python benchmarks/graph_chain.py",
}
_MODELS = "python benchmarks/models.py --variants backend inductor patched recompute --seconds 30"
ALL = _WITH_ROWS | WITH_TABLES | {"models": _MODELS}

Key = tuple[str, str, int, str]  # a function, a dtype, a size and a mode
Times = dict[str, float]


def path_of(run: str) -> Path:
    return ROOT / "benchmarks/models.json" if run == "models" else DOCS / f"data/bench_{run}.json"


def results(run: str) -> Any:
    return json.loads(path_of(run).read_text(encoding="utf-8"))


def times(*runs: str) -> dict[Key, Times]:
    rows = [row for run in runs for row in results(run)["rows"]]
    return {(row["function"], row["dtype"], row["size"], row["mode"]): row["microseconds"] for row in rows}


def measure(run: str) -> None:
    settings, _, arguments = ALL[run].replace("$SMOOTH", " ".join(SMOOTH)).partition("python ")
    command = [sys.executable, *arguments.split()]
    options: Any = {"cwd": ROOT, "env": os.environ | dict(each.split("=") for each in settings.split())}
    if run in WITH_TABLES:
        done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
        print(done.stdout)
        rows = [line for line in done.stdout.splitlines() if line.startswith("|")]
        if "Traceback" in done.stderr or not rows:  # the exit status also stands for a missed target
            raise RuntimeError(f"{ALL[run]} failed:\n{done.stderr}")
        return _write(run, {"rows": rows})
    subprocess.run([*command, "--json", path_of(run)], check=True, **options)
    if run != "models":
        _write(run, results(run))


def _write(run: str, found: dict[str, Any]) -> None:
    """With a line for each row, so that a diff is short."""
    from nonlin import get_num_threads
    from nonlin._cli.bench.session import host

    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in found.pop("rows"))
    head = json.dumps({"hardware": host(), "threads": get_num_threads()} | found).removesuffix("}")
    path_of(run).write_text(f'{head}, "rows": [\n{rows}\n]}}\n', encoding="utf-8")
