"""The tables of docs/performance.md."""

from statistics import geometric_mean

from generated import table

from reporting import runs
from reporting.runs import BOTH, DTYPES, FORWARD, MODES, SMOOTH, Key, Times, times

OURS, FAST = ("nonlin", "nonlin out=", "copy"), "nonlin fast"


def over(row: Times, peer: str = "pytorch") -> float:
    return row[peer] / row["nonlin"]


def fastest(row: Times) -> str:
    return min((name for name in row if name not in (*OURS, FAST)), key=row.__getitem__)


def smooth_mean(found: dict[Key, Times], dtype: str, mode: str, own: str = "nonlin") -> float:
    """The speed over eager PyTorch."""
    return geometric_mean((row := found[name, dtype, 2**20, mode])["pytorch"] / row[own] for name in SMOOTH)


def means() -> str:
    found, with_peers, narrow, rows = times("float32", "types"), times("types", "fast_peers"), times("avx2"), []
    for dtype in DTYPES:
        forward = [with_peers[name, dtype, 2**20, FORWARD] for name in SMOOTH]
        lead = geometric_mean(over(row, fastest(row)) for row in forward)
        rows.append([dtype, lead, *(smooth_mean(each, dtype, mode) for each in (found, narrow) for mode in MODES)])
    header = "Over the fastest peer", "Over PyTorch", "with backward", "AVX2, over PyTorch", "with backward"
    return table(["Type", *header], rows)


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
        title = f"{dtype}{' with backward' * (mode == BOTH)}, over PyTorch"
        rows.append([title, *(smooth_mean(found, dtype, mode, name) for name in own)])
    gains = ", ".join(f"{name} {row['nonlin'] / row[FAST]:.1f}×" for name, row in zip(SMOOTH, forward, strict=True))
    return "\n\n".join([table(["", "Default", "Fast"], rows), f"Fast over the default, float32 forward: {gains}."])


def functions() -> str:
    found, rows = times("float32", "small"), []
    for name in sorted({key[0] for key in found}):
        ratios = [over(found[name, "float32", 2**k, mode]) for k in (20, 16, 10) for mode in MODES]
        pairs = [f"{ratios[k]:.2f} / {ratios[k + 1]:.2f}" for k in (0, 2, 4)]
        rows.append([name, round(found[name, "float32", 2**20, FORWARD]["nonlin"]), *pairs])
    return table(["Function", "µs at 2^20", "2^20", "2^16", "2^10"], rows)


def large() -> str:
    found, rows = times("large"), []
    for name in dict.fromkeys(key[0] for key in found):
        row, both = (found[name, "float32", 2**24, mode] for mode in MODES)
        rows.append([name, *(f"{row[each] / 1e3:.1f}" for each in (*OURS, "pytorch")), over(row), over(both)])
    return table(["Function", "nonlin", "`out=`", "Copy", "PyTorch", "Speed-up", "with backward"], rows)


def layers() -> str:
    found, rows = times("layers"), []
    for name in dict.fromkeys(key[0] for key in found):
        both = [found[name, dtype, 2**21, BOTH] for dtype in ("float32", "bfloat16")]
        rows.append([name, *(cell for row in both for cell in (round(row["nonlin"]), over(row), over(row, "compile")))])
    return table(["Function", "float32, µs", "eager", "compile", "bfloat16, µs", "eager", "compile"], rows)


def layouts() -> str:
    rows = []
    for row in runs.results("layouts")["rows"]:
        found = row["microseconds"]
        rows.append([row["case"], found["nonlin"] / found["contiguous"], over(found) if "pytorch" in found else ""])
    return table(["Case", "Time over contiguous", "Speed over PyTorch"], rows)


def losses() -> str:
    lost: dict[tuple[str, int, str], list[str]] = {}
    found = times("small", "float32", "types", "large", "fast_peers")
    counted = {key: row for key, row in found.items() if key[2] >= 2**16}
    for (name, dtype, size, mode), row in counted.items():
        if (ratio := over(row, peer := fastest(row))) < 0.95:
            lost.setdefault((dtype, size, mode), []).append(f"{name} {ratio:.2f}" + f" ({peer})" * (peer != "pytorch"))
    lines = [
        f"- **{dtype}, 2^{size.bit_length() - 1}, {mode}:** {', '.join(each)}."
        for (dtype, size, mode), each in sorted(lost.items())
    ]
    summary = f"nonlin is below 0.95× of the fastest peer in {sum(map(len, lost.values()))} of the {len(counted)} rows"
    return "\n".join([f"{summary} from 2^16 up. That is PyTorch unless another is named.", "", *lines])


def method() -> str:
    """The commands, under the machine that ran them."""
    commands: dict[str, list[str]] = {}
    for run, command in runs.ALL.items():
        records = [each["eager"] for each in runs.results(run).values()] if run == "models" else [runs.results(run)]
        for machine in dict.fromkeys(f"{each['hardware']}, {each['threads']} threads" for each in records):
            commands.setdefault(machine, []).append(command)
    versions = ", ".join(f"{name} {version}" for name, version in runs.results("fast_peers")["versions"].items())
    lines = [line for machine, own in commands.items() for line in ("", f"# {machine}", *own)]
    return "\n".join([f"With {versions}:", "", "```sh", f'SMOOTH="{" ".join(SMOOTH)}"', *lines, "```"])


def sections() -> dict[str, str]:
    own = {each.__name__: each() for each in (means, fast, functions, layers, large, layouts, losses, method)}
    return own | {run: "\n".join(runs.results(run)["rows"]) for run in runs.WITH_TABLES}
