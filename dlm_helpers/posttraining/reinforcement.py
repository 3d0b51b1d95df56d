"""Reinforcement learning from a checker: GRPO, with the exact likelihood of each answer's trajectory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common.settings import require_positive
from ..decoding.checks import require_count
from ..decoding.rules import soft_threshold
from ..diffusion.batch import Batch, Network
from ..model.loading import Source
from ..model.model import Model
from ..tasks.base import Example
from ..tasks.scoring import Check
from ..training.policy import Policy, prompts_of
from .start import Reward, planned_recipe, rehearsal, reward_of, train_further

RATE_SHARE = 0.05
AR_WEIGHT = 0.1


def advantages(rewards: Tensor) -> Tensor:
    """Return each reward (prompts, group) less the mean of the others in its group. The gradient stays unbiased.

    The original GRPO also divides by the group's standard deviation, which favours prompts that seldom vary.
    """
    group = rewards.shape[1]
    return (rewards - rewards.mean(1, keepdim=True)) * group / (group - 1)


def grpo_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    *,
    policy: Policy,
    examples: list[Example],
    reward: Reward,
    group: int,
    pass_cost: float,
    temperature: float,
    threshold: float,
    ar_weight: float,
) -> Tensor:
    """Return minus the mean reward, with an unbiased estimate of its gradient.

    Each group is used for one step, by the weights that wrote it, so there is no ratio to clip.
    """
    prompts = [prompt for prompt in prompts_of(batch) for _ in range(group)]
    rows = policy.sample(prompts, temperature, threshold, generator)
    scores = [reward(examples[index // group], policy.text(row)) for index, row in enumerate(rows)]
    passes = torch.tensor([row.passes for row in rows])
    rewards = torch.tensor(scores, dtype=torch.float64) - pass_cost * passes
    weights = advantages(rewards.view(-1, group)).flatten()

    informative = weights.abs().gt(1e-9).nonzero()[:, 0].tolist() or [0]  # an advantage of zero adds nothing
    log_p = policy.log_likelihood([rows[index] for index in informative], temperature, threshold, generator)
    surrogate = (weights[informative].to(log_p) * log_p).sum() / len(rows)
    minus_reward = surrogate.detach() - surrogate - float(rewards.mean())
    return minus_reward + rehearsal(network, batch, policy, ar_weight)


def reinforce(
    start: Source,
    data: Any = None,
    *,
    check: Check | str | None = None,
    group: int = 8,
    pass_cost: float = 0.0,
    temperature: float = 1.0,
    threshold: float = 0.9,
    ar_weight: float = AR_WEIGHT,
    **settings: Any,
) -> Model:
    """Train a copy of the model `start` to score higher. `settings` are those of `train`, such as `out`.

    Each prompt gets a `group` of answers, by diffusion alone at about this `threshold`, or else from left to right.
    An answer's reward is `check(prompt, expected, answer)`, less `pass_cost` for each of its passes.

    `check` gets one reference, and defaults to the task's checker or exact match. Partial credit teaches far more. If
    `pass_cost` is too high, short wrong answers win. Answers are drawn at `temperature` by `soft_threshold`, with no
    editing. `ar_weight` weights the next-token loss, without which a joint model forgets its AR mode.

    Training defaults to a twentieth of the starting model's `learning_rate`, no weight decay, `keep="last"`, and a
    `batch_size` of 16 prompts, or 1 with `accumulate=2` for a published model. In `positions`, a sampled token counts
    as a third of a trained one, since it needs no backward pass.
    """
    require_count("group", group, smallest=2)
    require_positive("pass_cost", pass_cost, or_zero=True)
    require_positive("ar_weight", ar_weight, or_zero=True)
    require_positive("temperature", temperature)
    soft_threshold(threshold)  # refuses a bad one
    recipe = planned_recipe(start, data, settings)
    loss = partial(
        grpo_loss,
        reward=reward_of(check, recipe),
        group=group,
        pass_cost=pass_cost,
        temperature=temperature,
        threshold=threshold,
        ar_weight=ar_weight,
    )
    prompts = {"batch_size": 1, "accumulate": 2} if recipe.pretrained else {"batch_size": 16}
    return train_further(start, data, loss, RATE_SHARE, **prompts | settings)
