"""The `story` task: each sentence is one word longer than the last, from one given length to another."""

import random
import re
from dataclasses import dataclass

from .base import Example, Task, require_example, split_by
from .parsing import template_pattern
from .sentences import NAMES, SETTINGS, write_sentence

SHORTEST = 2
LONGEST = 20
FEWEST_SENTENCES = 3
WHOLE_RANGE_SHARE = 0.1  # of the examples, which run from SHORTEST to LONGEST
WORDINGS = (
    "Tell a story about {first} and {second} in the {setting}. Its sentences grow from {shortest} words to {longest}.",
    "Write about {first} and {second} in the {setting}, in sentences that grow from {shortest} to {longest} words.",
)
RANGES = [(a, b) for a in range(SHORTEST, LONGEST) for b in range(a + FEWEST_SENTENCES - 1, LONGEST + 1)]
UNSEEN_RANGES = [(a, b) for a, b in RANGES if (3 * a + b) % 8 == 0]  # in no split: see `Story.example`
SEEN_RANGES = [each for each in RANGES if each not in UNSEEN_RANGES]


@dataclass(frozen=True)
class StoryExample(Example):
    characters: tuple[str, str]
    shortest: int
    longest: int


def sentences_of(text: str) -> list[str]:
    """Return the sentences of `text`, without their closing marks. Text after the last mark counts as one."""
    return [sentence.strip() for sentence in re.split(r"[.!?]+", text) if re.search(r"\w", sentence)]


def sentence_lengths(text: str) -> list[int]:
    """Return the number of words in each sentence of `text`."""
    return [sum(any(map(str.isalnum, word)) for word in sentence.split()) for sentence in sentences_of(text)]


class Story(Task):
    name = "story"
    closed_language = True
    max_new_tokens = 256
    sample_size = 2000
    temperature = 0.7
    in_order = True  # confidence-based unmasking places the full stops first, and then gets the word counts wrong

    def example(self, shortest: int, longest: int, split: str = "test", seed: int = 0) -> StoryExample:
        """Return an example with a range of lengths of your choice, such as one of `UNSEEN_RANGES`."""
        if not SHORTEST <= shortest <= longest <= 26:
            raise ValueError(f"the grammar has sentences of {SHORTEST} to 26 words, not {shortest} to {longest}")
        return self._write(self._seeded_rng(split, seed), split, shortest, longest)

    def draw(self, rng: random.Random, split: str) -> StoryExample:
        shortest, longest = (SHORTEST, LONGEST) if rng.random() < WHOLE_RANGE_SHARE else rng.choice(SEEN_RANGES)
        return self._write(rng, split, shortest, longest)

    def _write(self, rng: random.Random, split: str, shortest: int, longest: int) -> StoryExample:
        """Write a story. A held-out one is about two people who never meet in training."""
        while split_by(" ".join(sorted(people := rng.sample(NAMES, 2)))) != split:
            pass
        first, second = people
        setting = rng.choice(list(SETTINGS))
        sentences = [
            write_sentence(rng, length, people[at % 2], people[1 - at % 2], setting)
            for at, length in enumerate(range(shortest, longest + 1))
        ]
        prompt = rng.choice(WORDINGS).format(
            first=first, second=second, setting=setting, shortest=shortest, longest=longest
        )
        return StoryExample(prompt, " ".join(sentences), (first, second), shortest, longest)

    def check(self, example: Example, answer: str) -> bool:
        """Return whether each length is right, the last sentence ends, and just the prompt's people are named."""
        example = require_example(example, StoryExample)
        cast = set(re.findall(r"\w+", answer)) & set(NAMES)
        right_lengths = sentence_lengths(answer) == list(range(example.shortest, example.longest + 1))
        return right_lengths and cast == set(example.characters) and answer.rstrip().endswith((".", "!", "?"))

    def unfamiliar(self, prompt: str) -> str | None:
        fields = {name: rf"(?P<{name}>\w{{1,20}})" for name in ("first", "second", "setting", "shortest", "longest")}
        matches = (re.fullmatch(template_pattern([wording], **fields), prompt) for wording in WORDINGS)
        if not (found := next(filter(None, matches), None)):
            return f"it is not worded like {WORDINGS[0]!r}"
        if not {found["first"], found["second"]} <= set(NAMES) or found["first"] == found["second"]:
            return f"it must name two of {', '.join(NAMES)}"
        if found["setting"] not in SETTINGS:
            return f"its setting must be one of {', '.join(SETTINGS)}"
        if (found["shortest"], found["longest"]) not in [(str(a), str(b)) for a, b in RANGES]:
            return f"the examples have {FEWEST_SENTENCES} or more sentences of {SHORTEST} to {LONGEST} words"
        return None
