"""An outside peer: an AR model's own weights, quantized and run by llama.cpp, through `llama-cpp-python`."""

import ctypes
import re
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange

from dlm_helpers.common.devices import processor_flags
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.lineup import fastest
from dlm_helpers.measure.race import Entry
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.pretrained.export import published_weights
from dlm_helpers.transformer import llama_config

from .peers import CONTEXT, timed_answer

LLAMA_CPP = "llama.cpp"
QUANTIZATIONS = ("Q8_0", "Q4_0")
LOOKUP_LENGTHS = (1, 2, 3, 4, 7, 10)  # its Q4_0 kernel takes rows in fours, which suits 3 and 7
NGRAM_SIZES = (1, 2, 3, 5)
INSTRUCTION_SETS = {  # Linux's name for each that speeds llama.cpp, and llama.cpp's own
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "amx_int8": "AMX_INT8",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def require_native(reported: list[str], flags: set[str]) -> None:
    """Raise ValueError unless the build has `reported` every instruction set among the processor's `flags`."""
    if lacking := [own for flag, own in INSTRUCTION_SETS.items() if flag in flags and own not in reported]:
        raise ValueError(
            f"this build of llama.cpp lacks {', '.join(lacking)}, which the processor has, so a race would flatter us. "
            "Build it here: pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python"
        )


def llama_cpp_build() -> dict[str, Any]:
    """Return the installed build's version and instruction sets, once it is known to suit this processor."""
    import gguf  # noqa: F401
    import llama_cpp

    reported = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    require_native(reported, processor_flags())
    return {"version": llama_cpp.__version__, "instruction_sets": reported}


def export_gguf(twin: Model, path: Path) -> None:
    """Write a Llama-shaped model as a GGUF file in fp32, with any adapters merged."""
    import gguf

    config = twin.network.config
    tokenizer = twin.tokenizer
    llama_config(config)  # refuses what Llama lacks
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)

    # Both sides use our tokenizer, and only ids are exchanged. So tokens get made-up spellings.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([f"t{token}" for token in range(config.vocab_size - config.input_only)])
    writer.add_token_merges(["t 0"])
    writer.add_bos_token_id(tokenizer.end_id)
    writer.add_eos_token_id(tokenizer.end_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, weight in published_weights(twin.network).items():
        if "q_proj" in name or "k_proj" in name:  # we rotate the pair (i, i + K/2), and llama.cpp neighbours
            weight = rearrange(weight, "(head half i) d -> (head i half) d", half=2, i=config.head_width // 2)
        if config.untied or not name.startswith("lm_head"):
            writer.add_tensor(str(names.get_name(name, (".weight",))), weight.float().cpu().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_files(twin: Model, folder: Path) -> dict[str, Path]:
    """Write a file for each quantization, with llama.cpp's own quantizer and its defaults. Return their paths."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    export_gguf(twin, whole := folder / "F32.gguf")
    files = {kind: folder / f"{kind}.gguf" for kind in QUANTIZATIONS}
    for kind, path in files.items():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings)):
            raise OSError(f"llama.cpp could not write {path}")
    whole.unlink()
    return files


def open_llama(
    path: Path, flash_attention: bool, lookup: int = 0, all_logits: bool = False, max_ngram_size: int = 2
) -> Any:
    """Open a model with as many threads as we use. `lookup` is the length of its prompt lookup's drafts."""
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    return Llama(
        str(path),
        n_ctx=CONTEXT,
        n_threads=torch.get_num_threads(),
        n_threads_batch=torch.get_num_threads(),
        flash_attn=flash_attention,
        draft_model=LlamaPromptLookupDecoding(max_ngram_size, lookup) if lookup else None,
        logits_all=all_logits or bool(lookup),
        verbose=False,
    )


class LlamaCppEntry:
    """Answers with llama.cpp. It keeps the template's opening cached, as our int8 path does, and nothing more."""

    def __init__(self, twin: Model, path: Path, flash_attention: bool = False, **drafting: Any) -> None:
        self.twin = twin
        self.passes = 0
        self.llama = open_llama(path, flash_attention, **drafting)
        self.run_pass = self.llama.eval
        # A strong reference would be a cycle, and keep in memory every model that tuning has tried.
        entry = weakref.proxy(self)
        self.llama.eval = lambda tokens: entry.counted_pass(tokens)

    def counted_pass(self, tokens: list[int]) -> None:
        self.passes += 1
        self.run_pass(tokens)

    def __call__(self, prompt: Any, max_new_tokens: int, seed: int = 0, temperature: float = 0.0) -> Generation:
        tokenizer = self.twin.tokenizer
        self.llama.n_tokens = min(self.llama.n_tokens, len(tokenizer.opening))
        self.passes = 0
        self.llama.set_seed(seed)
        sampling = {"temp": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0} if temperature else {"temp": 0.0}
        began = time.perf_counter()
        tokens = self.llama.generate(self.twin.encode_prompt(prompt), **sampling)
        return timed_answer(tokens, tokenizer, max_new_tokens, began, lambda: self.passes)


def llama_cpp_entries(
    twin: Model, folder: Path, prompts: Sequence[Any], options: Settings
) -> tuple[dict[str, Entry], Settings]:
    """Return each quantization with and without prompt lookup, and a record of the build and of what tuning chose."""
    record = llama_cpp_build()
    entries = dict[str, Entry]()
    for kind, path in quantized_files(twin, folder).items():
        entry = partial(LlamaCppEntry, twin, path)
        plain = fastest([{"flash_attention": flash} for flash in (False, True)], entry, prompts, 1, options)
        drafting = fastest([plain | {"lookup": length} for length in LOOKUP_LENGTHS], entry, prompts, 1, options)
        drafting = fastest([drafting | {"max_ngram_size": size} for size in NGRAM_SIZES], entry, prompts, 1, options)
        entries[f"{LLAMA_CPP} {kind}"] = entry(**plain)
        entries[f"{LLAMA_CPP} {kind} + prompt lookup"] = entry(**drafting)
        record[kind] = drafting
    return entries, record


def describe_build(build: Settings) -> str:
    return f"llama-cpp-python {build['version']}, built with {', '.join(build['instruction_sets'])}"


def describe_llama_cpp(record: Settings) -> str:
    notes = [f"{describe_build(record)}."]
    for kind in QUANTIZATIONS:
        flash = "with" if record[kind]["flash_attention"] else "without"
        lookups = "lookups of {lookup} by {max_ngram_size}-grams".format(**record[kind])
        notes.append(f"{kind}: {flash} flash attention, {lookups}.")
    return " ".join(notes)
