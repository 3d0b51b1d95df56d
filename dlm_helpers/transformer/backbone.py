"""The one network: Llama's shape, with the attention pattern as an argument.

Shapes: B rows, L tokens in this pass, S tokens attended to, D width, H heads, K head width, V predicted ids.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import LayerCache
from .config import TransformerConfig
from .kernels import fused_attention
from .packed import linear

# A tensor is (B, 1, L, S) or broadcasts to it: True, or 0 among -inf, where a query sees a key.
Attention = Literal["causal", "full"] | Tensor
Rotation = tuple[Tensor, Tensor]
Places = Rotation | Tensor  # a tensor holds the positions (B, L) themselves, for a network that learns them
Wanted = slice | Tensor | None  # the tokens of a pass whose results are needed; None is all
TIME_FEATURES = 16
QUERIES_AT_ONCE = 192


def rotation(positions: Tensor, config: TransformerConfig) -> Rotation:
    """Rotary cosines and signed sines: positions (B, L) -> two of (B, 1, L, K)."""
    exponents = torch.arange(0, config.head_width, 2, device=positions.device) / config.head_width
    frequencies = torch.pow(config.rope_theta, -exponents)
    if config.rope_stretch:  # slow waves are slowed further, fast ones are kept, and those between are blended
        factor, low, high, original_context = config.rope_stretch
        kept = ((frequencies * original_context / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept)
    angles = positions[:, None, :, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def places(positions: Tensor, config: TransformerConfig) -> Places:
    """Positions (B, L) as the network takes them. Only padding and unused drafts lie past the context."""
    return positions.clamp_max(config.context - 1) if config.learned_positions else rotation(positions, config)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + K/2]) by its angle."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def time_features(t: Tensor) -> Tensor:
    """Noise levels (B,) -> (B, TIME_FEATURES): waves in the log-odds of t, which resolve both of its ends."""
    angles = t.logit(1e-6)[:, None] * torch.logspace(-3, 1, TIME_FEATURES // 2, base=2, device=t.device)
    return torch.cat([angles.cos(), angles.sin()], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
    mask, causal = (None, attention == "causal") if isinstance(attention, str) else (attention, False)
    grouped = q.shape[1] != k.shape[1]
    narrow = q.dtype == torch.bfloat16 and q.is_cpu
    if narrow and grouped and q.shape[2] == 1 and not causal:  # a group's heads as queries of one head: thrice as fast
        return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, k.shape[3]), k, v, mask).reshape(q.shape)
    if not (narrow and q.requires_grad):
        return fused_attention(q, k, v, mask, causal, grouped)
    # In bf16 on a CPU, the fused kernel trains more slowly than either itself in fp32 or two plain products.
    if causal or grouped:
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), attention).to(q.dtype)
    if mask is not None and mask.dtype == torch.bool and mask.shape[-2] > 2 * QUERIES_AT_ONCE:
        parts = []
        for queries, sees in zip(q.split(QUERIES_AT_ONCE, -2), mask.split(QUERIES_AT_ONCE, -2), strict=True):
            reach = 1 + int(sees.flatten(0, -2).any(0).cumsum(0).argmax())  # later keys are hidden from all of these
            parts.append(attend(queries, k[..., :reach, :], v[..., :reach, :], sees[..., :reach]))
        return torch.cat(parts, -2)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        scores += (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(q.dtype)
    return scores.softmax(-1) @ v


class Layer(nn.Module):
    """Attention, then SwiGLU. Projections are fused, since at this size a call costs more than its arithmetic."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Parameter(torch.zeros(width + 2 * config.kv_heads * config.head_width, width))
        self.qkv_bias = nn.Parameter(torch.zeros(len(self.qkv))) if config.qkv_bias else None
        self.attention_out = nn.Parameter(torch.zeros(width, width))
        self.mlp_norm = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Parameter(torch.zeros(2 * config.mlp_width, width))
        self.down = nn.Parameter(torch.zeros(width, config.mlp_width))

    def forward(
        self, x: Tensor, turn: Places, attention: Attention, cache: LayerCache | None = None, wanted: Wanted = None
    ) -> Tensor:
        config = self.config
        B, L, D = x.shape
        H, kv_heads = config.heads, config.kv_heads

        qkv = linear(torch.rms_norm(x, (D,), self.attention_norm, config.norm_eps), self.qkv, self.qkv_bias)
        qk, v = qkv.view(B, L, H + 2 * kv_heads, -1).transpose(1, 2).split_with_sizes([H + kv_heads, kv_heads], 1)
        q, k = (rotate(qk, *turn) if isinstance(turn, tuple) else qk).split_with_sizes([H, kv_heads], 1)
        if cache is not None:
            k, v = cache.write(k, v)
        if wanted is not None:  # the others are done once their keys and values are stored
            x, q = x[:, wanted], q[:, :, wanted]
            attention = attention if isinstance(attention, str) else attention[..., wanted, :]
        x = x + linear(attend(q, k, v, attention).transpose(1, 2).flatten(2), self.attention_out)

        gate, up = linear(torch.rms_norm(x, (D,), self.mlp_norm, config.norm_eps), self.gate_up).chunk(2, -1)
        return x + linear(F.silu(gate) * up, self.down)


class Transformer(nn.Module):
    """Token ids to logits, with the output layer tied to the embedding by default. `seed=None` leaves matrices zero."""

    def __init__(self, config: TransformerConfig, seed: int | None = 0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.zeros(config.vocab_size, config.width))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.final_norm = nn.Parameter(torch.ones(config.width))
        self.time_embedding = nn.Parameter(torch.zeros(TIME_FEATURES, config.width)) if config.timed else None
        self.position_embedding = (
            nn.Parameter(torch.zeros(config.context, config.width)) if config.learned_positions else None
        )
        outputs = config.vocab_size - config.input_only
        self.output = nn.Parameter(torch.zeros(outputs, config.width)) if config.untied else None
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            for weight in self.parameters():
                if weight.ndim == 2:
                    nn.init.normal_(weight, std=0.4 * weight.shape[1] ** -0.5, generator=generator)

    def forward(
        self,
        tokens: Tensor,
        attention: Attention = "causal",
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        """tokens (B, L) -> logits (B, L, V), or (N, V) at the N places where `select` (B, L) is True.

        A timed network also needs each row's noise level `t` (B,), the chance that a token has been redrawn.
        """
        if isinstance(attention, str) and attention not in ("causal", "full"):
            raise ValueError(f"attention must be 'causal', 'full' or a tensor, not {attention!r}")
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        hidden = self.hidden(tokens, places(positions, self.config), attention, t=t)
        if self.config.shifted:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], 1)
        return linear(hidden if select is None else hidden[select], self.output_weight)

    def hidden(
        self,
        tokens: Tensor,
        turn: Places,
        attention: Attention,
        caches: Sequence[LayerCache] | None = None,
        t: Tensor | None = None,
        wanted: Wanted = None,
        outputs: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """tokens (B, L) -> final states (B, L, D), or those `wanted`, for which causal attention must be a tensor.

        A layer whose index is a key of `outputs` leaves its output there, for all tokens.
        """
        x = F.embedding(tokens, self.embedding)
        if isinstance(turn, Tensor) and self.position_embedding is not None:
            x = x + F.embedding(turn, self.position_embedding)
        if self.time_embedding is not None:
            if t is None:
                raise ValueError("this network is timed, so it needs the noise level t")
            x = x + (time_features(t).to(x.dtype) @ self.time_embedding / TIME_FEATURES**0.5)[:, None]
        for index, layer in enumerate(self.layers):
            last = index == self.config.layers - 1 and not outputs
            x = layer(x, turn, attention, caches[index] if caches else None, wanted if last else None)
            if outputs and index in outputs:
                outputs[index] = x
        if outputs and wanted is not None:
            x = x[:, wanted]
        return torch.rms_norm(x, (self.config.width,), self.final_norm, self.config.norm_eps)

    def pack(self) -> "Transformer":
        """Store each layer's matrices column by column, which a CPU multiplies faster by a few tokens. Values stay."""
        for weight in self.layers.parameters():
            weight.data = weight.t().contiguous().t()
        return self

    @property
    def output_weight(self) -> Tensor:
        tied = self.embedding[: self.config.vocab_size - self.config.input_only]
        return tied if self.output is None else self.output
