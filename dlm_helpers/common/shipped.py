"""Where the shipped notebooks and checkpoints are, in a checkout or an installed wheel, and where the cache is."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = not (PACKAGE / "_shipped").is_dir()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_shipped"
NOTEBOOKS = ROOT / "notebooks"
FIGURES = ROOT / "figures"
CHECKPOINTS = ROOT / "data" / "checkpoints"
DRAFTERS = ROOT / "data" / "drafters"
DRAFTED_CHECKPOINTS = {"calls": "calls-ar"}  # such a name means that checkpoint, with the drafter of the name
PRESETS = ("quick", "default", "full")


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    """Return a checkpoint's folder. A string that is a shipped name means that one; `./name` or a `Path` does not."""
    names = sorted([*(folder.name for folder in CHECKPOINTS.glob("*") if folder.is_dir()), *DRAFTED_CHECKPOINTS])
    if isinstance(source, str) and source in names:
        return CHECKPOINTS / DRAFTED_CHECKPOINTS.get(source, source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"expected a checkpoint's name or folder, not {type(source).__name__}")
    if not (folder := Path(source).expanduser()).is_dir():
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is neither a folder nor a shipped checkpoint ({', '.join(names)}), "
            "nor a hub name such as 'owner/model'"
        )
    return folder


def cache_folder() -> Path:
    if chosen := os.environ.get("DLM_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlm_helpers"
