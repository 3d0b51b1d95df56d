"""The README's recipe on a second job: TOPv2's requests and their nested parses.

The rows are those of Hinglish-TOP (Agarwal et al., arXiv 2211.07514; Apache 2.0), from TOPv2 (Chen et al.).
"""

import csv
import json
from pathlib import Path
from typing import Any

from dlm_helpers.common.downloads import PublicFile
from dlm_helpers.drafter.files import DRAFTER_CONFIG
from dlm_helpers.measure.comparison import compare
from dlm_helpers.measure.report import Comparison
from dlm_helpers.model import train, train_drafter
from dlm_helpers.training.recipes import CHAT_MODEL

FILES = [
    PublicFile(
        "google-research-datasets/Hinglish-TOP-Dataset",
        "fdd3998a6573130659bfa1ce4b1ebe698df2bf3a",
        f"Dataset/Human Annotated Data/{split}.tsv",
        sha256,
    )
    for split, sha256 in (
        ("train", "8bcf9a01e467a97195631f1ec9983af27ef9a752b6d8f8537764e81814102360"),
        ("validation", "c713c7fb367713c3a5ed65b727d3d6329dd944f1032e786b06bcaedcf3cdc332"),
        ("test", "9f7bd4f80b15956143b4188a113981735264944ac825d6231b60cc2444533791"),
    )
]
MODEL_MINUTES = 20
DRAFTER_MINUTES = 10
PROMPTS = 200


def topv2_pairs() -> list[dict[str, str]]:
    """Return the three files as one table, which `train` splits as it would a user's."""
    rows = (row for file in FILES for row in csv.DictReader(file.read().decode().splitlines(), dialect="excel-tab"))
    return [{"prompt": row["en_query"], "answer": row["en_parse"]} for row in rows]


def train_job(pairs: list[dict[str, str]], folder: Path, device: str | None) -> dict[str, Any]:
    """Train the model and its drafter, or find them finished in `folder`. Return what each run records."""
    settings: dict[str, Any] = {"pretrained": CHAT_MODEL, "objective": "ar", "lora": 8, "minutes": MODEL_MINUTES}
    model = train(pairs, out=folder / "model", device=device, **settings).training
    train_drafter(folder / "model", pairs, minutes=DRAFTER_MINUTES, out=folder / "drafter", device=device)
    drafter = json.loads((folder / "drafter" / DRAFTER_CONFIG).read_bytes())["training"]
    return {
        name: {"steps": run["steps"], "minutes": run["seconds"] / 60, "threads": run["hardware"]["threads"]}
        for name, run in (("model", model), ("drafter", drafter))
    }


def bench_job(device: str | None, count: int | None = None) -> dict[str, Any]:
    """The runs are kept in `runs/job`, so a second call only races."""
    pairs = topv2_pairs()
    training = train_job(pairs, folder := Path("runs", "job"), device)
    options: dict[str, Any] = {"prompts": count or PROMPTS, "batch_sizes": (), "memory": False, "dtype": "int8"}
    results = compare(folder / "model", pairs, drafter=folder / "drafter", **options).results
    return results | {"training": training}


def describe_job(report: dict[str, Any]) -> str:
    runs = (
        f"The {name} trained for {run['minutes']:.0f} minutes ({run['steps']:,} steps; threads: {run['threads']})."
        for name, run in report["training"].items()
    )
    return f"{' '.join(runs)} {Comparison(report)}"
