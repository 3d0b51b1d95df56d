"""Turning a recipe's data into batches. A batch depends only on the seed and its number, so a run resumes exactly."""

import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch

from ..common.printing import escape_controls
from ..diffusion.batch import Batch
from ..records.cache import TokenCache, token_cache
from ..records.rows import Pair
from ..records.source import Data
from ..records.splits import SplitData, as_split, task_data
from ..tasks.base import SPLITS, Example, task
from ..text.corpus import stdlib_corpus
from ..text.tokenizer import Tokenizer
from .data import batches_of, seeded_generator
from .pairs import PairData, TaskData
from .recipe import Recipe

VALIDATION_TOKENS = 16_384
SAMPLE_TOKENS = 2**22  # the most that the n-gram table is counted from
SHOWN_TOKENS = 80  # of the prompt and of the answer, in the preview
SHOWN_FILES = 5


class TrainingData(Protocol):
    """What a trainer needs of its data: `TextData`, `PairData` or `TaskData`."""

    tokenizer: Tokenizer
    description: dict[str, Any]  # the source and its hash
    validation: list[Batch]
    keys: Sequence[int] | np.ndarray  # the `prompt_key` of a user's training examples

    def batch(self, number: int) -> Batch: ...

    def sample_output(self) -> torch.Tensor:
        """Return a long run of the tokens that a model learns to write, to count n-grams in."""


class TextData:
    """Makes batches of random windows of a corpus, which has the end token between documents."""

    keys: Sequence[int] | np.ndarray = ()

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, tokens: np.ndarray, held_out: list[Any], description: dict[str, Any]
    ) -> None:
        """Take the training `tokens`, and in `held_out` an array of tokens for each validation document."""
        self.recipe = recipe
        self.tokenizer = tokenizer
        self.tokens = tokens
        starts = [(each, at) for each in held_out for at in range(0, len(each), recipe.context - 1)]
        wanted = VALIDATION_TOKENS // (16 if recipe.pretrained else 1)  # a published model is far more expensive to run
        rows = [
            ([tokenizer.start_id], list(map(int, each[at : at + recipe.context - 1])))
            for each, at in starts[:: max(1, len(starts) * recipe.context // wanted)]
        ]
        self.validation = batches_of(rows, tokenizer)
        self.description = description | {"tokens": len(tokens)}

    def batch(self, number: int) -> Batch:
        rows = self.recipe.batch_size
        length = self.recipe.context
        tokenizer = self.tokenizer
        if number % 8 == 7:  # a full-attention model must meet short texts too
            rows = rows * 4
            length = length // 4
        length = max(2, min(length, len(self.tokens)))
        generator = seeded_generator("text", self.recipe.seed, number)
        starts = torch.randint(len(self.tokens) - length + 2, (rows,), generator=generator).numpy()
        text = torch.from_numpy(self.tokens[starts[:, None] + np.arange(length - 1)].astype(np.int64))
        x0 = torch.nn.functional.pad(text, (1, 0), value=tokenizer.start_id)
        return Batch(x0, (torch.arange(length) > 0).repeat(rows, 1), tokenizer.mask_id, tokenizer.end_id)

    def sample_output(self) -> torch.Tensor:
        return torch.from_numpy(self.tokens[:SAMPLE_TOKENS].astype(np.int64))


@lru_cache(maxsize=1)  # twins are trained one after the other
def tokenized(documents: tuple[str, ...], vocab_size: int, given: Tokenizer | None) -> tuple[Tokenizer, np.ndarray]:
    tokenizer = given or Tokenizer.train(documents, vocab_size)
    return tokenizer, np.concatenate([np.array(ids, np.int32) for ids in tokenizer.encode_documents(documents)])


def stdlib_data(recipe: Recipe, given: Tokenizer | None) -> TextData:
    corpus = stdlib_corpus()
    tokenizer, tokens = tokenized(tuple(corpus.train), recipe.vocab_size, given)
    held_out = list(map(tokenizer.encode, corpus.validation))
    return TextData(recipe, tokenizer, tokens, held_out, {"source": corpus.source, "sha256": corpus.sha256})


def training_examples(recipe: Recipe, divided: SplitData) -> list[Example]:
    """Return the training pairs as text, in the cache's order. A task gives its own objects, for its checker."""
    own = {each.prompt.strip(): each for each in task(recipe.task).every_example("train")} if recipe.task else {}
    pairs = (item for split, item in divided if split == "train" and isinstance(item, Pair))
    return [own.get(str(pair.prompt).strip()) or Example(cast(str, pair.prompt), pair.answer) for pair in pairs]


def origin_of_split(divided: SplitData, split: str) -> str:
    if split != "train" and split not in divided.own_splits:
        return ", held out of the training data"
    names = divided.data._file_names.get(split, [])
    more = f" and {len(names) - SHOWN_FILES:,} more files" if len(names) > SHOWN_FILES else ""
    return f", from {', '.join(names[:SHOWN_FILES])}{more}" if names else ""


def preview(divided: SplitData, cache: TokenCache, name: str, pairs: PairData | None) -> str:
    """Describe what was read: the columns, the size of each split, and one example as the model sees it."""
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


def cached_data(
    recipe: Recipe, given: Tokenizer | None, divided: SplitData, name: str, show_progress: bool
) -> TrainingData:
    """Return the batches of parsed data through the token cache, and with `show_progress` print a preview."""
    if given:
        given = given.for_pairs() if divided.pairs else given.for_text()
    cache = token_cache(divided, recipe.vocab_size, given, show_progress)
    description = {
        "source": name,
        "sha256": divided.sha256,
        "left_out": dict(+divided.left_out),
        "columns": {part: str(column) for part, column in divided.data._columns.items()},
        "named_columns": dict(divided.data._named),
        "own_splits": sorted(divided.own_splits),
        "reader": divided.data._reader,
        "has_history": divided.has_history,
    }
    pairs = PairData(recipe, cache, description, partial(training_examples, recipe, divided)) if divided.pairs else None
    if show_progress and (text := preview(divided, cache, name, pairs)) not in divided.data._shown:  # as for a twin
        print(escape_controls(text), file=sys.stderr)
        divided.data._shown.add(text)
    data: TrainingData = pairs or TextData(
        recipe, cache.tokenizer, cache.tokens("train"), [cache.tokens("validation")[:-1]], description
    )
    data.keys = cache.training_keys
    return data


def training_data(
    recipe: Recipe, given: Tokenizer | None = None, data: Data | SplitData | None = None, show_progress: bool = False
) -> TrainingData:
    """Return a recipe's batches, by the `given` tokenizer or a learned one. `data` replaces the recipe's `file`."""
    if recipe.task and (chosen := task(recipe.task)).finite:
        divided = SplitData(task_data(chosen, 0), recipe.held_out)
        return cached_data(recipe, given, divided, f"the {chosen.name} task", show_progress)
    if recipe.task:
        return TaskData(recipe, recipe.task, given)
    if recipe.file is None:
        return stdlib_data(recipe, given and given.for_text())
    divided = as_split(data or Data(Path(recipe.file)), recipe.held_out)
    return cached_data(recipe, given, divided, divided.data.name, show_progress)
