"""How a decoder's time divides between the network's passes and the loop around them."""

import time
from collections.abc import Sequence
from typing import Any

from dlm_helpers.common.devices import synchronize
from dlm_helpers.decoding import Sampler, decode
from dlm_helpers.decoding.protocols import Session
from dlm_helpers.measure.lineup import Contestant
from dlm_helpers.transformer import Runner

from .contest import MDLM, our_entry, our_labels
from .peers import prompt_ids
from .races import workload
from .rivals import SETTLED_TASKS

NAMES = (*SETTLED_TASKS, "python")


class Clocked(Runner):
    """A runner that adds each pass's tokens and seconds to `passes`."""

    passes: list[tuple[int, float]]

    def open(self, rows: int, length: int) -> Session:
        session = super().open(rows, length)
        self.passes = []

        def clocked(tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Any:
            began = time.perf_counter()
            logits = session(tokens, starts, noisy, keep)
            synchronize(logits.device)
            self.passes.append((sum(map(len, tokens)), time.perf_counter() - began))
            return logits

        return clocked


def trace(
    contestant: Contestant, prompt: str, max_new_tokens: int, temperature: float, seed: int = 0
) -> tuple[list[tuple[int, float]], float]:
    """One eager answer by a cached decoder: the (tokens read, seconds) of each pass, and the seconds in all."""
    model = contestant.model
    runner = Clocked(contestant.model.network)
    began = time.perf_counter()
    sampler = Sampler(temperature, seed=seed, mask_id=model.tokenizer.mask_id)
    prompts = [prompt_ids(model, prompt)]
    decode(runner, contestant.decoder, prompts, max_new_tokens, sampler, model.tokenizer.end_id)
    return runner.passes, time.perf_counter() - began


def loop_share(contestant: Contestant, prompts: Sequence[str], **options: Any) -> float:
    """The share of the time spent outside the passes, tokenizing included. The first prompt is a warm-up."""
    traces = [trace(contestant, prompt, **options) for prompt in prompts][1:]
    return 1 - sum(seconds for passes, _ in traces for _, seconds in passes) / sum(total for _, total in traces)


def bench_overhead(device: str | None, names: Sequence[str] = NAMES, count: int = 11) -> dict[str, dict[str, float]]:
    shares = {}
    for name in names:
        prompts, options = workload(name, "test", count)
        labels = [label for label in our_labels(name, False) if label != MDLM]
        shares[name] = {
            label: loop_share(our_entry(name, label, device, False), prompts, **options) for label in labels
        }
    return shares
