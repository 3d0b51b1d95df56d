"""Saves, finds and loads drafters. `data/README.md` gives the format."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..common.files import read_json, write_atomically
from ..common.shipped import DRAFTERS
from ..text import Tokenizer
from ..training.checkpoint import from_fields, newer_format, read_weights, shapes_of
from ..training.state import DRAFTER_RUN
from ..transformer import Transformer
from .network import Drafter, DrafterConfig

DRAFTER_CONFIG, DRAFTER_WEIGHTS = DRAFTER_RUN.files
FORMAT = 3  # format 2 has no pointer and always has taps; in format 1, the matrices are also in fp16
SCALE = ".scale"


class Target(NamedTuple):
    """Holds the frozen model that a drafter drafts for."""

    name: str
    network: Transformer
    tokenizer: Tokenizer
    fingerprint: str  # a published model's covers only its last layer, which is enough to find its drafter
    whole_fingerprint: Callable[[], str]


def matrix_names(drafter: Drafter) -> list[str]:
    return [name for name, weight in drafter.named_parameters() if weight.ndim == 2]


def stored_weights(drafter: Drafter) -> dict[str, Tensor]:
    """Return the weights to store: matrices in int8 with a scale for each row, and the rest in fp16."""
    own = drafter.state_dict()
    weights = {name: each.half() if each.is_floating_point() else each for name, each in own.items()}
    for name in matrix_names(drafter):
        scale = own[name].abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
        weights |= {name: (own[name] / scale).round().to(torch.int8), name + SCALE: scale}
    return {name: each.cpu() for name, each in weights.items()}


def read_drafter_weights(path: Path, drafter: Drafter, version: int) -> dict[str, Tensor]:
    shapes = shapes_of(drafter)
    scaled = matrix_names(drafter) if version > 1 else []
    weights = read_weights(path, shapes | {name + SCALE: (shapes[name][0], 1) for name in scaled})
    for name in scaled:
        weights[name] = weights[name] * weights.pop(name + SCALE)
    return weights


def save_drafter(drafter: Drafter, target: Target, record: dict[str, Any], folder: Path) -> None:
    target_record = {"name": target.name, "fingerprint": target.fingerprint, "whole": target.whole_fingerprint()}
    config = {"format": FORMAT, "target": target_record, "network": asdict(drafter.config), **record}
    write_atomically(folder / DRAFTER_WEIGHTS, safetensors.torch.save(stored_weights(drafter)))
    write_atomically(folder / DRAFTER_CONFIG, json.dumps(config, indent=1).encode() + b"\n")


def matches_target(record: dict[str, str], target: Target) -> bool:
    """Return whether a drafter's record of its model describes `target`. Formats 1 and 2 have no `whole` hash."""
    same = record["fingerprint"] == target.fingerprint
    return same and ("whole" not in record or record["whole"] == target.whole_fingerprint())


def load_drafter(folder: Path, target: Target) -> Drafter:
    stored = read_json(path := folder / DRAFTER_CONFIG)
    if (version := stored.get("format", 1)) not in (1, 2, FORMAT):
        raise newer_format(version, path, FORMAT)
    try:
        drafter = Drafter(from_fields(DrafterConfig, stored["network"]), seed=None)
        name = stored["target"]["name"]
        fits = matches_target(stored["target"], target)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if not fits:
        raise ValueError(
            f"the drafter in {folder} was trained for {name}, whose weights are not those of {target.name}"
        )
    drafter.load_state_dict(read_drafter_weights(folder / DRAFTER_WEIGHTS, drafter, version))
    return drafter.requires_grad_(False)


def find_drafter(source: str | os.PathLike[str]) -> Path:
    """Return a drafter's folder. A string that is exactly a shipped drafter's name means that one."""
    names = sorted(folder.name for folder in DRAFTERS.iterdir())
    folder = DRAFTERS / source if source in names else Path(source).expanduser()
    if not (folder / DRAFTER_CONFIG).is_file():
        raise FileNotFoundError(f"{folder} is neither a drafter's folder nor a shipped drafter ({', '.join(names)})")
    return folder


def shipped_drafter(target: Target) -> Path | None:
    """Find a published model's drafter by its weights, so that a copy of the model under another name has it too."""
    paths = DRAFTERS.glob(f"*/{DRAFTER_CONFIG}")
    return next((path.parent for path in paths if matches_target(read_json(path)["target"], target)), None)
