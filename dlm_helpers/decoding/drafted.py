"""Decoding with a second, small network: verified by the model, or alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .base import LONGEST_BLOCK, Ability, Decoder, Effort, Lossless, Settings, Traits
from .checks import require_count, require_share
from .loop import open_drafting, open_rows
from .proposers import DrafterForecasts, DrafterProposer
from .protocols import DraftingModel, DraftPlan
from .record import Row
from .sampling import Sampler
from .speculation import draft_and_verify
from .trees import Forecast

CHOICES = 32  # the most tokens that an unverified drafter draws among


@dataclass(frozen=True, kw_only=True)
class Drafted(Lossless):
    """A drafter proposes a chain of tokens, and the model's next pass verifies it. Only the model's passes count.

    A draft ends where the drafter's confidence in all of it falls below `threshold`. A token is kept when the model's
    own draw equals it, so sampling keeps its distribution too.
    """

    draft_length: int = 8
    threshold: float = 0.0
    needs = frozenset({Ability.NEXT_TOKEN, Ability.DRAFTER})

    def __post_init__(self) -> None:
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)
        require_share("threshold", self.threshold)

    def usual_settings(self, traits: Traits) -> Settings:
        return {
            "draft_length": traits.draft_length,
            "threshold": 0.3 if Ability.WHOLE_DRAFTS in traits.abilities else 0.0,
        }

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"threshold": threshold} for threshold in (0.0, 0.1, 0.3, 0.5)]

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_drafting(model, rows)
        forecasts = DrafterForecasts(session, rows, model.whole_answers)
        proposer = DrafterProposer(forecasts, DraftPlan(), self.draft_length, self.threshold)
        return draft_and_verify(session, proposer, rows, sampler)


@dataclass(frozen=True, kw_only=True)
class DrafterAlone(Decoder):
    """A drafter of whole answers writes by diffusion, and the model checks nothing. The drafter's passes count.

    Each pass reveals its block from the left, up to the first position whose top probability is under `threshold`.
    """

    threshold: float = 0.9
    needs = frozenset({Ability.WHOLE_DRAFTS})
    revises = False

    def __post_init__(self) -> None:
        require_share("threshold", self.threshold)

    def effort_settings(self, effort: Effort) -> Settings:
        return {"threshold": effort.threshold}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"threshold": threshold} for threshold in (0.5, 0.9, 0.99)]

    def confident_prefix(self, forecast: Forecast, sampler: Sampler) -> list[int]:
        """Draw a block's tokens, independently. Only the likeliest has a forecast after it."""
        tokens: list[int] = []
        while (offered := forecast(tuple(tokens))) and (not tokens or max(offered.values()) >= self.threshold):
            choice = 0 if sampler.greedy else int(sampler.sample(torch.tensor(list(offered.values())).log()))
            tokens.append(list(offered)[choice])
        return tokens

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_drafting(model, rows)
        plan = DraftPlan(children=1 if sampler.greedy else CHOICES, least_for_pass=math.inf)
        while active := open_rows(rows):
            for b, row in active:
                row.advance(self.confident_prefix(session.forecast(b, row.tokens, plan), sampler))
            yield
