"""An outside peer: an AR model's own weights, quantized to 4 bits and run by ONNX Runtime GenAI."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dlm_helpers.common.processes import run_child
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.lineup import fastest
from dlm_helpers.measure.race import Entry
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation

from .peers import timed_answer

GENAI = "ONNX Runtime GenAI int4"
CONTEXT = 1024
NGRAM_GRID = [{"ngram_size": size, "max_draft_tokens": length} for size in (2, 3, 4) for length in (1, 3, 7)]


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
    """A greedy entry for a race. It keeps the template's opening cached, as our int8 path does."""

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
        """Count the tokens of all its rounds of drafts so far, less the passes that they took."""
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
    """Return it with and without its n-gram drafts, and a record of its version and of what tuning chose."""
    import onnxruntime_genai as genai

    entry = partial(GenAiEntry, twin, open_genai(twin, folder))
    drafting = fastest(NGRAM_GRID, entry, prompts, 1, options)
    return {GENAI: entry(), f"{GENAI} + n-gram drafts": entry(**drafting)}, {"version": genai.__version__, **drafting}


def describe_genai(record: Settings) -> str:
    return "onnxruntime-genai {version}: drafts of {max_draft_tokens}, with an ngram_size of {ngram_size}.".format(
        **record
    )
