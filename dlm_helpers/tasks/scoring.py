"""Scoring an answer against its references, by exact match or by a user's checker."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..decoding.checks import is_number

Check = Callable[[Any, str, str], Any]  # the prompt, an expected answer and the model's -> a bool or a number

Score = bool | float


class CheckFailed(ValueError):
    """A user's checker raised an error on an answer."""


class Case(NamedTuple):
    """Holds a prompt, and the reference answers that a model's answer is scored against."""

    prompt: Any
    references: list[str]


def exact_match(prompt: Any, expected: str, answer: str) -> bool:
    return answer.strip() == expected.strip()


def as_score(result: Any) -> Score:
    """Turn a check's result into a score. Anything but a number, such as a regex match, counts by its truth."""
    result = result.item() if hasattr(result, "item") else result
    if not is_number(result):
        return bool(result)
    if not math.isfinite(result):
        raise ValueError(f"a score must be finite, not {result}")
    return float(result)


def score_of(check: Check, case: Case, answer: str) -> Score:
    """Return the best score that `check` gives `answer` against any of the case's references."""
    try:
        return max(as_score(check(case.prompt, expected, answer)) for expected in case.references)
    except Exception as error:  # it is the user's code
        raise CheckFailed(
            f"check(prompt, expected, answer) raised {type(error).__name__}: {error}, on the answer {answer[:80]!r}"
        ) from error
