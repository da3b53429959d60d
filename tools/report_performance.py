"""Write the measured figures and charts of the README and the docs, from the benchmarks' JSON.

    python tools/report_performance.py [--measure [RUN ...]]

--measure first runs the benchmarks, those named or else all, which needs an otherwise idle machine. `models` takes
about an hour, and the others half an hour together.
"""

import argparse

from generated import replace_section
from reporting import charts, runs, sections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", nargs="*", choices=runs.ALL, metavar="RUN", help=", ".join(runs.ALL))
    args = parser.parse_args()
    for run in [] if args.measure is None else args.measure or runs.ALL:
        runs.measure(run)
    for (page, name), text in sections().items():
        replace_section(page, name, text)
    charts.draw()


if __name__ == "__main__":
    main()
