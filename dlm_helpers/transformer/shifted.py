"""Decoding a joint model in which every position, clean or noisy, predicts the one after it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .session import Runner


class ShiftedSession:
    """Gives each noisy position the logits of the token before it, which is how the decoders expect them."""

    def __init__(self, session: Callable[..., Tensor], rows: int) -> None:
        self.session = session
        self.texts: list[list[int]] = [[] for _ in range(rows)]

    def __call__(
        self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1, **tree: list[list[int]]
    ) -> Tensor:
        starts = list(starts)
        for b, row in enumerate(tokens):
            if row:
                self.texts[b][starts[b] :] = row
            if 0 < len(row) <= noisy:  # the last clean token is read again, to predict the first noisy one
                starts[b] -= 1
        tokens = [text[start:] if row else [] for row, text, start in zip(tokens, self.texts, starts, strict=True)]
        if not noisy:
            return self.session(tokens, starts, 0, keep, **tree)
        if keep <= noisy:
            return self.session(tokens, starts, noisy, keep + 1)[:, :-1]
        logits = self.session(tokens, starts, noisy, keep)
        return torch.cat([logits[:, :-noisy], logits[:, -noisy - 1 : -1]], 1)


class Shifted:
    """A runner whose sessions are shifted."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.context = runner.context
        self.reads_trees = runner.reads_trees

    def open(self, rows: int, length: int) -> ShiftedSession:
        return ShiftedSession(self.runner.open(rows, length), rows)
