"""Prefix caching: a chat's next turn reuses the keys and values that its earlier turns computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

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
        self.weights = [weight for weight in weights if not weight.is_inference()]
        self.version = 0
        self.prefixes: list[Prefix] = []  # the latest first

    def usable(self, text: list[int]) -> list[int]:
        return text[: shared_length(text, self.tokenizer.opening)] if opening_only.get() else text

    def restore(self, session: Any, rows: list[Row]) -> None:
        """Fill a new session with the longest stored prefix that all rows share. Each still reads its last token."""
        if (version := sum(weight._version for weight in self.weights)) != self.version:
            self.version = version
            self.prefixes = []
        texts = [self.usable(row.prompt[:-1]) for row in rows]
        lengths = [min(shared_length(prefix.tokens, text) for text in texts) for prefix in self.prefixes]
        if length := max(lengths, default=0):
            tokens, saved = self.prefixes[lengths.index(length)]
            session.restore(tokens[:length], {name: each[..., :length, :] for name, each in saved.items()})
            for row in rows:
                row.cached = row.reused = length

    def keep(self, session: Any, row: Row) -> None:
        """Store the part of a row's text whose keys and values are final."""
        tokens = self.usable((row.prompt + row.tokens)[: row.cached])
        if len(tokens) <= row.reused:
            return
        others = [
            prefix
            for prefix in self.prefixes
            if shared_length(prefix.tokens, tokens) < REPLACED_SHARE * len(prefix.tokens)
        ]
        self.prefixes = [Prefix(tokens, session.save(len(tokens))), *others][:MOST_TEXTS]
        while sum(prefix.size for prefix in self.prefixes) > MOST_BYTES:
            self.prefixes.pop()

    @contextmanager
    def serving(self, rows: list[Row]) -> Iterator[None]:
        """Restore a prefix when a decoder opens the rows' session. Afterwards, keep the text of a single row."""
        sessions = []

        def on_open(session: Any) -> None:
            if hasattr(session, "restore"):
                self.restore(session, rows)
                sessions.append(session)

        rows[0].on_open = on_open
        version = sum(weight._version for weight in self.weights)
        try:
            yield
        finally:
            rows[0].on_open = None
            if sessions and len(rows) == 1 and version == self.version:
                self.keep(sessions[0], rows[0])
