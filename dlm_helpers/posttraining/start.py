"""What distillation and reinforcement learning share: the starting model's recipe, the reward, and the run."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from torch import Tensor

from ..common.functions import is_reference, load_function
from ..common.hub import is_hub_name
from ..common.shipped import find_checkpoint
from ..diffusion.batch import Batch, Network
from ..diffusion.objectives import ar_loss
from ..model.loading import Source
from ..model.model import Model
from ..model.training import train
from ..tasks.base import Example, task
from ..tasks.scoring import Case, Check, exact_match, score_of
from ..training.checkpoint import CONFIG, read_config
from ..training.defaults import complete_recipe
from ..training.policy import Policy
from ..training.recipe import Recipe

Reward = Callable[[Example, str], float]


def rehearsal(network: Network, batch: Batch, policy: Policy, weight: float = 1.0) -> Tensor | float:
    """Return a joint model's next-token loss on the data. Trained on diffusion alone, it soon forgets its AR mode."""
    return weight * ar_loss(network, batch) if weight and policy.recipe.method.has_both_modes else 0.0


def recipe_of(start: Source) -> Recipe:
    if not isinstance(start, str | os.PathLike):
        raise ValueError(f"start must be the name or the folder of a trained model, not a {type(start).__name__}")
    if is_hub_name(start):
        raise ValueError(f"{start} is not a folder. A published model must first be trained, by train(pretrained=...)")
    return read_config(find_checkpoint(start) / CONFIG).recipe


def checked(check: Check, example: Example, answer: str) -> float:
    """Score an answer by `check`. Stored runs record this function's name, so it must not change."""
    return float(score_of(check, Case(example.prompt, [example.answer]), answer))


def planned_recipe(start: Source, data: Any, settings: dict[str, Any]) -> Recipe:
    """Return the recipe that ordinary training from `start` would have on this data."""
    before = recipe_of(start)
    own = {each.name: settings[each.name] for each in fields(Recipe) if each.name in settings}
    if data is None and before.file and not (before.task or own.get("task") or own.get("file")):
        raise ValueError(f"{start} was trained on {before.file}, which it does not hold; pass the data too")
    return complete_recipe(data, own | {"start": start})[0]


def reward_of(check: Check | str | None, recipe: Recipe) -> Reward:
    """Return the reward: a user's `check(prompt, expected, answer)`, or else the task's checker, or exact match."""
    if isinstance(check, str) and is_reference(check):
        check = load_function(check)
    if check is not None:
        if not callable(check):
            raise ValueError(f"check must be a function of (prompt, expected, answer), or my.py:name, not {check!r}")
        return partial(checked, check)
    return task(recipe.task).check if recipe.task else partial(checked, exact_match)


def train_further(start: Source, data: Any, loss: Callable[..., Any], rate_share: float, **settings: Any) -> Model:
    """Train from `start` with `loss`, at `rate_share` of its learning rate.

    The last weights are kept, since the held-out likelihood may well get worse.
    """
    recipe = recipe_of(start)
    defaults: dict[str, Any] = {"learning_rate": rate_share * recipe.learning_rate, "weight_decay": 0.0, "keep": "last"}
    defaults["seed"] = recipe.seed + 1  # or else it would meet its first examples again
    given = {name: value for name, value in settings.items() if value is not None}
    return train(data, start=start, loss=loss, **defaults | given)
