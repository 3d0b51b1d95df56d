"""What the AR mode's logits go through before a draw. Each position of a draft is steered as if it were the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .record import Row


def restrict_first(logits: Tensor, row: Row) -> None:
    """In place, on the logits (V,) of a row's first new token."""
    allowed = torch.tensor(row.first_tokens, device=logits.device)
    logits.copy_(torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed]))


def penalize(logits: Tensor, text: Sequence[int], penalty: float) -> None:
    """In place: each token of `text`, however often it occurs, has its logit divided, or multiplied if negative."""
    seen = torch.tensor([token for token in set(text) if token < len(logits)], dtype=torch.long, device=logits.device)
    own = logits[seen]
    logits[seen] = torch.where(own < 0, own * penalty, own / penalty)


def steer(logits: Tensor, row: Row, draft: list[int]) -> None:
    """In place, on the logits (V,) of the token that would follow the row's text and then `draft`."""
    if row.first_tokens and not row.tokens and not draft:
        restrict_first(logits, row)
    if row.repetition_penalty != 1:
        penalize(logits, row.prompt + row.tokens + draft, row.repetition_penalty)
    if row.grammar and (allowed := row.grammar.allowed(row.tokens + draft)) is not None:
        logits[len(allowed) :] = -torch.inf
        logits[: len(allowed)].masked_fill_(~allowed[: len(logits)].to(logits.device), -torch.inf)


def steer_draft(logits: Tensor, row: Row, draft: list[int]) -> None:
    """In place, on the logits (1 + len(draft), V) that predict each token of a draft, and the one after it."""
    if row.logprobs is not None:
        row.logits = logits.clone()
    for length, own in enumerate(logits):
        steer(own, row, draft[:length])


def is_steered(row: Row) -> bool:
    return bool(
        row.grammar or row.repetition_penalty != 1 or row.logprobs is not None or (row.first_tokens and not row.tokens)
    )
