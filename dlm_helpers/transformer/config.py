"""The shape of the backbone, and the position encodings that follow from it."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    vocab_size: int
    width: int = 128
    layers: int = 4
    heads: int = 4
    kv_heads: int = 4
    mlp_width: int = 320
    context: int = 256  # the longest sequence seen in training
    input_only: int = 0  # the last ids, such as the mask, that are read and never predicted
    timed: bool = False  # whether the network is told the noise level
    learned_positions: bool = False  # in place of rotary ones, for grids
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    # Published models need these.
    untied: bool = False  # whether the output layer has weights of its own
    qkv_bias: bool = False
    qk_norm: bool = False  # Qwen3's: an RMSNorm on each head's query and key
    head_dim: int | None = None  # a head's width, where that is not width / heads
    shifted: bool = False  # a denoiser that was made from a causal model predicts position i at i - 1
    rope_stretch: tuple[float, ...] = ()  # Llama 3's: the factor, its low and high frequency, and the original context
    self_conditioning: bool = False  # whether a pass also reads the final hidden states of the pass before

    def __post_init__(self) -> None:
        object.__setattr__(self, "rope_stretch", tuple(self.rope_stretch))  # JSON gives a list
        for name, value in vars(self).items():
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)  # NumPy's numbers
        for name in ("timed", "learned_positions", "untied", "qkv_bias", "qk_norm", "shifted", "self_conditioning"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        for name in "vocab_size width layers heads kv_heads mlp_width context rope_theta norm_eps".split():
            if (value := getattr(self, name)) <= 0:
                raise ValueError(f"{name} must be positive, not {value}")
        if not 0 <= self.input_only < self.vocab_size:
            raise ValueError(f"input_only must be from 0 to vocab_size - 1, not {self.input_only}")
        if self.head_dim is not None and (self.head_dim <= 0 or self.head_dim % 2):
            raise ValueError(f"head_dim must be positive and even, not {self.head_dim}")
        if self.head_dim is None and self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not split into {self.heads} heads of even size")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def qkv_widths(self) -> list[int]:
        """Return the widths of all heads' queries, keys and values."""
        return [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]


Rotation = tuple[Tensor, Tensor]
Encoding = Rotation | Tensor


def rotation(positions: Tensor, config: TransformerConfig) -> Rotation:
    """Return RoPE's cosines and signed sines, each (B, 1, L, K), for positions (B, L)."""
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
    """Encode positions (B, L) for the network. Only padding and unused drafts lie past the context."""
    return positions.clamp_max(config.context - 1) if config.learned_positions else rotation(positions, config)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (x[i], x[i + K/2]) by its angle."""
    rotated = torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
    return rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)  # even a no-op `to` takes microseconds


@lru_cache(maxsize=8)
def encoding_table(config: TransformerConfig, slots: int, device: torch.device) -> Encoding:
    """Return the encodings of the positions from 0 to `slots` - 1."""
    with torch.inference_mode(False):  # so that a pass with gradients can use it too
        return encode_positions(torch.arange(slots, device=device)[None], config)
