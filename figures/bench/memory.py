"""The peak memory of each entry in the shipped models' races."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

from dlm_helpers.common.devices import resolve_device
from dlm_helpers.decoding.base import Settings
from dlm_helpers.measure.memory import peak_after, peak_alone
from dlm_helpers.model.loading import load

from .contest import TRANSFORMERS, our_entry, our_labels, outside_peers
from .races import RACES, workload

MEASURED_PROMPTS = 3


def peak_of_entry(
    name: str, label: str, device: str | None, compile: bool, prompts: list[Any], options: Settings
) -> float | None:
    """None for one that cannot be run so."""
    if label == TRANSFORMERS:
        peers, _ = outside_peers(load(f"{name}-ar", device))
        return peak_after(peers[label], device, prompts, options) if peers else None
    entry = our_entry(name, label, device, compile)
    peak = peak_after(entry, device, prompts, options)
    return peak if entry.model.compiled == compile else None


def bench_memory(device: str | None, modes: Sequence[str], names: Sequence[str] = RACES) -> dict[str, Any]:
    peaks: dict[str, Any] = {}
    with ThreadPoolExecutor(2) as pool:
        for name, mode in product(names, modes):
            compile = mode == "compiled"
            prompts, options = workload(name, "test", MEASURED_PROMPTS)
            shared = {"name": name, "device": device, "compile": compile, "prompts": prompts, "options": options}
            labels = our_labels(name, compile) if compile else [*our_labels(name, compile), TRANSFORMERS]
            jobs = {label: pool.submit(peak_alone, peak_of_entry, compile, label=label, **shared) for label in labels}
            peaks.setdefault(name, {})[mode] = {label: job.result() for label, job in jobs.items()}
    of = "GPU" if resolve_device(device).type == "cuda" else "process"
    return {"prompts": MEASURED_PROMPTS, "of": of, "megabytes": peaks}
