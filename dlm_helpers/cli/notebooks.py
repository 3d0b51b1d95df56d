"""`dlm run` and `dlm lab`. They import Jupyter only when they are run, since the other commands do without it."""

import argparse
from typing import Any

from ..common.files import new_run_folder
from ..common.shipped import IN_CHECKOUT, PRESETS
from .options import add_command, expanded


def run_command(args: argparse.Namespace) -> int:
    from .jupyter import find_notebooks, publish, run_notebooks

    if args.publish and (args.preset not in (None, "default") or args.parameter or not IN_CHECKOUT):
        raise ValueError(
            "--publish needs a checkout, the default preset and no -p: that is what the committed files show"
        )
    notebooks = find_notebooks(args.notebooks)
    out = args.out or new_run_folder(args.preset or "default")
    if run_notebooks(notebooks, dict(args.parameter), args.preset, out):
        return 1
    for notebook in notebooks if args.publish else ():
        publish(out / notebook.name)
    return 0


def lab_command(args: argparse.Namespace) -> int:
    from .jupyter import open_lab

    return open_lab(args.rest)


def add_commands(commands: Any) -> None:
    run = add_command(commands, "run", run_command, "execute notebooks with papermill")
    run.add_argument("notebooks", nargs="*", metavar="NN", help="numbers, or paths of .ipynb files (default: all)")
    run.add_argument("--preset", choices=PRESETS)
    run.add_argument("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    run.add_argument("--out", type=expanded, metavar="DIR", help="default: a new folder under runs/")
    run.add_argument("--publish", action="store_true", help="then replace the committed notebooks and figures")

    add_command(commands, "lab", lab_command, "open the notebooks in JupyterLab, which gets any further arguments")
