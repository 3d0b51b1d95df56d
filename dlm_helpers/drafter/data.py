"""Distillation data: traces of the frozen model's states and predictions, on its own answers and on real text.

Shapes: B rows of up to L tokens, T of the likeliest next tokens, K positions in a block.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.loop import feed, open_rows, start_rows
from ..decoding.ngrams import token_string
from ..text import Tokenizer
from ..transformer import Transformer
from .lookup import look_up
from .runner import TappedSession, without_opening

LIKELIEST = 4
SHARPENING = 0.5  # the temperature of the labels, between the model's own distribution and its greedy choice


class Traces(NamedTuple):
    """Position i holds what is known once the model has read token i, and token i + 1 is settled."""

    states: Tensor  # (B, L, taps * D)
    following: Tensor  # (B, L) token i + 1, or -1 in padding
    likeliest: Tensor  # (B, L, T) the model's own choices for token i + 1, or -1 where they were not asked for
    chances: Tensor  # (B, L, T)
    guesses: Tensor  # (B, L, K) the lookup's, for the tokens from i + 2 on
    matched: Tensor  # (B, L)


def predictions(logits: Tensor, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    top = logits[..., : tokenizer.spelled_ids].topk(LIKELIEST)
    return top.indices.cpu(), (top.values.float() / SHARPENING).softmax(-1).cpu()


def trace_of(text: list[int], states: Tensor | None, likeliest: Tensor, chances: Tensor, block_size: int) -> Traces:
    """Make the trace of one text, without B. The predictions are those of its last positions."""
    letters = token_string(text)
    guesses, matched = zip(*(look_up(letters[:end], block_size) for end in range(2, len(text) + 1)), strict=True)
    states = torch.empty(len(text) - 1, 0) if states is None else states
    before = (0, 0, len(states) - len(likeliest), 0)
    labels = F.pad(likeliest, before, value=-1), F.pad(chances, before)
    looked_up = torch.tensor(guesses), torch.tensor(matched)
    return Traces(states.to("cpu", torch.bfloat16), torch.tensor(text[1:]), *labels, *looked_up)


def trace_reference(prompt: list[int], answer: list[int], tokenizer: Tokenizer, block_size: int) -> Traces:
    """Make the trace of an answer that the model was trained to give, without running the model."""
    likeliest = torch.tensor(answer)[:, None]
    text = without_opening(prompt, tokenizer) + answer
    return trace_of(text, None, likeliest, torch.ones(likeliest.shape), block_size)


def unstacked(traces: Traces) -> list[Traces]:
    """Split a batch into its rows, without their padding."""
    lengths = (traces.following >= 0).sum(1).tolist()
    return [Traces(*(part[row, :length] for part in traces)) for row, length in enumerate(lengths)]


def stacked(rows: Sequence[Traces], multiple: int = 2) -> Traces:
    """Padded on the right. Few distinct lengths mean fewer kernels to set up."""
    length = -(-max(len(row.states) for row in rows) // multiple) * multiple
    parts = []
    for column, padding in zip(zip(*rows, strict=True), (0, -1, -1, 0, -1, 0), strict=True):
        parts.append(column[0].new_full((len(rows), length, *column[0].shape[1:]), padding))
        for padded, part in zip(parts[-1], column, strict=True):
            padded[: len(part)] = part
    return Traces(*parts)


@torch.no_grad()
def trace_batch(
    session: Any,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    length: int,
    block_size: int,
    deadline: float = math.inf,
) -> list[Traces]:
    """Decode greedily in a new session, which keeps the `states` of any tapped layers. Stop at the `deadline`."""
    rows = start_rows(prompts, [length] * len(prompts), math.inf, tokenizer.end_id, tokenizer.other_ends)
    states: list[list[Tensor]] = [[] for _ in rows]
    predicted: list[list[tuple[Tensor, Tensor]]] = [[] for _ in rows]
    while active := open_rows(rows):
        likeliest, chances = predictions(feed(session, rows, [[] for _ in rows]), tokenizer)
        for b, row in active:
            predicted[b].append((likeliest[b], chances[b]))
            if b in session.states:
                states[b].append(session.states[b].bfloat16())
            row.advance([int(likeliest[b, 0, 0])])
        if time.perf_counter() > deadline:
            break
    traces = []
    for prompt, own, passes in zip(prompts, states, predicted, strict=True):
        likeliest, chances = map(torch.cat, zip(*passes, strict=True))
        text = (prompt if own else without_opening(prompt, tokenizer)) + likeliest[:, 0].tolist()
        traces.append(trace_of(text, torch.cat(own) if own else None, likeliest, chances, block_size))
    return traces


@torch.no_grad()
def trace_text(
    network: Transformer, tokenizer: Tokenizer, taps: list[int], texts: list[list[int]], block_size: int
) -> Traces:
    """Read real text, which is faster than writing. Only where it agrees with the model is it a greedy continuation."""
    traces = []
    for text in texts:
        session = TappedSession(network, taps, 1, len(text))
        likeliest, chances = predictions(session([text[:-1]], [0], keep=len(text) - 1)[0], tokenizer)
        traces.append(trace_of(text, session.states.get(0), likeliest, chances, block_size))
    return stacked(traces)


def labels_after(traces: Traces, anchors: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Return the model's choices (B, N, K, T) in the block after each anchor (B, N), and their chances.

    Chances are zero past the end, and after the text has left the model's own greedy path.
    """
    rows = torch.arange(len(anchors), device=anchors.device)[:, None, None]
    L = traces.following.shape[1]
    positions = anchors[..., None] + torch.arange(1, block_size + 1, device=anchors.device)
    likeliest, chances, following = (
        part[rows, positions.clamp_max(L - 1)] for part in (traces.likeliest, traces.chances, traces.following)
    )
    on_path = F.pad((likeliest[..., 0] == following).cumprod(-1), (1, -1), value=1)
    return likeliest, chances * (on_path * (positions < L))[..., None]
