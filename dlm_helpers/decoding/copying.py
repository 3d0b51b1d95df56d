"""Drafts of any length, copied from the text itself or from a prediction of the answer."""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 64
SURE_MATCH = 4  # tokens. After so long a match, the answer is taken to be at that place in the prediction
PREDICTION_CREDIT = 4  # a match in a prediction is worth one in the text that is so many tokens longer


class Copy(NamedTuple):
    tokens: list[int]
    matched: int  # the tokens before them that agree with the end of the text

    def chance(self, depth: int) -> float:
        """Of its token at `depth`, if those before it were right. The longer a match, the likelier it goes on."""
        length = self.matched + depth
        return max(length, 1) / (length + 2)


def spelled(tokens: Sequence[int]) -> str:
    """A character for each token, so that Python's string search does the matching."""
    return "".join(map(chr, tokens))


def longest_match(text: Sequence[int], source: str, near: int) -> tuple[int, int]:
    """The length of the longest end of `text` that is in `source`, and where it ends there.

    Of several places, the first after `near` is taken, or else the last before it.
    """
    ending = spelled(text[-LONGEST_MATCH:])
    found = (0, near)
    for size in range(1, len(ending) + 1):
        at = source.find(ending[-size:], max(near - size, 0))
        if at < 0 and (at := source.rfind(ending[-size:])) < 0:
            break
        found = (size, at + size)
    return found


def copy_from_text(text: list[int], length: int) -> Copy:
    """What followed the text's end when it last occurred. A match that runs into the end repeats."""
    matched, end = longest_match(text, spelled(text[:-1]), len(text))
    copied = text[end : end + length]
    return Copy((copied * length)[:length] if len(copied) < length else copied, matched)


class Prediction:
    """Text that the answer will mostly repeat. After a change, copying resumes at the nearest place that matches."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.source = spelled(tokens)
        self.place = 0

    def copy(self, answer: list[int], length: int) -> Copy:
        matched, end = longest_match(answer[:-1], self.source, self.place)  # a pass ends on a token that differs
        if matched >= SURE_MATCH:
            self.place = end
        matched, end = longest_match(answer, self.source, self.place)
        credit = PREDICTION_CREDIT if matched or not answer else 0
        return Copy(self.tokens[end : end + length], matched + credit)
