"""Drafting with no network: guess that what followed these tokens before will follow them again."""

from collections.abc import Mapping

import torch
from torch import Tensor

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
    """Guesses for one growing text, from the longest context found in the text itself or in `table`.

    The table leaves out a long context where a shorter one guesses the same. So a chance match in the text can hide a
    sure guess, unless matches of fewer than `shortest_own` tokens are passed over.
    """

    def __init__(self, table: NgramTable, longest: int, shortest_own: int = 1) -> None:
        self.table = table
        self.longest = longest
        self.shortest_own = shortest_own
        self.own: dict[tuple[int, ...], int] = {}
        self.read = 1

    def draft(self, text: list[int], length: int) -> list[int]:
        """Up to `length` tokens to follow `text`, which extends the text of the previous call."""
        for at in range(self.read, len(text)):
            context = tuple(text[max(at - self.longest, 0) : at])
            for cut in range(len(context) - self.shortest_own + 1):
                self.own[context[cut:]] = text[at]
        self.read = len(text)
        context = tuple(text[-self.longest :])
        draft = list[int]()
        while len(draft) < length and (token := self._next(context)) is not None:
            draft.append(token)
            context = (*context, token)[-self.longest :]
        return draft

    def _next(self, context: tuple[int, ...]) -> int | None:
        for cut in range(len(context)):
            for source in (self.own, self.table):
                if (token := source.get(context[cut:])) is not None:
                    return token
        return None
