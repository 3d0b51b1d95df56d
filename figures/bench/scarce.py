"""Scarce data: AR and masked diffusion as models of a few kilobytes of text, each trained for many epochs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlm_helpers.common.downloads import PublicFile
from dlm_helpers.diffusion.batch import Batch, Network
from dlm_helpers.diffusion.objectives import add_masks, token_losses
from dlm_helpers.model.training import train
from dlm_helpers.records.source import Data

from .tables import table

SHAKESPEARE = PublicFile(
    "karpathy/char-rnn",
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e",
    "data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
FOLDER = Path("runs", "scarce")
SIZES = (5_000, 15_000, 45_000)  # bytes, from the start of the text
VALIDATION = slice(50_000, 60_000)
TEST = slice(60_000, 80_000)
SHARED: dict[str, Any] = {"context": 64, "vocab_size": 260, "batch_size": 32}
DRAWS = 16


def dropout_loss(network: Network, batch: Batch, generator: torch.Generator) -> Tensor:
    """Return the next-token loss, where each row has a random share, of up to half, of its input tokens masked."""
    xt, _ = add_masks(batch, torch.rand(len(batch.x0), generator=generator) / 2, generator)
    logits = network(xt, "causal", select=batch.scored.roll(-1, 1))
    return token_losses(logits, batch.x0[batch.scored], batch.mask_id).mean()


METHODS: dict[str, dict[str, Any]] = {
    "AR": {"objective": "ar"},
    "AR with token dropout": {"objective": "ar", "loss": dropout_loss},
    "masked diffusion": {"objective": "mdlm"},
}
GRID = {  # the epochs and the weight decay of each run
    "AR": ((20, 0.3), (35, 0.3), (60, 1.0), (200, 3.0)),
    "AR with token dropout": ((60, 1.0), (200, 1.0)),
    "masked diffusion": ((60, 0.1), (200, 0.1), (600, 0.3)),
}
LARGER_NETWORK = (  # these repeat the middle size of text on the "micro" network
    ("AR", 35, 0.3),
    ("AR", 60, 3.0),
    ("AR with token dropout", 60, 1.0),
    ("masked diffusion", 600, 0.3),
)


def scarce_run(
    size: int, method: str, epochs: int, weight_decay: float, device: str | None, network: str = "nano"
) -> dict[str, Any]:
    """Train one model, or continue it, and score the weights that were best on the validation text."""
    text = SHAKESPEARE.read()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, part in ((size, slice(size)), ("validation", VALIDATION), ("test", TEST)):
        (FOLDER / f"{name}.txt").write_bytes(text[part])
    data = Data(FOLDER / f"{size}.txt", validation=FOLDER / "validation.txt", test=FOLDER / "test.txt")
    out = FOLDER / network / f"{size}-{method.replace(' ', '-')}-{epochs}-{weight_decay}"
    settings: dict[str, Any] = SHARED | METHODS[method] | {"positions": size * epochs, "weight_decay": weight_decay}
    model = train(data, size=network, out=out, device=device, progress=False, **settings)
    training = model.training
    per_step = training["positions"] / training["steps"]
    return {
        "bytes": size,
        "method": method,
        "epochs": epochs,
        "weight_decay": weight_decay,
        "positions": training["positions"],
        "curve": [[round(point["step"] * per_step), round(point["bits_per_byte"], 4)] for point in training["curve"]],
        "validation": model.bits_per_byte(text[VALIDATION].decode(), draws=DRAWS),
        "test": model.bits_per_byte(text[TEST].decode(), draws=DRAWS),
    }


def bench_scarce(device: str | None) -> dict[str, Any]:
    return {
        "runs": [scarce_run(size, name, *each, device) for size in SIZES for name in GRID for each in GRID[name]],
        "larger_network": [scarce_run(SIZES[1], *each, device, "micro") for each in LARGER_NETWORK],
    }


def best_run(runs: list[dict[str, Any]], **wanted: Any) -> dict[str, Any]:
    """Return the run with the lowest validation loss, among those that have the `wanted` values."""
    return min((run for run in runs if wanted.items() <= run.items()), key=lambda run: run["validation"])


def best_runs(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each method's best run, by the size of the text and of the network."""
    return {
        f"{size // 1000} kB{note}": {name: best_run(report[part], bytes=size, method=name) for name in METHODS}
        for part, note in (("runs", ""), ("larger_network", ", larger network"))
        for size in dict.fromkeys(run["bytes"] for run in report[part])
    }


def describe_scarce(report: dict[str, Any]) -> str:
    cell = "{test:.2f} ({epochs:,} epochs, decay {weight_decay:g})"
    rows = {text: {name: cell.format(**run) for name, run in own.items()} for text, own in best_runs(report).items()}
    return table("Test bits/byte", rows)
