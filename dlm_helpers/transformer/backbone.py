"""The one network: Llama's shape, with the attention pattern as an argument.

Shapes: B sequences, L tokens in this pass, S tokens attended to, D width, H query heads, G key heads, K head width,
V predicted ids.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attention, LayerCache, fast_attend, linear
from .config import Encoding, TransformerConfig, encode_positions, rotate

Wanted = slice | Tensor | None  # the tokens of a pass whose results are needed; None is all
TIME_FEATURES = 16


def time_features(t: Tensor) -> Tensor:
    """Embed noise levels (B,) as sinusoids (B, TIME_FEATURES) of their log-odds, which resolve both ends."""
    angles = t.logit(1e-6)[:, None] * torch.logspace(-3, 1, TIME_FEATURES // 2, base=2, device=t.device)
    return torch.cat([angles.cos(), angles.sin()], -1)


class Layer(nn.Module):
    """Applies attention and then SwiGLU. Projections are fused, since call overhead dominates at this size."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Parameter(torch.zeros(sum(config.qkv_widths), width))
        self.qkv_bias = nn.Parameter(torch.zeros(len(self.qkv))) if config.qkv_bias else None
        self.q_norm = nn.Parameter(torch.ones(config.head_width)) if config.qk_norm else None
        self.k_norm = nn.Parameter(torch.ones(config.head_width)) if config.qk_norm else None
        self.attention_out = nn.Parameter(torch.zeros(width, config.heads * config.head_width))
        self.mlp_norm = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Parameter(torch.zeros(2 * config.mlp_width, width))
        self.down = nn.Parameter(torch.zeros(width, config.mlp_width))

    def forward(
        self,
        x: Tensor,
        encoding: Encoding,
        attention: Attention,
        cache: LayerCache | None = None,
        wanted: Wanted = None,
    ) -> Tensor:
        """Return the new states of x (B, L, D), or only those of the tokens that are `wanted`."""
        config = self.config
        B, L, D = x.shape
        H = config.heads
        G = config.kv_heads

        normed = torch.rms_norm(x, (D,), self.attention_norm, config.norm_eps)
        qkv = linear(normed, self.qkv, self.qkv_bias).view(B, L, H + 2 * G, -1).transpose(1, 2)
        qk, v = qkv.split_with_sizes([H + G, G], 1)
        if config.qk_norm:
            qk = self.normed_heads(qk)
        if isinstance(encoding, tuple):
            qk = rotate(qk, *encoding)
        q, k = qk.split_with_sizes([H, G], 1)
        if cache is not None:
            k, v = cache.write(k, v)
        if wanted is not None:  # the others are done once their keys and values are stored
            x = x[:, wanted]
            q = q[:, :, wanted]
            attention = attention if isinstance(attention, str) else attention[..., wanted, :]
        mixed = fast_attend(q, k, v, attention).transpose(1, 2).flatten(2)
        x = x + linear(mixed, self.attention_out)

        normed = torch.rms_norm(x, (D,), self.mlp_norm, config.norm_eps)
        gate, up = linear(normed, self.gate_up).chunk(2, -1)
        return x + linear(F.silu(gate) * up, self.down)

    def normed_heads(self, qk: Tensor) -> Tensor:
        config = self.config
        assert self.q_norm is not None and self.k_norm is not None
        gains = torch.cat([self.q_norm.expand(config.heads, 1, -1), self.k_norm.expand(config.kv_heads, 1, -1)])
        return (torch.rms_norm(qk, (config.head_width,), None, config.norm_eps) * gains).to(qk.dtype)


class Transformer(nn.Module):
    """Maps token ids to logits, with a tied output layer by default. `seed=None` leaves the matrices at zero."""

    # How its weights were trained to attend, which tells a `Runner` what may be cached.
    full_attention = False
    block_size: int | None = None  # of block-causal attention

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
        self.state_width = config.width if config.self_conditioning else 0
        self.state_gain = nn.Parameter(torch.zeros(config.width)) if config.self_conditioning else None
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
        state: Tensor | None = None,
    ) -> Any:
        """Return logits (B, L, V) for tokens (B, L), or (N, V) at the N positions where `select` (B, L) is True.

        A timed network also needs each row's noise level `t` (B,), the chance that a token has been corrupted.
        Given a `state` (B, L, state_width), it returns the logits and the next state. No state is the same as zeros.
        """
        if isinstance(attention, str) and attention not in ("causal", "full"):
            raise ValueError(f"attention must be 'causal', 'full' or a tensor, not {attention!r}")
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        hidden = self.hidden(tokens, encode_positions(positions, self.config), attention, t=t, state=state)
        new_state = hidden[..., : self.state_width] if state is not None else None
        if self.config.shifted:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], 1)
        logits = linear(hidden if select is None else hidden[select], self.output_weight)
        return logits if state is None else (logits, new_state)

    def hidden(
        self,
        tokens: Tensor,
        turn: Encoding,
        attention: Attention,
        caches: Sequence[LayerCache] | None = None,
        t: Tensor | None = None,
        wanted: Wanted = None,
        outputs: dict[int, Tensor] | None = None,
        state: Tensor | None = None,
    ) -> Tensor:
        """Return the final states (B, L, D), or only those `wanted`. With `wanted`, give causal attention as a mask.

        `turn` is the position encoding. A layer whose index is a key of `outputs` stores its whole output there.
        """
        x = F.embedding(tokens, self.embedding)
        if isinstance(turn, Tensor) and self.position_embedding is not None:
            x = x + F.embedding(turn, self.position_embedding)
        if state is not None and self.state_gain is not None:
            x = x + self.state_gain * state.to(x)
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
        """Store each layer's matrices in column-major order, which is faster on a CPU for passes of a few tokens."""
        for weight in self.layers.parameters():
            weight.data = weight.t().contiguous().t()
        return self

    @property
    def output_weight(self) -> Tensor:
        tied = self.embedding[: self.config.vocab_size - self.config.input_only]
        return tied if self.output is None else self.output
