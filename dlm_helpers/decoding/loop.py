"""Driving a decoder, and the steps that decoders share: opening a cache, running a pass and processing logits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Decoder, require_decoder
from .checks import require_count
from .constraints import Constraint, WithinBudget
from .protocols import CachedModel, Denoiser, DraftingModel, DraftingSession, Scorer, Session
from .record import Row
from .sampling import Sampler


def heal_first_token(logits: Tensor, row: Row) -> None:
    """Restrict the logits (V,) of a row's first new token to its `first_tokens`, in place. This is token healing."""
    allowed = torch.tensor(row.first_tokens, device=logits.device)
    logits.copy_(torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed]))


def penalize(logits: Tensor, text: Sequence[int], penalty: float) -> None:
    """Divide the logit of each token of `text` by the penalty, or multiply it if it is negative, in place."""
    seen = torch.tensor([token for token in set(text) if token < len(logits)], dtype=torch.long, device=logits.device)
    own = logits[seen]
    logits[seen] = torch.where(own < 0, own * penalty, own / penalty)


def process_logits(logits: Tensor, row: Row, draft: list[int]) -> None:
    """Apply token healing, the penalty and the grammar, in place, to the logits (V,) that follow `draft`."""
    if row.first_tokens and not row.tokens and not draft:
        heal_first_token(logits, row)
    if row.repetition_penalty != 1:
        penalize(logits, row.prompt + row.tokens + draft, row.repetition_penalty)
    if row.grammar and (allowed := row.grammar.allowed(row.tokens + draft)) is not None:
        logits[len(allowed) :] = -torch.inf
        logits[: len(allowed)].masked_fill_(~allowed[: len(logits)].to(logits.device), -torch.inf)


def process_draft_logits(logits: Tensor, row: Row, draft: list[int]) -> None:
    """Process the logits (1 + len(draft), V) of each token of a draft, and of the one after it, in place."""
    if row.logprobs is not None:
        row.logits = logits.clone()
    for length, own in enumerate(logits):
        process_logits(own, row, draft[:length])


def has_logit_processors(row: Row) -> bool:
    return bool(
        row.grammar or row.repetition_penalty != 1 or row.logprobs is not None or (row.first_tokens and not row.tokens)
    )


Model = CachedModel | DraftingModel | Denoiser | Scorer


def require_mask(sampler: Sampler) -> int:
    if sampler.mask_id is None:
        raise ValueError("this decoder needs a mask_id")
    return sampler.mask_id


def has_exact_cache(model: Any) -> bool:
    """Return whether a KV cache is exact. Under full attention, keys and values change with every later token."""
    return hasattr(model, "open") and not getattr(model, "full_attention", False)


def open_session(model: CachedModel, rows: list[Row], overrun: int = 0, exact: bool = True) -> Session:
    """Open a cache, which `on_open` may fill, with room for a draft that reaches `overrun` tokens past the budget."""
    if exact and not has_exact_cache(model):
        raise ValueError("this decoder reads finished text causally, and this model has only full attention")
    if not all(row.prompt for row in rows):
        raise ValueError("a cached model needs at least one token, such as a start token, in each prompt")
    session = model.open(len(rows), max(len(row.prompt) + row.budget for row in rows) + overrun)
    if rows[0].on_open:
        rows[0].on_open(session)
    return session


def open_drafting(model: DraftingModel, rows: list[Row], overrun: int = 0) -> DraftingSession:
    length = max(len(row.prompt) + row.budget for row in rows) + overrun
    session = model.open_drafting([row.prompt for row in rows], length)
    if rows[0].on_open:
        rows[0].on_open(session)
    return session


def feed(session: Session, rows: list[Row], extra: list[list[int]], noisy: int = 0, keep: int = 1) -> Tensor:
    """Run one pass over each unfinished row's uncached and `extra` tokens, and return the processed logits."""
    tokens = [[] if row.finish_reason else row.uncached() + more for row, more in zip(rows, extra, strict=True)]
    logits = session(tokens, [row.cached for row in rows], noisy, keep)
    for b, row in enumerate(rows):
        if has_logit_processors(row) and not row.finish_reason:
            written = len(extra[b])
            if noisy <= written < keep:
                process_draft_logits(logits[b, keep - written - 1 : keep - noisy], row, extra[b][: written - noisy])
            if row.first_tokens and not row.tokens and 0 < written == noisy <= keep:  # a mask predicts it too
                heal_first_token(logits[b, -written], row)
    return logits


def open_rows(rows: list[Row]) -> list[tuple[int, Row]]:
    return [(b, row) for b, row in enumerate(rows) if not row.finish_reason]


def longest_text(model: Model, decoder: Decoder) -> float:
    """Return the model's context, or infinity for a decoder with a sliding window."""
    return math.inf if decoder.slides else model.context


def start_rows(
    prompts: Sequence[Sequence[int]],
    budgets: Sequence[int],
    context: float,
    end_id: int | None,
    other_ends: frozenset[int] = frozenset(),
) -> list[Row]:
    """Return a row for each prompt, after checking that it fits in the context with its budget."""
    for prompt, budget in zip(prompts, budgets, strict=True):
        require_count("max_new_tokens", budget)
        if len(prompt) + budget > context:
            raise ValueError(f"{len(prompt)} prompt tokens and {budget} new ones exceed the context of {context}")
    return [
        Row(list(map(int, prompt)), int(budget), end_id, other_ends=other_ends)
        for prompt, budget in zip(prompts, budgets, strict=True)
    ]


def constrain(rows: list[Row], decoder: Decoder, constraint: Constraint | None) -> list[Row]:
    """Give each row the constraint. Raise if the decoder cannot keep to it, or if a budget is too short for it."""
    if constraint is not None:
        if not decoder.keeps_constraints:
            raise ValueError(
                f"{type(decoder).__name__} cannot keep to a regex or schema; use 'diffusion', 'editing', or a decoder "
                "that writes the AR mode's text"
            )
        for row in rows:
            constraint.require_room(row.budget)
            row.constraint = constraint
            if decoder.keeps_controls:
                row.grammar = WithinBudget(constraint, row.budget)
    return rows


@torch.inference_mode()
def run_passes(model: Model, decoder: Decoder, rows: list[Row], sampler: Sampler) -> Iterator[None]:
    """Advance the rows until all are finished, and yield after every pass."""
    if rows:
        yield from decoder.passes(model, rows, sampler)


def decode(
    model: Model,
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler,
    end_id: int | None = None,
    constraint: Constraint | None = None,
) -> list[Row]:
    """Decode prompts of token ids, and return a finished row for each."""
    require_decoder(decoder)
    rows = start_rows(prompts, [max_new_tokens] * len(prompts), longest_text(model, decoder), end_id)
    for _ in run_passes(model, decoder, constrain(rows, decoder, constraint), sampler):
        pass
    return rows
