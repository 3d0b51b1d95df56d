"""The `Task` interface, which gives seeded examples in three splits, and the registry of tasks."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from ..common.settings import NotRegistered

SPLITS = ("train", "validation", "test")
EFFORTS = ("instant", "low", "medium", "high")
EffortLevels = tuple[tuple[Any, ...], ...]  # for each of EFFORTS: a threshold, reviews, and perhaps steps and restarts


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str  # one right answer


Kind = TypeVar("Kind", bound=Example)


def require_example(example: Example, kind: type[Kind]) -> Kind:
    """Return `example`, or raise unless it is of the class that the task draws."""
    if not isinstance(example, kind):
        raise ValueError(f"expected one of this task's examples, not {type(example).__name__}")
    return example


def split_by(key: str) -> str:
    """Return the split for a key, by its hash: a tenth of all keys are "test", and a tenth "validation"."""
    return {0: "test", 1: "validation"}.get(int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) % 10, "train")


def split_of_text(text: str, held_out: float) -> str:
    """Return a text's split, from a hash of its words that ignores case and spacing. Stored runs rely on this hash.

    The share `held_out` of all texts is divided equally between validation and test.
    """
    digest = hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()
    return split_at(int.from_bytes(digest[:6]) / 2**48, held_out)


def split_at(place: float, held_out: float) -> str:
    """Return the split for a number on [0, 1). The last `held_out` of that range is validation, then test."""
    return SPLITS[(place >= 1 - held_out) + (place >= 1 - held_out / 2)]


class Task:
    """Draws examples and checks answers. Subclass it with a `name`, and write `draw`."""

    name: str
    max_new_tokens = 128  # enough for the longest answer
    sample_size = 5000  # examples enough to train a tokenizer and an n-gram table
    split_digits = False  # whether each digit should be a token of its own
    writes_working = False  # whether `prepare` asks for a longer chain of thought at a higher effort
    temperature = 0.0  # at which the task is scored: above 0 where answers should vary
    cells = 0  # above 0 for a grid, whose prompt and answer have one character for each cell
    symbols = "!~"  # the lowest and the highest character in a grid's answer
    finite = False  # whether its examples are a data set, and not an endless stream
    default_decoder: str | None = None  # overrides a joint model's default decoder
    in_order = False  # whether diffusion alone should unmask its answers from left to right
    effort_levels: EffortLevels = ()  # overrides the decoder's settings at each effort
    closed_language = False  # whether an `unfamiliar` prompt is an error, and not only a warning
    greeting = ""  # what its model can do, which `dlm chat` says first

    @property
    def spacing(self) -> list[str]:
        """Return the white space to display before each cell of a grid."""
        return []

    def prepare(self, prompt: str, effort: str = "high") -> str:
        """Return the text that a model reads for this prompt. Raise `ValueError` if it is malformed."""
        return prompt

    def tidy(self, answer: str) -> str:
        """Return a model's finished answer as the user should get it."""
        return answer

    def unsolved(self, prompt: str, answer: str) -> str | None:
        """Return why an answer fails, where the prompt alone shows that. It is reported, and never steers decoding."""
        return None

    def examples(self, count: int, split: str = "test", seed: int = 0) -> list[Example]:
        """Return the first `count` examples for this split and seed."""
        if count < 0:
            raise ValueError(f"count cannot be negative, but is {count}")
        return list(islice(self._stream(self._seeded_rng(split, seed), split), count))

    def every_example(self, split: str = "test", seed: int = 0) -> list[Example]:
        """Return a finite task's whole split, in an order that the seed decides."""
        if not self.finite:
            raise ValueError(f"the {self.name} task has no end of examples; ask for a number of them")
        return list(self._stream(self._seeded_rng(split, seed), split))

    def example_prompts(self, count: int, seed: int) -> list[str]:
        """Return prompts to try, which no model was trained on."""
        return [example.prompt for example in self.examples(count, "test", seed)]

    def _seeded_rng(self, split: str, seed: int) -> random.Random:
        if split not in SPLITS:
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        return random.Random(f"{self.name} {split} {seed}")

    def _stream(self, rng: random.Random, split: str) -> Iterator[Example]:
        while True:
            yield self.draw(rng, split)

    def draw(self, rng: random.Random, split: str) -> Example:
        """Return one random example. No two splits should share any, and `split_by` helps with that."""
        raise NotImplementedError(f"{type(self).__name__} needs a method draw(rng, split)")

    def check(self, example: Example, answer: str) -> bool:
        """Return whether `answer` is right. By default it must equal the example's, less outer white space."""
        return answer.strip() == example.answer.strip()

    def unfamiliar(self, prompt: str) -> str | None:
        """Return why `prompt` is outside the language of this task's examples, or None if it is inside."""
        return None


TASKS: dict[str, Callable[[], Task]] = {}


def register_task(kind: Task | type[Task]) -> None:
    """Let recipes and checkpoints name this task. It replaces an earlier one of yours with the same name."""
    new = kind() if isinstance(kind, type) else kind
    if not isinstance(new, Task) or not isinstance(getattr(kind, "name", None), str):
        raise ValueError(f"expected a Task that has a name, not {kind!r}")
    if kind.name in TASKS:
        old = type(task(kind.name))
        if old is not type(new) and old.__module__.startswith("dlm_helpers."):
            raise ValueError(f"{kind.name!r} is the name of a shipped task; choose another")
    TASKS[kind.name] = kind if isinstance(kind, type) else partial(copy.copy, kind)


def task(name: str) -> Task:
    """Return the registered task of this name."""
    if name not in TASKS:
        raise NotRegistered(f"there is no task {name!r}; the tasks are: {', '.join(TASKS)}. dlm.register_task adds one")
    return TASKS[name]()
