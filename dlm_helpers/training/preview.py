"""What was understood of a user's data, to show before a run starts."""

import sys

from ..common.terminal import harmless
from ..records.cache import TokenCache
from ..records.source import Data
from ..records.splits import SplitData
from ..records.task import SPLITS
from .pairs import PairData

SHOWN_TOKENS = 80  # of each part of the example
SHOWN_FILES = 5


def origin_of_split(divided: SplitData, split: str) -> str:
    if split != "train" and split not in divided.own_splits:
        return ", held out of the training data"
    names = divided.data._file_names.get(split, [])
    more = f" and {len(names) - SHOWN_FILES:,} more files" if len(names) > SHOWN_FILES else ""
    return f", from {', '.join(names[:SHOWN_FILES])}{more}" if names else ""


def preview(divided: SplitData, cache: TokenCache, name: str, pairs: PairData | None) -> str:
    """What was left out has been told already."""
    lines = [f"Read {name} as {'pairs of a prompt and an answer' if pairs else 'text'}."]
    if columns := divided.data._columns:
        lines.append("  Columns: " + ", ".join(f"{part} from {column!r}" for part, column in columns.items()))
    for split in SPLITS:
        size = f"{pairs.sizes[split]:,} pairs" if pairs else f"{len(cache.tokens(split)):,} tokens"
        lines.append(f"  {split.capitalize()}: {size}{origin_of_split(divided, split)}")

    show = cache.tokenizer.show
    tokens = cache.tokens("train")
    start, given, whole = pairs.rows[0] if pairs else (0, 0, SHOWN_TOKENS + 1)
    prompt = tokens[start : start + given].tolist()
    answer = tokens[start + given : start + whole].tolist()
    if prompt:
        lines.append(
            f"  The model reads: {'...' if len(prompt) > SHOWN_TOKENS else ''}{show(prompt[-SHOWN_TOKENS:])!r}"
        )
    lines.append(f"  It learns to write: {show(answer[:SHOWN_TOKENS])!r}{'...' if len(answer) > SHOWN_TOKENS else ''}")
    return "\n".join(lines)


def show_once(data: Data, text: str) -> None:
    """A twin reads the same data again."""
    if text not in data._shown:
        print(harmless(text), file=sys.stderr)
        data._shown.add(text)
