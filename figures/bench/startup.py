"""From starting Python to the first answer, imports included."""

import statistics
import time
from typing import Any

from dlm_helpers.common.devices import peak_megabytes
from dlm_helpers.common.processes import call_in_child
from dlm_helpers.model.loading import load


def first_answer(device: str | None) -> dict[str, float | None]:
    model = load("programs", device)
    model.generate(model.example_prompts(1)[0])
    return {"at": time.time(), "megabytes": peak_megabytes()}


def bench_startup(device: str | None, runs: int = 3) -> dict[str, Any]:
    """Peak memory is read on Linux only."""
    seconds = []
    for _ in range(runs):
        began = time.time()
        answered = call_in_child(first_answer, device=device)
        seconds.append(answered["at"] - began)
    return {"seconds": statistics.median(seconds), "peak_megabytes": answered["megabytes"], "runs": runs}
