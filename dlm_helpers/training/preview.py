"""What was understood of a user's data, to show before a run starts."""

from typing import Any

import numpy as np

from ..records.cache import TokenCache
from ..records.splits import SplitData
from ..records.task import SPLITS

SHOWN = 80  # tokens, of each part of the example
MEANINGS = {"approval": "label (false leaves the row out)"}


def preview(divided: SplitData, cache: TokenCache, description: dict[str, Any], rows: np.ndarray | None = None) -> str:
    """`rows` are the training pairs that fit the context, if the data is pairs. What was left out is told earlier."""
    lines = [f"Read {description['source']} as {'text' if rows is None else 'pairs'}."]
    if columns := description["columns"]:
        found = (f"{MEANINGS.get(part, part)} from {column!r}" for part, column in columns.items())
        lines.append(f"  Columns: {', '.join(found)}")

    for split in SPLITS:
        origin = "your own" if split in divided.own_splits else "held out of the training data"
        if rows is None:
            size = f"{len(cache.tokens(split)):,} tokens"
        else:
            size = f"{len(rows if split == 'train' else cache.rows(split)):,} pairs"
        lines.append(f"  {split.capitalize()}: {size}" + ("" if split == "train" else f", {origin}"))

    show = cache.tokenizer.show
    tokens = cache.tokens("train")
    if rows is None:
        return "\n".join([*lines, f"  The model learns to write: {show(tokens[:SHOWN].tolist())!r}..."])
    start, given, whole = rows[0]
    prompt = tokens[start : start + given].tolist()
    answer = tokens[start + given : start + whole].tolist()
    lines.append(f"  The model reads: {'...' if len(prompt) > SHOWN else ''}{show(prompt[-SHOWN:])!r}")
    lines.append(f"  It learns to write: {show(answer[:SHOWN])!r}{'...' if len(answer) > SHOWN else ''}")
    return "\n".join(lines)
