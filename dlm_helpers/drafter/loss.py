"""The drafter's objective: denoise a block into the frozen model's greedy continuation.

Shapes: B rows of L tokens, N blocks of K positions, M predicted positions, C sources, T of the likeliest tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..transformer.config import rotation
from .distillation import Traces, labels_after
from .lookup import Respeller
from .network import Drafter, Noise

DRAFTED_SHARE = 0.15  # of an answer's positions, which lose their states as if they were an unverified draft


class Predictions(NamedTuple):
    """Holds a distribution for each of M positions: over the shortlist, then the lookup's guess, then the sources."""

    probabilities: Tensor  # (B, M, S + 1 + C)
    guesses: Tensor  # (B, M)
    sources: Tensor  # (B, C), their tokens

    def probability_of(self, tokens: Tensor, shortlist: Tensor) -> Tensor:
        """Sum the probabilities of all ways to write each of the tokens (B, M, T)."""
        S = len(shortlist)
        p = self.probabilities
        columns = torch.searchsorted(shortlist, tokens.contiguous()).clamp_max(S - 1)
        written = p.gather(-1, columns) * (shortlist[columns] == tokens)
        kept = p[..., S, None] * (self.guesses[..., None] == tokens)
        copied = (p[..., None, S + 1 :] * (self.sources[:, None, None] == tokens[..., None])).sum(-1)
        return written + kept + copied


def prompt_lengths(traces: Traces) -> Tensor:
    """Count each row's positions (B,) before the first token that is predicted."""
    return (traces.likeliest[..., 0] >= 0).int().argmax(1)


def draw_anchors(traces: Traces, count: int, generator: torch.Generator) -> Tensor:
    """Draw positions (B, N) that a prediction follows. A drafter that reads states never drafts the first token."""
    usable = traces.likeliest[:, 1:, 0] >= 0
    if traces.states.shape[-1]:
        usable = usable & (traces.likeliest[:, :-1, 0] >= 0)
    scores = torch.rand(usable.shape, generator=generator).to(usable.device) + usable
    return scores.topk(min(count, usable.shape[1])).indices


def draw_verified(traces: Traces, block_size: int, generator: torch.Generator) -> Tensor:
    """Draw which positions (B, L) keep their states. Runs of a block's length lose them, as in a second pass."""
    B, L = traces.following.shape
    runs = torch.rand(B, L // block_size + 1, generator=generator) < DRAFTED_SHARE
    drafted = runs.repeat_interleave(block_size, 1)[:, :L].to(traces.following.device)
    return ~drafted | (torch.arange(L, device=drafted.device) <= prompt_lengths(traces)[:, None])


def pointer_sources(traces: Traces, respeller: Respeller) -> Tensor:
    """Return the sources (B, C, 3): the text's tokens, and the other spellings of the prompt's words. Padding is -1."""
    rows = []
    for tokens, length in zip(traces.following.tolist(), prompt_lengths(traces).tolist(), strict=True):
        own = [(position, token, 0) for position, token in enumerate(tokens)]
        rows.append(torch.tensor([*own, *respeller.sources(tokens[:length])]))
    return pad_sequence(rows, batch_first=True, padding_value=-1).to(traces.following.device)


def denoise_blocks(drafter: Drafter, traces: Traces, anchors: Tensor, verified: Tensor | None) -> tuple[Tensor, Tensor]:
    """Denoise all blocks in one pass. Return the context (B, L, W), and the blocks' states (B, N, K, W).

    Each block sees itself, and the context up to its anchor. A context that passes through the layers is causal, except
    that the prompt sees all of itself, and its position at an anchor serves as that block's first.
    """
    B, N = anchors.shape
    K = drafter.config.block_size
    L = traces.following.shape[1]
    device = anchors.device
    rows = torch.arange(B, device=device)[:, None]
    columns = torch.arange(L, device=device).expand(B, -1)
    first = 0 if drafter.config.taps else 1  # the first place in a block that needs a position of its own
    places = torch.arange(first, K, device=device).repeat(N)
    block = torch.arange(N, device=device).repeat_interleave(K - first)
    after = anchors[:, block]
    noise = Noise(after, traces.matched[rows, after] * K + places, traces.guesses[rows, after, places])
    sees = torch.cat([columns[:, None] <= after[..., None], (block[:, None] == block).expand(B, -1, -1)], -1)
    if first:
        own = (columns, traces.matched * K, traces.guesses[..., 0])
        noise = Noise(*(torch.cat(pair, 1) for pair in zip(own, noise, strict=True)))
        horizons = torch.maximum(columns, prompt_lengths(traces)[:, None] - 1)
        sees = torch.cat([F.pad(columns[:, None] <= horizons[..., None], (0, len(block))), sees], 1)
    encoding = rotation(torch.cat([columns, after + 1 + places - first], 1), drafter.config.shape)
    states = drafter.scaled(traces.states)
    if verified is not None:
        states = states * verified[..., None]
    context, x = drafter.denoise(states, traces.following, noise, encoding, sees[:, None])
    blocks = x[:, x.shape[1] - len(block) :].unflatten(1, (N, K - first))
    return context, torch.cat([context[rows, anchors, None], blocks], 2) if first else blocks


def predict(
    drafter: Drafter, traces: Traces, anchors: Tensor, respeller: Respeller, verified: Tensor | None = None
) -> Predictions:
    """Predict the N blocks' positions. A drafter without taps then also predicts the token after each of the L."""
    K = drafter.config.block_size
    context, states = denoise_blocks(drafter, traces, anchors, verified)
    B, L = traces.following.shape
    rows = torch.arange(B, device=anchors.device)[:, None]
    guesses = traces.guesses[rows, anchors]
    if drafter.sequential:  # teacher forcing: the head follows the true text
        path = [torch.zeros_like(states[:, :, 0])]
        guessed = []
        for k, own in enumerate(states.unbind(2)):
            at = rows, (anchors + k).clamp_max(L - 1)
            guessed.append(traces.guesses[at][..., 0])
            path.append(drafter.corrected(own, path[-1], traces.following[at], guessed[-1], traces.matched[at]))
        states, guesses = torch.stack(path[1:], 2), torch.stack(guessed, 2)
    states, guesses, horizons = states.flatten(1, 2), guesses.flatten(1), anchors.repeat_interleave(K, 1)
    if not drafter.config.taps:
        states = torch.cat([states, context], 1)
        guesses = torch.cat([guesses, traces.guesses[..., 0]], 1)
        horizons = torch.cat([horizons, torch.arange(L, device=anchors.device).expand(B, -1)], 1)
    if not drafter.pointer:
        return Predictions(drafter.logits(states, drafter.head(), None).float().softmax(-1), guesses, guesses[:, :0])
    sources = pointer_sources(traces, respeller)
    logits = drafter.logits(states, drafter.head(), drafter.keys(context, sources.clamp_min(0))).float()
    hidden = (sources[:, None, :, 0] > horizons[..., None]) | (sources[:, None, :, 1] < 0)
    logits = logits.masked_fill(F.pad(hidden, (len(drafter.bias), 0)), -torch.inf)
    return Predictions(logits.softmax(-1), guesses, sources[..., 1])


def drafter_loss(
    drafter: Drafter, traces: Traces, blocks: int, respeller: Respeller, generator: torch.Generator
) -> Tensor:
    """Return the cross-entropy against the model's likeliest tokens, in `blocks` blocks of each row.

    A position counts only if those before it are accepted, so it is weighted by roughly the probability of that.
    """
    config = drafter.config
    anchors = draw_anchors(traces, blocks, generator)
    verified = draw_verified(traces, config.block_size, generator) if config.taps and config.pointer else None
    likeliest, chances = (each.flatten(1, 2) for each in labels_after(traces, anchors, config.block_size))
    in_blocks = likeliest.shape[1]
    if not config.taps:
        likeliest = torch.cat([likeliest, F.pad(traces.likeliest, (0, 0, -1, 1), value=-1)], 1)
        chances = torch.cat([chances, F.pad(traces.chances, (0, 0, -1, 1))], 1)
    prob = predict(drafter, traces, anchors, respeller, verified).probability_of(likeliest, drafter.shortlist)
    right = 0.2 + 0.8 * prob[:, :in_blocks, 0].detach().unflatten(1, (-1, config.block_size))
    reached = F.pad(right.cumprod(-1), (1, -1), value=1.0).flatten(1)
    weights = chances * F.pad(reached, (0, chances.shape[1] - in_blocks), value=1.0)[..., None]
    return -(weights * (prob + 1e-13).log()).sum() / weights.sum().clamp_min(1e-6)
