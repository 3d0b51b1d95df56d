"""What every task provides: seeded examples, and a checker that judges an answer."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

SPLITS = ("train", "validation", "test")
EFFORTS = ("instant", "low", "medium", "high")


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str  # one right answer


Kind = TypeVar("Kind", bound=Example)


def require_example(example: Example, kind: type[Kind]) -> Kind:
    if not isinstance(example, kind):
        raise ValueError(f"expected one of this task's examples, not {type(example).__name__}")
    return example


def split_by(key: str) -> str:
    """The split of everything that shares this key: a tenth of the keys for test, and a tenth for validation."""
    return {0: "test", 1: "validation"}.get(int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) % 10, "train")


class Task(ABC):
    name: str
    max_new_tokens: int  # enough for the longest answer
    sample_size = 5000  # examples enough to train a tokenizer and an n-gram table
    split_digits = False  # whether each digit should be a token of its own
    writes_working = False  # whether `prepare` asks for more working at a higher effort
    temperature = 0.0  # at which the task is scored: above 0 where answers should vary
    cells = 0  # of a grid, whose prompt and answer have one character for each
    finite = False  # whether its examples are a data set, and not an endless stream

    @property
    def spacing(self) -> list[str]:
        """The white space to draw before each cell of a grid."""
        return []

    def prepare(self, prompt: str, effort: str = "high") -> str:
        """The text that a model reads for this prompt. One that it could not read is a `ValueError`."""
        return prompt

    def examples(self, count: int, split: str = "test", seed: int = 0) -> list[Example]:
        """The first `count` examples of the stream for this split and seed."""
        if count < 0:
            raise ValueError(f"count cannot be negative, but is {count}")
        return list(islice(self._stream(self._generator(split, seed), split), count))

    def every_example(self, split: str = "test", seed: int = 0) -> list[Example]:
        """A finite task's whole split, in an order that the seed decides."""
        if not self.finite:
            raise ValueError(f"the {self.name} task has no end of examples; ask for a number of them")
        return list(self._stream(self._generator(split, seed), split))

    def example_prompts(self, count: int, seed: int) -> list[str]:
        """Prompts to try, which no model was trained on."""
        return [example.prompt for example in self.examples(count, "test", seed)]

    def _generator(self, split: str, seed: int) -> random.Random:
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        return random.Random(f"{self.name} {split} {seed}")

    def _stream(self, rng: random.Random, split: str) -> Iterator[Example]:
        while True:
            yield self._draw(rng, split)

    @abstractmethod
    def _draw(self, rng: random.Random, split: str) -> Example: ...

    @abstractmethod
    def check(self, example: Example, answer: str) -> bool:
        """Whether `answer` is right, however it is written."""

    @abstractmethod
    def unfamiliar(self, prompt: str) -> str | None:
        """Why `prompt` is outside the language of this task's examples, or None if it is inside."""
