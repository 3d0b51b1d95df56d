"""What a run may do to its folder. It replaces only what a run of its own kind wrote."""

from pathlib import Path
from typing import NamedTuple

from ..common.files import read_json
from .checkpoint import CONFIG, NGRAMS, TOKENIZER, WEIGHTS
from .state import RESUME, stored_identity


class RunKind(NamedTuple):
    name: str
    files: tuple[str, ...]  # its products, the first of which describes them
    mark: str  # a key of that file, which no other program's has


MODEL_RUN = RunKind("model", (CONFIG, WEIGHTS, TOKENIZER, NGRAMS), mark="recipe")
DRAFTER_RUN = RunKind("drafter", ("drafter.json", "drafter.safetensors"), mark="target")


def has_mark(folder: Path, kind: RunKind) -> bool | None:
    """None if the file that would have it is absent or damaged."""
    try:
        return read_json(folder / kind.files[0]).keys() >= {"format", kind.mark}
    except (FileNotFoundError, ValueError):
        return None


def resumable_kind(folder: Path) -> RunKind | None:
    """By its saved state, which a run has before it has any product."""
    try:
        return MODEL_RUN if "objective" in stored_identity(folder) else DRAFTER_RUN if stored_identity(folder) else None
    except ValueError:
        return None


def foreign(folder: Path, name: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds {name}, which no run of this package wrote or can read, so it is never replaced. "
        "Choose another folder."
    )


def require_own_folder(folder: Path, kind: RunKind) -> None:
    """Other files may stand beside a run. Another program's model may not, even under `overwrite`."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; choose a folder")
    resumable = resumable_kind(folder)
    if (
        (folder / RESUME).exists()
        and not resumable
        and not any(has_mark(folder, each) for each in (MODEL_RUN, DRAFTER_RUN))
    ):
        raise foreign(folder, RESUME)
    for other in (MODEL_RUN, DRAFTER_RUN):
        mark = has_mark(folder, other)
        found = [name for name in other.files if (folder / name).exists()]
        ours = mark or (mark is None and resumable == other)
        if found and not ours:
            raise foreign(folder, found[0])
        if other != kind and ours:
            raise FileExistsError(f"{folder} holds a {other.name}; a {kind.name} needs a folder of its own")


def clear_run(folder: Path, kind: RunKind) -> None:
    """Remove a run's own files, and nothing else. Those that show it to be ours go last."""
    for name in (*reversed(kind.files), RESUME):
        (folder / name).unlink(missing_ok=True)
