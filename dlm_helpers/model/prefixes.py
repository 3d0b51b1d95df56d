"""Prefix caching: a chat's next turn reuses the keys and values that its earlier turns computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..decoding.record import Row
from ..text.tokenizer import Tokenizer, shared_length

MOST_TEXTS = 8
MOST_BYTES = 2**31
REPLACED_SHARE = 0.9  # a new text replaces a stored one if it begins with this share of it

opening_only = ContextVar("opening_only", default=False)


@contextmanager
def without_prefix_cache() -> Iterator[None]:
    """Limit prefix caching to the chat template's opening, so that a prompt costs the same whenever it is timed."""
    token = opening_only.set(True)
    try:
        yield
    finally:
        opening_only.reset(token)


class Prefix(NamedTuple):
    tokens: list[int]
    saved: dict[str, Tensor]  # from a session's `save`. Positions run along each tensor's dimension -2

    @property
    def size(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.saved.values())


class PrefixCache:
    """Holds the keys and values of one model's latest texts. The least recently used is dropped first."""

    def __init__(self, tokenizer: Tokenizer, weights: Sequence[Tensor] = ()) -> None:
        """Watch `weights`, since a change to one makes every stored key and value wrong."""
        self.tokenizer = tokenizer
        self.weights = weights
        self.seen: tuple[int, Tensor] = (0, torch.empty(0))  # of the weights: their count of changes, and a sample
        self.prefixes: list[Prefix] = []  # the latest first
        self.cleared = 0  # how many times

    def clear(self) -> None:
        self.prefixes = []
        self.cleared += 1

    def clear_if_weights_changed(self) -> None:
        """Check PyTorch's counts of changes, and a row of each weight, since changes through `.data` go uncounted."""
        if self.weights:
            changes = sum(weight._version for weight in self.weights if not weight.is_inference())
            sample = torch.cat([weight[-1] if weight.ndim == 2 else weight for weight in self.weights]).cpu()
            if changes != self.seen[0] or not torch.equal(sample, self.seen[1]):
                self.seen = (changes, sample)
                self.clear()

    def usable(self, text: list[int]) -> list[int]:
        return text[: shared_length(text, self.tokenizer.opening)] if opening_only.get() else text

    def restore(self, session: Any, rows: list[Row]) -> None:
        """Fill a new session with the longest stored prefix that all rows share. Each still reads its last token."""
        self.clear_if_weights_changed()
        texts = [self.usable(row.prompt[:-1]) for row in rows]
        needs_states = getattr(session, "needs_states", False)  # a decoder without the drafter has saved none
        usable = [prefix for prefix in self.prefixes if "states" in prefix.saved or not needs_states]
        lengths = [min(shared_length(prefix.tokens, text) for text in texts) for prefix in usable]
        if length := max(lengths, default=0):
            tokens, saved = usable[lengths.index(length)]
            session.restore(tokens[:length], {name: each[..., :length, :] for name, each in saved.items()})
            for row in rows:
                row.cached = row.reused = length

    @torch.inference_mode()
    def keep(self, session: Any, row: Row) -> None:
        """Store the part of a row's text whose keys and values are final."""
        tokens = self.usable((row.prompt + row.tokens)[: row.cached])
        if len(tokens) <= row.reused or (new := Prefix(tokens, session.save(len(tokens)))).size > MOST_BYTES:
            return
        others = [
            prefix
            for prefix in self.prefixes
            if shared_length(prefix.tokens, tokens) < REPLACED_SHARE * len(prefix.tokens)
        ]
        self.prefixes = [new, *others][:MOST_TEXTS]
        while sum(prefix.size for prefix in self.prefixes) > MOST_BYTES:
            self.prefixes.pop()

    @contextmanager
    def serving(self, rows: list[Row]) -> Iterator[None]:
        """Restore a prefix when a decoder opens the rows' session. Afterwards, keep the text of a single row."""
        opened = []

        def on_open(session: Any) -> None:
            if hasattr(session, "restore"):
                self.restore(session, rows)
                opened.append((session, self.cleared))

        rows[0].on_open = on_open
        try:
            yield
        finally:
            rows[0].on_open = None
            for session, cleared in opened[:1]:
                if len(rows) == 1 and cleared == self.cleared:
                    self.keep(session, rows[0])
