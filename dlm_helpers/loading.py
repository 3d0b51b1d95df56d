"""The ways to get a model: load one, train one with or without its twin, or train a drafter for a published one."""

import os
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from .devices import has_fast_bf16, resolve_device, resolve_dtype, wants_int8
from .model import Model, Parts
from .pretrained.hub import is_hub_name, is_published
from .pretrained.prompts import generated_prompts
from .pretrained.published import load_published, read_without_weights
from .prompting import Prompt, Requests, is_conversation
from .records import Data
from .shipped import CHECKPOINTS, find_checkpoint
from .training import drafter_files
from .training.checkpoint import CONFIG, Checkpoint, load_checkpoint, read_config
from .training.defaults import complete_recipe, twin_recipe
from .training.files import new_run_folder
from .training.ranks import Ranks
from .training.recipes import Recipe, recipe_for
from .training.state import ADVICE, RESUME

Source = str | os.PathLike[str]
Device = str | torch.device | None


def parts_of(stored: Checkpoint, device: torch.device, dtype: torch.dtype) -> Parts:
    return Parts(stored.network().to(device, dtype), stored.tokenizer, stored.recipe, stored.training, stored.ngrams)


def own_parts(folder: Path, device: torch.device, dtype: torch.dtype, base: Source | None) -> Parts:
    if (folder / drafter_files.CONFIG).exists():
        raise ValueError(f"{folder} holds a drafter: load its model, with drafter= naming this folder")
    return parts_of(load_checkpoint(folder, base), device, dtype)


def published_parts(source: Source, device: torch.device, dtype: Any, drafter: Source | None) -> Parts:
    published = load_published(source, device, resolve_dtype(dtype, device), keep_large_narrow=dtype is None)
    recipe = recipe_for(None, {"objective": "ar" if published.causal else "mdlm", "pretrained": published.name})
    folder = drafter_files.shipped_drafter(published) if drafter is None else Path(drafter).expanduser()
    loaded = drafter_files.load_drafter(folder, published) if folder else None
    return Parts(published.network, published.tokenizer, recipe, {}, drafter=loaded)


def load(
    source: Source,
    device: Device = None,
    compile: bool = False,
    dtype: str | torch.dtype | None = None,
    drafter: Source | None = None,
    base: Source | None = None,
) -> Model:
    """A shipped checkpoint by name, a folder, or a hub name. `./name`, or any `Path`, always means the folder.

    `base` says where the published model under a run's adapters is, if it has moved.
    """
    int8 = wants_int8(dtype)
    chosen = resolve_device("cpu" if int8 and device is None else device)
    if int8 and (chosen.type != "cpu" or compile):
        raise ValueError("dtype='int8' has kernels of its own for the CPU, so it takes no other device and no compile")
    for name, value in (("drafter", drafter), ("base", base)):
        if value is not None and not isinstance(value, str | os.PathLike):
            raise ValueError(f"{name} must be a folder, not {value!r}")
    dtype = None if int8 else dtype
    if is_hub_name(source) or is_published(folder := find_checkpoint(source)):
        parts = published_parts(source, chosen, dtype, drafter)
    elif drafter is not None:
        raise ValueError(f"a drafter belongs to a published model, and {source} is not one")
    else:
        parts = own_parts(folder, chosen, resolve_dtype(dtype, chosen), base)
    if base is not None and not parts.recipe.lora:
        raise ValueError(f"base is for a run with adapters, and {source} has none")
    return Model(parts, chosen, compile, int8)


def run_folder(out: Source | None, label: str, progress: bool) -> Path:
    folder = Path(out).expanduser() if out is not None else new_run_folder(label)
    if out is None and progress:
        print(f"Training in {folder}", file=sys.stderr)
    return folder


def train(
    data: Any = None,
    *,
    out: Source | None = None,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = True,
    compile: bool = False,
    **settings: Any,
) -> Model:
    """Train on your data (see `Data`), on the standard library's source (the default), or by a recipe or its name.

    `settings` are the fields of `Recipe`, such as `objective`, `steps` or `minutes`, `seed` and `size`. The same call
    continues an interrupted run in `out`. With no `out`, the run gets a new folder under `runs/`.
    """
    ranks = Ranks.here()
    recipe, source = complete_recipe(data, settings)
    if settings.get("accumulate") is None and recipe.accumulate == 1:
        recipe = replace(recipe, accumulate=ranks.count)
    folder = run_folder(out, recipe.objective, progress and ranks.leads)
    return trained(recipe, source, folder, device, overwrite, progress, compile)


def trained(
    recipe: Recipe,
    source: Data | None,
    folder: Path,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = True,
    compile: bool = False,
) -> Model:
    from .training.loop import run_recipe

    ranks = Ranks.here()
    chosen = ranks.own_device(resolve_device(device))
    stored = run_recipe(recipe, folder, chosen, overwrite, progress and ranks.leads, source, compile)
    if ranks.leads:
        return load(folder, chosen, dtype="float32")
    return Model(parts_of(stored, chosen, torch.float32), chosen)


def twin_folder(folder: Source) -> Path:
    path = Path(os.path.abspath(Path(folder).expanduser()))
    return path.with_name(f"{path.name}-ar")


def twin_of(model: Source) -> Source | None:
    """Its name or folder with "-ar", if that is there."""
    if isinstance(model, str) and (CHECKPOINTS / f"{model}-ar").is_dir() and Path(model).name == model:
        return f"{model}-ar"
    return folder if (folder := twin_folder(model)).is_dir() else None


def train_twins(data: Any = None, *, out: Source | None = None, **options: Any) -> tuple[Model, Model]:
    """Train a diffusion model in `out`, and then its AR twin in `out`-ar until that has had as much compute.

    It takes what `train` does. The first model gets half of `minutes`, and its twin needs about as long.
    """
    own = {name: options.pop(name) for name in ("device", "overwrite", "progress", "compile") if name in options}
    recipe, source = complete_recipe(data, options)
    ranks = Ranks.here()
    if recipe.objective == "ar":
        raise ValueError("objective='ar' is the twin's; give the diffusion model's objective")
    if recipe.pretrained and not recipe.start and not read_without_weights(recipe.pretrained)[2]:
        raise ValueError(f"{recipe.pretrained} is not a causal model, so it has no AR twin; use train")
    twin_start = recipe.start and twin_of(recipe.start)
    if recipe.start and not (twin_start or read_config(find_checkpoint(recipe.start) / CONFIG).recipe.causal):
        raise ValueError(f"{recipe.start} has no AR mode and no twin, so a twin has nothing to start from; use train")
    if options.get("accumulate") is None and recipe.accumulate == 1:
        recipe = replace(recipe, accumulate=ranks.count)
    folder = run_folder(out, recipe.objective, own.get("progress", True) and ranks.leads)
    if not own.get("overwrite") and (twin_folder(folder) / RESUME).exists() and not (folder / RESUME).exists():
        raise FileExistsError(f"{twin_folder(folder)}, where the twin would go, holds another run. {ADVICE}")
    if twin_start and twin_folder(folder).resolve() == find_checkpoint(twin_start).resolve():
        raise FileExistsError(f"{twin_folder(folder)} holds the weights to start from; choose another folder")

    with ranks.joined(ranks.own_device(resolve_device(own.get("device")))):
        model = trained(replace(recipe, minutes=recipe.minutes and recipe.minutes / 2), source, folder, **own)
        twin = twin_recipe(recipe, model.training, twin_folder(folder) if not own.get("overwrite") else None)
        twin = replace(twin, start=os.fspath(twin_start)) if twin_start else twin
        return model, trained(twin, source, twin_folder(folder), **own)


def train_drafter(
    source: Source,
    prompts: Sequence[Prompt] | None = None,
    *,
    out: Source | None = None,
    device: Device = None,
    chat: bool | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train a drafter for a published causal model on its own answers to `prompts`, and return the model with it.

    `settings` are the fields of `DrafterRecipe`. The same call continues an interrupted run in `out`.
    """
    from .training.drafter_loop import DrafterRecipe, run_drafter_recipe

    known = [field.name for field in fields(DrafterRecipe)]
    if unknown := settings.keys() - set(known):
        raise ValueError(f"there is no setting {min(unknown)!r}; the settings are: {', '.join(known)}")
    recipe, chosen = DrafterRecipe(**{k: v for k, v in settings.items() if v is not None}), resolve_device(device)
    if prompts is None:
        prompts = generated_prompts(recipe.answers, recipe.seed)
    elif not isinstance(prompts, list | tuple) or not prompts or is_conversation(prompts):
        raise ValueError("prompts must be a list of at least one string or conversation")
    elif len(prompts) > recipe.answers:
        raise ValueError(f"there are {len(prompts)} prompts, but answers={recipe.answers}; raise that, or give fewer")
    target = load_published(source, chosen, torch.bfloat16 if has_fast_bf16(chosen) else torch.float32)
    if not target.causal:
        raise ValueError(f"{target.name} is not a causal model, so it cannot verify a draft")
    requests, context = Requests(target.tokenizer, None, False), target.network.config.context
    encoded = [requests.encoded(prompt, chat) for prompt in prompts]
    if len(longest := max(encoded, key=len)) + recipe.answer_tokens > context:
        raise ValueError(
            f"prompt {encoded.index(longest)} has {len(longest)} tokens, which with answer_tokens="
            f"{recipe.answer_tokens} exceed the context of {context}"
        )
    run_drafter_recipe(target, encoded, recipe, folder := run_folder(out, "drafter", progress), overwrite, progress)
    del target
    return load(source, chosen, drafter=folder)
