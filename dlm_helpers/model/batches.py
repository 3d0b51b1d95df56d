"""Dividing a long list of prompts into batches whose passes fit in memory."""

from typing import Any

from ..decoding.base import Decoder, Traits
from ..decoding.record import Row
from ..transformer.config import TransformerConfig

MOST_ROWS = 1024
ALWAYS_WHOLE = 16  # so short a list is meant as one batch
FREE_PADDING = 512  # tokens, which cost less than another batch would
MOST_BYTES = {"cpu": 2**30, "mps": 2**30, "cuda": 2**32}  # for a batch's cache and one pass, roughly
BYTES_A_LOGIT = 24  # sampling holds several copies, in fp64


def row_bytes(network: Any, traits: Traits, decoder: Decoder, length: int) -> int:
    """For a text of `length` tokens in all."""
    vocab_size, width = network.embedding.shape
    config = network.config
    cache = 8 * config.layers * config.kv_heads * config.head_width if isinstance(config, TransformerConfig) else 0
    activations = 64 * width + 8 * length  # the second term is the attention mask
    predicted = length if traits.attention == "full" else 1
    predicted = max(predicted, *(getattr(decoder, name, None) or 1 for name in ("draft_length", "block_size")))
    return int(length * (cache + activations) + predicted * vocab_size * BYTES_A_LOGIT)


def of_like_length(rows: list[Row]) -> list[list[Row]]:
    """Group the rows so that a group's first pass, which pads all to its longest prompt, is not mostly padding."""
    lengths = [len(row.prompt) for row in rows]
    if len(rows) * max(lengths, default=0) <= 2 * sum(lengths) + FREE_PADDING:
        return [rows]
    middle = (min(lengths) + max(lengths)) / 2
    longer = [row for row in rows if len(row.prompt) > middle]
    return of_like_length(longer) + of_like_length([row for row in rows if len(row.prompt) <= middle])


def in_batches(rows: list[Row], network: Any, traits: Traits, decoder: Decoder) -> list[list[Row]]:
    """Divide the rows into batches. A list that fits in memory and needs little padding is one batch, in its order."""
    return [batch for group in of_like_length(rows) for batch in within_memory(group, network, traits, decoder)]


def within_memory(rows: list[Row], network: Any, traits: Traits, decoder: Decoder) -> list[list[Row]]:
    if len(rows) <= ALWAYS_WHOLE:
        return [rows]

    def length(row: Row) -> int:
        return int(min(len(row.prompt) + row.budget + len(row.suffix), network.config.context))

    def most_with(longest: Row) -> int:
        room = MOST_BYTES[network.embedding.device.type] // row_bytes(network, traits, decoder, length(longest))
        return min(max(room, 1), MOST_ROWS)

    waiting = sorted(rows, key=length, reverse=True)
    if len(rows) <= most_with(waiting[0]):
        return [rows]
    batches = []
    start = 0
    while start < len(waiting):
        batches.append(waiting[start : start + most_with(waiting[start])])
        start += len(batches[-1])
    return batches
