"""Drafting with no network: guess that what followed these tokens before will follow them again."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .copying import longest_match, spelled

NgramTable = Mapping[tuple[int, ...], int]  # context -> its most frequent next token


def count_ngrams(tokens: Tensor, longest: int = 6, limit: int = 12_000) -> dict[tuple[int, ...], int]:
    """The `limit` contexts of up to `longest` tokens that add most right guesses to those of shorter contexts."""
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
    """Guesses for one text, from the longest context found in the text itself or in `table`.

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
        self.letters = self.letters[:known] + spelled(text[known:])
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
