"""Batches of prompts and answers, a task's or a user's. Only the answer is scored."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..diffusion.batch import Batch
from ..records.cache import TokenCache
from ..records.splits import report_left_out
from ..tasks.base import SPLITS, Example, task
from ..text.tokenizer import Tokenizer
from .data import ROWS_AT_ONCE, TOKENS_AT_ONCE, Rows, padded_batch, seeded_generator
from .grids import grid_batch
from .recipe import OPENING_TOKENS, Recipe

SORTED_BATCHES = 8  # this many are drawn as one pool and sorted by length, which saves most of the padding
VALIDATION_ROWS = 128
SAMPLE_TOKENS = 2**21
VALIDATION_TOKENS = 2400  # for a published model


def answer_batch(rows: Rows, recipe: Recipe, tokenizer: Tokenizer, budget: int) -> Batch:
    """Batch rows with extra end tokens after each answer, so that a denoiser cannot count its masks."""

    def ends(given: int, answer: int) -> int:
        if recipe.causal or recipe.in_place:
            return 0
        wanted = -(given + answer) % recipe.block_size if recipe.method.attention == "block" else budget - answer
        return min(wanted, recipe.context - given - answer)

    return padded_batch(
        [(given, own + [tokenizer.end_id] * ends(len(given), len(own))) for given, own in rows], tokenizer
    )


def slice_of_pool(number: int, size: int) -> slice:
    """Return where batch `number` lies in its pool of sorted rows. Long and short batches alternate."""
    first = number * 3 % SORTED_BATCHES * size
    return slice(first, first + size)


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return torch.randperm(count, generator=seeded_generator("epoch", seed, epoch)).numpy()


def draw_share_of_budget(seed: int, number: int) -> float:
    """Draw the share of the longest answer that a batch is padded to. Half of all batches get the whole."""
    return min(1.0, 2 * float(torch.rand((), generator=seeded_generator("budget", seed, number))))


class TaskData:
    """Makes batches of a synthetic task, with fresh examples at every step."""

    keys: Sequence[int] | np.ndarray = ()

    def __init__(self, recipe: Recipe, name: str, given: Tokenizer | None = None) -> None:
        self.recipe = recipe
        self.task = task(name)
        self.budget = self.task.max_new_tokens
        if self.task.cells and recipe.vocab_size != 260:
            raise ValueError(f"the {name} task needs one token for each cell, so vocab_size must be 260")
        self._sample = self.task.examples(self.task.sample_size, "train", seed=-1)
        texts = [text for example in self._sample for text in (example.prompt, example.answer)]
        self.tokenizer = given or Tokenizer.train(texts, recipe.vocab_size, self.task.split_digits)
        held_out = self._rows(self.task.examples(128, "validation"))
        self.validation = [self._batch(held_out[at : at + ROWS_AT_ONCE], 1.0) for at in range(0, 128, ROWS_AT_ONCE)]
        self.description = {
            "source": f"the {name} task",
            "sha256": hashlib.sha256("\0".join(texts).encode()).hexdigest(),
        }
        self._pool: tuple[int, Rows, list[Example]] = (-1, [], [])

    def _rows(self, examples: Sequence[Example]) -> Rows:
        return self._by_length(examples)[0]

    def _by_length(self, examples: Sequence[Example]) -> tuple[Rows, list[Example]]:
        """Tokenize examples, and return their rows and the examples themselves, both sorted by length."""
        tokenizer = self.tokenizer
        prompts = tokenizer.encode_documents([self.task.prepare(example.prompt) for example in examples])
        answers = tokenizer.encode_documents([example.answer for example in examples])
        rows = [
            ([tokenizer.start_id, *prompt[:-1], tokenizer.reply_id], answer)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        lengths = [len(given) + len(answer) for given, answer in rows]
        if (longest := max(lengths)) > self.recipe.context:
            raise ValueError(f"an example has {longest} tokens, more than the context of {self.recipe.context}")
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        return [rows[index] for index in order], [examples[index] for index in order]

    def _batch(self, rows: Rows, share_of_budget: float) -> Batch:
        batch = answer_batch(rows, self.recipe, self.tokenizer, int(share_of_budget * self.task.max_new_tokens))
        return grid_batch(batch, self.task, self.tokenizer) if self.recipe.in_place else batch

    def _openings(self, number: int) -> Batch:
        """Return a batch for one of `opening_steps`: twice the rows, with their answers cut short."""
        examples = self.task.examples(2 * self.recipe.batch_size, "train", seed=-2 - (self.recipe.seed << 32) - number)
        return padded_batch([(given, own[:OPENING_TOKENS]) for given, own in self._rows(examples)], self.tokenizer)

    def batch(self, number: int) -> Batch:
        if number < self.recipe.opening_steps * self.recipe.accumulate:
            return self._openings(number)
        return self._batch(self._drawn(number)[0], draw_share_of_budget(self.recipe.seed, number))

    def examples(self, number: int) -> list[Example]:
        """Return the examples in batch `number`."""
        return self._drawn(number)[1]

    def _drawn(self, number: int) -> tuple[Rows, list[Example]]:
        size = self.recipe.batch_size
        pool = number // SORTED_BATCHES
        if self._pool[0] != pool:
            examples = self.task.examples(size * SORTED_BATCHES, "train", seed=(self.recipe.seed << 32) + pool)
            self._pool = (pool, *self._by_length(examples))
        _, rows, examples = self._pool
        return rows[slice_of_pool(number, size)], examples[slice_of_pool(number, size)]

    def sample_output(self) -> torch.Tensor:
        return torch.tensor([token for _, answer in self._rows(self._sample) for token in answer])


class PairData:
    """Makes batches of a fixed set of pairs, from their cache. A pair longer than the context is left out."""

    keys: Sequence[int] | np.ndarray = ()

    def __init__(
        self, recipe: Recipe, cache: TokenCache, description: dict[str, Any], read: Callable[[], list[Example]]
    ) -> None:
        """Keep the pairs that fit. `read` gives the training split as text, and is called only if a loss asks."""
        self.recipe = recipe
        self.tokenizer = cache.tokenizer
        self._examples = lru_cache(read)
        self.tokens = cache.tokens("train")
        every = cache.rows("train")
        self._offsets = every[:, 0]
        held_out = cache.rows("validation")
        self.rows, fitting = (rows[rows[:, 2] <= recipe.context] for rows in (every, held_out))  # by whole length
        if 2 * len(self.rows) < len(every) or not len(fitting):
            raise ValueError(
                f"most pairs of {description['source']} are longer than the context of {recipe.context} tokens; "
                f"context={int(np.quantile(every[:, 2], 0.95, method='higher'))} would hold 95% of them"
            )
        self.sizes = {split: int((cache.rows(split)[:, 2] <= recipe.context).sum()) for split in SPLITS}
        counts = [len(cache.rows(split)) for split in SPLITS]
        too_long = {f"pairs longer than context={recipe.context}": sum(counts) - sum(self.sizes.values())}
        report_left_out(description["source"], too_long)
        if not description["own_splits"] and (share := 1 - counts[0] / sum(counts)) > 2.5 * recipe.held_out:
            print(f"{share:.0%} of the pairs are held out, since many begin with the same request.", file=sys.stderr)
        self.budget = int((self.rows[:, 2] - self.rows[:, 1]).max())
        self.description: dict[str, Any] = description | {"pairs_by_split": counts, "longest_answer": self.budget}
        self.description["left_out"] |= {reason: count for reason, count in too_long.items() if count}
        self.validation = self._validation_batches(cache.tokens("validation"), fitting)

    def _validation_batches(self, tokens: np.ndarray, fitting: np.ndarray) -> list[Batch]:
        recipe = self.recipe
        most = VALIDATION_ROWS
        if recipe.pretrained and not recipe.task:  # a published model is far more expensive to run
            most = max(4, VALIDATION_TOKENS // int(fitting[:, 2].mean()))
        rows = self._read(tokens, fitting[:: -(-len(fitting) // most)])
        at_once = ROWS_AT_ONCE
        if recipe.pretrained:
            at_once = max(1, TOKENS_AT_ONCE // max(len(given) + len(answer) for given, answer in rows))
        return [
            answer_batch(rows[at : at + at_once], recipe, self.tokenizer, self.budget)
            for at in range(0, len(rows), at_once)
        ]

    @staticmethod
    def _read(tokens: np.ndarray, rows: np.ndarray) -> Rows:
        return [
            (tokens[at : at + given].tolist(), tokens[at + given : at + whole].tolist()) for at, given, whole in rows
        ]

    def _pool(self, number: int, size: int) -> np.ndarray:
        """Draw the indices of pool `number`. Fine-tuning goes by epochs, since it may see a pair only once."""
        count = len(self.rows)
        seed = self.recipe.seed
        if not self.recipe.pretrained:
            return torch.randint(count, (size,), generator=seeded_generator("pairs", seed, number)).numpy()
        draws = range(number * size, (number + 1) * size)
        return np.array([epoch_order(count, seed, draw // count)[draw % count] for draw in draws])

    def _drawn(self, number: int) -> np.ndarray:
        size = self.recipe.batch_size
        pool: np.ndarray = self.rows[self._pool(number // SORTED_BATCHES, size * SORTED_BATCHES)]
        return pool[pool[:, 2].argsort(kind="stable")][slice_of_pool(number, size)]

    def batch(self, number: int) -> Batch:
        budget = int(draw_share_of_budget(self.recipe.seed, number) * self.budget)
        return answer_batch(self._read(self.tokens, self._drawn(number)), self.recipe, self.tokenizer, budget)

    def examples(self, number: int) -> list[Example]:
        """Return the examples in batch `number`."""
        return [self._examples()[index] for index in self._offsets.searchsorted(self._drawn(number)[:, 0])]

    def sample_output(self) -> torch.Tensor:
        sample = self.rows[:: 1 + len(self.tokens) // SAMPLE_TOKENS]
        return torch.tensor([token for _, answer in self._read(self.tokens, sample) for token in answer])
