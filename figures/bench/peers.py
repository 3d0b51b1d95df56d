"""Two outside peers that run an AR model's own weights: `transformers.generate`, and ONNX Runtime GenAI in 4 bits."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dlm_helpers.common.processes import run_child
from dlm_helpers.decoding.base import Settings
from dlm_helpers.decoding.record import Draft
from dlm_helpers.measure.lineup import fastest
from dlm_helpers.measure.race import Entry
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.pretrained.encoder import quietly
from dlm_helpers.text import Tokenizer
from dlm_helpers.transformer import llama_config, llama_weights

TRANSFORMERS = "transformers.generate"
GENAI = "ONNX Runtime GenAI int4"
CONTEXT = 1024  # the tokens that a peer's cache holds
GENAI_GRID = [{"ngram_size": size, "max_draft_tokens": length} for size in (2, 3, 4) for length in (1, 3, 7)]


def timed_answer(
    written: Iterable[int], tokenizer: Tokenizer, max_new_tokens: int, began: float, passes: Callable[[], int]
) -> Generation:
    """Collect the tokens that a peer writes, up to the answer's end. `passes` returns its count of passes so far."""
    tokens: list[int] = []
    drafts: list[Draft] = []
    for token in written:
        if not (ended := token == tokenizer.end_id or token in tokenizer.other_ends):
            tokens.append(token)
        drafts[passes() - 1 :] = [Draft(len(tokens), (), time.perf_counter() - began)]
        if ended or len(tokens) == max_new_tokens:
            break
    reason: Any = "stop" if ended else "length"
    return Generation(tokenizer.decode(tokens), tokens, passes(), drafts[-1].seconds, reason, drafts, tokenizer)


def prompt_ids(twin: Model, prompt: Any) -> list[int]:
    """Return the tokens that `twin` reads for a string or a list of messages."""
    if not isinstance(prompt, str):
        return twin.tokenizer.encode_chat(prompt)
    return twin.tokenizer.encode_prompt(twin.task.prepare(prompt) if twin.task else prompt, reply=twin.task is not None)


def as_llama(twin: Model) -> Any:
    """Return the model as a `transformers` one. It reads a published model itself, which checks our reading too."""
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    if twin.recipe.pretrained and not twin.training:
        with quietly():
            return AutoModelForCausalLM.from_pretrained(twin.recipe.pretrained, trust_remote_code=False)
    llama = LlamaForCausalLM(LlamaConfig(**llama_config(twin.network.config)))
    llama.load_state_dict(llama_weights(twin.network))
    return llama


class Stopwatch:
    """Notes the time whenever `transformers` streams to it: for the prompt, and then for each token."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.times = list[float]()

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass


def transformers_entry(twin: Model) -> Entry:
    """Return an entry that calls `transformers.generate`, in the twin's dtype, or in fp32 if that is int8."""
    tokenizer = twin.tokenizer
    config = twin.network.config
    llama = as_llama(twin).to(twin.device, torch.float32 if twin.dtype == torch.int8 else twin.dtype).eval()
    input_only = list(range(config.vocab_size - config.input_only, config.vocab_size))  # we have no logits for them
    ids = {"eos_token_id": tokenizer.end_id, "pad_token_id": tokenizer.end_id, "suppress_tokens": input_only or None}

    def generate(prompt: str, max_new_tokens: int, seed: int, temperature: float = 0.0) -> Generation:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        with torch.random.fork_rng(devices=[twin.device] if twin.device.type == "cuda" else []):
            torch.manual_seed(seed)
            watch = Stopwatch()
            given = torch.tensor([prompt_ids(twin, prompt)], device=twin.device)
            options = {"max_new_tokens": max_new_tokens, "streamer": watch, **ids, **sampling}
            output = llama.generate(given, attention_mask=torch.ones_like(given), **options)
            new = output[0, given.shape[1] :].tolist()
            seconds = time.perf_counter() - watch.began
        tokens = [token for token in new if token != tokenizer.end_id]
        drafts = [Draft(min(count, len(tokens)), (), at) for count, at in enumerate(watch.times[1:], 1)]
        reason: Any = "length" if tokens == new else "stop"
        return Generation(tokenizer.decode(tokens), tokens, len(new), seconds, reason, drafts, tokenizer)

    return generate


def transformers_entries(
    twin: Model, folder: Path, prompts: Sequence[Any], options: Settings
) -> tuple[dict[str, Entry], Settings]:
    """Return its one entry, which has nothing to tune, and a record of its version."""
    import transformers

    return {TRANSFORMERS: transformers_entry(twin)}, {"version": transformers.__version__}


def open_genai(twin: Model, folder: Path) -> Any:
    """Convert the model with GenAI's own builder and its defaults, and open it with as many threads as we use."""
    import onnxruntime_genai as genai

    twin.save_pretrained(folder / "published")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    done = run_child([*builder, "-i", folder / "published", "-o", folder / "genai", "-c", folder / "cache"])
    if done.returncode:
        raise ChildProcessError(f"GenAI's builder failed: {done.stderr[-400:]}")
    config = genai.Config(str(folder / "genai"))
    session = {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


class GenAiEntry:
    """Answers greedily with GenAI. It keeps the template's opening cached, as our int8 path does."""

    def __init__(self, twin: Model, model: Any, **drafting: int) -> None:
        import onnxruntime_genai as genai

        self.twin = twin
        self.drafts = bool(drafting)
        self.written = 0
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=CONTEXT, do_sample=False)
        settings.set_speculative_options(**drafting)
        self.generator = genai.Generator(model, settings)
        self.generator.append_tokens(list(twin.tokenizer.opening))

    def passes_saved(self) -> int:
        """Return the passes that drafts have saved so far. Each draft costs GenAI two, so this can be negative."""
        counts = self.generator.get_speculative_stats() if self.drafts else {}
        return int(counts.get("tokens_emitted", 0) - counts.get("target_forward_passes", 0))

    def tokens(self) -> Iterator[int]:
        self.written = 0
        while True:
            self.generator.generate_next_token()
            self.written += 1
            yield int(self.generator.get_next_tokens()[0])

    def __call__(self, prompt: Any, max_new_tokens: int, seed: int = 0) -> Generation:
        tokenizer = self.twin.tokenizer
        self.generator.rewind_to(len(tokenizer.opening))
        saved = self.passes_saved()
        began = time.perf_counter()
        self.generator.append_tokens(self.twin.encode_prompt(prompt)[len(tokenizer.opening) :])
        out = timed_answer(self.tokens(), tokenizer, max_new_tokens, began, lambda: self.written)
        return replace(out, passes=out.passes - (self.passes_saved() - saved))


def genai_entries(
    twin: Model, folder: Path, prompts: Sequence[Any], options: Settings
) -> tuple[dict[str, Entry], Settings]:
    """Return GenAI with and without its n-gram drafts, and a record of its version and of what tuning chose."""
    import onnxruntime_genai as genai

    entry = partial(GenAiEntry, twin, open_genai(twin, folder))
    drafting = fastest(GENAI_GRID, entry, prompts, 1, options)
    return {GENAI: entry(), f"{GENAI} + n-gram drafts": entry(**drafting)}, {"version": genai.__version__, **drafting}


def describe_genai(record: Settings) -> str:
    text = "onnxruntime-genai {version}: drafts of {max_draft_tokens}, with an ngram_size of {ngram_size}."
    return text.format(**record)
