"""Batches from rows of tokens, and the random streams that draw them."""

import hashlib
from dataclasses import replace

import numpy as np
import torch

from ..diffusion.batch import Batch
from ..text.tokenizer import Tokenizer

ROWS_AT_ONCE = 16
LOGITS_AT_ONCE = 2**26
TOKENS_AT_ONCE = 2048

Rows = list[tuple[list[int], list[int]]]  # given tokens, then scored tokens


def generator_for(*labels: object) -> torch.Generator:
    """An independent random stream for each list of labels."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:7]))


def padded_batch(rows: Rows, tokenizer: Tokenizer) -> Batch:
    """Rows padded on the right. Few distinct widths mean fewer kernels to set up."""
    width = -(-max(len(given) + len(scored) for given, scored in rows) // 4) * 4
    x0 = torch.from_numpy(np.array([(given + scored + [tokenizer.end_id] * width)[:width] for given, scored in rows]))
    first, count = torch.tensor([(len(given), len(scored)) for given, scored in rows]).T[..., None]
    columns = torch.arange(width)
    return Batch(x0.long(), (columns >= first) & (columns < first + count), tokenizer.mask_id, tokenizer.end_id)


def batches_of(rows: Rows, tokenizer: Tokenizer) -> list[Batch]:
    longest = max((len(given) + len(scored) for given, scored in rows), default=1)
    count = max(1, min(ROWS_AT_ONCE, LOGITS_AT_ONCE // (longest * tokenizer.vocab_size)))
    return [padded_batch(rows[at : at + count], tokenizer) for at in range(0, len(rows), count)]


def in_pieces(batch: Batch, extra: int = 0) -> list[Batch]:
    """Its rows in groups that fit a laptop's memory under a published model, if each gets `extra` noisy tokens."""
    rows = max(1, TOKENS_AT_ONCE // (batch.x0.shape[1] + extra))
    groups = zip(batch.x0.split(rows), batch.scored.split(rows), strict=True)
    return [replace(batch, x0=x0, scored=scored) for x0, scored in groups]


def windows(tokens: list[int], tokenizer: Tokenizer, context: int) -> Rows:
    """Rows that score each token once. Each starts afresh, from the start token."""
    return [([tokenizer.start_id], tokens[at : at + context - 1]) for at in range(0, len(tokens), context - 1)]
