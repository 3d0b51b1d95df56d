"""The `dlm` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from ..common.printing import escape_controls
from . import bench, chat, notebooks, serve, train

RESUMABLE = (train.train_command, train.drafter_command)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlm", description="Diffusion language models to learn from, test and borrow."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (notebooks, chat, serve, train, bench):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a character that is printed
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command is not notebooks.lab_command:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.rest = rest
    try:
        return int(args.command(args))
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        print(escape_controls(f"dlm: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        without = ", without --overwrite," if getattr(args, "overwrite", False) else ""
        advice = f" The same command{without} continues it." if args.command in RESUMABLE else ""
        print(f"dlm: interrupted.{advice}", file=sys.stderr)
        return 130
