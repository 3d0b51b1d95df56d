"""Position encodings: rotary ones (RoPE), or the positions themselves for a network that learns them."""

from functools import lru_cache

import torch
from torch import Tensor

from .config import TransformerConfig

Rotation = tuple[Tensor, Tensor]
Encoding = Rotation | Tensor


def rotation(positions: Tensor, config: TransformerConfig) -> Rotation:
    """Rotary cosines and signed sines: positions (B, L) -> two of (B, 1, L, K)."""
    exponents = torch.arange(0, config.head_width, 2, device=positions.device) / config.head_width
    frequencies = torch.pow(config.rope_theta, -exponents)
    if config.rope_stretch:  # low frequencies are lowered further, high ones kept, and those between blended
        factor, low, high, original_context = config.rope_stretch
        kept = ((frequencies * original_context / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept)
    angles = positions[:, None, :, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def encode_positions(positions: Tensor, config: TransformerConfig) -> Encoding:
    """Positions (B, L) as the network takes them. Only padding and unused drafts lie past the context."""
    return positions.clamp_max(config.context - 1) if config.learned_positions else rotation(positions, config)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (x[i], x[i + K/2]) by its angle."""
    rotated = torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
    return rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)  # even an idle `to` takes microseconds


@lru_cache(maxsize=8)
def encoding_table(config: TransformerConfig, slots: int, device: torch.device) -> Encoding:
    """For the positions from 0 to `slots`."""
    with torch.inference_mode(False):  # so that a pass with gradients can use it too
        return encode_positions(torch.arange(slots, device=device)[None], config)
