"""The race, in which entries are warmed up and take turns, and the table of its speeds."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch

from ..common.devices import synchronize
from ..common.printing import format_interval
from ..decoding.checks import is_number
from ..model.generation import Generation
from ..model.prefixes import without_prefix_cache

Entry = Callable[..., Generation]  # called as entry(prompt, seed=..., **options), like `Model.generate`
Key = TypeVar("Key")
ROUNDS = 5


@without_prefix_cache()
def race(
    entries: Mapping[str, Entry], prompts: Sequence[Any], seed: int = 0, warm_up: int = 3, turn: int = 1, **options: Any
) -> dict[str, list[Generation]]:
    """Let the entries take turns at the prompts, so that a noisy machine slows them alike.

    An entry is slowed by the one before it, which may leave its threads asleep and its caches cold. So the order is
    shuffled for every `turn` prompts, and a turn of several begins with an untimed answer. Use a `turn` above 1
    for rivals in other processes.

    The first `warm_up` prompts are also run beforehand, untimed. CUDA graphs should warm up on all of them, since each
    shape is captured when it is first met. No model reuses more of a prompt than its chat template's opening.
    """
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not entries or not prompts or turn < 1:
        raise ValueError("a race needs at least one entry, one prompt, and one prompt in a turn")
    for index, prompt in enumerate(prompts[:warm_up]):
        for entry in entries.values():
            entry(prompt, seed=seed + index, **options)
    results: dict[str, list[Generation]] = {name: [] for name in entries}
    order = random.Random(seed)
    for first in range(0, len(prompts), turn):
        for name in order.sample(list(entries), len(entries)):
            if turn > 1:
                entries[name](prompts[0], seed=seed, **options)
            for index, prompt in enumerate(prompts[first : first + turn], first):
                results[name].append(entries[name](prompt, seed=seed + index, **options))
    return results


def tokens_per_second(outputs: Sequence[Generation]) -> float:
    return sum(len(out.tokens) for out in outputs) / sum(out.seconds for out in outputs)


def round_rates(outputs: Sequence[Generation]) -> list[float]:
    """Return the tokens a second in each round of prompts."""
    edges = sorted({len(outputs) * index // ROUNDS for index in range(ROUNDS + 1)})
    return [tokens_per_second(outputs[start:stop]) for start, stop in pairwise(edges)]


def speed_ratio(rates: Sequence[float], baseline_rates: Sequence[float]) -> tuple[float, float, float]:
    """Return the median, lowest and highest of the rounds' ratios."""
    ratios = [rate / baseline for rate, baseline in zip(rates, baseline_rates, strict=True) if baseline]
    return statistics.median(ratios), min(ratios), max(ratios)


def seconds_to_first_text(out: Generation) -> float:
    """Return the time until the first token is final."""
    return next((draft.seconds for draft in out.drafts if draft.settled), out.seconds)


def speed_table(results: Mapping[str, Sequence[Generation]], baseline: str) -> dict[str, dict[str, Any]]:
    """Return each entry's rates, and its `speedup` over `baseline`: the median, lowest and highest of five rounds."""
    if baseline not in results:
        raise ValueError(f"the baseline {baseline!r} is not one of the entries: {', '.join(results)}")
    if not any(baseline_rates := round_rates(results[baseline])):
        raise ValueError(f"{baseline!r} wrote no tokens, so there is no speed to compare with")
    table = {}
    for name, outputs in results.items():
        table[name] = {
            "speedup": speed_ratio(round_rates(outputs), baseline_rates),
            "tokens_per_second": tokens_per_second(outputs),
            "bytes_per_second": sum(len(out.text.encode()) for out in outputs) / sum(out.seconds for out in outputs),
            "tokens_per_pass": sum(len(out.tokens) for out in outputs) / sum(out.passes for out in outputs),
            "seconds_to_first_text": statistics.median(map(seconds_to_first_text, outputs)),
        }
    return table


@without_prefix_cache()
@torch.inference_mode()
def median_seconds(jobs: Mapping[Key, Callable[[], object]], device: torch.device, rounds: int) -> dict[Key, float]:
    """Time jobs that take turns. Each turn is an untimed call, which warms the caches, and then a timed one."""
    seconds: dict[Key, list[float]] = {key: [] for key in jobs}
    for _ in range(rounds):
        for key, job in jobs.items():
            job()
            synchronize(device)
            began = time.perf_counter()
            job()
            synchronize(device)
            seconds[key].append(time.perf_counter() - began)
    return {key: statistics.median(values) for key, values in seconds.items()}


MEASURES: dict[str, tuple[str, Callable[[Any], str]]] = {  # each one's heading and form
    "speedup": ("Speed over AR", lambda interval: format_interval(interval, ".2f", "x")),
    "tokens_per_second": ("Tokens/s", "{:,.0f}".format),
    "bytes_per_second": ("Bytes/s", "{:,.0f}".format),
    "tokens_per_pass": ("Tokens/pass", "{:.1f}".format),
    "seconds_to_first_text": ("First text, ms", lambda seconds: f"{1000 * seconds:.1f}"),
    "accuracy": ("Correct", lambda interval: format_interval(interval, ".1%")),
    "judge_bits_per_byte": ("Judge's bits/byte", lambda interval: format_interval(interval, ".2f")),
    "repeated": ("Repeated", "{0[0]:.0%}".format),
    "unique": ("Unique", "{0[0]:.0%}".format),
    "copied": ("Copied", "{0[0]:.0%}".format),
}
SINGLE_NUMBERS = {"tokens_per_second", "bytes_per_second", "tokens_per_pass", "seconds_to_first_text"}


def describe_row(row: Mapping[str, Any], others: bool = False) -> dict[str, str]:
    """Format a row of `speed_table`, with any quality that was added to it. `others` keeps its remaining cells."""
    cells = {}
    rest = dict(row)
    for key, (heading, form) in MEASURES.items():
        value = row.get(key)
        is_interval = isinstance(value, list | tuple) and len(value) == 3 and all(map(is_number, value))
        if isinstance(value, str) or (is_number(value) if key in SINGLE_NUMBERS else is_interval):
            cells[heading] = value if isinstance(value, str) else form(value)
            del rest[key]
    return cells | rest if others else cells
