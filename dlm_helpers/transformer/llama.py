"""The backbone under the names that `transformers` gives Llama, so that other programs can run its weights."""

from typing import Any

import torch
from torch import Tensor

from .backbone import Transformer
from .config import TransformerConfig


def llama_config(config: TransformerConfig) -> dict[str, Any]:
    """Return the keywords for `transformers.LlamaConfig`."""
    if config.learned_positions or config.timed:
        raise ValueError("Llama has no learned positions and no time input")
    if config.qkv_bias or config.qk_norm or config.shifted or config.rope_stretch:
        raise ValueError("only a plain Llama can be exported: no bias, head norms, shift or stretched positions")
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": not config.untied,
    } | ({"head_dim": config.head_dim} if config.head_dim else {})


def llama_weights(network: Transformer) -> dict[str, Tensor]:
    """Return a state dictionary for `LlamaForCausalLM`, which also gives logits for the input-only ids."""
    config = network.config
    ours = network.state_dict()
    weights = {
        "model.embed_tokens.weight": ours["embedding"],
        "model.norm.weight": ours["final_norm"],
        "lm_head.weight": ours.get("output", ours["embedding"]),
    }
    for index in range(config.layers):
        q, k, v = torch.split(ours[f"layers.{index}.qkv"], config.qkv_widths)
        gate, up = ours[f"layers.{index}.gate_up"].chunk(2)
        layer = {
            "input_layernorm": ours[f"layers.{index}.attention_norm"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": ours[f"layers.{index}.attention_out"],
            "post_attention_layernorm": ours[f"layers.{index}.mlp_norm"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": ours[f"layers.{index}.down"],
        }
        weights |= {f"model.layers.{index}.{name}.weight": weight for name, weight in layer.items()}
    return {name: weight.contiguous() for name, weight in weights.items()}
