"""Speculative decoding with a second, small network, whose passes are not counted."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from .base import LONGEST_BLOCK, Ability, Lossless, Settings, Traits
from .checks import require_count, require_share
from .loop import feed, open_rows
from .protocols import DraftingModel
from .record import Row
from .sampling import Sampler
from .verify import verify_greedy


@dataclass(frozen=True, kw_only=True)
class Drafted(Lossless):
    """A drafter proposes a block from the model's latest hidden states, and the model's next pass verifies it.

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
        return {"draft_length": traits.draft_length}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"threshold": threshold} for threshold in (0.0, 0.1, 0.3, 0.5)]

    def passes(self, model: DraftingModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = model.open_drafting(len(rows), max(len(row.prompt) + row.budget for row in rows))
        drafts = [list[int]() for _ in rows]
        while active := open_rows(rows):
            keep = 1 + max(len(drafts[b]) for b, _ in active)
            choices = sampler.sample(feed(session, rows, drafts, keep=keep)).tolist()
            for b, row in active:
                (kept,) = verify_greedy([drafts[b]], [choices[b][-1 - len(drafts[b]) :]])
                drafts[b] = []
                room = min(row.room - len(kept) - 1, self.draft_length)
                if room > 0 and row.end_id not in kept:
                    tokens, chances = session.propose(b, row.prompt + row.tokens + kept)
                    all_right = accumulate(chances[:room], mul)
                    drafts[b] = tokens[: sum(chance >= self.threshold for chance in all_right)]
                row.advance(kept, pending=drafts[b], cached=len(kept) - 1, unverified=True)
            yield
