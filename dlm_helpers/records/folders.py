"""Choosing the files of a folder that are data, and the split that each belongs to."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..common.hub import import_tqdm_quietly
from ..tasks.base import SPLITS
from ..text.files import NotText, opened_text, plain_suffix
from .tables import READERS

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.I)
UNREADABLE = {".xls", ".ods", ".doc", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".7z", ".zst"}


def is_table(path: Path) -> bool:
    return plain_suffix(path) in READERS


def is_binary(path: Path) -> bool:
    if is_table(path):
        return False
    if {path.suffix.lower(), plain_suffix(path)} & UNREADABLE:
        return True
    try:
        with opened_text(path):
            return False
    except NotText:
        return True


def matching_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the files that match any pattern, sorted by path. A pattern may also be one file's path."""
    found: set[Path] = set()
    for pattern in patterns:
        exact = Path(pattern).expanduser()
        files = set() if exact.is_absolute() else set(filter(Path.is_file, folder.rglob(pattern)))
        if (folder / exact).is_file():
            files.add(folder / exact)
        if not files:
            raise FileNotFoundError(f"no file in {folder} matches {pattern!r}")
        found |= files
    return sorted(found)


def data_files(folder: Path, patterns: Sequence[str], left_out: Counter[str]) -> list[Path]:
    """Return a folder's tables, or its text files if it has no tables. Count the others in `left_out`."""
    every = matching_files(folder, patterns or ["*"])
    if not patterns:
        left_out["links to folders"] += sum(path.is_symlink() and path.is_dir() for path in folder.rglob("*"))
    inside = {path: path.relative_to(folder).parts if path.is_relative_to(folder) else () for path in every}
    shown = [path for path in every if not any(re.match(r"\.[^.]|~\$", part) for part in inside[path])]
    left_out["hidden files"] += len(every) - len(shown)
    readable = [path for path in shown if not is_binary(path)]
    left_out["files that are neither text nor tables"] += len(shown) - len(readable)

    plain = [path for path in readable if not ABOUT_THE_DATA.fullmatch(path.name)]
    if not (tables := list(filter(is_table, plain))):
        return readable
    if other := next((path for path in plain if not is_table(path)), None):
        raise ValueError(
            f"{folder} holds both tables ({tables[0].name}) and other files ({other.name}). Choose with "
            f"dlm.Data(..., files='*{tables[0].suffix}'), or --files"
        )
    left_out["files that describe the data"] += len(readable) - len(plain)
    return tables


def splits_named_in(name: str) -> list[str]:
    """Return the splits that a name or a path mentions, in the words that `datasets` knows, test first."""
    import_tqdm_quietly()
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    words = re.split(f"[{NON_WORDS_CHARS}/]", name.lower())
    return [split for split in reversed(SPLITS) if set(words) & set(SPLIT_KEYWORDS[split])]


def split_of_path(name: str) -> str | None:
    """Return the split that a path names, if any. The file's own name counts before its folder's."""
    for part in reversed(name.split("/")):
        if len(named := splits_named_in(part)) > 1:
            raise ValueError(
                f"{name} may belong to {' or '.join(named)}; rename it, or list the training files as files=[...]"
            )
        if named:
            return named[0]
    return None


def relative_name(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Group files by the split that their paths name.

    Text files are grouped only if all of them name a split, since any source tree has files called test.
    """
    names = {path: relative_name(path, folder) for path in files}
    data = [path for path in files if not ABOUT_THE_DATA.fullmatch(path.name)]
    if len(data) < 2 or not all(is_table(path) or splits_named_in(names[path]) for path in data):
        return {"train": files}
    splits = {path: split_of_path(names[path]) or "train" for path in files}
    if len({splits[path] for path in data}) == 1:
        return {"train": files}
    return {split: [path for path in files if splits[path] == split] for split in dict.fromkeys(splits.values())}


def without_unnamed(folder: Path, found: dict[str, list[Path]], left_out: Counter[str]) -> dict[str, list[Path]]:
    """Leave out the tables that name no split, if others are named for training. They may hold all the rows."""
    tables = list(filter(is_table, found.get("train", ())))
    named = [path for path in tables if "train" in splits_named_in(relative_name(path, folder))]
    if not named:
        return found
    left_out.update(f"the file {path.name!r}, which names no split" for path in tables if path not in named)
    return found | {"train": named}
