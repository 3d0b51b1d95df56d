"""Results as JSON Lines: one measurement to a row, with all that is needed to identify its run."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..common.files import write_atomically
from ..model import Model
from ..text.corpus import Corpus

ROWS_SUFFIX = "_rows.jsonl"


def data_hash(data: object) -> str:
    """Hash a corpus, a model's training data, or any texts, examples or tensor."""
    if isinstance(data, Model):
        return str(data.training["data"]["sha256"])
    if isinstance(data, Corpus):
        return data.sha256
    return hashlib.sha256(repr(data.tolist() if isinstance(data, Tensor) else data).encode()).hexdigest()


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(row, default=str) + "\n" for row in rows).encode())


def gather(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the rows of every notebook run under `folder`, for `pandas.DataFrame`. `run` is each one's folder."""
    root = Path(folder).expanduser()
    rows = []
    if not (files := sorted(root.rglob(f"*{ROWS_SUFFIX}"))):
        raise FileNotFoundError(f"there is no *{ROWS_SUFFIX} under {root}")
    for path in files:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                rows += [{"run": path.parent.relative_to(root).as_posix(), **json.loads(line)}] if line.strip() else []
            except (TypeError, ValueError):
                raise ValueError(f"line {number} of {path} is not a row of results in UTF-8 JSON") from None
    return rows
