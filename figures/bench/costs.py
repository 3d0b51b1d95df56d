"""Where the time goes: what one pass costs, what the loop around it adds, and how batches and length change both."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from dlm_helpers.common.devices import resolve_device, resolve_dtype, synchronize
from dlm_helpers.decoding import Autoregressive, Diffusion, Sampler, decode, left_to_right
from dlm_helpers.decoding.base import Decoder
from dlm_helpers.decoding.protocols import Session
from dlm_helpers.measure.lineup import DIFFUSION, NGRAM, OVERLAPPED, TWIN, Contestant, warm_up_for
from dlm_helpers.measure.race import ROUNDS, median_seconds, race, speed_table
from dlm_helpers.model import runner_for
from dlm_helpers.model.generation import Generation
from dlm_helpers.model.loading import load
from dlm_helpers.transformer import Runner, Transformer, TransformerConfig

from .peers import prompt_ids
from .races import MDLM, SETTLED_TASKS, our_entry, our_labels, workload
from .tables import paragraphs, table, table_by_task

CACHED = 64  # the tokens already in the cache
TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
SHAPES: dict[str, dict[str, Any]] = {  # the last two are those of SmolLM2 and TinyLlama
    "1M": {"vocab_size": 1024},
    "11M": {"vocab_size": 1024, "width": 384, "layers": 6, "heads": 6, "kv_heads": 6, "mlp_width": 1024},
    "135M": {"vocab_size": 49152, "width": 576, "layers": 30, "heads": 9, "kv_heads": 3, "mlp_width": 1536},
    "1B": {"vocab_size": 32000, "width": 2048, "layers": 22, "heads": 32, "kv_heads": 4, "mlp_width": 5632},
}
OVERHEAD_PROMPTS = 11  # the first is a warm-up
BATCHES = (1, 2, 4, 8, 16, 32, 64)
LENGTHS = (64, 160, 320, 640)  # a program has about 64 tokens
TOKENS_A_PASS = (2, 8, 32)
Tables = dict[str, dict[str, dict[str, Any]]]  # a speed table for each batch size or length


def large_products(device: torch.device) -> tuple[dict[str, Callable[[], object]], float]:
    """Return one large matrix product by each library that PyTorch has here, and its count of operations."""
    size = 8192 if device.type == "cuda" else 1024
    square = torch.ones(size, size, device=device, dtype=resolve_dtype(None, device))
    products: dict[str, Callable[[], object]] = {"BLAS": partial(torch.mm, square, square)}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products["oneDNN"] = partial(F.linear, square.to_mkldnn(), square.to_mkldnn())
    return products, 2.0 * size**3


def machine_limits(device: torch.device, rounds: int = 9) -> dict[str, float]:
    """Measure `flops` a second in a large matrix product, and `bytes` a second in reading more than a cache holds."""
    products, flops = large_products(device)
    rows = 2**19 if device.type == "cuda" else 2**17
    matrix = torch.ones(rows, 1024, device=device, dtype=resolve_dtype(None, device))
    reads: dict[str, Callable[[], object]] = {
        "sum": matrix.sum,
        "product": partial(torch.mv, matrix, matrix[0].clone()),
    }
    return {
        "flops": flops / min(median_seconds(products, device, rounds).values()),
        "bytes": matrix.nbytes / min(median_seconds(reads, device, rounds).values()),
    }


def pass_flops(config: TransformerConfig, tokens: int, cached: int = CACHED) -> float:
    """The multiplications and additions of a pass's matrix products, when all its tokens see each other."""
    D = config.width
    q_width, kv_width, _ = config.qkv_widths
    layer = D * (2 * q_width + 2 * kv_width + 3 * config.mlp_width) + 2 * q_width * (cached + tokens)
    return 2.0 * tokens * (config.layers * layer + D * (config.vocab_size - config.input_only))


@torch.inference_mode()
def passes_of(runner: Runner, tokens: Sequence[int]) -> dict[int, Callable[[], object]]:
    """Return, for each count, a function that runs so many masks after the cached text, with logits for them all."""
    session = runner.open(1, CACHED + max(tokens))
    session([[0] * CACHED], [0])
    return {count: partial(session, [[1] * count], [CACHED], count, count) for count in tokens}


def pass_costs(runner: Runner, tokens: Sequence[int] = TOKENS, rounds: int = 5) -> dict[str, Any]:
    """Measure the seconds of a pass of each count of tokens, beside its arithmetic and the bytes of its weights."""
    network = runner.network
    return {
        "tokens": list(tokens),
        "seconds": list(median_seconds(passes_of(runner, tokens), network.embedding.device, rounds).values()),
        "flops": [pass_flops(network.config, count) for count in tokens],
        "bytes": sum(
            weight.numel() * weight.itemsize for name, weight in network.named_parameters() if name != "output"
        ),
    }


def random_runner(size: str, device: torch.device, compile: bool = False, context: int = 768) -> Runner:
    """Return a runner with random weights, which cost what trained ones do."""
    network = Transformer(TransformerConfig(context=context, **SHAPES[size])).requires_grad_(False)
    return runner_for(network.to(device, resolve_dtype(None, device)), compile)


def share_of_peak(runner: Runner, tokens: int = 32, rounds: int = 51) -> float:
    """Return a pass's rate of arithmetic over a large product's. The two are timed in turns."""
    device = runner.network.embedding.device
    products, flops = large_products(device)
    seconds = median_seconds({"pass": passes_of(runner, [tokens])[tokens], **products}, device, rounds)
    return pass_flops(runner.network.config, tokens) / seconds.pop("pass") / (flops / min(seconds.values()))


def bench_costs(device: str | None, modes: Sequence[str]) -> dict[str, Any]:
    """Measure the machine, and a pass at each size. A CPU compiles only the smallest, as a build holds its weights.

    On a shared machine the time of a small pass can drift by a factor of two while that of a large product hardly
    moves, so `share_of_peak` is rough.
    """
    chosen = resolve_device(device)
    sizes = list(SHAPES)[: None if chosen.type == "cuda" else -1]
    report: dict[str, Any] = {"limits": machine_limits(chosen), "cached": CACHED, "modes": {}, "share_of_peak": {}}
    for mode in modes:
        compile = mode == "compiled"
        costs = {}
        for size in sizes[: 1 if compile and chosen.type != "cuda" else None]:
            runner = random_runner(size, chosen, compile)
            costs[size] = pass_costs(runner, rounds=25 if size == "1M" else 5)
        if not getattr(runner, "failed", False):
            report["modes"][mode] = costs
            report["share_of_peak"][mode] = share_of_peak(runner_for(load("programs", chosen).network, compile))
    return report


def describe_costs(report: dict[str, Any]) -> str:
    limits = report["limits"]
    shares = " and ".join(f"{100 * share:.2g}% {mode}" for mode, share in report["share_of_peak"].items())
    rows = {
        f"{size}, {mode}": {
            str(count): f"{1000 * seconds:.3g}" for count, seconds in zip(cost["tokens"], cost["seconds"], strict=True)
        }
        for mode, costs in report["modes"].items()
        for size, cost in costs.items()
    }
    return paragraphs(
        f"The machine multiplies large matrices at {limits['flops'] / 1e9:,.0f} GFLOP/s, and reads memory at "
        f"{limits['bytes'] / 1e9:,.0f} GB/s. A 32-token pass of `programs` reaches {shares} of that arithmetic rate. "
        f"One pass with random weights, after {report['cached']} cached tokens:",
        table("Milliseconds, for tokens:", rows),
    )


class TimedRunner(Runner):
    """Records the tokens and the seconds of each pass in `passes`."""

    passes: list[tuple[int, float]]

    def open(self, rows: int, length: int) -> Session:
        session = super().open(rows, length)
        self.passes = []

        def timed(tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Any:
            began = time.perf_counter()
            logits = session(tokens, starts, noisy, keep)
            synchronize(logits.device)
            self.passes.append((sum(map(len, tokens)), time.perf_counter() - began))
            return logits

        return timed


def trace(
    contestant: Contestant, prompt: str, max_new_tokens: int, temperature: float, seed: int = 0
) -> tuple[list[tuple[int, float]], float]:
    """Decode one prompt eagerly. Return the (tokens read, seconds) of each pass, and the seconds in all."""
    model = contestant.model
    runner = TimedRunner(contestant.model.network)
    began = time.perf_counter()
    sampler = Sampler(temperature, seed=seed, mask_id=model.tokenizer.mask_id)
    prompts = [prompt_ids(model, prompt)]
    decode(runner, contestant.decoder, prompts, max_new_tokens, sampler, model.tokenizer.end_id)
    return runner.passes, time.perf_counter() - began


def loop_share(contestant: Contestant, prompts: Sequence[str], **options: Any) -> float:
    """Return the share of time spent outside the passes, tokenizing included. The first prompt is a warm-up."""
    traces = [trace(contestant, prompt, **options) for prompt in prompts][1:]
    return 1 - sum(seconds for passes, _ in traces for _, seconds in passes) / sum(total for _, total in traces)


def bench_overhead(device: str | None) -> dict[str, dict[str, float]]:
    """Measure each cached decoder's share of time outside the passes, by task."""
    shares = {}
    for name in (*SETTLED_TASKS, "python"):
        prompts, options = workload(name, "test", OVERHEAD_PROMPTS)
        labels = [label for label in our_labels(name, False) if label != MDLM]
        shares[name] = {
            label: loop_share(our_entry(name, label, device, False), prompts, **options) for label in labels
        }
    return shares


def describe_overhead(report: dict[str, Any]) -> str:
    tasks = {name: {label: f"{share:.0%}" for label, share in shares.items()} for name, shares in report.items()}
    return table_by_task("Eager time outside the passes", tasks)


def as_one(contestant: Contestant, batch: list[str], **options: Any) -> Generation:
    """Answer a batch, and return it as one generation, which lasts until the last answer is finished."""
    outputs: list[Generation] = contestant(batch, **options)
    return replace(
        max(outputs, key=lambda out: out.seconds),
        text="".join(out.text for out in outputs),
        tokens=[token for out in outputs for token in out.tokens],
        passes=sum(out.passes for out in outputs),
    )


def by_batch(device: str | None, compile: bool = False, sizes: Sequence[int] = BATCHES, least: int = 8) -> Tables:
    """Race `programs` at each batch size, with `least` prompts or more a round. Return nothing if compiling fails."""
    field = {label: our_entry("programs", label, device, compile) for label in (TWIN, NGRAM, DIFFUSION, OVERLAPPED)}
    entries = {label: partial(as_one, each) for label, each in field.items()}
    tables = {}
    for size in sizes:
        prompts, options = workload("programs", "test", ROUNDS * size * math.ceil(least / size))
        batches: Any = [prompts[at : at + size] for at in range(0, len(prompts), size)]
        warm_up = warm_up_for(field[TWIN].model, len(batches))
        tables[str(size)] = speed_table(race(entries, batches, 0, warm_up, **options), TWIN)
    return tables if all(each.model.compiled == compile for each in field.values()) else {}


def by_length(device: str | None, compile: bool = False, lengths: Sequence[int] = LENGTHS) -> Tables:
    """Race at each length on random weights, which are made to reveal a fixed number of 32 masks in each pass."""
    runner = random_runner("1M", resolve_device(device), compile, context=max(768, 32 + max(lengths)))
    tokenizer = load("python", "cpu").tokenizer
    mask_id = runner.network.config.vocab_size - 1

    def write(decoder: Decoder, _: str, seed: int, length: int) -> Generation:
        (row,) = decode(runner, decoder, [[0] * 32], length, Sampler(mask_id=mask_id))
        text = tokenizer.decode(row.tokens)
        return Generation(text, row.tokens, row.passes, row.drafts[-1].seconds, "length", row.drafts, tokenizer)

    entries = {"AR": partial(write, Autoregressive())}
    entries |= {f"diffusion, {n} a pass": partial(write, Diffusion(rule=left_to_right(n))) for n in TOKENS_A_PASS}
    tables = {str(n): speed_table(race(entries, [""] * ROUNDS, warm_up=1, length=n), "AR") for n in lengths}
    return {} if getattr(runner, "failed", False) else tables


def bench_scaling(device: str | None, modes: Sequence[str]) -> dict[str, Any]:
    return {
        name: {mode: tables for mode in modes if (tables := measure(device, mode == "compiled"))}
        for name, measure in (("batch", by_batch), ("length", by_length))
    }


def scaling_table(corner: str, modes: dict[str, Tables]) -> str:
    """Return a table with the baseline's tokens a second at each size, and each other entry's speed over it."""
    rows: dict[str, dict[str, str]] = {}
    for mode, tables in modes.items():
        for size, speeds in tables.items():
            for index, (label, row) in enumerate(speeds.items()):
                cell = f"{row['speedup'][0]:.1f}x" if index else f"{row['tokens_per_second']:,.0f}/s"
                rows.setdefault(f"{label}, {mode}", {})[size] = cell
    return table(corner, rows)


def describe_scaling(report: dict[str, Any]) -> str:
    return paragraphs(
        scaling_table("`programs`, by batch size:", report["batch"]),
        scaling_table("Random weights, by tokens written:", report["length"]),
    )
