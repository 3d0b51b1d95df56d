"""What one pass costs, beside what the machine can do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from dlm_helpers.common.devices import resolve_device, resolve_dtype
from dlm_helpers.measure.race import median_seconds
from dlm_helpers.model import runner_for
from dlm_helpers.model.loading import load
from dlm_helpers.transformer import Runner, Transformer, TransformerConfig

CACHED = 64  # the tokens already in the cache
TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
SHAPES: dict[str, dict[str, Any]] = {  # the last two are those of SmolLM2 and TinyLlama
    "1M": {"vocab_size": 1024},
    "11M": {"vocab_size": 1024, "width": 384, "layers": 6, "heads": 6, "kv_heads": 6, "mlp_width": 1024},
    "135M": {"vocab_size": 49152, "width": 576, "layers": 30, "heads": 9, "kv_heads": 3, "mlp_width": 1536},
    "1B": {"vocab_size": 32000, "width": 2048, "layers": 22, "heads": 32, "kv_heads": 4, "mlp_width": 5632},
}


def large_products(device: torch.device) -> tuple[dict[str, Callable[[], object]], float]:
    """One large matrix product by each library that PyTorch has here, and its arithmetic."""
    size = 8192 if device.type == "cuda" else 1024
    square = torch.ones(size, size, device=device, dtype=resolve_dtype(None, device))
    products: dict[str, Callable[[], object]] = {"BLAS": partial(torch.mm, square, square)}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products["oneDNN"] = partial(F.linear, square.to_mkldnn(), square.to_mkldnn())
    return products, 2.0 * size**3


def machine_limits(device: torch.device, rounds: int = 9) -> dict[str, float]:
    """`flops` a second in a large matrix product, and `bytes` a second in reading more than any cache holds."""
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
    """For each count, a pass of so many masks after the cached text, with logits for all of them."""
    session = runner.open(1, CACHED + max(tokens))
    session([[0] * CACHED], [0])
    return {count: partial(session, [[1] * count], [CACHED], count, count) for count in tokens}


def pass_costs(runner: Runner, tokens: Sequence[int] = TOKENS, rounds: int = 5) -> dict[str, Any]:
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
    """Random weights, which cost what trained ones do."""
    network = Transformer(TransformerConfig(context=context, **SHAPES[size])).requires_grad_(False)
    return runner_for(network.to(device, resolve_dtype(None, device)), compile)


def share_of_peak(runner: Runner, tokens: int = 32, rounds: int = 51) -> float:
    """A pass's rate of arithmetic over a large product's, timed in turns."""
    device = runner.network.embedding.device
    products, flops = large_products(device)
    seconds = median_seconds({"pass": passes_of(runner, [tokens])[tokens], **products}, device, rounds)
    return pass_flops(runner.network.config, tokens) / seconds.pop("pass") / (flops / min(seconds.values()))


def bench_costs(device: str | None, modes: Sequence[str]) -> dict[str, Any]:
    """A CPU compiles only the smallest size, since a build holds its weights."""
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
