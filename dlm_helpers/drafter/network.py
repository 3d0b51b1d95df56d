"""A small block-diffusion drafter that reads a frozen model's hidden states, after DFlash (arXiv 2602.06036).

One pass gives a state for each position of a block. A small sequential head, after DSpark, then corrects each state
for the tokens before it, which one pass cannot know.

Shapes: B rows, L tokens of context, N blocks of K positions, W the drafter's width, S the tokens in its shortlist.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..transformer import TransformerConfig
from ..transformer.attention import Attention
from ..transformer.backbone import Layer
from ..transformer.cache import LayerCache
from ..transformer.kernels import linear
from ..transformer.positions import Encoding
from .lookup import LONGEST_MATCH


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    target_width: int
    taps: list[int]  # the target's layers whose outputs it reads
    shortlist: int  # how many tokens it can write without copying them
    block_size: int
    width: int
    layers: int
    sequential: bool = False  # whether it has the sequential head

    @cached_property
    def shape(self) -> TransformerConfig:
        heads = max(self.width // 64, 1)
        sizes = {"width": self.width, "layers": self.layers, "mlp_width": self.width * 12 // 5}
        return TransformerConfig(vocab_size=1, heads=heads, kv_heads=heads, **sizes)  # type: ignore[arg-type]


def standardized(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)) / rows.std(0).clamp_min(1e-6)


class SequentialHead(nn.Module):
    """A recurrent step along a path of tokens. It adds nothing until it is trained."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.matches = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, 1, width))
        self.up = nn.Parameter(torch.zeros(2 * width, 4 * width))
        self.down = nn.Parameter(torch.zeros(width, 2 * width))

    def forward(self, own: Tensor, before: Tensor, token: Tensor, guess: Tensor, matched: Tensor) -> Tensor:
        """All (..., W): the position's own state, the state and the token before it, and the lookup's guess for it."""
        parts = torch.stack([own, before, token, guess + self.matches[matched, 0]], -2)
        return own + linear(F.silu(linear(F.rms_norm(parts, parts.shape[-1:]).flatten(-2), self.up)), self.down)


class Drafter(nn.Module):
    """It has no embeddings of its own: it projects the target's, which `borrow` gives it."""

    shortlist: Tensor
    state_moments: Tensor

    def __init__(self, config: DrafterConfig, seed: int | None = 0) -> None:
        super().__init__()
        self.config = config
        D = config.target_width
        W = config.width
        K = config.block_size
        self.from_states = nn.Parameter(torch.zeros(W, len(config.taps) * D))
        self.from_token, self.from_guess, self.to_token = (nn.Parameter(torch.zeros(W, D)) for _ in range(3))
        self.slots = nn.Parameter(torch.zeros(LONGEST_MATCH + 1, K, W))  # by the length of the lookup's match
        self.layers = nn.ModuleList(Layer(config.shape) for _ in range(config.layers))
        self.final_norm = nn.Parameter(torch.ones(W))
        self.to_copy = nn.Parameter(torch.zeros(W))
        self.bias = nn.Parameter(torch.zeros(config.shortlist + 1))
        self.sequential = SequentialHead(W) if config.sequential else None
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

    def borrow(self, embedding: Tensor, output_weight: Tensor) -> "Drafter":
        self.embedding = embedding.detach()
        self.shortlisted = standardized(output_weight[self.shortlist].detach().float())
        common = self.embedding[self.shortlist].float()
        self.token_moments = common.mean(0), common.std(0).clamp_min(1e-6)
        return self

    def embed(self, tokens: Tensor) -> Tensor:
        """A mask (-1) is zero."""
        mean, deviation = self.token_moments
        return (self.embedding[tokens] - mean) / deviation * (tokens >= 0)[..., None]

    def scaled(self, states: Tensor) -> Tensor:
        mean, deviation = self.state_moments
        return (states - mean) / deviation

    def context(self, states: Tensor, following: Tensor) -> Tensor:
        """The target's states (B, L, taps * D), each with the token (B, L) that came next -> (B, L, W)."""
        from_states = linear(self.scaled(states), self.from_states)
        return (from_states + linear(self.embed(following), self.from_token)).float()

    def noisy_blocks(self, anchors: Tensor, guesses: Tensor, matched: Tensor) -> Tensor:
        """The context (B, N, W) before each block, the lookup's guesses (B, N, K) and matches (B, N) -> (B, NK, W)."""
        guessed = linear(self.embed(guesses), self.from_guess)
        return (anchors[:, :, None] + self.slots[matched] + guessed).flatten(1, 2)

    def denoise(
        self,
        context: Tensor,
        x: Tensor,
        encoding: Encoding,
        sees: Attention,
        caches: Sequence[LayerCache] | None = None,
    ) -> Tensor:
        """Every layer attends to the same context, and only the blocks `x` pass through the layers."""
        blocks = slice(-x.shape[1], None)
        for index, layer in enumerate(self.layers):
            x = layer(torch.cat([context, x], 1), encoding, sees, caches[index] if caches else None, blocks)
        return torch.rms_norm(x, (self.config.width,), self.final_norm, 1e-5)

    def corrected(self, own: Tensor, before: Tensor, token: Tensor, guess: Tensor, matched: Tensor) -> Tensor:
        """A position's state (..., W), once the `token` before it and the lookup's `guess` after that are known."""
        assert self.sequential
        embedded = linear(self.embed(token), self.from_token), linear(self.embed(guess), self.from_guess)
        return self.sequential(own, before, *(each.float() for each in embedded), matched)

    def head(self) -> Tensor:
        """(S + 1, W): a row for each shortlisted token, and a last one for keeping the guess."""
        return torch.cat([F.linear(self.shortlisted, self.to_token) * self.config.width**-0.5, self.to_copy[None]])
