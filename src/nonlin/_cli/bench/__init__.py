"""Time activations beside the installed peers and a plain copy."""

import argparse
import json
import sys
from pathlib import Path

PEERS = ("pytorch", "compile", "jax", "onnxruntime", "tensorflow", "numpy")
MODES = ("forward", "forward+backward")


def _size(text: str) -> int:
    base, _, exponent = text.partition("^")
    if not base.isdecimal() or (exponent and not exponent.isdecimal()) or int(base) == 0:
        raise argparse.ArgumentTypeError(f"a size is a positive number or a power such as 2^20, got {text!r}")
    return int(int(base) ** int(exponent or 1))


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = (
        "`nonlin bench layers` times the norms, softmax and dropout, alone and fused; each row's name works as a NAME. "
        "For these the defaults are 2^21 elements, float32 and bfloat16, forward+backward, and pytorch and compile."
    )
    add("functions", nargs="*", metavar="NAME", help="catalog entries, gelu_tanh or layers (default: the catalog)")
    add("--sizes", nargs="+", type=_size, metavar="N", help="elements (default: 2^10 2^16 2^20 2^24; on a GPU 2^26)")
    add("--dtype", nargs="+", choices=["float32", "float64", "float16", "bfloat16"])
    add("--modes", nargs="+", choices=MODES)
    add("--fast", action="store_true", help='also time precision="fast"')
    add("--peers", nargs="*", choices=PEERS, help="default: those installed; on the CPU, compile only when named")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--threads", type=_size, help="default: all allowed cores")
    add("--rounds", type=_size, default=5, help="turns that each contender gets (default: 5)")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the results as JSON, by default to stdout")


def run(args: argparse.Namespace) -> int:
    from nonlin._cli.bench import report, session

    results = session.run(args)
    if args.json == "-":
        print(json.dumps(results, indent=1))
    else:
        print(report.table(results))
        if args.json:
            Path(args.json).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    for row in results["rows"]:
        for peer, reason in row["dropped"].items():
            print(f"{row['function']}, {row['dtype']}, {row['mode']}: {peer} not timed: {reason}", file=sys.stderr)
    return 0
