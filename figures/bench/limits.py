"""Whether ten times the prompts, or the rows, cost ten times the time. Each size runs in a new process."""

import csv
import itertools
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dlm_helpers.common.devices import peak_megabytes
from dlm_helpers.common.printing import markdown_table
from dlm_helpers.common.processes import call_in_child
from dlm_helpers.model.loading import load
from dlm_helpers.model.training import train
from dlm_helpers.records.source import Data
from dlm_helpers.tasks.base import task
from dlm_helpers.training.recipes import CHAT_MODEL

SIZES_TRIED = {"prompts": (1_000, 10_000), "rows": (20_000, 200_000), "uneven": (16, 160), "uneven_rows": (120, 1_200)}


def cost_of_prompts(count: int, device: str | None) -> float:
    """Seconds for one call of `generate`."""
    model = load("programs", device)
    prompts = model.example_prompts(count)
    began = time.perf_counter()
    model.generate(prompts, progress=False)
    return time.perf_counter() - began


def cost_of_rows(count: int, device: str | None) -> float:
    """Seconds to read, split and tokenize a CSV of pairs, and to take one step on it."""
    examples = task("programs").examples(1000, "train")
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "pairs.csv")).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["prompt", "answer"])
            writer.writerows(
                (f"{n}. {each.prompt}", each.answer) for n, each in zip(range(count), itertools.cycle(examples))
            )
        began = time.perf_counter()
        train(path, steps=1, out=Path(folder, "run"), device=device, progress=False)
        return time.perf_counter() - began


def cost_of_uneven(count: int, device: str | None) -> float:
    """Return the seconds for one call of `generate` in int8, in which one prompt is far longer than the others."""
    model = load(CHAT_MODEL, device, dtype="int8")
    prompts = ["Say hello. " * 300, *(f"What is {n} and 2?" for n in range(count - 1))]
    began = time.perf_counter()
    model.generate(prompts, 8, progress=False)
    return time.perf_counter() - began


def cost_of_uneven_rows(count: int, device: str | None) -> float:
    """Return the seconds for one epoch of adapters, in eight steps, on short pairs and a far longer one."""
    pairs = [{"prompt": f"What is {n} and 2?", "answer": str(n + 2)} for n in range(count)]
    pairs += [{"prompt": "Say hello. " * 600, "answer": "Hello."}]
    settings: dict[str, Any] = {
        "pretrained": CHAT_MODEL,
        "lora": 8,
        "objective": "ar",
        "batch_size": count // 8,
        "steps": 8,
    }
    with tempfile.TemporaryDirectory() as folder:
        data = Data(pairs, validation=[{"prompt": "1 and 1?", "answer": "2"}], test=[{"prompt": "2?", "answer": "2"}])
        return train(data, out=Path(folder, "run"), device=device, progress=False, **settings).training["seconds"]


COSTS = {"prompts": cost_of_prompts, "rows": cost_of_rows, "uneven": cost_of_uneven, "uneven_rows": cost_of_uneven_rows}


def cost_here(kind: str, count: int, device: str | None) -> dict[str, Any]:
    seconds = COSTS[kind](count, device)
    return {"kind": kind, "count": count, "seconds": seconds, "peak_megabytes": peak_megabytes()}


def bench_limits(device: str | None, sizes: Mapping[str, Sequence[int]] = SIZES_TRIED) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        measure = partial(call_in_child, cost_here, {"DLM_CACHE": folder}, device=device)
        return {"costs": [measure(kind=kind, count=count) for kind, counts in sizes.items() for count in counts]}


def describe_limits(report: dict[str, Any]) -> str:
    jobs = {"prompts": "prompts to `generate`", "rows": "rows of CSV, up to the first step"}
    jobs["uneven"] = "prompts to SmolLM2-135M in int8, one of 900 tokens"
    jobs["uneven_rows"] = "short pairs and one of 1,800 tokens, for an epoch of adapters"
    return markdown_table(
        [
            {
                "Input": f"{cost['count']:,} {jobs[cost['kind']]}",
                "Seconds": f"{cost['seconds']:.1f}",
                "Milliseconds each": f"{1000 * cost['seconds'] / cost['count']:.2f}",
                "Peak MB": f"{cost['peak_megabytes']:,.0f}" if cost["peak_megabytes"] else "",
            }
            for cost in report["costs"]
        ]
    )
