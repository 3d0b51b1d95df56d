"""Exports a causal model that came from a published one, as a folder that `transformers` loads."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors import SafetensorError

from ..common.files import follow_umask, scratch_folder
from ..transformer import Transformer, TransformerConfig, llama_config
from .encoder import quietly
from .hub import CONFIG
from .layouts import LLAMA3_ROPE, named_parts
from .tokenizer import PublishedTokenizer


def published_config(config: TransformerConfig, tokenizer: PublishedTokenizer) -> Any:
    """Return the `transformers` configuration, without the mask's id. Mistral within its window is Llama."""
    from transformers import AutoConfig

    settings = llama_config(replace(config, qkv_bias=False, qk_norm=False, rope_stretch=()))
    settings["vocab_size"] -= config.input_only
    if config.rope_stretch:
        settings["rope_scaling"] = {"rope_type": "llama3", **dict(zip(LLAMA3_ROPE, config.rope_stretch, strict=True))}
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.ids.ends, "pad_token_id": None}
    if config.qk_norm:
        return AutoConfig.for_model("qwen3", **settings | {"head_dim": config.head_width}, **ids)
    return AutoConfig.for_model("qwen2" if config.qkv_bias else "llama", **settings, **ids)


def published_weights(network: Transformer) -> dict[str, torch.Tensor]:
    """Return the weights under the names that `transformers` gives them, without the rows of input-only ids."""
    weights = {name: part.detach() for name, part in named_parts(network, "llama")}
    weights |= {name: bias.clone() for name, bias in weights.items() if name.endswith(".bias")}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][: network.config.vocab_size - network.config.input_only]
    return {name: weight.contiguous() for name, weight in weights.items()}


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
    """Write the model to a new or empty folder, which appears whole or not at all."""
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
        # An empty folder may be a process's working directory, so it is filled and not replaced, with CONFIG last.
        for path in sorted(whole.glob("*"), key=lambda path: path.name == CONFIG):
            os.rename(path, folder / path.name)
