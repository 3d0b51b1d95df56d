"""How each published family is decoded, and what a user may say of a model whose configuration does not."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..decoding.base import LONGEST_BLOCK
from ..decoding.checks import require_count, require_flags

Settings = dict[str, Any]  # a config.json
Pattern = Literal["causal", "block", "full"]


class Family(NamedTuple):
    layers: str  # the family whose layers it has
    attention: Pattern
    shifted: bool = False  # whether it predicts a masked position i at i - 1
    block_size: int | None = None  # unless its configuration gives one
    by_dllm: bool = False  # that project saves full-attention and block models alike


FAMILIES = {
    "llama": Family("llama", "causal"),
    "mistral": Family("mistral", "causal"),
    "qwen2": Family("qwen2", "causal"),
    "qwen3": Family("qwen3", "causal"),
    "llada": Family("llada", "full"),
    "Dream": Family("qwen2", "full", shifted=True),
    "sdar": Family("qwen3", "block", block_size=4),
    "a2d-llama": Family("llama", "full", block_size=32, by_dllm=True),
    "a2d-qwen2": Family("qwen2", "full", block_size=32, by_dllm=True),
    "a2d-qwen3": Family("qwen3", "full", block_size=32, by_dllm=True),
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """None leaves a thing to the model's files and its family."""

    mask_id: int | None = None
    attention: Pattern | None = None
    block_size: int | None = None
    shifted: bool | None = None

    def __post_init__(self) -> None:
        if self.mask_id is not None:
            require_count("mask_id", self.mask_id, smallest=0)
        if self.attention not in (None, "causal", "block", "full"):
            raise ValueError(f"attention must be 'causal', 'block' or 'full', not {self.attention!r}")
        if self.block_size is not None:
            require_count("block_size", self.block_size, largest=LONGEST_BLOCK)
        if self.shifted is not None:
            require_flags(shifted=self.shifted)


NO_OVERRIDES = Overrides()


def require_plain_causal(settings: Settings) -> None:
    """Diffusion models and classifiers are published under a causal family's `model_type` too."""
    advice = "If it has the same layers, say how it attends: load(..., attention='full'), 'block' or 'causal'"
    for key, plain in (("is_causal", True), ("use_bidirectional_attention", False), ("mask_token_id", None)):
        if settings.get(key) not in (None, plain):
            raise ValueError(f"it has {key}={settings[key]!r}, so it may be a diffusion model. {advice}")
    for name in settings.get("architectures") or ():
        if name.lower() != f"{settings['model_type']}forcausallm":
            raise ValueError(f"its architecture {name} is not the plain causal one of its model_type. {advice}")


def family_of(settings: Settings, given: Overrides) -> Family:
    family = FAMILIES[settings["model_type"]]
    attention = given.attention or family.attention
    if attention == "causal" and (given.mask_id is not None or given.shifted):
        raise ValueError("mask_id and shifted are for a diffusion model, so give attention='full' or 'block' too")
    if attention == "causal" and not given.attention:
        require_plain_causal(settings)
    shifted = family.shifted and attention != "causal" if given.shifted is None else given.shifted
    if attention != "block":
        if given.block_size:
            raise ValueError("block_size is for attention='block'")
        return family._replace(attention=attention, shifted=shifted, block_size=None)

    if shifted:
        raise ValueError("shifted logits under block attention are not supported")
    if not (block_size := given.block_size or settings.get("block_size") or family.block_size):
        raise ValueError("it gives no block_size, so pass the one that the model was trained with")
    require_count("block_size", block_size, largest=LONGEST_BLOCK)
    return family._replace(attention=attention, shifted=False, block_size=block_size)
