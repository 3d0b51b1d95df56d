"""Settings that the user left open: from the model to start from, from the lengths of the pairs, and for a twin."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..pretrained.published import read_without_weights
from ..records.cache import token_cache
from ..records.source import Data
from ..records.splits import SplitData
from ..shipped import find_checkpoint
from .checkpoint import CONFIG, load_checkpoint, read_config
from .recipes import BUDGETS, LARGEST, MOST_TOKENS_IN_A_BATCH, ONLY_FOR, Recipe, data_for, is_recipe, recipe_for
from .state import stored_identity

FIXED = ("size", "vocab_size", "learned_positions", "pretrained", "lora")  # by the weights to start from
INHERITED = ("context", "batch_size", "learning_rate", "weight_decay", "block_size", "blocks", "diffusion_weight")
TOKENS_IN_A_BATCH = 800  # about 2 GB of activations at 135M parameters
LONGEST_CONTEXT = 2048


def continuing(data: Any, settings: dict[str, Any]) -> Recipe:
    """The recipe of a run with `start=`. With no data, a task's model goes on with its task."""
    before = read_config(find_checkpoint(settings["start"]) / CONFIG).recipe
    inherited = {name: getattr(before, name) for name in (*FIXED, *INHERITED, "objective", "held_out")}
    if settings.get("objective", before.objective) == before.objective:
        inherited |= {name: getattr(before, name) for name in ONLY_FOR if name not in ("schedule", "ar_steps")}
    if data is None and "file" not in settings:
        inherited["task"] = before.task
    recipe = recipe_for(data, settings if is_recipe(data) else inherited | settings)

    fixed = (*FIXED, "context") if before.learned_positions else FIXED
    for name in fixed:
        if (was := getattr(before, name)) != getattr(recipe.as_stored(), name):
            raise ValueError(f"{settings['start']} has {name}={was!r}, and a run that starts from it must keep that")
    if (recipe.objective == "sedd") != (before.objective == "sedd"):
        raise ValueError("only objective='sedd' has a time input, so a run cannot change to it or from it")
    return recipe


def suited_to_pairs(rows: np.ndarray, opening: int, longest: int) -> dict[str, int]:
    """From each pair's start, prompt length and whole length, and the tokens that all of them begin with."""
    whole, answers = rows[:, 2], rows[:, 2] - rows[:, 1]
    block_size = 4 if np.median(answers) <= 4 else 8 if np.median(answers) <= 16 else 16
    blocks = int(np.clip(round(np.median(answers) / block_size), 1, 8))
    usual_row = np.quantile(whole, 0.75) - opening + blocks * block_size
    return {
        "context": min(-(-int(whole.max()) // 64) * 64, LONGEST_CONTEXT, longest),
        "block_size": block_size,
        "blocks": blocks,
        "batch_size": int(np.clip(round(TOKENS_IN_A_BATCH / usual_row), 1, 32)),
    }


def with_suitable_defaults(recipe: Recipe, data: Data, given: dict[str, Any]) -> Recipe:
    """For pairs and a published model. Any other run keeps its recipe."""
    divided = SplitData(data, recipe.held_out)
    if not (divided.pairs and recipe.pretrained):
        return recipe
    if recipe.start:
        stored = load_checkpoint(find_checkpoint(recipe.start))
        tokenizer, longest = stored.tokenizer, stored.config.context if stored.base else LONGEST_CONTEXT
        found: dict[str, Any] = {}
    else:
        tokenizer, longest, causal = read_without_weights(recipe.pretrained)
        objective = given.get("objective", "joint" if causal else "mdlm")
        found = {"objective": objective, "shifted": objective == "joint", "diffusion_weight": 1.0}
    tokenizer = tokenizer.for_pairs()
    rows = token_cache(divided, recipe.vocab_size, tokenizer).rows("train")
    found |= suited_to_pairs(rows, len(tokenizer.opening), longest)
    if recipe.start:
        del found["block_size"]  # the one that it has learned
    return replace(recipe, **{name: value for name, value in found.items() if name not in given})


def complete_recipe(data: Any, settings: dict[str, Any]) -> tuple[Recipe, Data | None]:
    """What `train`'s arguments come to: a recipe, and the user's data if there is any."""
    given = {name: value for name, value in settings.items() if value is not None}
    recipe = continuing(data, given) if "start" in given else recipe_for(data, given)
    source = None if "file" in given else data_for(data)
    if recipe.pretrained and recipe.file and not is_recipe(data):
        recipe = with_suitable_defaults(recipe, source or Data(Path(recipe.file)), given)
    return recipe, source


def twin_recipe(recipe: Recipe, training: dict[str, Any], folder: Path | None) -> Recipe:
    """The AR twin of a model with this record of `training`. A twin that was begun in `folder` keeps its batch."""
    unused: dict[str, Any] = {name: default for name, (default, _) in ONLY_FOR.items()} | dict.fromkeys(BUDGETS)
    unused |= {"loss": None, "positions": training["positions"]}
    twin = replace(recipe, objective="ar", **unused)
    if folder and (identity := stored_identity(folder)):
        return replace(twin, batch_size=identity["batch_size"])
    if not recipe.minutes or recipe.pretrained or recipe.objective != "joint":
        return twin
    # A small network's time goes by its steps. Without noisy blocks, the same batch would need several times as many.
    row = training["positions"] / (training["steps"] * recipe.accumulate * recipe.batch_size)
    rows = round(recipe.batch_size * row / max(row - recipe.blocks * recipe.block_size, 1))
    return replace(twin, batch_size=min(rows, LARGEST["batch_size"], MOST_TOKENS_IN_A_BATCH // recipe.context))
