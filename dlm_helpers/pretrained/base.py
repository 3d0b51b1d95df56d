"""The published model under a run's adapters: recording which it is, and finding it again."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ..common.hub import is_hub_name
from .published import Published, load_published, read_without_weights


@dataclass(frozen=True)
class Base:
    name: str  # on the hub, or else a folder's whole path
    revision: str | None  # the hub's commit
    fingerprint: str

    @classmethod
    def of(cls, source: str, published: Published) -> "Base":
        return cls(lasting_name(source), published.revision, whole_fingerprint(published.network))

    def moved_to(self, source: str | os.PathLike[str]) -> "Base":
        return Base(lasting_name(source), None, self.fingerprint)

    def source(self) -> str:
        if not (is_hub_name(self.name) or Path(self.name).is_dir()):
            raise FileNotFoundError(f"these adapters need their base model, which is not in {self.name}; give base=")
        return self.name

    def tokenizer_json(self) -> str:
        return read_without_weights(self.source(), self.revision)[0].to_json()

    def load(self, device: torch.device) -> Published:
        """In fp32, so that merging loses nothing."""
        published = load_published(self.source(), device, torch.float32, revision=self.revision)
        if (found := whole_fingerprint(published.network)) != self.fingerprint:
            raise ValueError(
                f"these adapters were trained on another base model: its fingerprint was {self.fingerprint}, and that "
                f"of {self.name} is {found}. Give the right one as base="
            )
        return published


def lasting_name(source: str | os.PathLike[str]) -> str:
    return str(source if is_hub_name(source) else Path(source).expanduser().resolve())


def whole_fingerprint(network: nn.Module) -> str:
    """Of every weight, rounded to bf16, so that a copy in another precision is the same model."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().to("cpu", torch.bfloat16).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
