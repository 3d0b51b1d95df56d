"""Writing a causal model that came from a published one as a folder that `transformers` loads."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors import SafetensorError

from ..common.files import follow_umask, scratch_folder
from ..transformer import Transformer, TransformerConfig, llama_config, llama_weights
from .encoder import quietly
from .hub import CONFIG
from .tokenizer import PublishedTokenizer


def published_config(config: TransformerConfig, tokenizer: PublishedTokenizer) -> Any:
    """Without the mask, which a causal model never reads. Mistral within its window is Llama."""
    from transformers import AutoConfig

    settings = llama_config(replace(config, qkv_bias=False, qk_norm=False, rope_stretch=()))
    settings["vocab_size"] -= config.input_only
    if config.rope_stretch:
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        settings["rope_scaling"] = {"rope_type": "llama3", **dict(zip(keys, config.rope_stretch, strict=True))}
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.ids.ends, "pad_token_id": None}
    if config.qk_norm:
        return AutoConfig.for_model("qwen3", **settings | {"head_dim": config.head_width}, **ids)
    return AutoConfig.for_model("qwen2" if config.qkv_bias else "llama", **settings, **ids)


def published_weights(network: Transformer) -> dict[str, torch.Tensor]:
    config = network.config
    weights = llama_weights(network)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][: config.vocab_size - config.input_only]
    for index in range(config.layers) if config.qk_norm else ():
        for norm in ("q_norm", "k_norm"):
            weights[f"model.layers.{index}.self_attn.{norm}.weight"] = network.get_parameter(f"layers.{index}.{norm}")
    for index in range(config.layers) if config.qkv_bias else ():
        biases = torch.split(network.get_parameter(f"layers.{index}.qkv_bias"), config.qkv_widths)
        for letter, bias in zip("qkv", biases, strict=True):
            weights[f"model.layers.{index}.self_attn.{letter}_proj.bias"] = bias.clone()
    return weights


def published_tokenizer(tokenizer: PublishedTokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    spellings = {"eos_token": tokenizer.spelling(tokenizer.end_id), "bos_token": tokenizer.spelling(tokenizer.start_id)}
    template = tokenizer.template
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_json()),
        chat_template=template and template.published,
        **spellings | (template.spellings if template else {}),
    )


def save_published(network: Transformer, tokenizer: PublishedTokenizer, folder: Path) -> None:
    """The folder appears whole or not at all, and nothing is ever replaced."""
    from transformers import AutoModelForCausalLM

    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; choose a new one")
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(published_config(network.config, tokenizer))
    theirs.load_state_dict(published_weights(network), assign=True)
    theirs.tie_weights()
    theirs.generation_config.suppress_tokens = list(range(tokenizer.spelled_ids, theirs.config.vocab_size)) or None
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as whole, quietly():
        try:
            theirs.save_pretrained(whole)
        except SafetensorError as error:
            raise OSError(f"could not write {folder}: {error}") from None
        published_tokenizer(tokenizer).save_pretrained(whole)
        for path in list(whole.glob("*.safetensors")):
            follow_umask(path)
        if not folder.exists():
            os.rename(whole, folder)
        for path in sorted(whole.glob("*"), key=lambda path: path.name == CONFIG):  # it may be a process's own folder
            os.rename(path, folder / path.name)
