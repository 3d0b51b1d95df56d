"""Maps the configurations and tensors of published families, such as Llama, Qwen and LLaDA, onto our backbone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from ..decoding.base import LONGEST_BLOCK
from ..decoding.checks import require_count, require_flags
from ..transformer import Transformer, TransformerConfig
from .hub import Weights

Settings = dict[str, Any]  # a config.json
Pattern = Literal["causal", "block", "full"]
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Family(NamedTuple):
    """Holds how the models of one `model_type` are built, and how they attend."""

    layers: str  # the family whose layers it has
    attention: Pattern
    shifted: bool = False  # whether it predicts a masked position i at i - 1
    block_size: int | None = None  # unless its configuration gives one
    by_dllm: bool = False  # that project saves full and block attention alike, so the user must say which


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
    """Holds what a user tells `load` about a model. None leaves a setting to the model's files and its family."""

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
    """Refuse a diffusion model or a classifier that is published under a causal family's `model_type`."""
    advice = "If it has the same layers, say how it attends: load(..., attention='full'), 'block' or 'causal'"
    for key, plain in (("is_causal", True), ("use_bidirectional_attention", False), ("mask_token_id", None)):
        if settings.get(key) not in (None, plain):
            raise ValueError(f"it has {key}={settings[key]!r}, so it may be a diffusion model. {advice}")
    for name in settings.get("architectures") or ():
        if name.lower() != f"{settings['model_type']}forcausallm":
            raise ValueError(f"its architecture {name} is not the plain causal one of its model_type. {advice}")


def family_of(settings: Settings, given: Overrides) -> Family:
    """Return a model's family, with the user's overrides checked and applied."""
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


# The modules whose rows, one after another, make each of our tensors.
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "output": "lm_head",
    "layers": "model.layers",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate_up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
}
LLADA_NAMES = {
    "embedding": "model.transformer.wte",
    "final_norm": "model.transformer.ln_f",
    "output": "model.transformer.ff_out",
    "layers": "model.transformer.blocks",
    "attention_norm": "attn_norm",
    "qkv": "q_proj k_proj v_proj",
    "attention_out": "attn_out",
    "mlp_norm": "ff_norm",
    "gate_up": "ff_proj up_proj",
    "down": "ff_out",
}


def require_supported(settings: Settings, **supported: Any) -> None:
    """Refuse a variant that would load, and then compute something else. An absent or null setting passes."""
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"{key}={settings[key]!r} is not supported, only {value!r}")


def rope_settings(settings: Settings) -> Settings:
    """Return the rotary settings. As in `transformers`, `rope_scaling` replaces `rope_parameters`, base and all."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or settings.get("rope_theta", 10_000.0)
    if (other := (settings.get("rope_parameters") or {}).get("rope_theta")) not in (None, theta):
        raise ValueError(f"rope_parameters has rope_theta={other}, and rope_scaling implies {theta}; keep one of them")
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return {"rope_theta": theta}
    if kind != "llama3":
        raise ValueError(f"rotary positions of type {kind!r} are not supported, only 'default' and 'llama3'")
    return {"rope_theta": theta, "rope_stretch": tuple(rope[key] for key in LLAMA3_ROPE)}


def has_own_head(weights: Weights, config: TransformerConfig) -> bool:
    """Return whether the output layer is untied. As in `transformers`, it is if its stored weights differ."""
    names = [f"{LLAMA_NAMES[part]}.weight" for part in ("output", "embedding")]
    if config.untied or not all(name in weights.files for name in names):
        return config.untied
    return not torch.equal(*(weights.read(name, (config.vocab_size, config.width)) for name in names))


def config_from_llama(settings: Settings, family: str) -> TransformerConfig:
    width = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    require_supported(settings, hidden_act="silu", mlp_bias=False, use_sliding_window=False)
    if family in ("llama", "qwen3"):
        require_supported(settings, attention_bias=False)
    head_dim = settings["head_dim"] if family == "qwen3" else settings.get("head_dim")
    context = settings["max_position_embeddings"]
    return TransformerConfig(
        vocab_size=settings["vocab_size"],
        width=width,
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        mlp_width=settings["intermediate_size"],
        # Up to the length of its window, sliding attention is plain attention.
        context=min(context, settings.get("sliding_window") or context) if family == "mistral" else context,
        norm_eps=settings["rms_norm_eps"],
        untied=not settings.get("tie_word_embeddings", False),
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        head_dim=None if head_dim == width / heads else head_dim,
        **rope_settings(settings),
    )


def config_from_llada(settings: Settings) -> TransformerConfig:
    absent = "alibi include_bias bias_for_layer_norm attention_layer_norm input_emb_norm scale_logits num_experts"
    require_supported(settings, **dict.fromkeys([*absent.split(), "multi_query_attention"], False), block_group_size=1)
    require_supported(settings, block_type="llama", activation_type="silu", layer_norm_type="rms", rope=True)
    return TransformerConfig(
        vocab_size=settings.get("embedding_size") or settings["vocab_size"],
        width=settings["d_model"],
        layers=settings["n_layers"],
        heads=settings["n_heads"],
        kv_heads=settings.get("n_kv_heads") or settings["n_heads"],
        mlp_width=settings["mlp_hidden_size"],
        context=settings["max_sequence_length"],
        norm_eps=settings["rms_norm_eps"],
        untied=not settings["weight_tying"],
        qkv_bias=bool(settings.get("include_qkv_bias")),
        **rope_settings(settings),
    )


def backbone_config(settings: Settings, family: Family) -> TransformerConfig:
    try:
        shape = config_from_llada(settings) if family.layers == "llada" else config_from_llama(settings, family.layers)
        return replace(shape, shifted=family.shifted)
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"a setting has the wrong kind of value: {error}") from None


def named_parts(network: Transformer, family: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each published tensor's name, with a view of the rows of our tensor that hold it."""
    config = network.config
    names = LLADA_NAMES if family == "llada" else LLAMA_NAMES
    rows = {"qkv": config.qkv_widths, "gate_up": [config.mlp_width] * 2}
    for ours, weight in network.named_parameters():
        *layer, role = ours.split(".")
        role, kind = ("qkv", "bias") if role == "qkv_bias" else (role, "weight")
        prefix = f"{names['layers']}.{layer[1]}." if layer else ""
        for module, part in zip(names[role].split(), weight.split(rows.get(role, len(weight))), strict=True):
            yield f"{prefix}{module}.{kind}", part


def read_backbone(
    weights: Weights, config: TransformerConfig, family: str, device: torch.device, dtype: torch.dtype
) -> Transformer:
    """Build the backbone, reading one tensor at a time into its place. On the device "meta", none is read."""
    with torch.device("meta"):
        network = Transformer(config, seed=None).requires_grad_(False).to(dtype)
    empty = {name: torch.empty(each.shape, dtype=dtype, device=device) for name, each in network.named_parameters()}
    network.load_state_dict(empty, assign=True)
    parts = dict(named_parts(network, family))
    redundant = ("inv_freq", "lm_head.weight")
    if unused := [name for name in weights.files if name not in parts and not name.endswith(redundant)]:
        raise ValueError(f"the weights in {weights.folder} have the unexpected tensor {min(unused)}")
    for name, part in parts.items() if device.type != "meta" else ():
        part.copy_(weights.read(name, tuple(part.shape)))
        if not all(extreme.isfinite() for extreme in part.aminmax()):
            raise ValueError(f"{name} in {weights.folder} holds values that are not finite in {dtype}")
    return network
