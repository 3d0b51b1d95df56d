"""The ways to run one denoising pass. A reader takes each row's K open positions, and gives their logits (B, K, V)."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .loop import feed, heal_first_token, open_session
from .protocols import CachedModel, Denoiser
from .record import Row

Blocks = list[list[int]]
Reader = Callable[[Blocks], Tensor]


def aligned_size(model: Any) -> int | None:
    """Return a block-causal model's block size, or None for a model whose blocks may begin anywhere."""
    return getattr(model, "block_size", None)


def reach(row: Row, aligned: int | None) -> int:
    """Return how many open positions may be written now: those in the budget and, if aligned, in this block."""
    return min(row.room, aligned - (len(row.prompt) + len(row.tokens)) % aligned) if aligned else row.room


def take(logits: Tensor, rows: list[Row], firsts: list[int], size: int) -> Tensor:
    """Return `size` columns of each row's logits, from `firsts` on. Those past the row's end mean nothing."""
    columns = (torch.tensor(firsts)[:, None] + torch.arange(size)).clamp(0, logits.shape[1] - 1)
    taken = logits[torch.arange(len(firsts))[:, None], columns]
    for b, row in enumerate(rows):
        if row.first_tokens and not row.tokens:
            heal_first_token(taken[b, 0], row)
    return taken


def canvas_of(row: Row, block: list[int], mask_id: int, aligned: int | None = None) -> list[int]:
    """Return the row's whole text, with masks wherever nothing is written yet."""
    room = row.room + (-(len(row.prompt) + row.budget) % aligned if aligned else 0)
    return row.prompt + row.tokens + row.block(block, room, mask_id) + row.suffix


def padded(canvases: Blocks) -> Tensor:
    width = max(map(len, canvases))
    return torch.tensor([canvas + [-1] * (width - len(canvas)) for canvas in canvases])


def empty_state(model: Any, xt: Tensor) -> dict[str, Tensor]:
    """Return the keywords that give a model its first state for xt (B, L), or none if it keeps no state."""
    width = getattr(model, "state_width", 0)
    return {"state": torch.zeros(*xt.shape, width)} if width else {}


def canvas_reader(model: Denoiser, rows: list[Row], mask_id: int) -> Reader:
    """Return a reader with no cache, whose every pass reads the whole text of each unfinished row.

    A row's text keeps its length, so the network's state stays with its position from pass to pass.
    """
    states: dict[int, Tensor] = {}

    def read(blocks: Blocks) -> Tensor:
        live = [b for b, row in enumerate(rows) if not row.finish_reason]
        xt = padded([canvas_of(rows[b], blocks[b], mask_id, aligned_size(model)) for b in live])
        if carried := empty_state(model, xt):
            for b, own in zip(live, carried["state"], strict=True):
                if b in states:
                    own.copy_(states[b][: len(own)])
                states[b] = own
        firsts = [len(rows[b].prompt) + len(rows[b].tokens) for b in live]
        logits = take(model.denoise(xt, **carried), [rows[b] for b in live], firsts, len(blocks[0]))
        if len(live) == len(rows):
            return logits
        return logits.new_zeros(len(rows), *logits.shape[1:]).index_copy(
            0, torch.tensor(live).to(logits.device), logits
        )

    return read


def sliding_reader(model: CachedModel, rows: list[Row], size: int) -> Reader:
    """Return a reader with an exact cache, for a model that reads final text causally."""
    session = open_session(model, rows, size)
    return lambda blocks: feed(session, rows, blocks, noisy=size, keep=size)


def causal_first_reader(model: CachedModel, rows: list[Row], size: int) -> Reader:
    """Return a cached reader in which the last final token predicts the block's first position causally."""
    session = open_session(model, rows, size)

    def read(blocks: Blocks) -> Tensor:
        for row in rows:
            row.cached = min(row.cached, len(row.prompt) + len(row.tokens) - 1)
        logits = feed(session, rows, blocks, noisy=size, keep=size + 1)
        logits[:, 1] = logits[:, 0]
        return logits[:, 1:]

    return read


def aligned_reader(model: CachedModel, rows: list[Row], size: int) -> Reader:
    """Return a reader with an exact cache, for a block-causal model. A block is cached by the next one's first pass."""
    session = open_session(model, rows, size)
    cached = [0] * len(rows)

    def read(blocks: Blocks) -> Tensor:
        texts = []
        starts = cached.copy()
        offsets = []
        for b, (row, block) in enumerate(zip(rows, blocks, strict=True)):
            final = row.prompt + row.tokens
            cached[b] = len(final) // size * size
            texts.append([] if row.finish_reason else (final + block)[starts[b] : cached[b] + size])
            offsets.append(len(final) - cached[b])
        return take(session(texts, starts, noisy=size, keep=size), rows, offsets, size)

    return read


def stale_reader(model: CachedModel, rows: list[Row], mask_id: int, refresh: int) -> Reader:
    """Return a reader with an approximate cache, for full attention (after Fast-dLLM).

    One pass in every `refresh` reads everything. The passes between reuse the keys and values of the text that was
    final then, although they would now differ.
    """
    session = open_session(model, rows, max(len(row.suffix) for row in rows), exact=False)
    cached = [0] * len(rows)
    passes = count()

    def read(blocks: Blocks) -> Tensor:
        canvases = [canvas_of(*pair, mask_id) for pair in zip(rows, blocks, strict=True)]
        starts = cached.copy()
        if next(passes) % refresh == 0:
            starts = [0] * len(rows)
            cached[:] = [len(row.prompt) + len(row.tokens) for row in rows]
        texts = [canvas[start:] for canvas, start in zip(canvases, starts, strict=True)]
        tails = [row.room + len(row.suffix) for row in rows]
        logits = session(texts, starts, noisy=max(map(len, texts)), keep=max(tails))
        return take(logits, rows, [max(tails) - tail for tail in tails], len(blocks[0]))

    return read
