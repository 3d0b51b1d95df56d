"""Timing an outside peer's answer, and the simplest peer: the AR twin's weights, run by `transformers.generate`."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dlm_helpers.decoding.record import Draft
from dlm_helpers.measure.race import Entry
from dlm_helpers.model import Model
from dlm_helpers.model.generation import Generation
from dlm_helpers.pretrained.encoder import quietly
from dlm_helpers.text import Tokenizer
from dlm_helpers.transformer import llama_config, llama_weights


def timed_answer(
    written: Iterable[int], tokenizer: Tokenizer, max_new_tokens: int, began: float, passes: Callable[[], int]
) -> Generation:
    """Take a peer's tokens up to the answer's end. `passes` counts its passes so far."""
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
    if not isinstance(prompt, str):
        return twin.tokenizer.encode_chat(prompt)
    return twin.tokenizer.encode_prompt(twin.task.prepare(prompt) if twin.task else prompt, reply=twin.task is not None)


def unwritten_ids(twin: Model) -> list[int]:
    """Those that our network has no logits for."""
    config = twin.network.config
    return list(range(config.vocab_size - config.input_only, config.vocab_size))


def as_llama(twin: Model) -> Any:
    """A published model is read by `transformers` itself, so that our reading of it is checked too."""
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    if twin.recipe.pretrained and not twin.training:
        with quietly():
            return AutoModelForCausalLM.from_pretrained(twin.recipe.pretrained, trust_remote_code=False)
    llama = LlamaForCausalLM(LlamaConfig(**llama_config(twin.network.config)))
    llama.load_state_dict(llama_weights(twin.network))
    return llama


class Stopwatch:
    """A streamer for `transformers`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.times = list[float]()

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass


def transformers_entry(twin: Model) -> Entry:
    """Raises ImportError where `transformers` is not installed, and ValueError for a network that it cannot run."""
    tokenizer = twin.tokenizer
    llama = as_llama(twin).to(twin.device, twin.dtype).eval()
    ids = {
        "eos_token_id": tokenizer.end_id,
        "pad_token_id": tokenizer.end_id,
        "suppress_tokens": unwritten_ids(twin) or None,
    }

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
