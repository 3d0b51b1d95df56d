"""Lossless decoders that verify a chain of drafted tokens, and the AR decoder that they must match."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from .base import LONGEST_BLOCK, Ability, Decoder, Effort, Lossless, Settings, Traits
from .checks import require_count, require_share
from .loop import feed, open_drafting, open_rows, open_session
from .ngrams import NgramDrafter, NgramTable
from .proposers import DrafterForecasts, DrafterProposer, MaskProposer, NgramProposer
from .protocols import CachedModel, DraftingModel, DraftPlan
from .record import Row
from .sampling import Sampler
from .speculation import draft_and_verify
from .trees import Forecast


@dataclass(frozen=True)
class Autoregressive(Lossless):
    """Writes one token in each pass, with a KV cache."""

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows)
        nothing = [list[int]() for _ in rows]
        while active := open_rows(rows):
            tokens = sampler.sample(feed(session, rows, nothing)).tolist()
            for b, row in active:
                row.advance(tokens[b])
            yield


@dataclass(frozen=True, kw_only=True)
class NgramDrafting(Lossless):
    """Decodes autoregressively, and verifies `draft_length` tokens that n-grams guess in each pass.

    A token is kept when the model's own draw equals the guess, so sampling keeps its distribution too.
    """

    draft_length: int = 7
    longest_context: int = 6
    shortest_own: int = 1  # a match in the text itself needs this many tokens to be used
    table: NgramTable | None = field(default=None, repr=False, compare=False)
    takes_predictions = True

    def __post_init__(self) -> None:
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)
        require_count("longest_context", self.longest_context, largest=LONGEST_BLOCK)
        require_count("shortest_own", self.shortest_own)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": 7 if traits.answers else 3, "shortest_own": 6 if traits.deterministic else 1}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        """Return short drafts for sampling, which accepts few tokens, and longer ones for greedy decoding."""
        lengths = (1, 3, 7) if sampled else (3, 7, 15, 31)
        shortest = (1, 6) if traits.ngrams and not sampled else (1,)
        return [{"draft_length": length, "shortest_own": own} for length in lengths for own in shortest]

    def fitted_to(self, traits: Traits) -> Decoder:
        return replace(self, table=traits.ngrams) if self.table is None else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.draft_length)
        drafters = [NgramDrafter(self.table or {}, self.longest_context, self.shortest_own) for _ in rows]
        return draft_and_verify(session, NgramProposer(drafters, self.draft_length), rows, sampler)


@dataclass(frozen=True, kw_only=True)
class Speculative(Lossless):
    """Drafts a block by diffusion in one pass, and verifies it causally with the same network in the next."""

    draft_length: int = 8
    needs = frozenset({Ability.NEXT_TOKEN, Ability.MASKS})

    def __post_init__(self) -> None:
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": traits.draft_length}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        lengths = {max(2, traits.block_size * quarters // 4) for quarters in (1, 2, 3, 4)}
        return [{"draft_length": length} for length in sorted(lengths)]

    def fitted_to(self, traits: Traits) -> Decoder:
        """Return `Drafted` for a model that has a drafter."""
        return Drafted(draft_length=self.draft_length) if Ability.DRAFTER in traits.abilities else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.draft_length)
        return draft_and_verify(session, MaskProposer(rows, sampler, self.draft_length), rows, sampler)


@dataclass(frozen=True, kw_only=True)
class Overlapped(Lossless):
    """Verifies a draft and writes the next in the same pass, by appending masks to the draft.

    The masks are of use only if the whole draft is accepted, and otherwise the next pass only drafts. To make that
    likelier, a draft ends where the probability of all its tokens falls below `threshold`.
    """

    draft_length: int = 8
    threshold: float = 0.3
    needs = frozenset({Ability.NEXT_TOKEN, Ability.MASKS})

    def __post_init__(self) -> None:
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)
        require_share("threshold", self.threshold)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": traits.draft_length, "threshold": 0.3 if traits.deterministic else 0.1}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        lengths = sorted({max(2, traits.block_size // 2), max(2, traits.block_size)})
        return [{"draft_length": length, "threshold": threshold} for length in lengths for threshold in (0.1, 0.3, 0.6)]

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.draft_length)
        proposer = MaskProposer(rows, sampler, self.draft_length, self.threshold)
        return draft_and_verify(session, proposer, rows, sampler)


CHOICES = 32  # the most tokens that an unverified drafter draws among


@dataclass(frozen=True, kw_only=True)
class Drafted(Lossless):
    """Verifies a chain of tokens that a drafter proposes. Only the model's passes are counted, not the drafter's.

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
    """Lets a drafter of whole answers write by diffusion, with no verification. Its own passes are counted.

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
        """Draw a block's tokens independently, while they reach the threshold and the drafter has a forecast."""
        tokens: list[int] = []
        while (offered := forecast(tuple(tokens))) and (not tokens or max(offered.values()) >= self.threshold):
            choice = 0 if sampler.greedy else int(sampler.sample(torch.tensor(list(offered.values())).log()))
            tokens.append(list(offered)[choice])
        return tokens

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_drafting(model, rows)
        plan = DraftPlan(children=1 if sampler.greedy else CHOICES, min_prob_for_pass=math.inf)
        while active := open_rows(rows):
            for b, row in active:
                row.advance(self.confident_prefix(session.forecast(b, row.tokens, plan), sampler))
            yield
