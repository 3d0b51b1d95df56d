"""Decoders whose text is the causal model's own: with no draft, an n-gram draft, or a diffusion draft."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from .base import LONGEST_BLOCK, Ability, Decoder, Lossless, Settings, Traits
from .checks import require_count
from .drafted import Drafted
from .loop import feed, open_rows, open_session, require_mask
from .ngrams import NgramDrafter, NgramTable
from .protocols import CachedModel
from .record import Row
from .sampling import Sampler
from .verify import verify_greedy, verify_sampled


@dataclass(frozen=True)
class Autoregressive(Lossless):
    """One token a pass, with a KV cache."""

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
    """AR decoding that also checks `draft_length` guessed tokens in each pass.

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
        return {"draft_length": 7 if traits.answers else 3, "shortest_own": 6 if traits.settled else 1}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        """Sampling accepts few tokens, so only greedy drafts may be long."""
        lengths = (1, 3, 7) if sampled else (3, 7, 15, 31)
        shortest = (1, 6) if traits.ngrams and not sampled else (1,)
        return [{"draft_length": length, "shortest_own": own} for length in lengths for own in shortest]

    def fitted_to(self, traits: Traits) -> Decoder:
        return replace(self, table=traits.ngrams) if self.table is None else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.draft_length)
        drafters = [NgramDrafter(self.table or {}, self.longest_context, self.shortest_own) for _ in rows]
        while active := open_rows(rows):
            drafts = [list[int]() for _ in rows]
            for b, row in active:
                drafts[b] = drafters[b].draft([*row.prompt, *row.prediction, *row.tokens], self.draft_length)
            length = max(map(len, drafts))
            drafts = [draft + [0] * (length - len(draft)) for draft in drafts]
            kept = verify_greedy(drafts, sampler.sample(feed(session, rows, drafts, keep=length + 1)).tolist())
            for b, row in active:
                row.advance(kept[b], cached=len(kept[b]) - 1)
            yield


@dataclass(frozen=True, kw_only=True)
class Speculative(Lossless):
    """Diffusion drafts a block in one pass, and the same network verifies it causally in the next."""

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
        """A model that has a drafter leaves the drafts to that."""
        return Drafted(draft_length=self.draft_length) if Ability.DRAFTER in traits.abilities else self

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        K = self.draft_length
        session = open_session(model, rows, K)
        masks = [[require_mask(sampler)] * K for _ in rows]
        while active := open_rows(rows):
            # The last clean token predicts the block's first position causally, so that token is final at once.
            logits = feed(session, rows, masks, noisy=K, keep=K + 1)
            q = None if sampler.greedy else sampler.probabilities(logits)
            drawn = sampler.sample(logits) if q is None else sampler.draw(q)
            first = drawn[:, :1].tolist()
            drafts = drawn[:, 2:].tolist()
            for b, row in active:
                row.advance(first[b], pending=drafts[b], unverified=True)
            yield

            if active := open_rows(rows):
                logits = feed(session, rows, drafts, keep=K)
                if q is None:
                    kept = verify_greedy(drafts, sampler.sample(logits).tolist())
                else:
                    kept = verify_sampled(drawn[:, 2:], sampler.probabilities(logits), q[:, 2:], sampler)
                for b, row in active:
                    row.advance(kept[b], cached=len(kept[b]) - 1)
                yield
