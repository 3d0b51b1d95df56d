"""Every objective at equal size and training compute, over several seeds: what `dlm bench objectives` measures."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlm_helpers.common.shipped import FIGURES
from dlm_helpers.measure.intervals import mean_interval
from dlm_helpers.model import Model
from dlm_helpers.model.training import train
from dlm_helpers.text import stdlib_corpus
from dlm_helpers.training.data import padded_batch, total_bits, windows
from dlm_helpers.training.recipe import Recipe
from dlm_helpers.training.recipes import RECIPES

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
    """Bits per byte over all the standard library's test files."""
    tokenizer = model.tokenizer
    texts = stdlib_corpus().test
    rows = [row for text in texts for row in windows(tokenizer.encode(text), tokenizer, model.recipe.context)]
    at_once = 16 if model.device.type == "cpu" else 256
    batches = (padded_batch(rows[at : at + at_once], tokenizer) for at in range(0, len(rows), at_once))
    return total_bits(model.network, model.recipe, batches, draws) / sum(len(text.encode()) for text in texts)


def run_one(name: str, recipe: Recipe, folder: Path, device: str | None, progress: bool = True) -> dict[str, Any]:
    """Train one contestant, or continue it, and give its row."""
    label = "-".join([*name.lower().replace(",", "").split(), str(recipe.seed)])
    model = train(recipe, out=folder / label, device=device, progress=progress)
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


def bench_objectives(device: str | None, folder: Path) -> dict[str, Any]:
    return {"runs": [run_one(name, recipe, folder, device) for name, recipe in planned_runs()]}


def stored_objectives() -> dict[str, Any]:
    """The committed result of `bench_objectives`."""
    return dict(json.loads((FIGURES / "objectives.json").read_bytes())["parts"]["objectives"])


def comparison(report: dict[str, Any]) -> dict[str, dict[str, str]]:
    """The table's cells, for each contestant."""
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
