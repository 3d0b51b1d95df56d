"""Peak memory, with each decoder alone in a new process."""

import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from ..devices import peak_megabytes, resolve_device
from ..loading import load
from .bench import RACES, workload
from .contest import TRANSFORMERS, our_entry, our_labels, outside_peers
from .race import Entry

PROMPTS = 3
CHILD = """
import json, sys
from dlm_helpers.measure.memory import peak_here
print(json.dumps(peak_here(**json.load(sys.stdin))))
"""


def peak_here(
    label: str, mode: str, device: str | None, prompts: list[Any], options: Any, name: str = "", loading: Any = None
) -> float | None:
    """Megabytes: PyTorch's on a GPU, or else the whole process's. None where it cannot be run or read.

    It is of the race `name`'s entry, or of a decoder of the model that has the arguments `loading`.
    """
    entry: Entry
    if loading:
        entry = partial(load(**loading, device=device, compile=mode == "compiled").generate, decoder=label)
    elif label == TRANSFORMERS:
        peers, _ = outside_peers(load(f"{name}-ar", device))
        if not peers:
            return None
        entry = peers[label]
    else:
        entry = our_entry(name, label, device, mode == "compiled")
    for prompt in prompts:
        entry(prompt, seed=0, **options)
    if (chosen := resolve_device(device)).type == "cuda":
        return torch.cuda.max_memory_allocated(chosen) / 1e6
    return peak_megabytes()


def peak_alone(**request: Any) -> float | None:
    """A process that had to compile would count the compiler's memory, so that one is run again."""
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", CHILD], input=json.dumps(request), capture_output=True, text=True)
        if done.returncode:
            raise ChildProcessError(f"measuring {request['label']} failed: {done.stderr[-300:]}")
        if request["mode"] == "eager" or "compil" not in done.stderr.lower():
            return json.loads(done.stdout)
    return None


def bench_memory(device: str | None, modes: Sequence[str], names: Sequence[str] = RACES) -> dict[str, Any]:
    peaks: dict[str, Any] = {}
    with ThreadPoolExecutor(2) as pool:
        for name in names:
            prompts, options = workload(name, "test", PROMPTS)
            shared = {"name": name, "device": device, "prompts": prompts, "options": options}
            for mode in modes:
                labels = our_labels(name, mode == "compiled") + [TRANSFORMERS] * (mode == "eager")
                jobs = {label: pool.submit(peak_alone, label=label, mode=mode, **shared) for label in labels}
                peaks.setdefault(name, {})[mode] = {label: job.result() for label, job in jobs.items()}
    return {"prompts": PROMPTS, "of": "GPU" if resolve_device(device).type == "cuda" else "process", "megabytes": peaks}
