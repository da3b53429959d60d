"""Draw the value, derivative and error of activations."""

import argparse
import math
from typing import Any

from nonlin._cli._naming import DTYPE_NAMES, NAME_HELP, add_settings, find
from nonlin._extras import optional

_POINTS = 801


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=NAME_HELP)
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default="float32")
    parser.add_argument(
        "--range", type=float, nargs=2, default=(-6, 6), metavar=("LOW", "HIGH"), help="(default: -6 6)"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a .png, .svg or .pdf (default: a window, or without a display a .png)"
    )
    add_settings(parser)


def draw(figure: Any, args: argparse.Namespace) -> None:
    import numpy as np

    from nonlin._checking.measure import Sweep
    from nonlin._checking.shapes import needs_shapes
    from nonlin._checking.subject import Subject
    from nonlin._frontends.numpy_library import numpy_dtype
    from nonlin._kernels.dtypes import BY_NAME

    activations, settings = [*map(find, args.names)], dict(args.settings)
    for name in settings.keys() - {name for f in activations for name in f._formula.names}:
        raise ValueError(f"none of these activations has a parameter {name!r}")
    own = {f: {name: settings[name] for name in settings if name in f._formula.names} for f in activations}
    for f in activations:
        if needs_shapes(f._formula, own[f]):
            raise ValueError(f"{f.__name__} works on whole arrays, so it has no curve to plot; try nonlin check")
    x = np.linspace(args.range[0], args.range[1], _POINTS).astype(numpy_dtype(BY_NAME[args.dtype]))
    curves, errors = figure.subplots(2, 2, sharex=True)
    for f in activations:
        subject = Subject(f, own[f])
        with np.errstate(all="ignore"):
            sweep = Sweep(subject, subject.data[0], x)
        for column in (0, 1):
            curves[column].plot(sweep.x, sweep.got[column], label=subject.name)
            errors[column].plot(sweep.x, sweep.errors[column], ".", markersize=2)
    for column, title in enumerate(("value", "derivative")):
        curves[column].set(title=title)
        if errors[column].get_ylim()[1] > 20:
            errors[column].set_yscale("symlog", linthresh=1)
        errors[column].set(title=f"error of the {title}, {args.dtype}", xlabel="x", ylabel="ULP")
        errors[column].set_ylim(0, max(errors[column].get_ylim()[1], 1))
    for axes in (*curves, *errors):
        axes.grid(alpha=0.3)
    curves[0].legend()


def run(args: argparse.Namespace) -> None:
    if not -math.inf < args.range[0] < args.range[1] < math.inf:
        raise ValueError(f"--range must be two finite numbers, the lower first, got {args.range[0]} {args.range[1]}")
    pyplot = optional("matplotlib.pyplot", "plot", "nonlin plot")
    figure = pyplot.figure(figsize=(11, 7), layout="constrained")
    try:
        draw(figure, args)
        if args.output is None and figure.canvas.required_interactive_framework:
            pyplot.show()
            return
        path = args.output or "-".join(name.rpartition(":")[2] for name in args.names[:6]) + ".png"
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from error
        print(f"wrote {path}")
    finally:
        pyplot.close(figure)
