"""Distillation for fewer passes: certainty forcing, and learning from the model's own slow trajectories."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common.settings import require_positive
from ..decoding.base import Ability, Decoder
from ..diffusion.batch import Batch, Network
from ..diffusion.objectives import certainty_forcing
from ..model.loading import Source, load
from ..model.model import Model
from ..tasks.base import Example
from ..tasks.scoring import Check
from ..training.policy import Policy, prompts_of
from ..training.recipe import Recipe
from .start import Reward, planned_recipe, rehearsal, reward_of, train_further

METHODS = ("certainty", "trajectories")
RATE_SHARE = 0.1
TEACHER_THRESHOLD = 0.99  # the teacher's threshold


def certainty_loss(recipe: Recipe, certainty: float) -> Callable[..., Tensor]:
    """Return the recipe's usual loss, with certainty forcing at its noisy positions."""
    usual = recipe.with_settings(recipe.method.loss)
    if "token_loss" not in inspect.signature(usual).parameters:
        raise ValueError(f"certainty forcing needs a loss on masked tokens, which objective={recipe.objective!r} lacks")
    return partial(usual, token_loss=partial(certainty_forcing, weight=certainty))


def trajectory_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    *,
    policy: Policy,
    examples: list[Example],
    teacher: Any,
    decoder: Decoder,
    temperature: float,
    reward: Reward | None,
    certainty: float,
) -> Tensor:
    """Return the loss of predicting at once, from a state of the teacher's, all that it then wrote in the block.

    With a `reward`, only answers that score above zero count.
    """
    rows = policy.write(prompts_of(batch), decoder, temperature, generator, teacher)
    good = [not reward or reward(example, policy.text(row)) > 0 for example, row in zip(examples, rows, strict=True)]
    found, logits = policy.replay(rows, generator, most=policy.recipe.blocks)
    losses = found.spread(certainty_forcing(logits, found.final[found.open], batch.mask_id, certainty))
    counted = found.open & torch.tensor(good, device=logits.device)[found.owner, None]
    denoising = (losses * counted).sum() / counted.sum().clamp_min(1)
    return denoising + rehearsal(network, batch, policy)


def distill(
    start: Source,
    data: Any = None,
    *,
    method: str = "certainty",
    certainty: float = 1.0,
    teacher: str | Decoder | None = None,
    temperature: float = 0.0,
    check: Check | str | None = None,
    **settings: Any,
) -> Model:
    """Train a copy of the model `start` to need fewer passes. `settings` are those of `train`, such as `out`.

    `"certainty"` trains on the data's answers. `"trajectories"` trains on the starting model's own, as the decoder
    `teacher` writes them at `temperature`, less any that a `check` or the model's task finds wrong.

    The first penalises entropy where a mask's top token is right, and the second learns to write at once what took many
    passes. `certainty` weights that penalty in both. The default `teacher` is diffusion at a threshold of 0.99.
    Training defaults to a tenth of the starting model's `learning_rate`, no weight decay, and `keep="last"`.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    require_positive("certainty", certainty, or_zero=True)
    require_positive("temperature", temperature, or_zero=True)
    recipe = planned_recipe(start, data, settings)
    if recipe.abilities == {Ability.NEXT_TOKEN}:
        raise ValueError(f"{start} writes one token a pass, so it has no passes to save")
    if Ability.MASKS not in recipe.abilities:
        raise ValueError(f"distill needs a model that fills masks, and {start} has objective={recipe.objective!r}")
    if method == "certainty":
        if teacher is not None or temperature or check is not None:
            raise ValueError("teacher, temperature and check are for method='trajectories'")
        return train_further(start, data, certainty_loss(recipe, certainty), RATE_SHARE, **settings)

    frozen = load(start, settings.get("device"), dtype="float32")
    decoder = frozen.decoder(teacher) if teacher else frozen.decoder("diffusion", threshold=TEACHER_THRESHOLD)
    loss = partial(
        trajectory_loss,
        teacher=frozen.runner,
        decoder=decoder,
        temperature=temperature,
        reward=reward_of(check, recipe) if check is not None or recipe.task else None,
        certainty=certainty,
    )
    return train_further(start, data, loss, RATE_SHARE, **settings)
