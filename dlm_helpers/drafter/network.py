"""A small block-diffusion drafter for a frozen model, after DFlash (arXiv 2602.06036).

One pass gives a state for each position of a block. From it, a token is written from a shortlist, kept from the guess
of prompt lookup, or copied by a pointer into the text (after See et al., arXiv 1704.04368). An optional sequential
head, after DSpark, first corrects each state for the tokens before it, which one pass cannot know.

A drafter with `taps` reads the model's hidden states, so only its noisy block passes through its layers. One without
reads the text itself. It needs no pass of the model, and so can draft a whole answer before the model reads the prompt.

Shapes: B rows, L tokens of context, M noisy positions, K positions in a block, W the drafter's width, S the tokens in
its shortlist, C the sources that its pointer can copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..transformer import TransformerConfig
from ..transformer.attention import Attention, LayerCache, linear
from ..transformer.backbone import Layer
from ..transformer.config import Encoding
from .lookup import LONGEST_MATCH, MAX_PIECES

POINTER_WIDTH = 64
POINTER_OFFSET = -4.0  # so that an untrained pointer takes little from the shortlist


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    target_width: int
    taps: list[int]  # the target's layers whose outputs it reads
    shortlist: int  # how many tokens it can write without copying them
    block_size: int
    width: int
    layers: int
    sequential: bool = False  # whether it has the sequential head
    pointer: bool = False  # whether it has the pointer. Such a drafter has also learned to go on from its own drafts

    @cached_property
    def shape(self) -> TransformerConfig:
        heads = max(self.width // (64 if self.taps else 32), 1)
        mlp_width = self.width * 12 // 5 if self.taps else self.width * 3
        return TransformerConfig(
            vocab_size=1, width=self.width, layers=self.layers, heads=heads, kv_heads=heads, mlp_width=mlp_width
        )


class Noise(NamedTuple):
    """Describes the noisy positions of a pass. Each field is (B, M)."""

    anchors: Tensor  # the position of the context that each one follows
    slots: Tensor  # the length of the lookup's match times K, plus the place in the block
    guesses: Tensor  # the lookup's token, or -1


def standardized(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)) / rows.std(0).clamp_min(1e-6)


class SequentialHead(nn.Module):
    """Corrects a position's state for the drafted tokens before it, recurrently. Untrained, it changes nothing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.matches = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, 1, width))
        self.up = nn.Parameter(torch.zeros(2 * width, 4 * width))
        self.down = nn.Parameter(torch.zeros(width, 2 * width))

    def forward(self, own: Tensor, before: Tensor, token: Tensor, guess: Tensor, matched: Tensor) -> Tensor:
        """Correct a state (..., W), given the state and the token before it, and the lookup's guess for it."""
        parts = torch.stack([own, before, token, guess + self.matches[matched, 0]], -2)
        return own + linear(F.silu(linear(F.rms_norm(parts, parts.shape[-1:]).flatten(-2), self.up)), self.down)


class Pointer(nn.Module):
    """Holds the weights of attention from a position's state to the sources, which scores copying each of them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pieces = nn.Parameter(torch.zeros(MAX_PIECES + 1, 1, width))
        self.to_key = nn.Parameter(torch.zeros(POINTER_WIDTH, width))
        self.to_query = nn.Parameter(torch.zeros(POINTER_WIDTH, width))


def rows_at(x: Tensor, positions: Tensor) -> Tensor:
    """Select the positions (B, M) of x (B, L, W)."""
    return x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


class Drafter(nn.Module):
    """The drafter's network. It has no embeddings of its own, and projects the target's."""

    shortlist: Tensor
    state_moments: Tensor

    def __init__(self, config: DrafterConfig, seed: int | None = 0) -> None:
        super().__init__()
        self.config = config
        D = config.target_width
        W = config.width
        K = config.block_size
        self.from_states = nn.Parameter(torch.zeros(W, len(config.taps) * D)) if config.taps else None
        self.from_token, self.from_guess, self.to_token = (nn.Parameter(torch.zeros(W, D)) for _ in range(3))
        self.slots = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, K, W))  # by the length of the lookup's match
        self.layers = nn.ModuleList(Layer(config.shape) for _ in range(config.layers))
        self.final_norm = nn.Parameter(torch.ones(W))
        self.to_copy = nn.Parameter(torch.zeros(W))
        self.bias = nn.Parameter(torch.zeros(config.shortlist + 1))
        self.sequential = SequentialHead(W) if config.sequential else None
        self.pointer = Pointer(W) if config.pointer else None
        self.register_buffer("shortlist", torch.zeros(config.shortlist, dtype=torch.long))
        self.register_buffer("state_moments", torch.zeros(2, len(config.taps) * D))  # mean and deviation
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            for weight in self.parameters():
                if weight.ndim > 1:
                    std = 0.3 if weight.ndim == 3 else 0.4 * weight.shape[1] ** -0.5
                    nn.init.normal_(weight, std=std, generator=generator)
            if self.sequential:
                nn.init.zeros_(self.sequential.down)

    def use_embeddings(self, embedding: Tensor, output_weight: Tensor) -> "Drafter":
        """Take the target's input and output embeddings, which every pass needs, and return the drafter."""
        self.embedding = embedding.detach()
        self.shortlisted = standardized(output_weight[self.shortlist].detach().float())
        common = self.embedding[self.shortlist].float()
        self.token_moments = common.mean(0), common.std(0).clamp_min(1e-6)
        return self

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the target's embeddings, standardized. That of a mask (-1) is zero."""
        mean, deviation = self.token_moments
        return (self.embedding[tokens] - mean) / deviation * (tokens >= 0)[..., None]

    def project(self, tokens: Tensor, matrix: Tensor) -> Tensor:
        """Embed tokens at the drafter's width. A training batch repeats most, so there each is projected once."""
        if not torch.is_grad_enabled():
            return linear(self.embed(tokens), matrix).float()
        distinct, places = tokens.unique(return_inverse=True)
        return F.embedding(places, linear(self.embed(distinct), matrix).float())

    def scaled(self, states: Tensor) -> Tensor:
        """Standardize the target's hidden states by their moments in training."""
        mean, deviation = self.state_moments
        return (states - mean) / deviation

    def denoise(
        self,
        states: Tensor,
        tokens: Tensor,
        noise: Noise,
        encoding: Encoding,
        sees: Attention,
        caches: Sequence[LayerCache] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run one pass. Return what the pointer reads of the context (B, L, W), and the noisy positions (B, M, W).

        The context is `tokens` (B, L), each with the `scaled` state that predicted it, or with zeros for a draft's.
        Without taps, the first L noisy positions stand for the context, and each predicts its next token.
        """
        context = self.project(tokens, self.from_token)
        if self.from_states is not None:
            context = context + linear(states, self.from_states)
        x = rows_at(context, noise.anchors) + F.embedding(noise.slots, self.slots.flatten(0, 1))
        x = x + self.project(noise.guesses, self.from_guess)
        noisy = slice(-x.shape[1], None) if self.config.taps else None
        for index, layer in enumerate(self.layers):
            read = torch.cat([context, x], 1) if noisy else x
            x = layer(read, encoding, sees, caches[index] if caches else None, noisy)
        x = torch.rms_norm(x, (self.config.width,), self.final_norm, 1e-5)
        return context if noisy else x[:, : tokens.shape[1]], x

    def keys(self, context: Tensor, sources: Tensor) -> Tensor:
        """Return the pointer's keys (B, C, P) for sources (B, C, 3), each a position, a token and a piece."""
        assert self.pointer
        positions, tokens, pieces = sources.unbind(-1)
        x = F.rms_norm(rows_at(context, positions), context.shape[-1:], eps=1e-5)
        x = x + F.embedding(pieces, self.pointer.pieces[:, 0]) + self.project(tokens, self.from_guess)
        return linear(x, self.pointer.to_key)

    def corrected(self, own: Tensor, before: Tensor, token: Tensor, guess: Tensor, matched: Tensor) -> Tensor:
        """Return a position's state (..., W), given the `token` before it and the lookup's `guess` after that."""
        assert self.sequential
        embedded = self.project(token, self.from_token), self.project(guess, self.from_guess)
        return self.sequential(own, before, *embedded, matched)

    def head(self) -> Tensor:
        """Return (S + 1, W): a row for each shortlisted token, and a last one for keeping the guess."""
        return torch.cat([F.linear(self.shortlisted, self.to_token) * self.config.width**-0.5, self.to_copy[None]])

    def logits(self, x: Tensor, head: Tensor, keys: Tensor | None) -> Tensor:
        """Score the shortlist, the guess and the sources for states (B, M, W), giving (B, M, S + 1 + C)."""
        written = linear(x, head, self.bias)
        if self.pointer is None or keys is None:
            return written
        copied = linear(x, self.pointer.to_query) @ keys.mT * POINTER_WIDTH**-0.5 + POINTER_OFFSET
        return torch.cat([written, copied], -1)
