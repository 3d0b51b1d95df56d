"""From a recipe's data to batches. A batch depends only on the seed and its number, so a run resumes exactly."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ..diffusion.batch import Batch
from ..records.cache import token_cache
from ..records.source import Data, Item
from ..records.splits import SPLITS, SplitData
from ..tasks import Task, task
from ..text.corpus import stdlib_corpus
from ..text.tokenizer import Tokenizer
from .data import batches_of, generator_for
from .pairs import PairData, TaskData
from .recipes import Recipe

VALIDATION_TOKENS = 16_384
SAMPLE_TOKENS = 2**22  # the most that the n-gram table is counted from


class TrainingData(Protocol):
    tokenizer: Tokenizer
    description: dict[str, Any]  # the source and its hash
    validation: list[Batch]

    def batch(self, number: int) -> Batch: ...

    def sample_output(self) -> torch.Tensor:
        """A long run of the training tokens that a model learns to write."""


class TextData:
    """Random windows of a corpus, with the end token between documents."""

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, tokens: np.ndarray, held_out: list[Any], description: dict[str, Any]
    ) -> None:
        """`held_out` has an array of tokens for each document."""
        self.recipe, self.tokenizer, self.tokens = recipe, tokenizer, tokens
        places = [(each, at) for each in held_out for at in range(0, len(each), recipe.context - 1)]
        wanted = VALIDATION_TOKENS // (16 if recipe.pretrained else 1)  # a published model is far dearer to run
        rows = [
            ([tokenizer.start_id], list(map(int, each[at : at + recipe.context - 1])))
            for each, at in places[:: max(1, len(places) * recipe.context // wanted)]
        ]
        self.validation, self.description = batches_of(rows, tokenizer), description | {"tokens": len(tokens)}

    def batch(self, number: int) -> Batch:
        rows, length, tokenizer = self.recipe.batch_size, self.recipe.context, self.tokenizer
        if number % 8 == 7:  # a full-attention model must meet short texts too
            rows, length = rows * 4, length // 4
        length, generator = max(2, min(length, len(self.tokens))), generator_for("text", self.recipe.seed, number)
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


class TaskSplits(SplitData):
    """A finite task's examples as pairs, in the task's own splits."""

    def __init__(self, chosen: Task, held_out: float) -> None:
        examples = [(split, example) for split in SPLITS for example in chosen.every_example(split)]
        self.splits = [split for split, _ in examples]
        super().__init__(Data([vars(example) for _, example in examples]), held_out)

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        return zip(self.splits, self.data.read(Counter()), strict=True)


def cached_data(
    recipe: Recipe, given: Tokenizer | None, divided: SplitData, name: str, show_progress: bool
) -> TrainingData:
    if given:
        given = given.for_pairs() if divided.pairs else given.for_text()
    cache = token_cache(divided, recipe.vocab_size, given, show_progress)
    description = {"source": name, "sha256": divided.sha256, "left_out": dict(+divided.left_out)}
    if divided.pairs:
        return PairData(recipe, cache, description)
    return TextData(recipe, cache.tokenizer, cache.tokens("train"), [cache.tokens("validation")[:-1]], description)


def training_data(
    recipe: Recipe, given: Tokenizer | None = None, data: Data | None = None, show_progress: bool = False
) -> TrainingData:
    """With the `given` tokenizer, or one learned from the data. `data` stands in for the recipe's `file`."""
    if recipe.task and (chosen := task(recipe.task)).finite:
        return cached_data(recipe, given, TaskSplits(chosen, recipe.held_out), f"the {chosen.name} task", show_progress)
    if recipe.task:
        return TaskData(recipe, recipe.task, given)
    if recipe.file is None:
        return stdlib_data(recipe, given and given.for_text())
    data = data or Data(Path(recipe.file))
    return cached_data(recipe, given, SplitData(data, recipe.held_out), data.name, show_progress)
