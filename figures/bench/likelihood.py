"""Bits per byte: of the shipped text models, and of one that is trained for two minutes."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from dlm_helpers.model.loading import load
from dlm_helpers.model.training import train
from dlm_helpers.records.source import Data
from dlm_helpers.records.splits import SplitData, texts_of
from dlm_helpers.text.corpus import stdlib_corpus


def bench_likelihood(device: str | None) -> dict[str, Any]:
    corpus = stdlib_corpus()
    sizes = [len(text.encode()) for text in corpus.test]
    bits_per_byte = {}
    for name in ("python-ar", "python", "python-mdlm"):
        model = load(name, device, dtype="float32")
        bits_per_byte[name] = statistics.fmean([model.bits_per_byte(text, draws=2) for text in corpus.test], sizes)
    return {
        "source": corpus.source,
        "sha256": corpus.sha256,
        "files": len(sizes),
        "bytes": sum(sizes),
        "bits_per_byte": bits_per_byte,
    }


def bench_training(device: str | None, file: str, minutes: float = 2.0) -> dict[str, Any]:
    """What `dlm.train(file, objective="ar")` reaches on the file's test split, its last twentieth."""
    with tempfile.TemporaryDirectory() as folder:
        model = train(Path(file), objective="ar", minutes=minutes, out=folder, device=device)
    kept = {key: model.training[key] for key in ("data", "precision", "steps", "best_step")}
    test = [item for split, item in SplitData(Data(Path(file)), model.recipe.held_out) if split == "test"]
    text = "".join(part for item in test for part in texts_of(item))
    return kept | {"minutes": minutes, "scored": "its test split", "bits_per_byte": model.bits_per_byte(text)}
