"""Measures of quality: accuracy on a task, and four views of open-ended samples."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from ..model import Model
from ..tasks import Example, Task
from ..text import Tokenizer
from ..training.data import batches_of, total_bits
from .intervals import Interval, mean_interval, wilson_interval


def continuations(
    documents: Sequence[str],
    tokenizer: Tokenizer,
    count: int,
    prompt_tokens: int = 56,
    new_tokens: int = 96,
    seed: int = 0,
) -> list[tuple[str, str]]:
    """Return random (prompt, real continuation) pairs. A prompt stops before a line break, so it splits no token."""
    reach = 12 * max(prompt_tokens, new_tokens)  # characters enough for that many tokens
    cuts = [
        (text, at)
        for text in documents
        for at in range(reach, len(text) - reach)
        if text[at] == "\n" and not text[at - 1].isspace()
    ]
    if len(cuts) < count:
        raise ValueError(f"the documents have {len(cuts)} places to cut, fewer than the {count} prompts asked for")
    return [
        (
            tokenizer.decode(tokenizer.encode(text[at - reach : at])[-prompt_tokens:]),
            tokenizer.decode(tokenizer.encode(text[at : at + reach])[:new_tokens]),
        )
        for text, at in random.Random(seed).sample(cuts, count)
    ]


COPIED_SPAN = 50


@lru_cache(maxsize=20_000)
def is_right(task: Task, example: Example, answer: str) -> bool:
    """Check an answer, with a cache, since decoders mostly agree and a check may start a process."""
    return task.check(example, answer)


def accuracy(task: Task, examples: Sequence[Example], answers: Sequence[str]) -> Interval:
    """Return the share of right answers, with its 95% interval."""
    right = sum(is_right(task, example, answer) for example, answer in zip(examples, answers, strict=True))
    return wilson_interval(right, len(examples))


def four_grams(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]


def repeated_share(tokens: Sequence[int]) -> float:
    """Return the share of a text's 4-grams that occurred earlier in it."""
    grams = four_grams(tokens)
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def unique_shares(samples: Sequence[Sequence[int]]) -> list[float]:
    """Return, for each sample, the share of its distinct 4-grams that no other sample has."""
    sets = [set(four_grams(tokens)) for tokens in samples]
    owners = Counter(gram for grams in sets for gram in grams)
    return [sum(owners[gram] == 1 for gram in grams) / len(grams) if grams else 0.0 for grams in sets]


def copied_share(text: str, training_text: str) -> float:
    spans = [text[at : at + COPIED_SPAN] for at in range(0, len(text) - COPIED_SPAN + 1, COPIED_SPAN)]
    return sum(span in training_text for span in spans) / len(spans) if spans else 0.0


def sample_quality(
    judge: Model, prompts: Sequence[str], texts: Sequence[str], training_text: str
) -> dict[str, Interval]:
    """Measure open-ended samples in four ways, since a judge alone rates loops and copies above real text.

    `judge_bits_per_byte` is a causal model's surprise at each text, given its prompt. `repeated` is the share of
    4-grams seen earlier in the text, and `unique` the share that no other sample has. `copied` is the share of its
    50-character spans that are in `training_text`. Empty texts are left out.
    """
    if not judge.recipe.causal:
        raise ValueError("the judge must be a causal model, such as 'python-ar'")
    tokenizer = judge.tokenizer
    context = judge.runner.context
    columns: dict[str, list[float]] = {"judge_bits_per_byte": [], "repeated": [], "copied": []}
    samples = []
    for prompt, text in zip(prompts, texts, strict=True):
        given = tokenizer.encode_prompt(prompt)
        if tokens := tokenizer.encode(text)[: max(context - len(given), 0)]:
            bits = total_bits(judge.network, judge.recipe, batches_of([(given, tokens)], tokenizer))
            columns["judge_bits_per_byte"].append(bits / tokenizer.count_bytes(tokens))
            columns["repeated"].append(repeated_share(tokens))
            columns["copied"].append(copied_share(text, training_text))
            samples.append(tokens)
    return {name: mean_interval(values) for name, values in (columns | {"unique": unique_shares(samples)}).items()}
