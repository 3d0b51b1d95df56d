"""Tiny random models, saved in the layouts of the published families."""

import json
import os
import re
from contextlib import contextmanager

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from helpers import PROSE

import dlm_helpers as dlm

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
END, START, END_OF_TURN, MASK = range(4)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "eos_token_id": END,
    "bos_token_id": START,
    "pad_token_id": None,
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 100}}),
    "mistral": ("mistral", {"sliding_window": 150}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "sdar": ("qwen3", {"head_dim": 16}),
    "a2d-llama": ("llama", {"head_dim": 4}),
    "a2d-qwen2": ("qwen2", {}),
    "a2d-qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "Dream": ("qwen2", {}),
    "llada": ("llama", {"rope_theta": 5e5}),
    "modernbert": ("modernbert", {"pad_token_id": END, "cls_token_id": START, "sep_token_id": END}),
    "bert": ("bert", {}),
}
TO_LLADA = {
    r"model\.embed_tokens": "model.transformer.wte",
    r"model\.norm": "model.transformer.ln_f",
    r"lm_head": "model.transformer.ff_out",
    r"model\.layers": "model.transformer.blocks",
    r"self_attn\.o_proj": "attn_out",
    r"self_attn\.": "",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ff_norm",
    r"mlp\.gate_proj": "ff_proj",
    r"mlp\.up_proj": "up_proj",
    r"mlp\.down_proj": "ff_out",
}
LLADA = {
    **{"model_type": "llada", "block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms"},
    **{"d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "mlp_hidden_size": 48, "weight_tying": False},
    **{"vocab_size": 310, "embedding_size": 320, "max_sequence_length": 200, "rope_theta": 5e5, "rms_norm_eps": 1e-6},
    **{"alibi": False, "rope": True, "include_bias": False, "multi_query_attention": None, "eos_token_id": END},
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tokenizer(folder, family):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([PROSE], vocab_size=310, special_tokens=SPECIAL, show_progress=False)
    names = {"eos_token": SPECIAL[END], "bos_token": SPECIAL[START], "mask_token": SPECIAL[MASK]}
    if "bert" in family:
        names |= {"cls_token": SPECIAL[START], "sep_token": SPECIAL[END]}
        bpe.post_processor = tokenizers.processors.BertProcessing((SPECIAL[END], END), (SPECIAL[START], START))
    own = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **names)
    own.chat_template = None if "bert" in family else TEMPLATE
    own.save_pretrained(folder)
    if family in ("Dream", "sdar"):  # it has no tokenizer.json, and names a class of its own
        (folder / "tokenizer.json").unlink()
        bpe.save_model(str(folder))
        added = {str(at): {"content": text, "special": True} for at, text in enumerate(SPECIAL)}
        own_code = {"AutoTokenizer": ["theirs.DreamTokenizer", None]}
        edit_json(
            folder / "tokenizer_config.json",
            tokenizer_class="DreamTokenizer",
            auto_map=own_code,
            added_tokens_decoder=added,
        )


def save_published(folder, family):
    """Returns the `transformers` model that holds the same weights. They are stored in bf16, and in shards."""
    kind, settings = VARIANTS[family]
    grouped = {} if "bert" in family else {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **SHAPE | grouped | settings)
    auto = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto.from_config(config).eval().requires_grad_(False)
        for weight in model.parameters():
            weight.copy_((weight + 0.3 * torch.randn_like(weight)).bfloat16())
    stored = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    model.save_pretrained(folder, state_dict=stored, max_shard_size="20KB")
    save_tokenizer(folder, family)
    own_code = {"auto_map": {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}, "mask_token_id": MASK}
    (folder / "theirs.py").write_text("raise SystemExit('the code in the folder was run')")
    if family in ("Dream", "sdar"):
        edit_json(folder / "config.json", model_type=family, **own_code)
    if family.startswith("a2d"):  # only its tokenizer names the mask
        edit_json(folder / "config.json", model_type=family, architectures=["A2DLMHeadModel"])
    if family == "llada":
        (folder / "config.json").write_text(json.dumps(LLADA | own_code))
        for shard in folder.glob("*.safetensors"):
            tensors = safetensors.torch.load(shard.read_bytes())
            for pattern, replacement in TO_LLADA.items():
                tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
            safetensors.torch.save_file(tensors, shard)
    return model


@contextmanager
def skipped_without_downloads():
    try:
        yield
    except ConnectionError as error:
        if os.environ.get("DLM_REQUIRE_DOWNLOADS"):
            raise
        pytest.skip(str(error))


def downloaded(name, **options):
    with skipped_without_downloads():
        return dlm.load(name, "cpu", **options)


def public_task(name, split="test"):
    try:
        (task := dlm.task(name)).examples(1, split)
    except ConnectionError as error:
        pytest.skip(str(error))
    return task
