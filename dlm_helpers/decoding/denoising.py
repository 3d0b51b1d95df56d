"""The denoising loop, which decodes by diffusion alone, and the choice among its fillings of a gap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import LONGEST_BLOCK, Ability, Decoder, Effort, Settings, Traits
from .checks import require_count, require_flags, require_share
from .loop import has_exact_cache, open_rows, require_mask
from .protocols import Denoiser
from .readers import (
    Blocks,
    Reader,
    aligned_reader,
    aligned_size,
    canvas_reader,
    causal_first_reader,
    padded,
    reach,
    sliding_reader,
    stale_reader,
)
from .record import Row
from .rules import Rule, confidence_threshold, confident_prefix, extras_of, picks_of
from .sampling import Sampler


class Candidates(NamedTuple):
    """Holds what a pass would write at each open position."""

    logits: Tensor  # (B, K, V), for a rule to judge by
    draw: Callable[[], Blocks]  # a token for each mask


def candidates_for(
    logits: Tensor, rows: list[Row], blocks: Blocks, sampler: Sampler, aligned: int | None = None
) -> Candidates:
    """Draw a token for each mask, such that a constrained row can be finished whichever of them are kept."""
    if not any(row.constraint for row in rows):
        return Candidates(sampler.without_mask(logits), lambda: sampler.sample(logits).tolist())
    drawn = [block.copy() for block in blocks]
    seen = logits.clone()
    for b, (row, block) in enumerate(zip(rows, blocks, strict=True)):
        if row.constraint and not row.finish_reason:
            K = min(len(block), reach(row, aligned))
            known = block[:K] + row.opening_draft[len(row.tokens) + K : row.budget]  # a grid's later clues count too
            tokens, seen[b, :K] = row.constraint.complete(
                logits[b, :K], row.tokens, known, row.room - len(known), sampler
            )
            drawn[b][:K] = tokens[:K]
    return Candidates(seen, lambda: drawn)


USUAL_BLOCK = 32


@dataclass(frozen=True, kw_only=True)
class Diffusion(Decoder):
    """Decodes by diffusion alone: each pass reveals the masks that a rule picks, in a block from the first mask on.

    With `cache`, the text before the block is cached exactly, as the joint and block objectives allow. Without, a
    denoiser reads the whole canvas in every pass, as MDLM trains it, or in one of every `approximate_cache` passes.
    `in_order` stops at the first mask that is under the threshold, and a `rule` replaces both. `causal_first` gives the
    first mask to a joint model's AR mode.
    """

    block_size: int | None = None  # None is the model's own, or else 32
    threshold: float = 0.9
    cache: bool = True
    rule: Rule | None = None
    approximate_cache: int | None = None
    causal_first: bool = False
    in_order: bool = False
    needs = frozenset({Ability.MASKS})
    keeps_constraints = True
    keeps_first_tokens = True

    def __post_init__(self) -> None:
        require_share("threshold", self.threshold)
        require_flags(cache=self.cache, causal_first=self.causal_first, in_order=self.in_order)
        for name in ("block_size", "approximate_cache"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), largest=LONGEST_BLOCK)
        if self.rule is not None and not callable(self.rule):
            raise ValueError(f"rule must be a function, such as top_probability(2), not {self.rule!r}")

    def unmasking_rule(self) -> Rule:
        return self.rule or (confident_prefix if self.in_order else confidence_threshold)(self.threshold)

    def usual_settings(self, traits: Traits) -> Settings:
        return {"in_order": True} if traits.in_order else {}

    def effort_settings(self, effort: Effort) -> Settings:
        return {"threshold": effort.threshold}

    def tuning_grid(self, traits: Traits, sampled: bool) -> list[Settings]:
        return [] if self.rule else [{"threshold": threshold} for threshold in (0.5, 0.7, 0.9, 0.99)]

    def fitted_to(self, traits: Traits) -> Decoder:
        """Return the decoder with the model's block size, and with the cache that its attention allows."""
        if self.approximate_cache and not traits.allows_stale_cache:
            raise ValueError(
                "approximate_cache is for an 'mdlm' text model on our backbone, trained from scratch and without "
                "self_conditioning, such as 'python-mdlm'"
            )
        cache = self.cache if traits.attention == "block" else traits.attention == "causal"
        return replace(self, block_size=self.block_size or traits.block_size, cache=cache)

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        mask_id = require_mask(sampler)
        aligned = aligned_size(model)
        K = self.block_size or aligned or USUAL_BLOCK
        rule = self.unmasking_rule()
        read = self.reader(model, rows, K, mask_id)
        blocks = [row.block([], K, mask_id) for row in rows]
        while active := open_rows(rows):
            candidates = candidates_for(read(blocks), rows, blocks, sampler, aligned)
            blocks = reveal(rule, candidates, rows, blocks, sampler, aligned)
            for b, row in active:
                filled = [*blocks[b], mask_id].index(mask_id)
                row.advance(blocks[b][:filled], pending=blocks[b][filled:])
                blocks[b] = row.block(blocks[b][filled:], K, mask_id)
            yield

    def reader(self, model: Any, rows: list[Row], size: int, mask_id: int) -> Reader:
        aligned = aligned_size(model)
        if aligned not in (None, size):
            raise ValueError(f"this model was trained with blocks of {aligned}, and cannot decode blocks of {size}")
        if self.causal_first:
            if aligned or self.approximate_cache or not self.cache:
                raise ValueError("causal_first is for a model trained with the joint objective, and its exact cache")
            return causal_first_reader(model, rows, size)
        if self.approximate_cache:
            if aligned or not hasattr(model, "open") or getattr(model, "state_width", 0):
                raise ValueError(
                    "approximate_cache is for a full-attention network with no time input or state, as MDLM's"
                )
            return stale_reader(model, rows, mask_id, self.approximate_cache)
        if not (self.cache and has_exact_cache(model)):
            return canvas_reader(model, rows, mask_id)
        return aligned_reader(model, rows, size) if aligned else sliding_reader(model, rows, size)


def useful_length(row: Row, block: list[int], aligned: int | None = None) -> int:
    """Return how many of a block's positions matter: those within reach, up to and including an end token."""
    return min(reach(row, aligned), len(block), [*block, row.end_id].index(row.end_id) + 1)


def reveal(
    rule: Rule, candidates: Candidates, rows: list[Row], blocks: Blocks, sampler: Sampler, aligned: int | None = None
) -> Blocks:
    """Fill in the masks that `rule` picks, or the first if it picks none, so that decoding always ends."""
    mask_id = require_mask(sampler)
    masked = []
    shares = []
    for row, block in zip(rows, blocks, strict=True):
        useful = useful_length(row, block, aligned)
        masked.append([token == mask_id and at < useful for at, token in enumerate(block)])
        given = len(row.opening_draft) - row.opening_draft.count(mask_id)
        written = row.budget - row.block(block, row.room, mask_id).count(mask_id) - given
        shares.append(written / max(row.budget - given, 1))
    open_masks = torch.tensor(masked, device=candidates.logits.device)
    progress = torch.tensor(shares, device=candidates.logits.device)
    extras: dict[str, Any] = {}
    if asked := extras_of(rule):
        start = torch.tensor([row.offset + len(row.tokens) for row in rows], device=progress.device)
        offered = {"state": [row.rule_state for row in rows], "start": start}
        extras = {name: offered[name] for name in asked}
    picked = picks_of(rule, candidates.logits, open_masks, progress, sampler.generator, **extras)
    revealed = []
    for block, may, picks, drawn in zip(blocks, masked, picked.tolist(), candidates.draw(), strict=True):
        chosen = {at for at, pick in enumerate(picks) if pick and may[at]} or {[*may, True].index(True)}
        revealed.append([drawn[at] if at in chosen else token for at, token in enumerate(block)])
    return revealed


SCORED_SUFFIX = 4  # tokens of the suffix, which must follow naturally from the middle


def gap_log_likelihoods(model: Denoiser, rows: list[Row], mask_id: int) -> Iterator[Tensor]:
    """Yield, after each pass, each finished row's running log p(middle, the suffix's first tokens | the rest).

    It is the chain rule from left to right, so it can be compared between middles of different lengths.
    """
    spans = [row.tokens + row.suffix[:SCORED_SUFFIX] for row in rows]
    totals = torch.zeros(len(rows))
    for at in range(max(map(len, spans))):
        live = [b for b, span in enumerate(spans) if at < len(span)]
        texts = [
            rows[b].prompt + spans[b][:at] + [mask_id] * (len(spans[b]) - at) + rows[b].suffix[SCORED_SUFFIX:]
            for b in live
        ]
        logits = model.denoise(padded(texts))[range(len(live)), [len(rows[b].prompt) + at for b in live]]
        totals[live] += logits.log_softmax(-1)[range(len(live)), [spans[b][at] for b in live]].float().cpu()
        yield totals


@torch.inference_mode()
def likeliest_filling(model: Denoiser, rows: list[Row], mask_id: int) -> Row:
    """Return the likeliest of several fillings of one gap. Its pass count covers the whole batch and the scoring."""
    scores = list(gap_log_likelihoods(model, rows, mask_id))
    best = rows[int(scores[-1].argmax())]
    for _ in range(max(row.passes for row in rows) - best.passes + len(scores)):
        best.advance([])
    return best
