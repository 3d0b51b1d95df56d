"""`dlm train` and `dlm drafter`."""

import argparse
from pathlib import Path
from typing import Any

from ..diffusion.sedd import NOISES
from ..model.drafters import train_drafter
from ..model.loading import twin_folder
from ..model.training import train, train_twins
from ..records.source import Data
from ..text.files import read_text
from ..training.loop import Ranks
from ..training.objectives import OBJECTIVES
from ..training.recipe import SIZES
from ..training.recipes import RECIPES
from .options import add_command, add_data_flags, add_device_flag, data_from_args, expanded

TRAIN_SETTINGS: dict[str, dict[str, Any]] = {
    "objective": {"choices": list(OBJECTIVES), "help": "default: joint"},
    "minutes": {"type": float, "help": "a time budget (default: 5)"},
    "steps": {"type": int, "help": "in place of --minutes; repeatable"},
    "size": {"choices": list(SIZES), "help": "default: tiny"},
    "seed": {"type": int},
    "schedule": {"help": "for mdlm and sedd: linear, cosine or my.py:name"},
    "loss": {"help": "my.py:name, in place of the objective's own"},
    "noise": {"choices": NOISES, "help": "for sedd"},
    "block_size": {"type": int, "help": "for block and joint"},
    "wrong_tokens": {"type": float, "help": "for mdlm and joint: above 0, the model learns to edit"},
    "self_conditioning": {"action": argparse.BooleanOptionalAction, "help": "each pass reads the last one's state"},
    "mask_share": {"type": float, "help": "for uniform: above 0, the model also learns to fill masks"},
    "rollout": {"type": int, "metavar": "PASSES", "help": "for uniform: train on the decoder's own drafts"},
    "context": {"type": int, "help": "in tokens"},
    "batch_size": {"type": int},
    "accumulate": {"type": int, "help": "the batches in a step (default: one for each process)"},
    "vocab_size": {"type": int},
    "held_out": {"type": float, "help": "the share kept for validation and the test (default: 0.1)"},
    "learning_rate": {"type": float},
    "pretrained": {"metavar": "MODEL", "help": "a published model to start from: a hub name or a folder"},
    "lora": {"type": int, "metavar": "RANK", "help": "with --pretrained: train adapters, and leave its weights frozen"},
    "start": {"metavar": "MODEL", "help": "a model of ours to start from: a shipped name or a folder"},
}
DRAFTER_COUNTS = ("answers", "answer_tokens", "code_windows", "steps", "block_size", "width", "layers", "seed")
DRAFTER_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"type": int, "metavar": "N"} for name in DRAFTER_COUNTS},
    "minutes": {"type": float, "help": "a time budget for all its work, in place of --steps"},
    "learning_rate": {"type": float, "metavar": "RATE"},
    "start": {"metavar": "DRAFTER", "help": "a shipped name or a folder to start from; it may be a smaller model's"},
    "start_model": {"metavar": "DIR", "help": "the model of that drafter, if it is another and not on the hub"},
    "public": {"action": "store_true", "help": "mix public instructions and word problems into the default prompts"},
    "int8": {"action": "store_true", "help": "let the model answer in int8, which is faster on a CPU"},
    "sequential": {"action": argparse.BooleanOptionalAction, "help": "with the sequential head (default: as --states)"},
    "pointer": {"action": argparse.BooleanOptionalAction, "help": "copy from the text (default: yes)"},
    "arena_hard": {"action": argparse.BooleanOptionalAction, "help": "with --public, use Arena-Hard too (default)"},
    "states": {
        "action": argparse.BooleanOptionalAction,
        "help": "read the model's states (default: unless tuned for a job)",
    },
}


def train_command(args: argparse.Namespace) -> int:
    label = "stdlib" if args.data is None else Path(Data(args.data).name).stem
    out = args.out or Path("runs", "-".join(filter(None, (label, args.objective))))
    settings = {name: getattr(args, name) for name in TRAIN_SETTINGS}
    settings |= {"out": out, "device": args.device, "overwrite": args.overwrite, "compile": args.compile}
    models = train_twins(data_from_args(args), **settings) if args.twin else (train(data_from_args(args), **settings),)
    if not Ranks.here().leads:  # under torchrun, only one process reports
        return 0
    for model, folder in zip(models, (out, twin_folder(out)), strict=False):
        best = next(point for point in model.training["curve"] if point["step"] == model.training["best_step"])
        bits = f"{'' if model.recipe.causal else 'at most '}{best['bits_per_byte']:.3f} bits/byte"
        print(f"{model}\nHeld out: {bits}, at step {best['step']}. Saved in {folder}")
    return 0


def drafter_command(args: argparse.Namespace) -> int:
    if args.prompts and args.data:
        raise ValueError("give DATA or --prompts, not both")
    prompts = args.prompts and [line.strip() for line in read_text(args.prompts).split("\n") if line.strip()]
    if prompts == []:
        raise ValueError(f"{args.prompts} has no prompts; it needs one on each line")
    out = args.out or Path("runs", f"{expanded(args.model).resolve().name}-drafter")
    settings = {name: getattr(args, name) for name in DRAFTER_SETTINGS}
    data = data_from_args(args) or prompts
    model = train_drafter(args.model, data, out=out, device=args.device, overwrite=args.overwrite, **settings)
    print(f"{model}\nSaved in {out}. Use it with dlm.load({args.model!r}, drafter={str(out)!r})")
    return 0


def add_commands(commands: Any) -> None:
    training = add_command(
        commands, "train", train_command, "train a model; the same command continues an interrupted run"
    )
    data_help = f"a file, a folder, a hub name, or one of {', '.join(RECIPES)} (default: the standard library's source)"
    training.add_argument("data", nargs="?", metavar="RECIPE_OR_DATA", help=data_help)
    for name, options in TRAIN_SETTINGS.items():
        training.add_argument(f"--{name.replace('_', '-')}", **options)
    training.add_argument("--twin", action="store_true", help="then train its AR twin in DIR-ar; --minutes is for both")
    training.add_argument("--compile", action="store_true", help="with --lora: faster steps, after a minute or two")
    training.add_argument("--out", type=expanded, metavar="DIR", help="default: runs/NAME, or runs/NAME-OBJECTIVE")
    add_data_flags(training)

    summary = "train a drafter for a causal model; the same command continues it"
    drafter = add_command(commands, "drafter", drafter_command, summary)
    drafter.add_argument("model", metavar="MODEL", help="a shipped name, a folder or a hub name")
    drafter.add_argument("data", nargs="?", metavar="DATA", help="what dlm train takes; its training split is used")
    drafter.add_argument("--prompts", metavar="FILE", help="one on each line (default: generated ones)")
    for name, options in DRAFTER_SETTINGS.items():
        drafter.add_argument(f"--{name.replace('_', '-')}", **options)
    drafter.add_argument("--out", type=expanded, metavar="DIR", help="default: runs/MODEL-drafter")
    add_data_flags(drafter)

    for parser in (training, drafter):
        parser.add_argument("--overwrite", action="store_true", help="replace the run of ours that is there")
        add_device_flag(parser)
