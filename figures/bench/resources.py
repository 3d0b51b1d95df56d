"""The time and memory of whole jobs, each in a new process: starting up, decoding, and very large inputs."""

import csv
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dlm_helpers.common.devices import peak_megabytes, resolve_device
from dlm_helpers.common.processes import call_in_child
from dlm_helpers.measure.memory import peak_after, peak_alone
from dlm_helpers.model.loading import load
from dlm_helpers.model.training import train
from dlm_helpers.records.source import Data
from dlm_helpers.tasks.base import task
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipe import Recipe
from dlm_helpers.training.recipes import CHAT_MODEL
from dlm_helpers.training.sources import training_data
from dlm_helpers.training.trainer import ModelTrainer

from .contest import outside_peers
from .peers import TRANSFORMERS
from .races import RACES, our_entry, our_labels, peer_names, workload
from .tables import Column, table, table_by_task

STARTUP_RUNS = 3
MEMORY_PROMPTS = 3
CORPUS_STEPS = 20
CORPUS_MEGABYTES = (100, 1000)
LIMIT_SIZES = {"prompts": (1_000, 10_000), "rows": (20_000, 200_000), "uneven": (16, 160), "uneven_rows": (120, 1_200)}


def first_answer(device: str | None) -> dict[str, float | None]:
    model = load("programs", device)
    model.generate(model.example_prompts(1)[0])
    return {"at": time.time(), "megabytes": peak_megabytes()}


def bench_startup(device: str | None) -> dict[str, Any]:
    """Time a new Python process up to its first answer, imports included. Peak memory is read on Linux only."""
    seconds = []
    for _ in range(STARTUP_RUNS):
        began = time.time()
        answered = call_in_child(first_answer, device=device)
        seconds.append(answered["at"] - began)
    return {"seconds": statistics.median(seconds), "peak_megabytes": answered["megabytes"], "runs": STARTUP_RUNS}


def describe_startup(report: dict[str, Any]) -> str:
    memory = f", with a peak of {report['peak_megabytes']:.0f} MB" if report["peak_megabytes"] else ""
    return f"From starting Python to the first `programs` answer, eager: {report['seconds']:.1f} s{memory}."


def peak_of_entry(
    name: str, label: str, device: str | None, compile: bool, prompts: list[Any], options: dict[str, Any]
) -> float | None:
    """Return the peak megabytes after one entry of a race has answered the prompts, or None if it cannot run."""
    if label == TRANSFORMERS:
        twin = load(f"{name}-ar", device)
        with outside_peers(peer_names(twin), twin, (), options) as (peers, _):
            return peak_after(peers[label], device, prompts, options) if peers else None
    entry = our_entry(name, label, device, compile)
    peak = peak_after(entry, device, prompts, options)
    return peak if entry.model.compiled == compile else None


def bench_memory(device: str | None, modes: Sequence[str]) -> dict[str, Any]:
    """Measure the peak memory of each entry in the shipped models' races, alone in a new process."""
    peaks: dict[str, Any] = {}
    with ThreadPoolExecutor(2) as pool:
        for name, mode in itertools.product(RACES, modes):
            compile = mode == "compiled"
            prompts, options = workload(name, "test", MEMORY_PROMPTS)
            shared = {"name": name, "device": device, "compile": compile, "prompts": prompts, "options": options}
            labels = our_labels(name, compile) if compile else [*our_labels(name, compile), TRANSFORMERS]
            jobs = {label: pool.submit(peak_alone, peak_of_entry, compile, label=label, **shared) for label in labels}
            peaks.setdefault(name, {})[mode] = {label: job.result() for label, job in jobs.items()}
    of = "GPU" if resolve_device(device).type == "cuda" else "process"
    return {"prompts": MEMORY_PROMPTS, "of": of, "megabytes": peaks}


def memory_cells(modes: dict[str, dict[str, float | None]]) -> dict[str, str]:
    """Return each decoder's peak in one race, as "eager / compiled"."""
    found = {label: [peaks.get(label) for peaks in modes.values()] for label in modes["eager"]}
    return {label: " / ".join(f"{peak:.0f}" for peak in peaks if peak) or "not run" for label, peaks in found.items()}


def describe_memory(report: dict[str, Any]) -> str:
    tasks = {name: memory_cells(modes) for name, modes in report["megabytes"].items()}
    return table_by_task(f"Peak MB of the {report['of']}", tasks)


def cost_of_corpus(file: str, device: str | None) -> dict[str, Any]:
    """Prepare a text file and train a few steps on it. Return the time to prepare it, and the peak memory."""
    recipe = Recipe(file=file, steps=CORPUS_STEPS)
    busy = time.process_time()
    training_data(recipe, data=Data(Path(file)))
    cost = {"processor_seconds": time.process_time() - busy}
    trainer: Any = ModelTrainer(recipe, resolve_device(device))
    trainer.data.tokens.max()  # a long run comes to read every page
    for _ in range(CORPUS_STEPS):
        trainer.step()
    return cost | {"tokens": len(trainer.data.tokens), "peak_megabytes": peak_megabytes()}


def bench_corpus(device: str | None) -> dict[str, Any]:
    """Measure the cost of a large corpus: the standard library's source, repeated up to each size.

    Preparing is hashing, learning the tokenizer and writing the cache, and its processor seconds add up all threads.
    The peak includes the mapped tokens, at two bytes each, which the system can drop.
    """
    text = "\n".join(stdlib_corpus().train).encode("ascii", "ignore")
    costs = {}
    for size in CORPUS_MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            with (file := Path(folder, "corpus.txt")).open("wb") as corpus:
                while left := int(size * 1e6) - corpus.tell():
                    corpus.write(text[:left])
            costs[f"{size:g}"] = call_in_child(cost_of_corpus, {"DLM_CACHE": folder}, file=str(file), device=device)
    return costs


def describe_corpus(report: dict[str, Any]) -> str:
    return table(
        "Corpus, MB",
        report,
        Column("Training tokens", "tokens", ","),
        Column("Processor seconds to prepare", "processor_seconds", ".0f"),
        Column("Peak MB, training included", "peak_megabytes", ",.0f"),
    )


def cost_of_prompts(count: int, device: str | None) -> float:
    """Return the seconds for one call of `generate` on `count` prompts."""
    model = load("programs", device)
    prompts = model.example_prompts(count)
    began = time.perf_counter()
    model.generate(prompts, progress=False)
    return time.perf_counter() - began


def cost_of_rows(count: int, device: str | None) -> float:
    """Return the seconds to read, split and tokenize a CSV of pairs, and to take one step on it."""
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
    pairs = [{"prompt": f"What is {n} and 2?", "answer": str(n + 2)} for n in range(count - 1)]
    pairs += [{"prompt": "Say hello. " * 600, "answer": "Hello."}]
    settings: dict[str, Any] = {"pretrained": CHAT_MODEL, "lora": 8, "objective": "ar", "steps": 8}
    data = Data(pairs, validation=[{"prompt": "1 and 1?", "answer": "2"}], test=[{"prompt": "2?", "answer": "2"}])
    with tempfile.TemporaryDirectory() as folder:
        model = train(data, batch_size=count // 8, out=Path(folder, "run"), device=device, progress=False, **settings)
    return model.training["seconds"]


class Limit(NamedTuple):
    """Describes one kind of large input."""

    seconds: Callable[[int, str | None], float]  # for so many items, on a device
    items: str


LIMITS = {
    "prompts": Limit(cost_of_prompts, "prompts to `generate`"),
    "rows": Limit(cost_of_rows, "rows of CSV, up to the first step"),
    "uneven": Limit(cost_of_uneven, "prompts to SmolLM2-135M in int8, one of 900 tokens"),
    "uneven_rows": Limit(cost_of_uneven_rows, "pairs for an epoch of adapters, one of 1,800 tokens"),
}


def cost_of_limit(kind: str, count: int, device: str | None) -> dict[str, Any]:
    seconds = LIMITS[kind].seconds(count, device)
    return {"kind": kind, "count": count, "seconds": seconds, "peak_megabytes": peak_megabytes()}


def bench_limits(device: str | None, sizes: Mapping[str, Sequence[int]] = LIMIT_SIZES) -> dict[str, Any]:
    """Measure each kind of input at two sizes, to show whether ten times the items cost ten times the time.

    The uneven kinds put one very long item among short ones. Batches go by a budget of tokens, so that item should cost
    only itself.
    """
    with tempfile.TemporaryDirectory() as folder:
        measure = partial(call_in_child, cost_of_limit, {"DLM_CACHE": folder}, device=device)
        return {"costs": [measure(kind=kind, count=count) for kind, counts in sizes.items() for count in counts]}


def describe_limits(report: dict[str, Any]) -> str:
    rows = {
        f"{cost['count']:,} {LIMITS[cost['kind']].items}": cost | {"each": cost["seconds"] / cost["count"]}
        for cost in report["costs"]
    }
    return table(
        "Input",
        rows,
        Column("Seconds", "seconds", ".1f"),
        Column("Milliseconds each", "each", ".2f", scale=1000),
        Column("Peak MB", "peak_megabytes", ",.0f"),
    )
