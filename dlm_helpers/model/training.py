"""`train` and `train_twins`, which check their arguments and folder, parse the data, and run the trainer."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from ..common.devices import Device, resolve_device
from ..common.files import locked, new_run_folder
from ..common.shipped import find_checkpoint
from ..decoding.base import Ability
from ..decoding.checks import require_flags
from ..pretrained.published import read_without_weights
from ..records.source import READER, Data
from ..records.splits import SplitData, as_split
from ..text.tokenizer import as_tokenizer
from ..training.checkpoint import CONFIG, read_config
from ..training.defaults import complete_recipe, twin_recipe
from ..training.loop import Ranks
from ..training.recipe import Recipe
from ..training.state import MODEL_RUN, OVERWRITE_ADVICE, RESUME, require_own_folder, require_same_run, stored_identity
from ..training.trainer import ModelTrainer, loss_of
from .loading import Source, load, parts_of, twin_folder, twin_of
from .model import Model


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Holds the arguments of `train` that a recipe does not store."""

    device: Device = None
    overwrite: bool = False
    progress: bool = True
    compile: bool = False
    tokenizer: Any = None

    def __post_init__(self) -> None:
        require_flags(overwrite=self.overwrite, progress=self.progress, compile=self.compile)


def require_runnable(recipe: Recipe, folder: Path, source: Data | SplitData | None, options: RunOptions) -> None:
    """Raise an error for whatever can be refused before any work is done."""
    data = source.data if isinstance(source, SplitData) else source
    if data and data.would_read(folder):
        raise ValueError(f"{folder} is inside the data's folder, so it would be read as data; choose another out")
    if options.compile and not recipe.lora:
        raise ValueError("compile=True is for a run with lora=")
    if options.tokenizer is not None and (recipe.pretrained or recipe.start):
        raise ValueError("weights to start from come with their tokenizer, so tokenizer= cannot be given too")
    weights = find_checkpoint(recipe.start) if recipe.start else recipe.pretrained
    if weights and folder.resolve() == Path(weights).expanduser().resolve():
        raise FileExistsError(f"{folder} holds the weights to start from; choose another folder")
    if Ranks.here().leads:
        require_own_folder(folder, MODEL_RUN)
    resolve_device(options.device)  # refuses a device that is absent
    loss_of(recipe)  # refuses a function that is only a stored name


def run_folder(out: Source | None, label: str, progress: bool) -> Path:
    """Return `out` as a path, or a new one under `runs/`."""
    folder = Path(out).expanduser() if out is not None else new_run_folder(label)
    if out is None and progress and Ranks.here().leads:
        print(f"Training in {folder}", file=sys.stderr)
    return folder


def identity_in(out: Source | None, options: RunOptions) -> dict[str, Any]:
    """Return the identity of the run that this call would continue, or an empty dictionary."""
    if out is None or options.overwrite:
        return {}
    require_own_folder(folder := Path(out).expanduser(), MODEL_RUN)
    return stored_identity(folder)


def plan_run(
    data: Any, out: Source | None, options: RunOptions, settings: dict[str, Any]
) -> tuple[Recipe, Data | SplitData | None]:
    """Return the recipe and its data. A run that is continued reads its data by the rules that it began with."""
    begun = identity_in(out, options)
    reader = (begun.get("reader") or 1) if begun else READER
    recipe, source = complete_recipe(data, settings, reader)
    if source and reader != READER and options.progress:
        print(f"{out} was begun by an earlier version, so its data is read as it was then.", file=sys.stderr)
    if settings.get("accumulate") is None and recipe.accumulate == 1:
        recipe = replace(recipe, accumulate=Ranks.here().count)
    return recipe, source


@contextmanager
def parsed(source: Data | SplitData | None, recipe: Recipe) -> Iterator[SplitData | None]:
    """Parse the user's data once for all the runs of a call, and delete its records when they end."""
    with closing(as_split(source, recipe.held_out)) if source else nullcontext() as divided:
        yield divided


def run_recipe(recipe: Recipe, divided: SplitData | None, folder: Path, options: RunOptions) -> Model:
    """Train in `folder`, continuing the same run if it is there, and return the model."""
    ranks = Ranks.here()
    device = ranks.own_device(resolve_device(options.device))
    show_progress = options.progress and ranks.leads
    tokenizer = None if options.tokenizer is None else as_tokenizer(options.tokenizer)
    trainer = ModelTrainer(recipe, device, divided, show_progress, tokenizer)
    if options.compile:
        for layer in trainer.state.network.layers:
            layer.compile(dynamic=True)
    with ranks.joined(device), locked(folder) if ranks.leads else nullcontext():
        if ranks.leads:  # the folder may have changed since it was checked, during parsing or the first twin's run
            require_own_folder(folder, MODEL_RUN)
        trainer.run(folder, show_progress, options.overwrite)
    stored = trainer.checkpoint()
    del trainer  # its network and optimizer need not stay in memory beside the loaded model
    if ranks.leads:
        return load(folder, device, dtype="float32")
    return Model(parts_of(stored, device, torch.float32), device)


def train(
    data: Any = None,
    *,
    out: Source | None = None,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = True,
    compile: bool = False,
    tokenizer: Any = None,
    **settings: Any,
) -> Model:
    """Train on your data (see `Data`), on a `Task`, by a recipe or its name, or on the standard library's source.

    `settings` are the fields of `Recipe`, such as `objective`, `steps` or `minutes`, `seed` and `size`. The same call
    continues an interrupted run in `out`. With no `out`, the run gets a new folder under `runs/`.

    "./name" means a file, not a recipe. Training uses bf16 where the processor supports it, and returns an fp32 model.
    A loss that is not finite raises `FloatingPointError`.

    With `pretrained` and `lora`, the defaults are a `shifted` joint model, `learning_rate=0.01`, `weight_decay=0` and
    `diffusion_weight=1`; `compile=True` speeds training, and needs a C++ compiler. Without `lora`, AdamW trains every
    weight at `learning_rate=1e-4` and `weight_decay=0.01`, by mdlm on text, and on pairs by the same objective as with
    `lora`. Pairs and chats go through the chat template, or a plain one; training on text drops the template. By
    default `context` fits the longest pair (up to 2,048 tokens), `block_size` (4, 8 or 16) and `blocks` cover the
    median answer, and a batch has about 800 tokens.

    With `start`, the run takes that model's weights, tokenizer and, with no data, its task. Its objective, block size
    and learning rate are the defaults; its size, base and rank cannot change. `compare` counts both runs' compute, and
    `train_twins` starts the twin from that model's twin or AR mode.
    """
    options = RunOptions(device=device, overwrite=overwrite, progress=progress, compile=compile, tokenizer=tokenizer)
    recipe, source = plan_run(data, out, options, settings)
    folder = run_folder(out, recipe.objective, progress)
    require_runnable(recipe, folder, source, options)
    with parsed(source, recipe) as divided:
        return run_recipe(recipe, divided, folder, options)


def start_of_twin(recipe: Recipe) -> str | None:
    """Return what the twin starts from: the starting model's own twin, or else that model's AR mode."""
    if not recipe.start:
        if recipe.pretrained and not read_without_weights(recipe.pretrained)[2]:
            raise ValueError(f"{recipe.pretrained} is not a causal model, so it has no AR twin; use train")
        return None
    if twin := twin_of(recipe.start):
        return os.fspath(twin)
    if not read_config(find_checkpoint(recipe.start) / CONFIG).recipe.causal:
        raise ValueError(f"{recipe.start} has no AR mode and no twin, so a twin has nothing to start from; use train")
    return recipe.start


def train_twins(data: Any = None, *, out: Source | None = None, **options: Any) -> tuple[Model, Model]:
    """Train a diffusion model in `out`, and then its AR twin in `out`-ar until that has had as much compute.

    It takes what `train` does. The first model gets half of `minutes`, and its twin needs about as long.
    """
    run = RunOptions(**{each.name: options.pop(each.name) for each in fields(RunOptions) if each.name in options})
    recipe, source = plan_run(data, out, run, options)
    if recipe.abilities == {Ability.NEXT_TOKEN}:
        raise ValueError(f"objective={recipe.objective!r} is the twin's; give the diffusion model's objective")
    twin_start = start_of_twin(recipe)
    folder = run_folder(out, recipe.objective, run.progress)
    beside = twin_folder(folder)

    # Whatever would stop the twin should stop the first model, before it has taken its time.
    require_runnable(replace(recipe, start=twin_start), beside, source, run)
    occupied = any((beside / name).exists() for name in (RESUME, CONFIG))
    if occupied and not run.overwrite and not (folder / RESUME).exists():
        raise FileExistsError(f"{beside}, where the twin would go, holds another run. {OVERWRITE_ADVICE}")
    if half := identity_in(folder, run).get("minutes"):
        require_same_run({"minutes": 2 * half}, {"minutes": recipe.minutes}, folder)
    require_runnable(recipe, folder, source, run)

    ranks = Ranks.here()
    with ranks.joined(ranks.own_device(resolve_device(run.device))), parsed(source, recipe) as divided:
        model = run_recipe(replace(recipe, minutes=recipe.minutes and recipe.minutes / 2), divided, folder, run)
        twin = twin_recipe(recipe, model.training, None if run.overwrite else beside)
        return model, run_recipe(replace(twin, start=twin_start), divided, beside, run)
