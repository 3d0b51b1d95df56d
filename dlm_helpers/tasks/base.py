"""What every task provides: seeded examples, and a checker that judges an answer."""

import copy
import hashlib
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ..common.settings import NotRegistered
from ..decoding.checks import is_number

SPLITS = ("train", "validation", "test")
EFFORTS = ("instant", "low", "medium", "high")
EffortLevels = tuple[tuple[float, int | None], ...]  # a threshold and a number of reviews for each of EFFORTS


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


class Task:
    """Subclass it with a `name`, and write `draw`. By default an answer is right if it equals the example's."""

    name: str
    max_new_tokens = 128  # enough for the longest answer
    sample_size = 5000  # examples enough to train a tokenizer and an n-gram table
    split_digits = False  # whether each digit should be a token of its own
    writes_working = False  # whether `prepare` asks for a longer chain of thought at a higher effort
    temperature = 0.0  # at which the task is scored: above 0 where answers should vary
    cells = 0  # of a grid, whose prompt and answer have one character for each
    finite = False  # whether its examples are a data set, and not an endless stream
    default_decoder: str | None = None  # of a joint model, if the usual one does not suit it
    in_order = False  # whether diffusion alone should reveal its answers from the left
    effort_levels: EffortLevels = ()  # if the usual ones do not suit it
    closed_language = False  # whether a prompt that `unfamiliar` objects to is refused, and not only warned of
    greeting = ""  # what its model can do, which `dlm chat` says first

    @property
    def spacing(self) -> list[str]:
        """The white space to draw before each cell of a grid."""
        return []

    def prepare(self, prompt: str, effort: str = "high") -> str:
        """The text that a model reads for this prompt. One that it could not read is a `ValueError`."""
        return prompt

    def tidy(self, answer: str) -> str:
        """Return a model's finished answer as the user should get it."""
        return answer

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
            yield self.draw(rng, split)

    def draw(self, rng: random.Random, split: str) -> Example:
        """One random example. No two splits should share any, and `split_by` helps with that."""
        raise NotImplementedError(f"{type(self).__name__} needs a method draw(rng, split)")

    def check(self, example: Example, answer: str) -> bool:
        """Whether `answer` is right, however it is written."""
        return answer.strip() == example.answer.strip()

    def unfamiliar(self, prompt: str) -> str | None:
        """Why `prompt` is outside the language of this task's examples, or None if it is inside."""
        return None


TASKS: dict[str, Callable[[], Task]] = {}


def register_task(kind: Task | type[Task]) -> None:
    """From now on, recipes and checkpoints can name it. A later one of yours takes an earlier one's name."""
    if not isinstance(kind() if isinstance(kind, type) else kind, Task) or not isinstance(
        getattr(kind, "name", 0), str
    ):
        raise ValueError(f"expected a Task that has a name, not {kind!r}")
    before = type(TASKS[kind.name]()) if kind.name in TASKS else None
    own = kind if isinstance(kind, type) else type(kind)
    if before not in (None, own) and before.__module__.startswith("dlm_helpers."):
        raise ValueError(f"{kind.name!r} is the name of a shipped task; choose another")
    TASKS[kind.name] = kind if isinstance(kind, type) else partial(copy.copy, kind)


def task(name: str) -> Task:
    """The task of this name: its examples and its checker."""
    if name not in TASKS:
        raise NotRegistered(f"there is no task {name!r}; the tasks are: {', '.join(TASKS)}. dlm.register_task adds one")
    return TASKS[name]()


Check = Callable[[Any, str, str], Any]  # the prompt, an expected answer and the model's -> a bool or a number
Score = bool | float


class Case(NamedTuple):
    prompt: Any
    references: list[str]


def exact_match(prompt: Any, expected: str, answer: str) -> bool:
    return answer.strip() == expected.strip()


def as_score(result: Any) -> Score:
    """Anything but a number counts by its truth, as a regex's match does."""
    result = result.item() if hasattr(result, "item") else result
    if not is_number(result):
        return bool(result)
    if not math.isfinite(result):
        raise ValueError(f"a score must be finite, not {result}")
    return float(result)


def score_of(check: Check, case: Case, answer: str) -> Score:
    """Against the reference that suits it best."""
    try:
        return max(as_score(check(case.prompt, expected, answer)) for expected in case.references)
    except Exception as error:  # it is the user's code
        raise ValueError(
            f"check(prompt, expected, answer) raised {type(error).__name__}: {error}, on the answer {answer[:80]!r}"
        ) from error


def any_of(choices: Iterable[object]) -> str:
    return f"(?:{'|'.join(re.escape(str(choice)) for choice in choices)})"


def fill(template: str, **patterns: str) -> str:
    """The regular expression for a template whose fields match `patterns`."""
    return re.escape(template).replace(r"\{", "{").replace(r"\}", "}").format(**patterns)


def unmatched(piece: re.Pattern[str], text: str) -> str:
    """What is left of `text` after as many pieces as match, one after the other."""
    at = 0
    while (found := piece.match(text, at)) and found.end() > at:
        at = found.end()
    return text[at:].strip()


def split_of_text(text: str, held_out: float) -> str:
    """By its words alone, whatever their case and spacing. Stored runs rely on this, so it must never change."""
    digest = hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()
    return split_at(int.from_bytes(digest[:6]) / 2**48, held_out)


def split_at(place: float, held_out: float) -> str:
    """The last `held_out` of [0, 1) is half validation and half test."""
    return SPLITS[(place >= 1 - held_out) + (place >= 1 - held_out / 2)]
