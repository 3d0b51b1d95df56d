"""The `dlm` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .devices import hardware, resolve_device, resolve_dtype
from .diffusion.sedd import NOISES
from .loading import train, train_drafter, train_twins, twin_folder
from .measure import bench
from .measure.calls import bench_calls, describe_calls
from .measure.corpus import bench_corpus
from .measure.costs import bench_costs
from .measure.decision import compare
from .measure.drafting import bench_pretrained
from .measure.int8 import bench_int8, describe_int8
from .measure.memory import bench_memory
from .measure.objectives import bench_objectives
from .measure.overhead import bench_overhead
from .measure.results import open_results, result_path, write_results
from .measure.scaling import bench_scaling
from .measure.tables import describe_hardware, describe_part
from .records import Data
from .records.columns import USUAL_NAMES
from .records.splits import SplitData
from .shipped import IN_CHECKOUT, PRESETS
from .text.corpus import read_text
from .training.files import new_run_folder
from .training.ranks import Ranks
from .training.recipes import OBJECTIVES, RECIPES, SIZES

USUAL_PARTS = (*bench.RACES, "costs", "scaling", "overhead", "memory", "likelihood", "startup")
BENCH_PARTS = (*USUAL_PARTS, "calls", "int8", "pretrained", "corpus", "objectives")
TRAIN_SETTINGS: dict[str, dict[str, Any]] = {
    "objective": {"choices": OBJECTIVES, "help": "default: joint"},
    "minutes": {"type": float, "help": "a time budget (default: 5)"},
    "steps": {"type": int, "help": "in place of --minutes; repeatable"},
    "size": {"choices": list(SIZES), "help": "default: tiny"},
    "seed": {"type": int},
    "schedule": {"help": "for mdlm and sedd: linear, cosine or my.py:name"},
    "loss": {"help": "my.py:name, in place of the objective's own"},
    "noise": {"choices": NOISES, "help": "for sedd"},
    "block_size": {"type": int, "help": "for block and joint"},
    "wrong_tokens": {"type": float, "help": "for mdlm and joint: above 0, the model learns to edit"},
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
DRAFTER_SETTINGS = ("answers", "answer_tokens", "code_windows", "steps", "block_size", "width", "layers", "seed")


def run_command(args: argparse.Namespace) -> int:
    from .jupyter import find_notebooks, publish, run_notebooks

    if args.publish and (args.preset not in (None, "default") or args.parameter or not IN_CHECKOUT):
        raise ValueError(
            "--publish needs a checkout, the default preset and no -p: that is what the committed files show"
        )
    notebooks, out = find_notebooks(args.notebooks), args.out or new_run_folder(args.preset or "default")
    if run_notebooks(notebooks, dict(args.parameter), args.preset, out):
        return 1
    for notebook in notebooks if args.publish else ():
        publish(out / notebook.name)
    return 0


def lab_command(args: argparse.Namespace) -> int:
    from .jupyter import open_lab

    return open_lab(args.rest)


def data_in(args: argparse.Namespace) -> Data | str | None:
    if unknown := [part for part, _ in args.column if part not in USUAL_NAMES]:
        raise ValueError(f"--column's PART is one of {', '.join(USUAL_NAMES)}, not {unknown[0]!r}")
    details = dict(args.column) | {
        name: getattr(args, name) for name in ("files", "config", "split") if getattr(args, name)
    }
    if details and args.data is None:
        raise ValueError("--column, --files, --config and --split describe your data, and none was given")
    return Data(args.data, **details) if details else args.data


def train_command(args: argparse.Namespace) -> int:
    label = "stdlib" if args.data is None else Path(Data(args.data).name).stem
    out = args.out or Path("runs", "-".join(filter(None, (label, args.objective))))
    settings = {name: getattr(args, name) for name in TRAIN_SETTINGS}
    settings |= {"out": out, "device": args.device, "overwrite": args.overwrite, "compile": args.compile}
    models = train_twins(data_in(args), **settings) if args.twin else (train(data_in(args), **settings),)
    for model, folder in zip(models, (out, twin_folder(out)) if Ranks.here().leads else (), strict=False):
        best = min(model.training["curve"], key=lambda point: point["bits_per_byte"])
        bits = f"{'at most ' * (not model.recipe.causal)}{best['bits_per_byte']:.3f} bits/byte"
        print(f"{model}\nHeld out: {bits}, at step {best['step']}. Saved in {folder}")
    return 0


def drafter_command(args: argparse.Namespace) -> int:
    prompts = args.prompts and [line.strip() for line in read_text(args.prompts).split("\n") if line.strip()]
    if prompts == []:
        raise ValueError(f"{args.prompts} has no prompts; it needs one on each line")
    out = args.out or Path("runs", f"{Path(args.model).resolve().name}-drafter")
    settings = {name: getattr(args, name) for name in DRAFTER_SETTINGS}
    model = train_drafter(args.model, prompts, out=out, device=args.device, overwrite=args.overwrite, **settings)
    print(f"{model}\nSaved in {out}. Use it with dlm.load({args.model!r}, drafter={str(out)!r})")
    return 0


def compare_command(args: argparse.Namespace) -> int:
    if not (args.model and args.data) or args.parts or args.train_on:
        raise ValueError("for a model of yours, give both --model and --data, and no PART or --train-on")
    options = {name: getattr(args, name) for name in ("twin", "drafter", "check", "prompts", "device", "dtype")}
    options = {name: value for name, value in options.items() if value is not None}
    machine = hardware(resolve_device(args.device))
    results = open_results(out := result_path(args.out or new_run_folder("bench"), machine), machine)
    comparison = compare(args.model, data_in(args), compile=args.compile, **options)
    print(comparison, flush=True)
    results["parts"][f"{Path(args.model).name} on {comparison.results['data']}"] = comparison.results
    write_results(out, results)
    print(f"\nSaved in {out}", file=sys.stderr)
    return 0


def bench_command(args: argparse.Namespace) -> int:
    if any((args.model, data_in(args), args.twin, args.drafter, args.check, args.compile, args.dtype)):
        return compare_command(args)
    if unknown := [part for part in args.parts if part not in BENCH_PARTS]:
        raise ValueError(f"there is no benchmark {unknown[0]!r}; there are: {', '.join(BENCH_PARTS)}")
    if args.prompts is not None and args.prompts < 5:
        raise ValueError(f"--prompts must be at least 5, one for each round, not {args.prompts}")
    modes = ("eager",) if args.eager else ("eager", "compiled")
    parts: dict[str, Callable[..., dict[str, Any]]] = {
        **{name: partial(bench.bench_race, name, modes=modes, count=args.prompts) for name in bench.RACES},
        "costs": partial(bench_costs, modes=modes),
        "scaling": partial(bench_scaling, modes=modes),
        "overhead": bench_overhead,
        "memory": partial(bench_memory, modes=modes),
        "pretrained": partial(bench_pretrained, count=args.prompts),
        "calls": partial(bench_calls, count=args.prompts),
        "int8": partial(bench_int8, count=args.prompts),
        "corpus": bench_corpus,
        "likelihood": bench.bench_likelihood,
        "startup": bench.bench_startup,
        "objectives": partial(bench_objectives, folder=Path("runs", "objectives")),
        "training": partial(bench.bench_training, file=args.train_on),
    }
    if args.train_on:
        SplitData(Data(Path(args.train_on)), 0.1)  # a bad file should fail now, not after the other parts
    device = resolve_device(args.device)
    machine = hardware(device) | {"dtype": str(resolve_dtype(None, device)).removeprefix("torch.")}
    out = result_path(args.out or new_run_folder("bench"), machine)
    write_results(out, results := open_results(out, machine))  # an unwritable place should fail now too
    print(describe_hardware(machine), flush=True)
    for name in [*args.parts, "training"] if args.train_on else args.parts or USUAL_PARTS:
        results["parts"][name] = parts[name](args.device)
        write_results(out, results)
        describe = {"calls": describe_calls, "int8": describe_int8}.get(name, partial(describe_part, name))
        print(f"\n{describe(results['parts'][name])}", flush=True)
    print(f"\nSaved in {out}")
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlm", description="Diffusion language models to learn from, test and borrow."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    run = add("run", run_command, "execute notebooks with papermill")
    run.add_argument("notebooks", nargs="*", metavar="NN", help="numbers, or paths of .ipynb files (default: all)")
    run.add_argument("--preset", choices=PRESETS)
    run.add_argument("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    run.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    run.add_argument("--publish", action="store_true", help="then replace the committed notebooks and figures")

    add("lab", lab_command, "open the notebooks in JupyterLab, which gets any further arguments")

    training = add("train", train_command, "train a model; the same command continues an interrupted run")
    data_help = f"a file, a folder, a hub name, or one of {', '.join(RECIPES)} (default: the standard library's source)"
    training.add_argument("data", nargs="?", metavar="RECIPE_OR_DATA", help=data_help)
    for name, options in TRAIN_SETTINGS.items():
        training.add_argument(f"--{name.replace('_', '-')}", **options)
    training.add_argument("--twin", action="store_true", help="then train its AR twin in DIR-ar; --minutes is for both")
    training.add_argument("--compile", action="store_true", help="with --lora: faster steps, after a minute or two")
    training.add_argument("--out", type=Path, metavar="DIR", help="default: runs/NAME, or runs/NAME-OBJECTIVE")

    drafter = add("drafter", drafter_command, "train a drafter for a published model; the same command continues it")
    drafter.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    drafter.add_argument("--prompts", metavar="FILE", help="one on each line (default: generated ones)")
    for name in DRAFTER_SETTINGS:
        drafter.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N")
    drafter.add_argument("--out", type=Path, metavar="DIR", help="default: runs/MODEL-drafter")
    for subparser in (training, drafter):
        subparser.add_argument("--overwrite", action="store_true", help="replace the run that is there")

    benchmark = add("bench", bench_command, "measure speed and quality against the AR twins")
    parts_help = (
        f"any of {', '.join(USUAL_PARTS)} (default: all these); calls, int8 or pretrained, which download models; "
        "corpus, which tokenizes a gigabyte; or objectives, which trains 22 models"
    )
    benchmark.add_argument("parts", nargs="*", metavar="PART", help=parts_help)
    benchmark.add_argument(
        "--eager", action="store_true", help="leave out the compiled races, whose first run takes minutes"
    )
    benchmark.add_argument("--prompts", type=int, metavar="N", help="in each race (default: 40 to 700)")
    benchmark.add_argument("--train-on", metavar="FILE", help="train an AR model on FILE for two minutes, and score it")
    benchmark.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        help="a .json file to add to, or a folder for one named after the hardware (default: a new one under runs/)",
    )
    yours = benchmark.add_argument_group("a model of yours, in place of the shipped ones")
    yours.add_argument("--model", metavar="PATH", help="its folder or name")
    yours.add_argument("--data", metavar="DATA", help="what it was trained on; the test split is used")
    yours.add_argument("--twin", metavar="PATH", help="default: PATH-ar, or else the model's own AR mode")
    yours.add_argument("--drafter", metavar="DIR", help="for a published model")
    yours.add_argument("--check", metavar="my.py:name", help="a function of prompt, expected and answer")
    yours.add_argument("--compile", action="store_true", help="race compiled, not eager")
    yours.add_argument("--dtype", help="of both models; int8 is the tuned CPU path for published ones")
    for subparser in (training, benchmark):
        details = subparser.add_argument_group("what cannot be guessed about your data")
        column_help = f"the column that holds one of {', '.join(USUAL_NAMES)}"
        details.add_argument(
            "--column", nargs=2, action="append", default=[], metavar=("PART", "NAME"), help=column_help
        )
        details.add_argument("--files", metavar="PATTERN", help="which files of a folder, such as '*.md'")
        details.add_argument("--config", help="of a hub data set")
        details.add_argument("--split", help="of a hub data set (default: train)")
    for subparser in (training, drafter, benchmark):
        subparser.add_argument("--device", help="cpu, cuda or mps (default: cuda if present, else cpu)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command is not lab_command:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.rest = rest
    try:
        return int(args.command(args))
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"dlm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumable = args.command in (train_command, drafter_command)
        without = ", without --overwrite," * getattr(args, "overwrite", False)
        print("dlm: interrupted." + f" The same command{without} continues it." * resumable, file=sys.stderr)
        return 130
