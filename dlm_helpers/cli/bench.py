"""`dlm bench`: the shipped models' tables, or the report on a user's model."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from ..bench.parts import PARTS, describe_part
from ..bench.results import open_results, result_path, write_results
from ..common.devices import hardware, resolve_device, resolve_dtype
from ..common.files import new_run_folder
from ..common.printing import describe_hardware
from ..measure.comparison import compare
from ..measure.race import ROUNDS
from ..measure.report import require_replaceable
from ..records.source import Data
from ..records.splits import SplitData
from .options import add_command, add_data_flags, add_device_flag, data_from_args, expanded

COMPARISON_FLAGS = ("twin", "drafter", "check", "decoders", "compile", "dtype")


def compare_command(args: argparse.Namespace) -> int:
    """Compare a user's model with its twin, and save the result and every answer."""
    if not (args.model and args.data) or args.parts or args.train_on:
        raise ValueError("for a model of yours, give both --model and --data, and no PART or --train-on")
    options = {name: getattr(args, name) for name in (*COMPARISON_FLAGS, "prompts", "device")}
    machine = hardware(resolve_device(args.device))
    out = result_path(args.out or new_run_folder("bench"), machine)
    results = open_results(out, machine)
    model = expanded(args.model).resolve().name
    words = re.findall(r"\w+", f"{out.stem} {model} on {Data(args.data).name} predictions")
    answers = out.with_name(f"{'-'.join(words)}.csv")
    require_replaceable(answers)

    comparison = compare(
        args.model, data_from_args(args), **{name: value for name, value in options.items() if value is not None}
    )
    results["parts"][f"{model} on {comparison.results['data']}"] = comparison.results
    write_results(out, results)
    comparison.save_predictions(answers)
    print(comparison, flush=True)
    print(f"\nSaved in {out}, and every answer in {answers}", file=sys.stderr)
    return 0


def bench_command(args: argparse.Namespace) -> int:
    """Measure the parts that were asked for, and add each to the result file as soon as it is done."""
    if args.model or data_from_args(args) or any(getattr(args, name) for name in COMPARISON_FLAGS):
        return compare_command(args)
    offered = [name for name in PARTS if name != "training"]
    if unknown := [part for part in args.parts if part not in offered]:
        raise ValueError(f"there is no benchmark {unknown[0]!r}; there are: {', '.join(offered)}")
    if args.prompts is not None and args.prompts < ROUNDS:
        raise ValueError(f"--prompts must be at least {ROUNDS}, one for each round, not {args.prompts}")
    if ("schemas" in args.parts) != bool(args.schemas):
        raise ValueError("the schemas benchmark and --schemas DIR go together")
    names = args.parts or [name for name, part in PARTS.items() if part.usual]
    if args.train_on:
        SplitData(Data(Path(args.train_on)), 0.1)  # a bad file should fail now, not after the other parts
        names = [*args.parts, "training"]

    device = resolve_device(args.device)
    machine = hardware(device) | {"dtype": str(resolve_dtype(None, device)).removeprefix("torch.")}
    out = result_path(args.out or new_run_folder("bench"), machine)
    write_results(out, results := open_results(out, machine))  # an unwritable place should fail now too
    print(describe_hardware(machine), flush=True)
    modes = ("eager",) if args.eager else ("eager", "compiled")
    options = {"modes": modes, "count": args.prompts, "file": args.train_on, "schemas": args.schemas}
    for name in names:
        results["parts"][name] = PARTS[name].run(args.device, **options)
        write_results(out, results)
        print(f"\n{describe_part(name, results['parts'][name])}", flush=True)
    print(f"\nSaved in {out}")
    return 0


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "bench", bench_command, "measure speed and quality against the AR twins")
    parts_help = (
        f"any of {', '.join(name for name, part in PARTS.items() if part.usual)} (default: all these); calls, int8, "
        "pretrained, pretrained_large, large_lead, serving, schemas or editing, which download models; limits or "
        "corpus, for large inputs; sudoku or hard_sudoku; job, refinement or scarce, which train for up to two "
        "hours; or objectives, which trains 22 models"
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=parts_help)
    parser.add_argument(
        "--eager", action="store_true", help="leave out the compiled races, whose first run takes minutes"
    )
    parser.add_argument("--prompts", type=int, metavar="N", help="in each race (default: 40 to 700)")
    parser.add_argument("--train-on", metavar="FILE", help="train an AR model on FILE for two minutes, and score it")
    parser.add_argument("--schemas", type=expanded, metavar="DIR", help="a folder of JSON Schemas, for that part")
    out_help = "a .json file to add to, or a folder for one named after the hardware (default: a new one under runs/)"
    parser.add_argument("--out", type=expanded, metavar="PATH", help=out_help)
    add_device_flag(parser)

    yours = parser.add_argument_group("a model of yours, in place of the shipped ones")
    yours.add_argument("--model", metavar="PATH", help="its folder or name")
    yours.add_argument("--data", metavar="DATA", help="what it was trained on; the test split is used")
    yours.add_argument("--twin", metavar="PATH", help="default: PATH-ar, or else the model's own AR mode")
    yours.add_argument("--drafter", metavar="DIR", help="from dlm drafter, for that model")
    yours.add_argument("--check", metavar="my.py:name", help="a function of prompt, expected and answer")
    yours.add_argument("--decoders", nargs="+", metavar="NAME", help="who races the baseline (default: all)")
    yours.add_argument("--compile", action="store_true", help="race compiled, not eager")
    yours.add_argument("--dtype", help="of both models; int8 is the tuned CPU path for published ones")
    add_data_flags(parser)
