"""Write the tables and the chart of docs/performance.md from the JSON in docs/data.

    python tools/report_performance.py [--measure [RUN ...]]

--measure first runs the benchmarks, those named or else all but the AVX-512 ones. That takes a quarter of an hour on an
otherwise idle machine.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from generated import replace_section
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SMOOTH = ["elu", "selu", "softplus", "sigmoid", "logsigmoid", "tanh", "silu", "mish", "gelu", "gelu_tanh"]
LARGE = ["relu", "relu6", "leaky_relu", "scaled_softplus", "soft_relu", *SMOOTH]
DTYPES = "float32", "bfloat16", "float16", "float64"
FORWARD, BOTH = MODES = "forward", "forward+backward"
OURS, FAST = ("nonlin", "nonlin out=", "copy"), "nonlin fast"
BENCH, PEERS = "-m nonlin bench --threads 2 --rounds 9", "--peers pytorch jax onnxruntime"
POWERS = " ".join(f"2^{k}" for k in range(8, 25, 2))
RUNS = {
    "float32": f"{BENCH} --sizes 2^20 {PEERS}",
    "small": f"{BENCH} --sizes 2^10 2^16 {PEERS}",
    "types": f"{BENCH} {' '.join(SMOOTH)} relu swiglu --dtype bfloat16 float16 float64 --sizes 2^20 {PEERS}",
    "large": f"{BENCH} {' '.join(LARGE)} --sizes 2^24 --peers pytorch",
    "compile": f"{BENCH} {' '.join(SMOOTH)} --sizes 2^20 --modes forward {PEERS} compile",
    "sizes": f"{BENCH} silu --sizes {POWERS} --modes forward {PEERS} numpy",
    "layers": f"{BENCH} layers",
}
OTHER_RUNS = {  # these may come from another machine, which the page then names
    "fast": f"{BENCH} {' '.join(SMOOTH)} --fast --dtype {' '.join(DTYPES[:3])} --sizes 2^20 --peers pytorch",
    "fast_peers": f"{BENCH} {' '.join(SMOOTH)} --fast --sizes 2^20 --modes forward {PEERS} compile",
    "layouts": "benchmarks/layouts.py",
}
AVX512_RUNS = {
    "avx512": f"{BENCH} {' '.join(SMOOTH)} --dtype {' '.join(DTYPES)} --sizes 2^20 {PEERS}",
    "avx512_layers": f"{BENCH} layers --peers pytorch",
}
Key = tuple[str, str, int, str]  # a function, a dtype, a size and a mode
Times = dict[str, float]


def path_of(run: str) -> Path:
    return DOCS / f"data/bench_{run}.json"


def measure(run: str) -> None:
    command = (RUNS | OTHER_RUNS | AVX512_RUNS)[run].split()
    subprocess.run([sys.executable, *command, "--json", path_of(run)], check=True, cwd=DOCS.parent)
    results = json.loads(path_of(run).read_text())
    rows = ",\n".join(map(json.dumps, results.pop("rows")))
    path_of(run).write_text(json.dumps(results | {"rows": None}).replace("null}", f"[\n{rows}\n]}}\n"))


def times(*runs: str) -> dict[Key, Times]:
    rows = [row for run in runs for row in json.loads(path_of(run).read_text())["rows"]]
    return {(row["function"], row["dtype"], row["size"], row["mode"]): row["microseconds"] for row in rows}


def over(row: Times, peer: str = "pytorch") -> float:
    return row[peer] / row["nonlin"]


def fastest(row: Times) -> str:
    return min((name for name in row if name not in (*OURS, FAST)), key=row.__getitem__)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(f"{each:.2f}×" if isinstance(each, float) else str(each) for each in cells) + " |"

    return "\n".join([line(header), "|---|" + "--:|" * (len(header) - 1), *map(line, rows)])


def _means(found: dict[Key, Times], compiled: dict[Key, Times]) -> str:
    rows = []
    for dtype in DTYPES:
        eager = [geometric_mean(over(found[name, dtype, 2**20, mode]) for name in SMOOTH) for mode in MODES]
        forward = [(compiled if dtype == "float32" else found)[name, dtype, 2**20, FORWARD] for name in SMOOTH]
        rows.append([dtype, *eager, geometric_mean(over(row, fastest(row)) for row in forward)])
    return table(
        ["Type", "Forward, over PyTorch", "With backward, over PyTorch", "Forward, over the fastest peer"], rows
    )


def means() -> str:
    return _means(times("float32", "types"), times("compile"))


def fast() -> str:
    found, forward = times("fast"), [times("fast_peers")[name, "float32", 2**20, FORWARD] for name in SMOOTH]
    own = "nonlin", FAST
    leads = [[row[fastest(row)] / row[name] for row in forward] for name in own]
    rows = [
        ["float32, over the fastest peer", *map(geometric_mean, leads)],
        ["The same, in the worst row", *map(min, leads)],
        ["float32, time in copies", *(geometric_mean(row[name] / row["copy"] for row in forward) for name in own)],
    ]
    for dtype, mode in (("float32", FORWARD), ("float32", BOTH), ("bfloat16", FORWARD), ("float16", FORWARD)):
        chosen = [found[name, dtype, 2**20, mode] for name in SMOOTH]
        means = (geometric_mean(row["pytorch"] / row[name] for row in chosen) for name in own)
        rows.append([f"{dtype}{' with backward' * (mode == BOTH)}, over PyTorch", *means])
    gains = ", ".join(f"{name} {row['nonlin'] / row[FAST]:.1f}×" for name, row in zip(SMOOTH, forward, strict=True))
    return "\n\n".join([table(["", "Default", "Fast"], rows), f"Fast over the default, float32 forward: {gains}."])


def avx512() -> str:
    found, layered = times("avx512"), times("avx512_layers")
    names = dict.fromkeys(key[0] for key in layered)
    rows = [[name, *(over(layered[name, dtype, 2**21, BOTH]) for dtype in DTYPES[:2])] for name in names]
    layers = table(["With backward, over PyTorch", *DTYPES[:2]], rows)
    return "\n\n".join([_means(found, found), layers, _method("avx512", AVX512_RUNS)])


def functions() -> str:
    found = times("float32", "small")
    rows = []
    for name in sorted({key[0] for key in found}):
        main = found[name, "float32", 2**20, FORWARD]
        ratios = [over(found[name, "float32", 2**k, mode]) for k in (20, 16, 10) for mode in MODES]
        rows.append([name, round(main["nonlin"]), *ratios])
    return table(
        ["Function", "µs at 2^20", "2^20", "with backward", "2^16", "with backward", "2^10", "with backward"], rows
    )


def large() -> str:
    found, rows = times("large"), []
    for name in LARGE:
        row, both = (found[name, "float32", 2**24, mode] for mode in MODES)
        shown = [f"{row[each] / 1e3:.1f}" for each in (*OURS, "pytorch")]
        rows.append([name, *shown, row["nonlin out="] / row["copy"], over(row), over(both)])
    return table(
        ["Function", "nonlin", "`out=`", "Copy", "PyTorch", "`out=` over copy", "Speed-up", "With backward"], rows
    )


def layers() -> str:
    found, rows = times("layers"), []
    for name in dict.fromkeys(key[0] for key in found):
        both = [found[name, dtype, 2**21, BOTH] for dtype in ("float32", "bfloat16")]
        rows.append([name, *(cell for row in both for cell in (round(row["nonlin"]), over(row), over(row, "compile")))])
    return table(["Function", "float32, µs", "eager", "compile", "bfloat16, µs", "eager", "compile"], rows)


def layouts() -> str:
    rows = []
    for row in json.loads(path_of("layouts").read_text())["rows"]:
        found = row["microseconds"]
        rows.append([row["case"], found["nonlin"] / found["contiguous"], over(found) if "pytorch" in found else ""])
    return table(["Case", "Time over contiguous", "Speed over PyTorch"], rows)


def losses() -> str:
    lost: dict[tuple[str, int, str], list[str]] = {}
    counted = {
        key: row for key, row in times("small", "float32", "types", "large", "compile").items() if key[2] >= 2**16
    }
    for (name, dtype, size, mode), row in counted.items():
        if (ratio := over(row, peer := fastest(row))) < 0.95:
            lost.setdefault((dtype, size, mode), []).append(
                f"{name} {ratio:.2f}{'' if peer == 'pytorch' else f' ({peer})'}"
            )
    lines = [
        f"- **{dtype}, 2^{size.bit_length() - 1}, {mode}:** {', '.join(each)}."
        for (dtype, size, mode), each in sorted(lost.items())
    ]
    summary = f"nonlin is below 0.95× of the fastest peer in {sum(map(len, lost.values()))} of the {len(counted)} rows"
    return "\n".join([f"{summary} from 2^16 up. That is PyTorch unless another is named.", "", *lines])


def method() -> str:
    return "\n\n".join([_method("compile", RUNS), _method("fast_peers", OTHER_RUNS)])


def _method(run: str, runs: dict[str, str]) -> str:
    results = json.loads(path_of(run).read_text())
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    commands = [f"python {command}" for command in runs.values()]
    return "\n".join(
        [f"{results['hardware']}, {results['threads']} threads; {versions}.", "", "```sh", *commands, "```"]
    )


def chart() -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, found = figure.subplots(), {key[2]: row for key, row in times("sizes").items()}
    styles = {"copy": {"color": "0.6", "linestyle": ":"}, "nonlin": {"color": "k", "linewidth": 2.2}}
    styles["nonlin out="] = {"color": "k", "linestyle": "--"}
    for name in found[2**20]:
        axes.plot(
            list(found), [size / row[name] / 1e3 for size, row in found.items()], label=name, **styles.get(name, {})
        )
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="elements", ylabel="elements a nanosecond", title="silu, float32, forward")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", ncols=2)
    figure.savefig(DOCS / "performance.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    names = [*RUNS, *OTHER_RUNS, *AVX512_RUNS]
    parser.add_argument("--measure", nargs="*", choices=names, metavar="RUN", help=", ".join(names))
    args = parser.parse_args()
    for run in [] if args.measure is None else args.measure or RUNS | OTHER_RUNS:
        measure(run)
    for section in (means, fast, functions, layers, large, layouts, avx512, losses, method):
        replace_section(DOCS / "performance.md", section.__name__, section())
    chart()


if __name__ == "__main__":
    main()
