"""Where the gain fades: in larger batches, and in longer outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dlm_helpers.common.devices import resolve_device
from dlm_helpers.decoding import Autoregressive, Diffusion, Sampler, decode, left_to_right
from dlm_helpers.decoding.base import Decoder
from dlm_helpers.measure.lineup import DIFFUSION, NGRAM, OVERLAPPED, TWIN, Contestant, warm_up_for
from dlm_helpers.measure.race import ROUNDS, race, speed_table
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load

from .contest import our_entry
from .costs import random_runner
from .races import workload

BATCHES = (1, 2, 4, 8, 16, 32, 64)
LENGTHS = (64, 160, 320, 640)  # a program has about 64 tokens
TOKENS_A_PASS = (2, 8, 32)
Tables = dict[str, dict[str, dict[str, Any]]]  # a speed table for each batch size or length


def as_one(contestant: Contestant, batch: list[str], **options: Any) -> Generation:
    """A batch's answers as one generation, which lasts until the last of them is finished."""
    outputs: list[Generation] = contestant(batch, **options)
    return replace(
        max(outputs, key=lambda out: out.seconds),
        text="".join(out.text for out in outputs),
        tokens=[token for out in outputs for token in out.tokens],
        passes=sum(out.passes for out in outputs),
    )


def by_batch(device: str | None, compile: bool = False, sizes: Sequence[int] = BATCHES, least: int = 8) -> Tables:
    """The `programs` race, with at least `least` prompts in each round. Empty if compiling fails."""
    field = {label: our_entry("programs", label, device, compile) for label in (TWIN, NGRAM, DIFFUSION, OVERLAPPED)}
    entries = {label: partial(as_one, each) for label, each in field.items()}
    tables = {}
    for size in sizes:
        prompts, options = workload("programs", "test", ROUNDS * size * -(-least // size))
        batches: Any = [prompts[at : at + size] for at in range(0, len(prompts), size)]
        warm_up = warm_up_for(field[TWIN].model, len(batches))
        tables[str(size)] = speed_table(race(entries, batches, 0, warm_up, **options), TWIN)
    return tables if all(each.model.compiled == compile for each in field.values()) else {}


def by_length(device: str | None, compile: bool = False, lengths: Sequence[int] = LENGTHS) -> Tables:
    """Cost alone: random weights, made to reveal a fixed number of a block's 32 masks in each pass."""
    runner = random_runner("1M", resolve_device(device), compile, context=max(768, 32 + max(lengths)))
    tokenizer = load("python", "cpu").tokenizer
    mask_id = runner.network.config.vocab_size - 1

    def write(decoder: Decoder, _: str, seed: int, length: int) -> Generation:
        return Generation.of(decode(runner, decoder, [[0] * 32], length, Sampler(mask_id=mask_id))[0], tokenizer)

    entries = {"AR": partial(write, Autoregressive())}
    entries |= {f"diffusion, {n} a pass": partial(write, Diffusion(rule=left_to_right(n))) for n in TOKENS_A_PASS}
    tables = {str(n): speed_table(race(entries, [""] * ROUNDS, warm_up=1, length=n), "AR") for n in lengths}
    return {} if getattr(runner, "failed", False) else tables


def bench_scaling(device: str | None, modes: Sequence[str]) -> dict[str, Any]:
    return {
        name: {mode: tables for mode in modes if (tables := measure(device, mode == "compiled"))}
        for name, measure in (("batch", by_batch), ("length", by_length))
    }
