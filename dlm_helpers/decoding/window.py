"""Decoding text that is longer than the context."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .base import Ability, Decoder, Traits, require_decoder
from .checks import require_count
from .loop import open_rows
from .record import Row
from .sampling import Sampler


@dataclass(frozen=True)
class SlidingWindow(Decoder):
    """Runs any decoder until the context is full, then again on the first token (the start token) and the latest text.

    Each slide frees `stride` positions, a quarter of the context by default. The text that slides out is forgotten, and
    the rest is read afresh, so the network only meets positions that it was trained on.
    """

    decoder: Decoder
    stride: int | None = None
    slides = True
    revises = False

    def __post_init__(self) -> None:
        require_decoder(self.decoder)
        if self.stride is not None:
            require_count("stride", self.stride)

    @property
    def needs(self) -> frozenset[Ability]:  # type: ignore[override]
        return self.decoder.needs

    @property
    def keeps_first_tokens(self) -> bool:  # type: ignore[override]
        return self.decoder.keeps_first_tokens

    @property
    def keeps_controls(self) -> bool:  # type: ignore[override]
        """Follow the inner decoder, except that a penalty counts only the window, and a grammar is refused."""
        return self.decoder.keeps_controls

    def fitted_to(self, traits: Traits) -> Decoder:
        return replace(self, decoder=self.decoder.fitted_to(traits))

    def window(self, row: Row, context: int) -> Row:
        text = row.prompt + row.tokens
        stride = self.stride or context // 4
        if stride >= context - 1:
            raise ValueError(f"a stride of {stride} leaves no text in a context of {context}")
        if (excess := len(text) + min(stride, row.room) - context) > 0:
            text = text[:1] + text[1 + excess :]
        budget = min(row.room, context - len(text))
        return Row(
            text,
            budget,
            row.end_id,
            other_ends=row.other_ends,
            first_tokens=() if row.tokens else row.first_tokens,
            repetition_penalty=row.repetition_penalty,
            top_count=row.top_count,
            rule_state=row.rule_state,
            offset=len(row.tokens),
            logprobs=None if row.logprobs is None else [],
        )

    def passes(self, model: Any, rows: list[Row], sampler: Sampler) -> Iterator[None]:
        while active := [row for _, row in open_rows(rows)]:
            windows = [self.window(row, model.context) for row in active]
            seen = [(0, 0)] * len(active)
            for _ in self.decoder.passes(model, windows, sampler):
                for b, (row, window) in enumerate(zip(active, windows, strict=True)):
                    passes, settled = seen[b]
                    if window.passes > passes:
                        end = [row.end_id] if window.finish_reason == "stop" and row.end_id is not None else []
                        draft = window.drafts[-1]
                        row.advance(window.tokens[settled:] + end, draft.pending, unverified=draft.unverified)
                        if row.logprobs is not None and window.logprobs:
                            new = slice(settled, settled + len(row.tokens) - len(row.logprobs))
                            row.logprobs += window.logprobs[new]
                            row.top_logprobs += window.top_logprobs[new]
                        window.finish_reason = window.finish_reason or row.finish_reason
                        seen[b] = window.passes, len(window.tokens)
                yield
