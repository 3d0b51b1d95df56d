"""Unmasking rules: plain functions that choose which masked positions a pass reveals."""

import inspect
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .checks import is_number, require_count, require_share

# (logits (B, L, V) before temperature, masked (B, L), share of the budget revealed (B,), generator) -> reveal (B, L)
Rule = Callable[..., Tensor]


def extras_of(rule: Rule) -> set[str]:
    """Return which of these further parameters a rule has, without a default value.

    `state` is a list with a dictionary for each row, which is empty when an answer begins and is the rule's to fill.
    `start` (B,) is the position in the answer of each row's first column.
    """
    parameters = inspect.signature(getattr(rule, "forward", rule)).parameters
    return {
        name
        for name in ("state", "start")
        if name in parameters and parameters[name].default is inspect.Parameter.empty
    }


def picks_of(
    rule: Rule, logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator, **extras: Any
) -> Tensor:
    """Call a rule, which may be a user's, and check what it returns."""
    try:
        picked = rule(logits, masked, progress, generator, **extras)
    except TypeError as error:
        error.add_note("A rule is called as rule(logits, masked, progress, generator); one is top_probability(2).")
        raise
    if not isinstance(picked, Tensor) or picked.shape != masked.shape or picked.dtype != torch.bool:
        got = f"{picked.dtype} of shape {tuple(picked.shape)}" if isinstance(picked, Tensor) else type(picked).__name__
        raise ValueError(f"a rule must return booleans of shape {tuple(masked.shape)}, like `masked`, not {got}")
    return picked


def confidence_threshold(threshold: float) -> Rule:
    """Reveal each mask whose top probability reaches `threshold`, and always the most confident one.

    This is Fast-dLLM's rule when greedy. When sampling, its code goes by the drawn token's probability, which biases
    the draw.
    """
    require_share("threshold", threshold)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        confidence = logits.softmax(-1, dtype=torch.float32).amax(-1).where(masked, -1.0)
        return (confidence >= threshold).scatter_(1, confidence.argmax(1, keepdim=True), True)

    return rule


def confident_prefix(threshold: float) -> Rule:
    """Reveal masks from the left for as long as their top probability reaches `threshold`, and always the first.

    A confident token beyond a doubtful one is often the right token in the wrong position.
    """
    require_share("threshold", threshold)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        doubtful = masked & (logits.softmax(-1, dtype=torch.float32).amax(-1) < threshold)
        return masked & ((doubtful.cumsum(1) == 0) | (masked.cumsum(1) == 1))

    return rule


def reveal_odds(logits: Tensor, threshold: float, softness: float) -> Tensor:
    """Return the log-odds (...) that `soft_threshold` reveals each mask, from logits (..., V)."""
    top, best = logits.float().max(-1, keepdim=True)
    confidence_odds = top[..., 0] - logits.float().scatter(-1, best, -1e9).logsumexp(-1)
    return (confidence_odds - math.log(threshold / (1 - threshold))) / softness


def soft_threshold(threshold: float, softness: float = 0.5) -> Rule:
    """Reveal each mask with a probability that is 1/2 at `threshold`, so that the number of passes has a gradient."""
    if not (is_number(threshold) and 0 < threshold < 1):
        raise ValueError(f"threshold must be between 0 and 1, not {threshold!r}")
    if not (is_number(softness) and 0 < softness < math.inf):
        raise ValueError(f"softness must be a positive number, not {softness!r}")

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        odds = reveal_odds(logits, threshold, softness)
        coins = torch.rand(masked.shape, generator=generator).to(masked.device)
        return (coins < odds.sigmoid()) & masked | highest(odds, masked, 1)

    return rule


def highest(scores: Tensor, masked: Tensor, count: int) -> Tensor:
    """Select the `count` masks of each row with the highest finite `scores` (B, L). The leftmost wins a tie."""
    order = scores.float().where(masked, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(masked).scatter_(1, order[:, :count], True) & masked


def left_to_right(count: int = 1) -> Rule:
    """Reveal the first `count` masks."""
    require_count("count", count)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        return masked & (masked.cumsum(1) <= count)

    return rule


def random_order(count: int = 1) -> Rule:
    """Reveal `count` masks, chosen at random."""
    require_count("count", count)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        return highest(torch.rand(masked.shape, generator=generator).to(masked.device), masked, count)

    return rule


def top_probability(count: int = 1) -> Rule:
    """Reveal the `count` masks with the highest top probability. LLaDA calls this low-confidence remasking."""
    require_count("count", count)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        return highest(logits.softmax(-1, dtype=torch.float32).amax(-1), masked, count)

    return rule


def top_margin(count: int = 1) -> Rule:
    """Reveal the `count` masks whose likeliest token is furthest ahead of the next."""
    require_count("count", count)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        first, second = logits.softmax(-1, dtype=torch.float32).topk(2).values.unbind(-1)
        return highest(first - second, masked, count)

    return rule


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy (...) of logits (..., V), in nats."""
    p = logits.softmax(-1, dtype=torch.float32)
    return -p.xlogy(p).sum(-1)


def lowest_entropy(count: int = 1) -> Rule:
    """Reveal the `count` masks whose distributions are the least spread out."""
    require_count("count", count)

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        return highest(-entropy(logits), masked, count)

    return rule


def entropy_bound(gamma: float = 0.1) -> Rule:
    """In rising order of entropy, reveal the longest run whose summed entropy, less its largest, is at most `gamma`."""
    if not is_number(gamma) or not gamma >= 0:
        raise ValueError(f"gamma must be zero or a positive number of nats, not {gamma!r}")

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        rising, order = entropy(logits).where(masked, torch.inf).sort(dim=1, stable=True)
        before = torch.cat([torch.zeros_like(rising[:, :1]), rising[:, :-1].cumsum(1)], 1)
        return torch.zeros_like(masked).scatter_(1, order, before <= gamma) & masked

    return rule


def ancestral(steps: int) -> Rule:
    """Follow MDLM's ancestral sampler: with n of the `steps` left, reveal each mask with probability 1 / n.

    A step that reveals nothing would leave the network's input as it is, so it is skipped and costs no pass.
    """
    require_count("steps", steps)

    @lru_cache(maxsize=64)
    def steps_left(generator: torch.Generator, rows: int) -> Tensor:
        return torch.full((rows, 1), steps)  # each decoding has its own generator, and so its own clock

    def rule(logits: Tensor, masked: Tensor, progress: Tensor, generator: torch.Generator) -> Tensor:
        left = steps_left(generator, len(masked))
        left[(left[:, 0] <= 0) | (progress.cpu() == 0)] = steps
        wait = 1 + (torch.rand(masked.shape, generator=generator, dtype=torch.float64) * left).long()
        soonest = wait.where(masked.cpu(), steps).amin(1, keepdim=True)
        left -= soonest
        return (wait == soonest).to(masked.device) & masked

    rule.keeps_state = True  # type: ignore[attr-defined]
    return rule
