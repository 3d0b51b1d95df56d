"""Bits per byte: of every objective at equal compute, of the shipped text models, and of two minutes' training."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlm_helpers.common.shipped import FIGURES
from dlm_helpers.measure.intervals import mean_interval
from dlm_helpers.model import Model
from dlm_helpers.model.loading import load
from dlm_helpers.model.training import train
from dlm_helpers.records.source import Data
from dlm_helpers.records.splits import SplitData, texts_of
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.data import padded_batch, total_bits, windows
from dlm_helpers.training.recipe import Recipe
from dlm_helpers.training.recipes import RECIPES

from .results import read_results
from .tables import paragraphs, table

TRAINING_MINUTES = 2.0
SEEDS = (0, 1, 2)
# Bits a character on text8, from MD4's table, and perplexity on OpenWebText, from BD3-LM's.
TEXT8 = {"AR": 1.23, "MDLM": 1.37, "SEDD, absorbing": 1.39}
OPEN_WEB_TEXT = {"AR": 17.54, "block 4": 20.73, "block 16": 22.27, "MDLM": 22.98, "SEDD, absorbing": 24.10}
_MDLM = RECIPES["python-mdlm"]
_BLOCK = replace(_MDLM, objective="block", batch_size=_MDLM.batch_size // 2)  # it runs each row twice, clean and noisy
CONTESTANTS = {
    "AR": replace(_MDLM, objective="ar"),
    "block 4": replace(_BLOCK, block_size=4),
    "block 16": replace(_BLOCK, block_size=16),
    "MDLM": _MDLM,
    "SEDD, absorbing": replace(_MDLM, objective="sedd"),
    "SEDD, uniform": replace(_MDLM, objective="sedd", noise="uniform"),
}
# One seed each. The papers give block models the same text as their rivals, which takes twice the compute.
SAME_TEXT = {
    f"{name}, same text": replace(CONTESTANTS[name], batch_size=_MDLM.batch_size) for name in ("block 4", "block 16")
}
_LONG = Recipe(objective="sedd", size="nano", context=64, batch_size=32, learning_rate=0.02, steps=10_000)
LONG_RUNS = {"long SEDD, absorbing": _LONG, "long SEDD, uniform": replace(_LONG, noise="uniform")}


def planned_runs() -> list[tuple[str, Recipe]]:
    seeded = [(name, replace(recipe, seed=seed)) for seed in SEEDS for name, recipe in CONTESTANTS.items()]
    return [*seeded, *SAME_TEXT.items(), *LONG_RUNS.items()]


def bits_on_test_files(model: Model, draws: int) -> float:
    """Return the bits per byte over all the standard library's test files."""
    tokenizer = model.tokenizer
    texts = stdlib_corpus().test
    rows = [row for text in texts for row in windows(tokenizer.encode(text), tokenizer, model.recipe.context)]
    at_once = 16 if model.device.type == "cpu" else 256
    batches = (padded_batch(rows[at : at + at_once], tokenizer) for at in range(0, len(rows), at_once))
    return total_bits(model.network, model.recipe, batches, draws) / sum(len(text.encode()) for text in texts)


def run_one(name: str, recipe: Recipe, folder: Path, device: str | None) -> dict[str, Any]:
    """Train one contestant, or continue it, and return its row."""
    label = "-".join([*name.lower().replace(",", "").split(), str(recipe.seed)])
    model = train(recipe, out=folder / label, device=device)
    training = model.training
    return {
        "name": name,
        "seed": recipe.seed,
        "bits_per_byte": bits_on_test_files(model, draws=16),
        "exact": recipe.causal,
        "parameters": sum(weight.numel() for weight in model.network.parameters()),
        "curve": [[point["step"], round(point["bits_per_byte"], 4)] for point in training["curve"]],
        **{key: training[key] for key in ("steps", "best_step", "positions", "precision", "data", "hardware")},
    }


def bench_objectives(device: str | None, folder: Path = Path("runs", "objectives")) -> dict[str, Any]:
    """Train and score every planned run. They are kept in `folder`, so a second call continues them.

    Compute is the token positions that go through the network, so a block model, which runs each row twice, gets half
    the rows. The published figures are for other data and far larger models, so compare only their order. MD4's own
    masked model stands in for MDLM on text8. The stored runs were in bf16, with their layers fused by `torch.compile`.
    """
    return {"runs": [run_one(name, recipe, folder, device) for name, recipe in planned_runs()]}


def stored_objectives() -> dict[str, Any]:
    """Return the committed result of `bench_objectives`."""
    return dict(read_results(FIGURES / "objectives.json")["parts"]["objectives"])


def comparison(report: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Return each contestant's cells: its score over the seeds, beside the published ones."""
    rows = {}
    for name in (*CONTESTANTS, *SAME_TEXT):
        runs = [run for run in report["runs"] if run["name"] == name]
        values = [run["bits_per_byte"] for run in runs]
        middle = "{:.3f} ({:.3f} to {:.3f})".format(*mean_interval(values)) if len(values) > 1 else f"{values[0]:.3f}"
        rows[name] = {
            "Bits/byte (95% interval)": middle if runs[0]["exact"] else f"≤ {middle}",
            "Seeds": str(len(values)),
            "Million positions": f"{runs[0]['positions'] / 1e6:.1f}",
            "Published: text8, bits/character": f"{TEXT8[name]:.2f}" if name in TEXT8 else "",
            "Published: OpenWebText, perplexity": f"{OPEN_WEB_TEXT[name]:.2f}" if name in OPEN_WEB_TEXT else "",
        }
    return rows


def describe_objectives(report: dict[str, Any]) -> str:
    return table("Objective", comparison(report))


def bench_likelihood(device: str | None) -> dict[str, Any]:
    """Score the shipped text models on the test files, in separate windows of 255 tokens.

    `python` is scored exactly, in its AR mode. `python-mdlm`, which had five times the compute of the other two, is
    scored by two draws of the negative ELBO for each window.
    """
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


def describe_likelihood(report: dict[str, Any]) -> str:
    twin = report["bits_per_byte"]["python-ar"]
    rows = {
        f"`{name}`": {
            "Bits/byte": f"{value:.3f}" if RECIPES[name].causal else f"{value:.3f} (bound)",
            "Against the twin": f"{value / twin - 1:+.1%}",
        }
        for name, value in report["bits_per_byte"].items()
    }
    title = f"{report['files']} test files ({report['bytes']:,} bytes) of the {report['source']}."
    return paragraphs(title, table("Checkpoint", rows))


def bench_training(device: str | None, file: str) -> dict[str, Any]:
    """Train an AR model on `file`, and score it on the file's test split, which is its last twentieth.

    The stored run is on Tiny Shakespeare, from Andrej Karpathy's char-rnn, and its settings were not tuned on that
    text. For scale, nanoGPT's README reports 2.71 bits/byte for its CPU recipe, on the last tenth. We did not run that.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = train(Path(file), objective="ar", minutes=TRAINING_MINUTES, out=folder, device=device)
    kept = {key: model.training[key] for key in ("data", "precision", "steps", "best_step")}
    test = [item for split, item in SplitData(Data(Path(file)), model.recipe.held_out) if split == "test"]
    text = "".join(part for item in test for part in texts_of(item))
    return kept | {"minutes": TRAINING_MINUTES, "scored": "its test split", "bits_per_byte": model.bits_per_byte(text)}


def describe_training(report: dict[str, Any]) -> str:
    return (
        f'`objective="ar"` for {report["minutes"]:g} minutes on `{report["data"]["source"]}` ({report["precision"]}): '
        f"{report['bits_per_byte']:.3f} bits/byte on its test split, "
        f"with the weights of step {report['best_step']:,} of {report['steps']:,}."
    )
