"""Making batches from rows of tokens, scoring them, and seeding the random streams that draw them."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from ..diffusion.batch import Batch
from ..text.tokenizer import Tokenizer
from ..transformer.backbone import Transformer
from .recipe import Recipe

ROWS_AT_ONCE = 16
LOGITS_AT_ONCE = 2**26
TOKENS_AT_ONCE = 2048

Rows = list[tuple[list[int], list[int]]]  # given tokens, then scored tokens


def seeded_generator(*labels: object) -> torch.Generator:
    """Return a random stream that depends only on `labels`, and is independent of every other."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:7]))


def padded_batch(rows: Rows, tokenizer: Tokenizer) -> Batch:
    """Pad rows on the right, to a multiple of four. Fewer distinct widths mean fewer kernels to set up."""
    width = -(-max(len(given) + len(scored) for given, scored in rows) // 4) * 4
    x0 = torch.from_numpy(np.array([(given + scored + [tokenizer.end_id] * width)[:width] for given, scored in rows]))
    first, count = torch.tensor([(len(given), len(scored)) for given, scored in rows]).T[..., None]
    columns = torch.arange(width)
    return Batch(x0.long(), (columns >= first) & (columns < first + count), tokenizer.mask_id, tokenizer.end_id)


def batches_of(rows: Rows, tokenizer: Tokenizer) -> list[Batch]:
    """Group rows into batches whose logits fit in memory."""
    longest = max((len(given) + len(scored) for given, scored in rows), default=1)
    count = max(1, min(ROWS_AT_ONCE, LOGITS_AT_ONCE // (longest * tokenizer.vocab_size)))
    return [padded_batch(rows[at : at + count], tokenizer) for at in range(0, len(rows), count)]


def row_lengths(batch: Batch) -> list[int]:
    """Return each row's length up to its last scored token."""
    return (batch.x0.shape[1] - batch.scored.flip(1).int().argmax(1)).tolist()


def is_mostly_padding(batch: Batch) -> bool:
    return 2 * sum(row_lengths(batch)) < batch.x0.numel()


def in_pieces(batch: Batch, extra: int = 0) -> list[Batch]:
    """Split a batch into groups of rows of at most `TOKENS_AT_ONCE` tokens, counting `extra` noisy ones a row."""
    lengths = row_lengths(batch)
    starts = [0]
    for end in range(1, len(lengths)):
        own = lengths[starts[-1] : end + 1]
        if len(own) * (max(own) + extra) > TOKENS_AT_ONCE:
            starts.append(end)
    if len(starts) == 1:
        return [batch]
    pieces = []
    for start, end in pairwise([*starts, len(lengths)]):
        part = slice(start, end), slice(-(-max(lengths[start:end]) // 4) * 4)
        pieces.append(replace(batch, x0=batch.x0[part], scored=batch.scored[part]))
    return pieces


def windows(tokens: list[int], tokenizer: Tokenizer, context: int) -> Rows:
    """Cut a text into rows that score each token once. Each row begins with the start token."""
    return [([tokenizer.start_id], tokens[at : at + context - 1]) for at in range(0, len(tokens), context - 1)]


@torch.no_grad()
def total_bits(network: Transformer, recipe: Recipe, batches: Iterable[Batch], draws: int = 1, seed: int = 0) -> float:
    """Return the bits of the scored tokens: exact for a causal model, and otherwise a bound from `draws` draws."""
    generator = seeded_generator("score", seed)
    device = network.embedding.device
    bound = recipe.with_settings(recipe.method.bound)
    nats = sum(float(bound(network, batch.to(device), generator, draws=draws).sum()) for batch in batches)
    return nats / math.log(2)
