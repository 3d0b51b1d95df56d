"""Drafts that need no network: they guess that the text's last tokens are followed by what followed them earlier."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LONGEST_MATCH = 64
SURE_MATCH = 4  # tokens. After so long a match, the answer is taken to be at that place in the prediction
PREDICTION_BONUS = 4  # a match in a prediction is worth one in the text that is so many tokens longer


class Copy(NamedTuple):
    tokens: list[int]
    matched: int  # the tokens before them that agree with the end of the text

    def chance(self, depth: int) -> float:
        """Estimate the probability of the token at `depth`, given those before it. It grows with the match."""
        length = self.matched + depth
        return max(length, 1) / (length + 2)


def token_string(tokens: Iterable[int]) -> str:
    """Return a string with one character for each token, so that Python's string search does the matching."""
    return "".join(map(chr, tokens))


def longest_match(ending: str, source: str, near: int, shortest: int = 1) -> tuple[int, int]:
    """Return the length of the longest suffix of `ending` that is in `source`, and where it ends there.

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
    """Copy what followed the end of a `token_string` when it last occurred. A match that runs into the end repeats."""
    matched, end = longest_match(text[-longest:], text[:-1], len(text))
    copied = list(map(ord, text[end : end + length]))
    return Copy((copied * length)[:length] if len(copied) < length else copied, matched)


class Prediction:
    """Copies from text that the answer will mostly repeat. After a change, it resumes at the nearest match."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.source = token_string(tokens)
        self.place = 0

    def copy(self, answer: list[int], length: int) -> Copy:
        ending = token_string(answer[-LONGEST_MATCH - 1 :])
        matched, end = longest_match(ending[:-1], self.source, self.place)  # a pass ends on a token that differs
        if matched >= SURE_MATCH:
            self.place = end
        matched, end = longest_match(ending[-LONGEST_MATCH:], self.source, self.place)
        bonus = PREDICTION_BONUS if matched or not answer else 0
        return Copy(self.tokens[end : end + length], matched + bonus)


NgramTable = Mapping[tuple[int, ...], int]  # context -> its most frequent next token


def count_ngrams(tokens: Tensor, longest: int = 6, limit: int = 12_000) -> dict[tuple[int, ...], int]:
    """Return the `limit` contexts of up to `longest` tokens that add most right guesses to those of shorter ones."""
    tokens = tokens.long()
    if len(tokens) <= longest:
        return {}
    base = int(tokens.max()) + 1
    following = tokens[longest:]
    context = torch.zeros_like(following)
    guess = torch.full_like(following, -1)
    entries: list[tuple[int, tuple[int, ...], int]] = []
    for size in range(1, longest + 1):
        # Number the distinct contexts of this size, then find the most frequent token after each.
        context = (context * base + tokens[longest - size : -size]).unique(return_inverse=True)[1]
        pairs, counts = (context * base + following).unique(return_counts=True)
        zeros = torch.zeros(int(context.max()) + 1, dtype=torch.long)
        best = zeros.scatter_reduce(0, pairs // base, counts * base + pairs % base, "amax")
        gain = best // base - zeros.index_add(0, context, (guess == following).long())
        guess = torch.where(gain[context] > 1, best[context] % base, guess)
        seen_at = zeros.scatter_reduce(0, context, torch.arange(longest, len(tokens)), "amax")
        kept = gain.argsort(descending=True, stable=True)[: min(limit, int((gain > 1).sum()))]
        contexts = tokens[seen_at[kept, None] + torch.arange(-size, 0)].tolist()
        entries += zip(gain[kept].tolist(), map(tuple, contexts), (best[kept] % base).tolist(), strict=True)
    return {key: token for _, key, token in sorted(entries, reverse=True)[:limit]}


class NgramDrafter:
    """Guesses tokens for one text, from the longest context that is found in the text itself or in `table`.

    The table leaves out a long context where a shorter one guesses the same. So a chance match in the text can hide a
    sure guess, unless matches of fewer than `shortest_own` tokens are passed over.
    """

    def __init__(self, table: NgramTable, longest: int, shortest_own: int = 1) -> None:
        self.table = table
        self.longest = longest
        self.shortest_own = shortest_own
        self.text: list[int] = []
        self.letters = ""

    def draft(self, text: list[int], length: int) -> list[int]:
        """Guess up to `length` tokens to follow `text`."""
        known = len(self.text) if text[: len(self.text)] == self.text else 0
        self.letters = self.letters[:known] + token_string(text[known:])
        self.text = text
        source = self.letters[:-1]
        context = tuple(text[-self.longest :])
        ending = self.letters[-self.longest :]
        draft = list[int]()
        while len(draft) < length:
            size = len(context)
            while size and context[-size:] not in self.table:
                size -= 1
            matched, end = longest_match(ending, source, len(text), max(size, self.shortest_own))
            if not (matched or size):
                break
            draft.append(token := text[end] if matched else self.table[context[-size:]])
            context = (*context, token)[-self.longest :]
            ending = (ending + chr(token))[-self.longest :]
        return draft
