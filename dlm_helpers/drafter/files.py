"""A stored drafter. `data/README.md` gives the format."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from ..common.files import read_json, write_atomically
from ..common.shipped import DRAFTERS
from ..pretrained.published import Published
from ..training.checkpoint import FORMAT, from_fields, newer_format, read_weights, shapes_of
from ..training.folders import DRAFTER_RUN
from .network import Drafter, DrafterConfig

DRAFTER_CONFIG, DRAFTER_WEIGHTS = DRAFTER_RUN.files


def save_drafter(drafter: Drafter, target: Published, record: dict[str, Any], folder: Path) -> None:
    weights = {
        name: (each.half() if each.is_floating_point() else each).cpu() for name, each in drafter.state_dict().items()
    }
    target_record = {"name": target.name, "fingerprint": target.fingerprint}
    config = {"format": FORMAT, "target": target_record, "network": asdict(drafter.config), **record}
    write_atomically(folder / DRAFTER_WEIGHTS, safetensors.torch.save(weights))
    write_atomically(folder / DRAFTER_CONFIG, json.dumps(config, indent=1).encode() + b"\n")


def load_drafter(folder: Path, target: Published) -> Drafter:
    stored = read_json(path := folder / DRAFTER_CONFIG)
    if stored.get("format", FORMAT) != FORMAT:
        raise newer_format(stored["format"], path)
    try:
        drafter = Drafter(from_fields(DrafterConfig, stored["network"]), seed=None)
        name = stored["target"]["name"]
        fingerprint = stored["target"]["fingerprint"]
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if fingerprint != target.fingerprint:
        raise ValueError(
            f"the drafter in {folder} was trained for {name}, whose weights are not those of {target.name}"
        )
    drafter.load_state_dict(read_weights(folder / DRAFTER_WEIGHTS, shapes_of(drafter)))
    return drafter.requires_grad_(False)


def shipped_drafter(target: Published) -> Path | None:
    """By the weights, so that a copy of the model under another name has it too."""
    stored = {read_json(path)["target"]["fingerprint"]: path.parent for path in DRAFTERS.glob(f"*/{DRAFTER_CONFIG}")}
    return stored.get(target.fingerprint)
