"""Turning the arguments of `train` into a recipe, with defaults that suit the starting model and the data."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..common.functions import is_reference, load_function
from ..common.settings import require_known
from ..common.shipped import find_checkpoint
from ..diffusion.schedules import SCHEDULES
from ..pretrained.published import read_without_weights
from ..records.cache import token_cache
from ..records.source import READER, Data, as_data
from ..records.splits import SplitData
from ..tasks.base import Task, register_task, task
from ..transformer.config import TransformerConfig
from .checkpoint import CONFIG, load_checkpoint, read_config
from .networks import CustomConfig, CustomNetwork, register_network
from .objectives import find_objective
from .recipe import BUDGETS, LARGEST, MOST_TOKENS_IN_A_BATCH, OBJECTIVE_SETTINGS, SMALLEST, Recipe
from .recipes import RECIPES
from .state import stored_identity

DEFAULT_MINUTES = 5
PRETRAINED_DEFAULTS = {"objective": "mdlm", "learning_rate": 1e-4, "weight_decay": 0.01}
LORA_DEFAULTS = {"objective": "joint", "learning_rate": 0.01, "weight_decay": 0.0, "diffusion_weight": 1.0}
# The settings that a starting model fixes, and those for which it gives the default.
FIXED = ("size", "config", "vocab_size", "learned_positions", "pretrained", "lora", "self_conditioning", "network")
INHERITED = ("context", "batch_size", "learning_rate", "weight_decay", "block_size", "blocks", "diffusion_weight")
TOKENS_IN_A_BATCH = 800  # about 2 GB of activations at 135M parameters
LONGEST_CONTEXT = 2048


def is_recipe(data: Any) -> bool:
    """Return whether `data` is a recipe, or exactly a recipe's name. `./name`, or any `Path`, means a file."""
    return isinstance(data, Recipe) or (isinstance(data, str) and data in RECIPES)


def refinement_defaults(settings: dict[str, Any], objective: str | None) -> dict[str, Any]:
    """Return the defaults that follow from `rollout`, `self_conditioning` or `network`. A recipe's objective stays."""
    found: dict[str, Any] = {}
    if settings.get("self_conditioning"):
        found["objective"] = objective or "mdlm"
    if name := settings.get("network"):
        sample = CustomNetwork(CustomConfig(kind=name, vocab_size=Recipe.vocab_size, context=1, outputs=1))
        found |= {"objective": objective or "mdlm", "self_conditioning": bool(sample.state_width)}
        found |= {"size": Recipe.size, "config": None, "learned_positions": False}
    if settings.get("rollout"):
        found |= {"objective": objective or "uniform", "keep": "last"}
    return found


def defaults_for(data: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the recipe that `settings` then override."""
    if is_recipe(data):
        found = dict(vars(RECIPES[data] if isinstance(data, str) else data))
    else:
        found = {"file": None if data is None else as_data(data).name, "minutes": DEFAULT_MINUTES}
    may_shift = find_objective(settings.get("objective", "joint")).takes("shifted")
    if "pretrained" in settings and not found.get("pretrained"):
        found |= LORA_DEFAULTS if "lora" in settings else PRETRAINED_DEFAULTS
        found["shifted"] = "lora" in settings and may_shift
    elif not may_shift:
        found["shifted"] = False
    if isinstance(config := settings.get("config"), TransformerConfig):
        found["size"] = Recipe.size
        found["context"] = config.context
        found["learned_positions"] = config.learned_positions
        found["vocab_size"] = int(np.clip(config.vocab_size, SMALLEST["vocab_size"], LARGEST["vocab_size"]))
    if settings.keys() & {"size", "config"}:  # they ask for our backbone
        found["network"] = None
    found |= refinement_defaults(settings, found.get("objective"))
    if settings.keys() & set(BUDGETS):
        found |= dict.fromkeys(BUDGETS)
    return found


def recipe_for(data: Any, given: dict[str, Any]) -> Recipe:
    """Return the recipe with the `given` settings, after loading any function that is named as my.py:name."""
    require_known(given, Recipe)
    settings = {name: value for name, value in given.items() if value is not None}
    for name in ("schedule", "loss"):
        if is_reference(settings.get(name)):
            settings[name] = load_function(settings[name])
    for name, schedule in SCHEDULES.items():
        if settings.get("schedule") is schedule:
            settings["schedule"] = name
    for name in ("pretrained", "start"):
        if isinstance(settings.get(name), os.PathLike):
            settings[name] = os.path.abspath(Path(settings[name]).expanduser())
    return Recipe(**defaults_for(data, settings) | settings)


def recipe_from_start(data: Any, settings: dict[str, Any]) -> Recipe:
    """Return the recipe of a run with `start=`. With no data, a task's model continues on its task."""
    before = read_config(find_checkpoint(settings["start"]) / CONFIG).recipe
    inherited = {name: getattr(before, name) for name in (*FIXED, *INHERITED, "objective", "held_out")}
    if settings.get("objective", before.objective) == before.objective:
        inherited |= {
            name: getattr(before, name) for name in OBJECTIVE_SETTINGS if name not in ("schedule", "ar_steps")
        }
        inherited["rollout"] = 0 if "loss" in settings else before.rollout
    if data is None and "file" not in settings:
        inherited["task"] = before.task
    recipe = recipe_for(data, settings if is_recipe(data) else inherited | settings)

    fixed = (*FIXED, "context") if before.learned_positions else FIXED
    for name in fixed:
        if (was := getattr(before, name)) != getattr(recipe.as_stored(), name):
            raise ValueError(f"{settings['start']} has {name}={was!r}, and a run that starts from it must keep that")
    if recipe.timed != before.timed:
        timed = recipe if recipe.timed else before
        raise ValueError(
            f"only objective={timed.objective!r} has a time input, so a run cannot change to it or from it"
        )
    return recipe


def settings_for_lengths(rows: np.ndarray, opening: int, longest: int) -> dict[str, int]:
    """Choose a context, blocks and a batch size that suit the lengths of pairs.

    `rows` are those of a `TokenCache`. All pairs share their first `opening` tokens, and `longest` limits the context.
    """
    whole = rows[:, 2]
    answers = rows[:, 2] - rows[:, 1]
    block_size = 4 if np.median(answers) <= 4 else 8 if np.median(answers) <= 16 else 16
    blocks = int(np.clip(round(np.median(answers) / block_size), 1, 8))
    usual_row = np.quantile(whole, 0.75) - opening + blocks * block_size
    return {
        "context": min(-(-int(whole.max()) // 64) * 64, LONGEST_CONTEXT, longest),
        "block_size": block_size,
        "blocks": blocks,
        "batch_size": int(np.clip(round(TOKENS_IN_A_BATCH / usual_row), 1, 32)),
    }


def with_suitable_defaults(recipe: Recipe, divided: SplitData, given: dict[str, Any]) -> Recipe:
    """Fit the settings that were not `given` to the pairs that a published model is tuned on."""
    assert recipe.pretrained
    if recipe.start:
        stored = load_checkpoint(find_checkpoint(recipe.start))
        tokenizer = stored.tokenizer
        longest = stored.config.context if stored.base else LONGEST_CONTEXT
        found: dict[str, Any] = {}
    else:
        tokenizer, longest, causal = read_without_weights(recipe.pretrained)
        objective = given.get("objective", "joint" if causal else "mdlm")
        found = {"objective": objective, "shifted": find_objective(objective).takes("shifted"), "diffusion_weight": 1.0}
    tokenizer = tokenizer.for_pairs()
    rows = token_cache(divided, recipe.vocab_size, tokenizer).rows("train")
    found |= settings_for_lengths(rows, len(tokenizer.opening), longest)
    if recipe.start:
        del found["block_size"]  # the one that it has learned
    return replace(recipe, **{name: value for name, value in found.items() if name not in given})


def complete_recipe(
    data: Any, settings: dict[str, Any], reader: int = READER
) -> tuple[Recipe, Data | SplitData | None]:
    """Return the recipe that `train`'s arguments describe, and the user's data if there is any.

    Where the defaults depend on the data, it has to be parsed. It is then returned so, and need not be parsed again.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(data, Task):
        given["task"] = data
        data = None
    if isinstance(given.get("task"), Task):
        register_task(given["task"])
        given["task"] = given["task"].name
    if not isinstance(given.get("network"), str | None):
        register_network(given["network"])
        given["network"] = given["network"].__name__
    if named := sorted(given.keys() & {each.name for each in fields(Data)} - {"config"}):
        raise ValueError(f"{named[0]}= describes your data, so give it to that: dlm.Data(source, {named[0]}=...)")
    if not (data is None or is_recipe(data)):
        if "file" in given:
            raise ValueError("give the data as the first argument or as file=, not both")
        data = as_data(data)
    recipe = recipe_from_start(data, given) if "start" in given else recipe_for(data, given)
    if recipe.pretrained and recipe.task and not task(recipe.task).finite:
        raise ValueError("a synthetic task cannot be combined with pretrained")
    if recipe.file is None:
        return recipe, None
    source = data if isinstance(data, Data) else Data(Path(recipe.file))
    if source._reader != reader:
        source = replace(source, _reader=reader)
    if not recipe.pretrained or is_recipe(data):
        return recipe, source
    divided = SplitData(source, recipe.held_out)
    if divided.pairs:
        recipe = with_suitable_defaults(recipe, divided, given)
    return recipe, divided


def twin_recipe(recipe: Recipe, training: dict[str, Any], folder: Path | None) -> Recipe:
    """Return the AR twin's recipe for a model's record of `training`. One begun in `folder` keeps its batch size."""
    unused: dict[str, Any] = {name: getattr(Recipe, name) for name in OBJECTIVE_SETTINGS} | dict.fromkeys(BUDGETS)
    unused |= {"loss": None, "positions": training["positions"]}
    twin = replace(recipe, objective="ar", **unused)
    if folder and (identity := stored_identity(folder)):
        return replace(twin, batch_size=identity["batch_size"])
    if not recipe.minutes or recipe.pretrained or not recipe.method.takes("blocks"):
        return twin
    # A small network's time goes by its steps. Without noisy blocks, the same batch would need several times as many.
    row = training["positions"] / (training["steps"] * recipe.accumulate * recipe.batch_size)
    rows = round(recipe.batch_size * row / max(row - recipe.blocks * recipe.block_size, 1))
    return replace(twin, batch_size=min(rows, LARGEST["batch_size"], MOST_TOKENS_IN_A_BATCH // recipe.context))
