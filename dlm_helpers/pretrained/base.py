"""The published model under a run's adapters: recording which it is, and finding it again."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ..common.hub import is_hub_name
from ..transformer.fast.compiled import cache_folder
from .published import Published, load_published, read_without_weights


@dataclass(frozen=True)
class Base:
    name: str  # on the hub, or else a folder's. A run of an earlier version has the folder's whole path
    revision: str | None  # the hub's commit
    fingerprint: str

    @classmethod
    def of(cls, source: str, published: Published) -> "Base":
        base = cls(source, published.revision, whole_fingerprint(published.network))
        if is_hub_name(source):
            return base
        base.moved_to(source).remember()
        return replace(base, name=published.name)

    @property
    def note(self) -> Path:
        """The file that says where this machine has these weights. A run may be shared, so it holds no path."""
        return cache_folder() / "bases" / hashlib.sha256(self.fingerprint.encode()).hexdigest()[:24]

    def remember(self) -> None:
        with suppress(OSError):  # without it, `load` asks for the folder
            self.note.parent.mkdir(parents=True, exist_ok=True)
            self.note.write_bytes(os.fsencode(self.name))

    def moved_to(self, source: str | os.PathLike[str]) -> "Base":
        return Base(lasting_name(source), None, self.fingerprint)

    def source(self) -> str:
        noted = os.fsdecode(self.note.read_bytes()) if self.note.is_file() else self.name
        for name in (self.name, noted):
            if is_hub_name(name) or (Path(name).is_absolute() and Path(name).is_dir()):
                return name
        raise FileNotFoundError(f"these adapters need their base model, which is not in {noted}; give base=")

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
        if Path(self.name).is_absolute() and Path(self.name).is_dir():
            self.remember()
        return published


def lasting_name(source: str | os.PathLike[str]) -> str:
    return str(source if is_hub_name(source) else Path(source).expanduser().resolve())


def whole_fingerprint(network: nn.Module) -> str:
    """Of every weight, rounded to bf16, so that a copy in another precision is the same model."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().to("cpu", torch.bfloat16).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
