"""A run's folder: the state that resumes it, saved as one file, and the checks that protect what is there."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..common.files import read_tensors, write_tensors
from .checkpoint import CONFIG, FORMAT, NGRAMS, RESUME, TOKENIZER, WEIGHTS, newer_format
from .optimizer import Optimizer

OVERWRITE_ADVICE = "Choose another folder, or replace it with overwrite=True (--overwrite)."


def require_same_run(stored: dict[str, Any], identity: dict[str, Any], folder: Path) -> None:
    """Raise an error unless `identity` agrees with every setting of the `stored` one."""
    identity = json.loads(json.dumps(identity))  # as it would be stored
    changes = [
        f"{name} was {value!r} and is now {identity.get(name)!r}"
        for name, value in stored.items()
        if value != identity.get(name)
    ]
    if changes:
        raise ValueError(f"{folder} holds a different run: {'; '.join(changes)}. {OVERWRITE_ADVICE}")


def read_run(path: Path, copy: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a resume file."""
    tensors, metadata = read_tensors(path, copy)
    if "run" not in metadata:
        raise ValueError(f"{path} does not describe a training run")
    header = json.loads(metadata["run"])
    if header["format"] != FORMAT:
        raise newer_format(header["format"], path)
    return tensors, header


def stored_identity(folder: Path) -> dict[str, Any]:
    """Return the identity of the run in `folder`, or an empty dictionary if it has none."""
    return read_run(folder / RESUME, copy=False)[1]["identity"] if (folder / RESUME).exists() else {}


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    positions: int = 0  # tokens run through the network, noisy copies included: the measure of compute
    best_step: int = 0
    curve: list[dict[str, float]] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)  # the hardware and precision of the latest steps


class Budget(NamedTuple):
    """Holds the limit that ends a run, in one of three units."""

    steps: int | None = None
    minutes: float | None = None
    positions: int | None = None

    def share_spent(self, progress: Progress) -> float:
        if self.positions:
            return min(1.0, progress.positions / self.positions)
        if self.minutes:
            return min(1.0, progress.seconds / 60 / self.minutes)
        return min(1.0, progress.steps / (self.steps or 1))


@dataclass
class RunState:
    """Holds all that a run needs to continue exactly."""

    identity: dict[str, Any]  # the recipe, with the data's hash in place of its path
    network: Any  # the backbone, an encoder or a drafter
    optimizer: Optimizer
    progress: Progress = field(default_factory=Progress)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights at the lowest point of the held-out curve
    private: dict[str, Tensor] = field(default_factory=dict)  # what reveals the data, so no shared file has it
    pools: dict[str, dict[str, Tensor]] = field(
        default_factory=dict
    )  # the rollouts under way, for each batch of a step

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        groups = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict(), "best": self.best}
        groups |= {"private": self.private} | {f"pool {part}": pool for part, pool in self.pools.items()}
        tensors = {f"{group}/{name}": tensor.cpu() for group, named in groups.items() for name, tensor in named.items()}
        return tensors, {"format": FORMAT, "identity": self.identity, "progress": asdict(self.progress)}

    def save(self, folder: Path) -> None:
        tensors, header = self.snapshot()
        write_tensors(folder / RESUME, tensors, {"run": json.dumps(header)})

    def resume(self, folder: Path, products: Sequence[str]) -> None:
        """Restore the run in `folder`, if it has one. Any other run or checkpoint there is an error."""
        if not (folder / RESUME).exists():
            if found := [name for name in products if (folder / name).exists()]:
                raise FileExistsError(
                    f"{folder} holds {found[0]}, but no {RESUME} to continue from. {OVERWRITE_ADVICE}"
                )
            return
        self.restore(*read_run(folder / RESUME), folder)

    def restore(self, tensors: dict[str, Tensor], header: dict[str, Any], folder: Path) -> None:
        require_same_run(header["identity"], self.identity, folder)
        groups: dict[str, dict[str, Tensor]] = {"network": {}, "optimizer": {}, "best": {}, "private": {}}
        for label, tensor in tensors.items():
            group, name = label.split("/")
            groups.setdefault(group, {})[name] = tensor
        self.network.load_state_dict(groups["network"])
        self.optimizer.load_state_dict(groups["optimizer"])
        self.progress = Progress(**header["progress"])
        self.best = groups["best"]
        self.pools = {name.removeprefix("pool "): pool for name, pool in groups.items() if name.startswith("pool ")}


class RunKind(NamedTuple):
    """Describes the files of a model's run or a drafter's, by which its folder is recognised."""

    name: str
    files: tuple[str, ...]  # what it produces; the first file describes the others
    mark: str  # a key of that file, which no other program's has


MODEL_RUN = RunKind("model", (CONFIG, WEIGHTS, TOKENIZER, NGRAMS), mark="recipe")
DRAFTER_RUN = RunKind("drafter", ("drafter.json", "drafter.safetensors"), mark="target")


def has_mark(folder: Path, kind: RunKind) -> bool | None:
    """Return whether `folder` has our description of a run of this kind, or None if that file is absent or damaged."""
    path = folder / kind.files[0]
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    return content.keys() >= {"format", kind.mark} if isinstance(content, dict) else None


def resumable_kind(folder: Path) -> RunKind | None:
    """Return the kind of run whose state is saved in `folder`, or None if no state there can be read."""
    try:
        with safe_open(folder / RESUME, "pt") as file:
            header = json.loads((file.metadata() or {}).get("run", "{}"))
    except (OSError, SafetensorError, json.JSONDecodeError):
        return None
    if not (isinstance(header, dict) and header.get("format") == FORMAT and header.get("identity")):
        return None
    return MODEL_RUN if "objective" in header["identity"] else DRAFTER_RUN


def foreign_file_error(folder: Path, name: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds {name}, which no run of this package wrote or can read, so it is never replaced. "
        "Choose another folder."
    )


def require_own_folder(folder: Path, kind: RunKind) -> None:
    """Raise an error if a run of this kind would replace another kind's files, or another program's.

    This holds even under `overwrite`. Unrelated files may stand beside a run.
    """
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; choose a folder")
    resumable = resumable_kind(folder)
    marks = {each: has_mark(folder, each) for each in (MODEL_RUN, DRAFTER_RUN)}
    if (folder / RESUME).exists() and not resumable and not any(marks.values()):
        raise foreign_file_error(folder, RESUME)
    for other, mark in marks.items():
        found = [name for name in other.files if (folder / name).exists()]
        ours = mark or (mark is None and resumable == other)
        if found and not ours:
            raise foreign_file_error(folder, found[0])
        if other != kind and ours:
            raise FileExistsError(f"{folder} holds a {other.name}; a {kind.name} needs a folder of its own")


def clear_run(folder: Path, kind: RunKind) -> None:
    """Remove a run's own files, and nothing else. Those that show it to be ours go last."""
    for name in (*reversed(kind.files), RESUME):
        (folder / name).unlink(missing_ok=True)
