"""Drafts that need no network: the longest end of the text is found elsewhere, and what followed it is copied."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

LONGEST_MATCH = 64
SURE_MATCH = 4  # tokens. After so long a match, the answer is taken to be at that place in the prediction
PREDICTION_CREDIT = 4  # a match in a prediction is worth one in the text that is so many tokens longer


class Copy(NamedTuple):
    tokens: list[int]
    matched: int  # the tokens before them that agree with the end of the text

    def chance(self, depth: int) -> float:
        """Estimate the probability of the token at `depth`, if those before it were right. A long match goes on."""
        length = self.matched + depth
        return max(length, 1) / (length + 2)


def spelled(tokens: Iterable[int]) -> str:
    """Give each token a character, so that Python's string search does the matching."""
    return "".join(map(chr, tokens))


def longest_match(ending: str, source: str, near: int, shortest: int = 1) -> tuple[int, int]:
    """Return the length of the longest end of `ending` that is in `source`, and where it ends there.

    Of several places, the first after `near` is taken, or else the last. Under `shortest` tokens, the length is 0.
    """
    found = (0, near)
    for size in range(shortest, len(ending) + 1):
        suffix = ending[-size:]
        at = source.find(suffix, max(near - size, 0))
        if at < 0 and (at := source.rfind(suffix)) < 0:
            break
        found = (size, at + size)
    return found


def copy_from_text(text: str, length: int, longest: int = LONGEST_MATCH) -> Copy:
    """Copy what followed the end of a `spelled` text when it last occurred. A match that runs into the end repeats."""
    matched, end = longest_match(text[-longest:], text[:-1], len(text))
    copied = list(map(ord, text[end : end + length]))
    return Copy((copied * length)[:length] if len(copied) < length else copied, matched)


class Prediction:
    """Text that the answer will mostly repeat. After a change, copying resumes at the nearest place that matches."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.source = spelled(tokens)
        self.place = 0

    def copy(self, answer: list[int], length: int) -> Copy:
        ending = spelled(answer[-LONGEST_MATCH - 1 :])
        matched, end = longest_match(ending[:-1], self.source, self.place)  # a pass ends on a token that differs
        if matched >= SURE_MATCH:
            self.place = end
        matched, end = longest_match(ending[-LONGEST_MATCH:], self.source, self.place)
        credit = PREDICTION_CREDIT if matched or not answer else 0
        return Copy(self.tokens[end : end + length], matched + credit)
