"""The shape of the backbone."""

from dataclasses import dataclass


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "rope_stretch", tuple(self.rope_stretch))  # JSON gives a list
        for name, value in vars(self).items():
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)  # NumPy's numbers
        for name in ("timed", "learned_positions", "untied", "qkv_bias", "qk_norm", "shifted"):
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
        """Of all heads' queries, keys and values."""
        return [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]
