"""Decoders that revise what they have written, by editing tokens or by remasking them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import Ability, Decoder, Effort, Settings, Traits
from .checks import require_count, require_flags, require_share
from .denoising import USUAL_BLOCK, Diffusion, candidates_for, reveal, useful_length
from .loop import has_exact_cache, open_rows, require_mask
from .protocols import Denoiser
from .readers import canvas_reader
from .record import Row
from .sampling import Sampler


def edits(logits: Tensor, block: Tensor, mask_id: int, threshold: float) -> tuple[Tensor, Tensor]:
    """Return where a visible token is wrong with probability `threshold` or more, and the best tokens. Both are (B, K).

    LLaDA 2.1 asks more: that the preferred token itself reaches the threshold, and not all other tokens together.
    """
    p = logits.softmax(-1, dtype=torch.float32)
    belief = p.gather(-1, block.clamp_max(p.shape[-1] - 1)[..., None])[..., 0]
    best = p.argmax(-1)
    return (block != mask_id) & (best != block) & (1 - belief >= threshold), best


def free_positions(rows: list[Row], size: int) -> Tensor:
    """Return which of each row's next positions (B, size) are within the budget and not frozen."""
    spans = [range(len(row.tokens), len(row.tokens) + size) for row in rows]
    return torch.tensor(
        [[at < row.budget and at not in row.frozen for at in span] for row, span in zip(rows, spans, strict=True)]
    )


@dataclass(frozen=True, kw_only=True)
class Editing(Diffusion):
    """Fills masks as `Diffusion` does, and overwrites the tokens that it doubts. It needs training with wrong tokens.

    Once no mask is left, up to `reviews` more passes only edit. With a cache, a token is final when a pass has read it
    and left it alone. Without, the block is the whole answer, and nothing is final until the end.
    """

    edit_threshold: float = 0.5
    reviews: int = 8
    needs = frozenset({Ability.MASKS, Ability.EDITS})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("edit_threshold", self.edit_threshold)
        require_count("reviews", self.reviews, smallest=0)

    def effort_settings(self, effort: Effort) -> Settings:
        return {"threshold": effort.threshold, "reviews": effort.reviews or 0}

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        mask_id = require_mask(sampler)
        rule = self.unmasking_rule()
        cached = self.cache and has_exact_cache(model)
        K = (self.block_size or USUAL_BLOCK) if cached else max(row.budget for row in rows)
        read = self.reader(model, rows, K, mask_id)
        reviewed = [0] * len(rows)
        blocks = [row.block([], K, mask_id) for row in rows]
        while active := open_rows(rows):
            logits = sampler.without_mask(read(blocks))
            xt = torch.tensor(blocks, device=logits.device)
            wrong, best = edits(logits, xt, mask_id, self.edit_threshold)
            wrong &= free_positions(rows, K).to(wrong.device)
            if any(row.constraint for row in rows):  # doubted tokens are chosen again together with the masks
                candidates = candidates_for(logits, rows, xt.masked_fill(wrong, mask_id).tolist(), sampler)
                best = torch.tensor(candidates.draw(), device=logits.device)
            else:
                candidates = candidates_for(logits, rows, blocks, sampler)
            filled = torch.tensor(reveal(rule, candidates, rows, blocks, sampler), device=logits.device)
            changed = torch.where(wrong, best, filled).tolist()
            for b, row in active:
                old = blocks[b]
                new = changed[b]
                reviewed[b] += mask_id not in old[: useful_length(row, old)]
                useful = useful_length(row, new)
                final = next((at for at in range(useful) if old[at] != new[at] or old[at] == mask_id), useful)
                if mask_id not in new[:useful] and reviewed[b] >= self.reviews:
                    final = useful
                if not cached and final < useful:
                    final = 0
                row.advance(new[:final], pending=new[final:])
                blocks[b] = row.block(new[final:], K, mask_id)
                reviewed[b] = 0 if final else reviewed[b]
            yield


def remdm_chances(a_t: Tensor, a_s: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Return ReMDM's remasking probability sigma, and the unmasking probability (a_s - (1 - sigma) a_t) / (1 - a_t).

    The step raises the share of clean tokens from a_t to a_s.
    """
    remask = ((1 - a_s) / a_t.clamp_min(1e-12)).clamp_max(rate)
    return remask, (a_s - (1 - remask) * a_t) / (1 - a_t).clamp_min(1e-12)


@dataclass(frozen=True, kw_only=True)
class Remasking(Decoder):
    """Runs ReMDM, which needs no training: each of `steps` passes also remasks a random share `rate` of the tokens.

    The paper reveals masks at random. `by_confidence` reveals as many, but the most confident first.
    """

    steps: int = 64
    rate: float = 0.05
    by_confidence: bool = False
    needs = frozenset({Ability.MASKS, Ability.ANY_CANVAS})
    keeps_first_tokens = True

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_share("rate", self.rate)
        require_flags(by_confidence=self.by_confidence)

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [{"steps": steps, "by_confidence": ranked} for steps in (16, 64) for ranked in (False, True)]

    def passes(self, model: Denoiser, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        mask_id = require_mask(sampler)
        width = max(row.budget for row in rows)
        read = canvas_reader(model, rows, mask_id)
        xt = torch.tensor([row.block([], width, mask_id) for row in rows])
        free = free_positions(rows, width)
        first = ((xt != mask_id) & free).sum(1, keepdim=True).double() / free.sum(1, keepdim=True).clamp_min(1)
        first = first.clamp_max(1 - 2 * self.rate).clamp_min(0)  # a finished draft still gets room to be masked
        for step in range(self.steps):
            a_t = first + (1 - first) * step / self.steps
            a_s = first + (1 - first) * (step + 1) / self.steps
            last = step == self.steps - 1
            remask, unmask = remdm_chances(a_t, a_s, 0.0 if last else self.rate)
            logits = sampler.without_mask(read(xt.tolist()))
            masked = (xt == mask_id) & free
            draws = sampler.noise(len(rows), width, step)
            revealed = masked & ((draws < unmask) | last)
            if self.by_confidence:
                confidence = logits.softmax(-1, dtype=torch.float32).amax(-1).cpu().where(masked, -1.0)
                revealed = confidence.argsort(1, True).argsort(1) < revealed.sum(1, keepdim=True)
            hidden = free & ~masked & (draws < remask)
            xt = torch.where(revealed, sampler.sample(logits).cpu(), xt).masked_fill(hidden, mask_id)
            for row, draft in zip(rows, xt.tolist(), strict=True):
                row.advance(draft if last else [], pending=draft)
            yield
