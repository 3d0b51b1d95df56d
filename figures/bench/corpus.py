"""The time and memory that a large corpus takes, each size in a new process."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlm_helpers.common.devices import peak_megabytes, resolve_device
from dlm_helpers.common.processes import call_in_child
from dlm_helpers.records import Data
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.recipe import Recipe
from dlm_helpers.training.sources import training_data
from dlm_helpers.training.trainer import ModelTrainer

STEPS = 20


def cost_here(file: str, device: str | None) -> dict[str, Any]:
    recipe = Recipe(file=file, steps=STEPS)
    busy = time.process_time()
    training_data(recipe, data=Data(Path(file)))
    cost = {"processor_seconds": time.process_time() - busy}
    trainer: Any = ModelTrainer(recipe, resolve_device(device))
    trainer.data.tokens.max()  # a long run comes to read every page
    for _ in range(STEPS):
        trainer.step()
    return cost | {"tokens": len(trainer.data.tokens), "peak_megabytes": peak_megabytes()}


def bench_corpus(device: str | None, megabytes: Sequence[float] = (100, 1000)) -> dict[str, Any]:
    """On the standard library's source, repeated up to each size."""
    text = "\n".join(stdlib_corpus().train).encode("ascii", "ignore")
    costs = {}
    for size in megabytes:
        with tempfile.TemporaryDirectory() as folder:
            with (file := Path(folder, "corpus.txt")).open("wb") as corpus:
                while left := int(size * 1e6) - corpus.tell():
                    corpus.write(text[:left])
            costs[f"{size:g}"] = call_in_child(cost_here, {"DLM_CACHE": folder}, file=str(file), device=device)
    return costs
