"""Flags that several commands have."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..records.columns import USUAL_NAMES
from ..records.source import Data

Command = Callable[[argparse.Namespace], int]


def add_command(commands: Any, name: str, command: Command, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(command=command)
    return parser


def expanded(text: str) -> Path:
    """Return the path with `~` expanded, which a shell does not do in --out=~/runs."""
    return Path(text).expanduser()


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or mps (default: cuda if present, else cpu)")


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    details = parser.add_argument_group("what cannot be guessed about your data")
    column_help = f"the column that holds one of {', '.join(USUAL_NAMES)}; with no header, its number, from 0"
    details.add_argument("--column", nargs=2, action="append", default=[], metavar=("PART", "NAME"), help=column_help)
    details.add_argument("--files", action="append", metavar="PATTERN", help="which files of a folder, such as '*.md'")
    details.add_argument("--config", help="of a hub data set")
    details.add_argument("--split", help="of a hub data set, such as train[:1000] (default: its own splits)")
    details.add_argument("--validation", metavar="DATA", help="a validation split of your own")
    details.add_argument("--test", metavar="DATA", help="a test split of your own")


def data_from_args(args: argparse.Namespace) -> Data | str | None:
    """Return the data that the command line names, as a `Data` if any flag describes it."""
    if unknown := [part for part, _ in args.column if part not in USUAL_NAMES]:
        raise ValueError(f"--column's PART is one of {', '.join(USUAL_NAMES)}, not {unknown[0]!r}")
    details: dict[str, Any] = {
        part: int(name) if re.fullmatch("[0-9]{1,2}", name) else name for part, name in args.column
    }
    for name in ("files", "config", "split", "validation", "test"):
        if getattr(args, name):
            details[name] = getattr(args, name)
    if details and args.data is None:
        raise ValueError(
            "--column, --files, --config, --split, --validation and --test describe your data, and none was given"
        )
    return Data(args.data, **details) if details else args.data
