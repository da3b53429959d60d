"""The `nonlin` command. Each public module or package here is a subcommand with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from nonlin import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nonlin", description="Fused activations and their gradients.")
    parser.add_argument("--version", action="version", version=f"nonlin {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(found.name, help=summary, description=summary)
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except (ValueError, TypeError, ImportError) as error:
        parser.exit(2, f"nonlin: {error}\n")
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
