"""The noisy block that a drafter starts from: what followed the text's last tokens when they last occurred."""

import copy
from collections import ChainMap
from collections.abc import MutableMapping

LONGEST_MATCH = 8


class Lookup:
    """For one growing text."""

    def __init__(self) -> None:
        self.text: list[int] = []
        self.followed_at: MutableMapping[tuple[int, ...], int] = {}
        self.matched = 0
        self.source = 0

    def read(self, token: int) -> None:
        self.text.append(token)
        end = len(self.text)
        self.matched = 0
        for size in range(1, min(LONGEST_MATCH, end) + 1):
            context = tuple(self.text[end - size :])
            if context in self.followed_at:
                self.matched = size
                self.source = self.followed_at[context]
            self.followed_at[context] = end

    def after(self, token: int) -> "Lookup":
        """Another, which has also read `token`."""
        other = copy.copy(self)
        other.text = list(self.text)
        other.followed_at = ChainMap({}, self.followed_at)
        other.read(token)
        return other

    def guess(self, count: int) -> list[int]:
        """`count` tokens, or as many masks (-1) with no match. A match that runs into the end repeats."""
        copied = self.text[self.source : self.source + count] if self.matched else [-1]
        return (copied * count)[:count]
