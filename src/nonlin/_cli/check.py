"""Measure activations against mpmath and name their faults. The exit status is 1 if there is one."""

import argparse
import math

from nonlin._cli._naming import DTYPE_NAMES, NAME_HELP, add_settings, find


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=NAME_HELP)
    parser.add_argument("--dtype", action="append", choices=DTYPE_NAMES, help="may be repeated (default: all)")
    parser.add_argument("--order", type=int, choices=(0, 1, 2), default=1, help="the highest derivative (default: 1)")
    parser.add_argument(
        "--domain", type=float, nargs=2, default=(-math.inf, math.inf), metavar=("LOW", "HIGH"),
        help="the inputs that matter (default: all)",
    )  # fmt: skip
    parser.add_argument("--tolerance", type=float, default=64, help="ULP above which an input is a fault (default: 64)")
    parser.add_argument("--samples", type=int, default=256, help="inputs for each dtype (default: 256)")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    from nonlin._checking.check import check

    status = 0
    for index, f in enumerate([*map(find, args.names)]):
        report = check(
            f, dtypes=args.dtype or DTYPE_NAMES, order=args.order, domain=tuple(args.domain), tolerance=args.tolerance,
            samples=args.samples, **dict(args.settings),
        )  # fmt: skip
        print("\n" * bool(index) + str(report), flush=True)
        status |= not report.ok
    return status
