"""What `Model.generate` returns."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any, ClassVar

from ..decoding.record import Draft, FinishReason, Row
from ..text import Tokenizer


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int] = field(repr=False)  # new ids only, without the end token
    passes: int  # of the network, the prompt's included
    seconds: float  # from the call until this answer's last pass
    finish_reason: FinishReason
    drafts: list[Draft] = field(repr=False, compare=False)  # one for each pass
    tokenizer: Tokenizer = field(repr=False, compare=False)
    opening_draft: Sequence[int] = field(default=(), repr=False, compare=False)  # what stood there before any pass
    spacing: Sequence[str] = field(default=(), repr=False, compare=False)  # drawn before each token, to shape a grid
    player: ClassVar[Callable[["Generation"], bytes]]  # makes a GIF. The package sets it, from `display`

    @classmethod
    def of(cls, row: Row, tokenizer: Tokenizer, spacing: Sequence[str] = ()) -> "Generation":
        if row.finish_reason is None:
            raise ValueError("the decoder returned before this row was finished")
        text = as_written(tokenizer.decode_after(text_before(row), row.tokens), row)
        seconds = row.drafts[-1].seconds
        return cls(
            text, row.tokens, row.passes, seconds, row.finish_reason, row.drafts, tokenizer, row.opening_draft, spacing
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """In a notebook, play the denoising."""
        return {"image/gif": base64.b64encode(Generation.player(self)).decode(), "text/plain": self.text}


def text_before(row: Row) -> Sequence[int]:
    """An answer is decoded by itself, as `transformers` decodes it."""
    return row.prompt if row.continues_text else ()


def as_written(text: str, row: Row) -> str:
    """Without the space that the prompt gave to the first new token."""
    return text.removeprefix(" ") if row.first_tokens else text


def text_so_far(row: Row, tokenizer: Tokenizer) -> str:
    return as_written(draft_text([*row.tokens, *row.drafts[-1].pending], tokenizer, before=text_before(row)), row)


def draft_text(tokens: list[int], tokenizer: Tokenizer, mask: str = "░", before: Sequence[int] = ()) -> str:
    """An unfinished text, with one `mask` character for each open position before its last revealed one."""
    ends = {tokenizer.end_id, *tokenizer.other_ends}
    tokens = list(takewhile(lambda token: token not in ends, tokens))
    while tokens and tokens[-1] == tokenizer.mask_id:
        tokens.pop()
    parts: list[str] = []
    for masked, group in groupby(tokens, lambda token: token == tokenizer.mask_id):
        run = list(group)
        parts.append(mask * len(run) if masked else tokenizer.decode_after(run if parts else before, run))
    return "".join(parts)
