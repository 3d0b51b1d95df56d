"""What `Model.generate` returns."""

import base64
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from ..decoding.record import Draft, FinishReason, Row
from ..text import Tokenizer
from ..text.json_schemas import is_pydantic

CUT_SHORT = "the answer was cut short before it had the form that was asked for; raise max_new_tokens"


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
    logprobs: list[float] | None = field(default=None, repr=False, compare=False)  # of `tokens`
    thinking: str = field(default="", repr=False)  # before an answer that has a form
    cut_short: bool = field(default=False, repr=False)  # whether it lacks the form that was asked for
    schema: Any = field(default=None, repr=False, compare=False)
    calls: Sequence[dict[str, Any]] = field(default=(), repr=False)
    prose: str = field(default="", repr=False)  # before the calls
    sketches: Sequence[Draft] = field(default=(), repr=False, compare=False)  # a drafter's passes over a whole answer

    @classmethod
    def of(cls, row: Row, tokenizer: Tokenizer, spacing: Sequence[str] = ()) -> "Generation":
        if row.finish_reason is None:
            raise ValueError("the decoder returned before this row was finished")
        text = as_written(tokenizer.decode_after(text_before(row), row.tokens), row)
        seconds = row.drafts[-1].seconds
        drawing = (row.drafts, tokenizer, row.opening_draft, spacing)
        return cls(
            text, row.tokens, row.passes, seconds, row.finish_reason, *drawing, row.logprobs, sketches=row.sketches
        )

    @cached_property
    def history(self) -> list[Draft]:
        """Return the model's passes and any `sketches` of a drafter, in the order of their times."""
        return sorted([*self.drafts, *self.sketches], key=lambda draft: draft.seconds)

    @property
    def parsed(self) -> Any:
        """The JSON's value, or the Pydantic model's instance."""
        if self.schema is None:
            raise ValueError("only an answer to schema= is parsed")
        if self.cut_short:
            raise ValueError(CUT_SHORT)
        return self.schema.model_validate_json(self.text) if is_pydantic(self.schema) else json.loads(self.text)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each has a `name` and `arguments`."""
        if self.cut_short:
            raise ValueError(CUT_SHORT)
        return list(self.calls)

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        thought = {"reasoning_content": self.thinking} if self.thinking else {}
        if not self.tool_calls:
            return {"role": "assistant", "content": self.text, **thought}
        calls = [
            {"type": "function", "id": id_, "function": call}
            for id_, call in zip(self.call_ids, self.calls, strict=True)
        ]
        return {"role": "assistant", "content": self.prose, **thought, "tool_calls": calls}

    @cached_property
    def call_ids(self) -> list[str]:
        """Return a new id for each call. Mistral's template wants nine letters or digits."""
        return [secrets.token_hex(5)[:9] for _ in self.calls]

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """In a notebook, play the denoising."""
        from ..display.animation import animate

        return {"image/gif": base64.b64encode(animate(self).gif).decode(), "text/plain": self.text}


def text_before(row: Row) -> Sequence[int]:
    """An answer is decoded by itself, as `transformers` decodes it."""
    return row.prompt if row.continues_text else ()


def as_written(text: str, row: Row) -> str:
    """Without the space that the prompt gave to the first new token."""
    return text.removeprefix(" ") if row.first_tokens else text


def draft_text(tokens: list[int], tokenizer: Tokenizer, mask: str = "░", before: Sequence[int] = ()) -> str:
    """An unfinished text, with one `mask` character for each open position before its last revealed one.

    A character that is not whole yet is left out.
    """
    ends = {tokenizer.end_id, *tokenizer.other_ends}
    tokens = list(takewhile(lambda token: token not in ends, tokens))
    while tokens and tokens[-1] == tokenizer.mask_id:
        tokens.pop()
    parts: list[str] = []
    for masked, group in groupby(tokens, lambda token: token == tokenizer.mask_id):
        run = list(group)
        text = mask * len(run) if masked else tokenizer.decode_after(run if parts else before, run)
        parts.append(text.replace("\ufffd", ""))
    return "".join(parts)
