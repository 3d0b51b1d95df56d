"""The shapes and the tensors of published families that are our backbone under other names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..transformer import Transformer, TransformerConfig
from .families import Family, Settings
from .hub import Weights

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


def require(settings: Settings, **supported: Any) -> None:
    """Refuse a variant that would load, and then compute something else. An absent or null setting passes."""
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"{key}={settings[key]!r} is not supported, only {value!r}")


def rope_of(settings: Settings) -> Settings:
    """As in `transformers`, a `rope_scaling` takes the place of `rope_parameters`, its base included."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    theta = {"rope_theta": rope.get("rope_theta") or settings.get("rope_theta", 10_000.0)}
    if (other := (settings.get("rope_parameters") or {}).get("rope_theta")) not in (None, theta["rope_theta"]):
        raise ValueError(
            f"rope_parameters has rope_theta={other}, and rope_scaling implies {theta['rope_theta']}; keep one of them"
        )
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return theta
    if kind != "llama3":
        raise ValueError(f"rotary positions of type {kind!r} are not supported, only 'default' and 'llama3'")
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return theta | {"rope_stretch": tuple(rope[key] for key in keys)}


def has_own_head(weights: Weights, config: TransformerConfig) -> bool:
    """As in `transformers`, a stored head that differs from the embedding is used, whatever the configuration says."""
    names = [f"{LLAMA_NAMES[part]}.weight" for part in ("output", "embedding")]
    if config.untied or not all(name in weights.files for name in names):
        return config.untied
    return not torch.equal(*(weights.read(name, (config.vocab_size, config.width)) for name in names))


def llama_shape(settings: Settings, family: str) -> TransformerConfig:
    width = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    require(settings, hidden_act="silu", mlp_bias=False, use_sliding_window=False)
    if family in ("llama", "qwen3"):
        require(settings, attention_bias=False)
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
        **rope_of(settings),
    )


def llada_shape(settings: Settings) -> TransformerConfig:
    absent = "alibi include_bias bias_for_layer_norm attention_layer_norm input_emb_norm scale_logits num_experts"
    require(settings, **dict.fromkeys([*absent.split(), "multi_query_attention"], False), block_group_size=1)
    require(settings, block_type="llama", activation_type="silu", layer_norm_type="rms", rope=True)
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
        **rope_of(settings),
    )


def shape_of(settings: Settings, family: Family) -> TransformerConfig:
    try:
        shape = llada_shape(settings) if family.layers == "llada" else llama_shape(settings, family.layers)
        return replace(shape, shifted=family.shifted)
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"a setting has the wrong kind of value: {error}") from None


def parts_of(network: Transformer, family: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each published tensor's name, and the rows of ours that it fills."""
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
    """One tensor at a time, straight into its place, so that the weights are never held twice."""
    with torch.device("meta"):
        network = Transformer(config, seed=None).requires_grad_(False).to(dtype)
    empty = {name: torch.empty(each.shape, dtype=dtype, device=device) for name, each in network.named_parameters()}
    network.load_state_dict(empty, assign=True)
    parts = dict(parts_of(network, family))
    redundant = ("inv_freq", "lm_head.weight")
    if unused := [name for name in weights.files if name not in parts and not name.endswith(redundant)]:
        raise ValueError(f"the weights in {weights.folder} have the unexpected tensor {min(unused)}")
    for name, part in parts.items():
        if not all(end.isfinite() for end in part.copy_(weights.read(name, tuple(part.shape))).aminmax()):
            raise ValueError(f"{name} in {weights.folder} holds values that are not finite in {dtype}")
    return network
