"""Speculative decoding in which one pass both verifies a draft and writes the next."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import LONGEST_BLOCK, Ability, Lossless, Settings, Traits
from .checks import require_count, require_share
from .loop import feed, open_rows, open_session, require_mask
from .protocols import CachedModel
from .record import Row
from .sampling import Sampler
from .verify import verify_greedy, verify_sampled


def likely_lengths(logits: Tensor, threshold: float) -> list[int]:
    """(B, K, V) -> how many of each row's first tokens are all right with at least this chance, by its own account."""
    chance = logits.softmax(-1, dtype=torch.float32).amax(-1).cumprod(1)
    return (chance >= threshold).sum(1).tolist()


@dataclass(frozen=True, kw_only=True)
class Overlapped(Lossless):
    """Each pass reads a draft causally, and masks after it. It bets that the whole draft will be accepted.

    If it is, the masks have drafted what follows. If not, they are wasted, and the next pass only drafts. To win the
    bet more often, a draft ends where the drafter's confidence in all of it falls below `threshold`.
    """

    draft_length: int = 8
    threshold: float = 0.3
    needs = frozenset({Ability.NEXT_TOKEN, Ability.MASKS})

    def __post_init__(self) -> None:
        require_count("draft_length", self.draft_length, largest=LONGEST_BLOCK)
        require_share("threshold", self.threshold)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"draft_length": traits.draft_length, "threshold": 0.3 if traits.settled else 0.1}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        lengths = sorted({max(2, traits.block_size // 2), max(2, traits.block_size)})
        return [{"draft_length": length, "threshold": threshold} for length in lengths for threshold in (0.1, 0.3, 0.6)]

    def passes(self, model: CachedModel, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        session = open_session(model, rows, self.draft_length)
        drafts = [list[int]() for _ in rows]
        drawn_from: dict[int, Tensor] = {}
        while active := open_rows(rows):
            K = 0 if all(row.end_id in drafts[b] for b, row in active) else self.draft_length
            masks = [require_mask(sampler)] * K
            longest = max(len(drafts[b]) for b, _ in active)
            logits = feed(session, rows, [draft + masks for draft in drafts], noisy=K, keep=longest + 1 + K)
            p = None if sampler.greedy else sampler.probabilities(logits)
            drawn = (sampler.sample(logits) if p is None else sampler.draw(p)).tolist()
            ahead = longest + 2  # the first mask's own place is predicted causally, by the draft's last token
            lengths = likely_lengths(logits[:, ahead:], self.threshold)
            for b, row in active:
                draft = drafts[b]
                checks = slice(longest - len(drafts[b]), longest + 1)
                if p is None or not draft:
                    (kept,) = verify_greedy([draft], [drawn[b][checks]])
                else:
                    guess = torch.tensor([draft], device=p.device)
                    (kept,) = verify_sampled(guess, p[None, b, checks], drawn_from[b][None], sampler)
                length = min(lengths[b], max(row.room - len(kept) - 1, 0)) if len(kept) > len(draft) else 0
                following = drawn[b][ahead : ahead + length]
                drafts[b] = following[: [*following, row.end_id].index(row.end_id) + 1]
                if p is not None:
                    drawn_from[b] = p[b, ahead : ahead + len(drafts[b])]
                row.advance(kept, pending=drafts[b], cached=len(kept) - 1, unverified=True)
            yield
