"""What `Model.generate` returns, and how a row's tokens become its text, its thought and its tool calls."""

import base64
import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from ..decoding.record import Draft, FinishReason, Row
from ..pretrained.template import THINK, THINK_END
from ..tasks.base import Task
from ..text import Tokenizer
from ..text.json_schemas import is_pydantic
from .constraints import Constraints
from .request import Request

CUT_SHORT = "the answer was cut short before it had the form that was asked for; raise max_new_tokens"
UNSOLVED = "the model failed to solve a prompt, and the text is only its best draft; the answer's `unsolved` says why"


class UnsolvedWarning(UserWarning):
    """An answer breaks its task's rules, such as a Sudoku with two 7s in a row."""


@dataclass(frozen=True)
class Generation:
    """Holds one answer, with the record of the passes that wrote it."""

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
    thinking: str = field(default="", repr=False)  # the thought before an answer to a regex, schema or tools
    cut_short: bool = field(default=False, repr=False)  # whether it lacks the form that was asked for
    schema: Any = field(default=None, repr=False, compare=False)
    calls: Sequence[dict[str, Any]] = field(default=(), repr=False)
    prose: str = field(default="", repr=False)  # before the calls
    drafter_passes: Sequence[Draft] = field(default=(), repr=False, compare=False)  # by a drafter of whole answers
    top_logprobs: Sequence[dict[int, float]] = field(default=(), repr=False, compare=False)  # by id, likeliest first
    prompt_tokens: int = field(default=0, repr=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)  # those of the prompt that were not read again
    unsolved: str | None = None  # why the answer fails, if its task can tell that from the prompt, as Sudoku can

    @cached_property
    def history(self) -> list[Draft]:
        """Return the model's passes and any drafter's, in the order in which they ran."""
        return sorted([*self.drafts, *self.drafter_passes], key=lambda draft: draft.seconds)

    @property
    def parsed(self) -> Any:
        """Return the JSON's value, or the Pydantic model's instance."""
        if self.schema is None:
            raise ValueError("only an answer to schema= is parsed")
        if self.cut_short:
            raise ValueError(CUT_SHORT)
        return self.schema.model_validate_json(self.text) if is_pydantic(self.schema) else json.loads(self.text)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Return the calls, each with a `name` and `arguments`."""
        if self.cut_short:
            raise ValueError(CUT_SHORT)
        return list(self.calls)

    @property
    def message(self) -> dict[str, Any]:
        """Return the answer as a message to append to the conversation."""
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
        """Show the denoising as an animation in a notebook."""
        from ..display.animation import animate

        return {"image/gif": base64.b64encode(animate(self).gif).decode(), "text/plain": self.text}


class Frame(NamedTuple):
    """Holds an answer as it stands after one pass."""

    settled: str
    draft: str  # what may still change, with ░ at open positions
    tokens: int
    passes: int
    seconds: float
    drafter_passes: int = 0  # the passes of a drafter of whole answers
    changed: frozenset[int] = frozenset()  # the characters of `draft` that this pass has rewritten
    spacing: Sequence[str] = ()  # drawn before each character, to shape a grid
    unsolved: str | None = None


def draft_text(tokens: list[int], tokenizer: Tokenizer, mask: str = "░", before: Sequence[int] = ()) -> str:
    """Decode an unfinished text, with one `mask` character for each open position before its last revealed one.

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


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def without_partial_stop(text: str, stops: tuple[str, ...]) -> str:
    begun = (size for stop in stops for size in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)]


class Detokenizer:
    """Turns the rows of one request into text."""

    def __init__(self, request: Request, constraints: Constraints, task: Task | None) -> None:
        self.request = request
        self.constraints = constraints
        self.tokenizer = constraints.tokenizer
        self.task = task

    def decoded(self, row: Row, tokens: list[int], unfinished: bool = False) -> str:
        """Decode an answer by itself, as `transformers` does, and a continuation after its prompt."""
        before = row.prompt if row.continues_text else ()
        text = (
            draft_text(tokens, self.tokenizer, before=before)
            if unfinished
            else self.tokenizer.decode_after(before, tokens)
        )
        return text.removeprefix(" ") if row.first_tokens else text  # token healing took that space from the prompt

    def holds_stop(self, row: Row, tokens: list[int]) -> bool:
        """Return whether the answer, after any thought, has a stop string, which may spell a special token."""
        answer = tokens[self.constraints.thought_length(row.prompt, tokens) :]
        with_specials = "" if all(map(self.tokenizer.is_text, answer)) else self.tokenizer.show(answer)
        return any(stop in text for text in (self.decoded(row, answer), with_specials) for stop in self.request.stops)

    def hidden_thought(self, row: Row, tokens: list[int]) -> int:
        """Count the tokens of a thought that is kept out of the text, as it is before a constrained answer."""
        return self.constraints.thought_length(row.prompt, tokens) if self.request.has_form else 0

    def text(self, row: Row) -> str:
        hidden = self.hidden_thought(row, row.tokens)
        text = self.decoded(row, row.tokens[hidden:])
        if self.request.stops:
            thought = len(
                self.decoded(row, row.tokens[hidden : self.constraints.thought_length(row.prompt, row.tokens)])
            )
            text = text[:thought] + before_stop(text[thought:], self.request.stops)
        if self.task and not self.request.matches:
            text = self.task.tidy(text)
        return text.lstrip("\n") if hidden else text

    def final_text(self, row: Row) -> str:
        """Return as much of the text as no later pass can change."""
        if row.finish_reason:
            return self.text(row)
        if self.task and type(self.task).tidy is not Task.tidy:  # it may rewrite the whole answer at the end
            return ""
        whole = len(row.tokens)
        while whole and self.tokenizer.is_fallback_byte(row.tokens[whole - 1]):
            whole -= 1
        text = self.text(replace(row, tokens=row.tokens[:whole]))
        return without_partial_stop(text.rstrip("\ufffd"), self.request.stops)

    def unfinished_text(self, row: Row, tokens: list[int]) -> str:
        hidden = self.hidden_thought(row, tokens)
        text = self.decoded(row, tokens[hidden:], unfinished=True)
        return text.lstrip("\n") if hidden else text

    def settled_and_draft(self, row: Row, draft: Draft) -> tuple[str, str]:
        """Return the final text and the draft after it. With `stop` there is none, as it may hold a stop string."""
        tokens = row.tokens[: draft.settled]
        settled = self.unfinished_text(row, tokens)
        if self.request.stops:
            return without_partial_stop(settled, self.request.stops), ""
        whole = self.unfinished_text(row, [*tokens, *draft.pending])
        return whole[: len(settled)], whole[len(settled) :]

    def frame(self, row: Row) -> Frame:
        """Return the answer after the latest pass."""
        latest = row.drafts[-1]
        settled, draft = (self.text(row), "") if row.finish_reason else self.settled_and_draft(row, latest)
        drafter_passes = sum(sketch.seconds < latest.seconds for sketch in row.drafter_passes)
        frame = Frame(settled, draft, len(row.tokens), row.passes, latest.seconds, drafter_passes)
        changed = frozenset(at - len(settled) for at in self.rewritten(row)) if draft else frozenset()
        unsolved = self.unsolved(row) if row.finish_reason else None
        return frame._replace(changed=changed, spacing=self.task.spacing if self.task else (), unsolved=unsolved)

    def rewritten(self, row: Row) -> Iterator[int]:
        """Yield the positions in the unfinished text of the characters whose tokens the latest pass overwrote."""
        if row.passes < 2 or row.drafts[-1].unverified:
            return
        before, now = ([*row.tokens[: draft.settled], *draft.pending] for draft in row.drafts[-2:])
        for at, (old, new) in enumerate(zip(before, now, strict=False)):
            if row.is_end(new):
                return
            if old != new and self.tokenizer.mask_id not in (old, new):
                end = len(self.unfinished_text(row, now[: at + 1]))
                yield from range(end - len(draft_text([new], self.tokenizer)), end)

    def unsolved(self, row: Row) -> str | None:
        """Return why a finished answer fails, if its task can tell."""
        if not self.task or type(self.task).unsolved is Task.unsolved:
            return None
        return self.task.unsolved(self.tokenizer.decode(row.prompt), self.text(row))

    def drafter_frames(self, row: Row) -> Iterator[Frame]:
        """Yield the answer after each pass that a drafter of whole answers made for the model's latest pass."""
        since = row.drafts[-2].seconds if row.passes > 1 else 0.0
        for count, draft in enumerate(row.drafter_passes, 1):
            if since < draft.seconds < row.drafts[-1].seconds:
                yield Frame(*self.settled_and_draft(row, draft), draft.settled, row.passes - 1, draft.seconds, count)

    def generation(self, row: Row) -> Generation:
        if row.finish_reason is None:
            raise ValueError("the decoder returned before this row was finished")
        thought = self.hidden_thought(row, row.tokens)
        out = Generation(
            text=self.text(row),
            tokens=row.tokens,
            passes=row.passes,
            seconds=row.drafts[-1].seconds,
            finish_reason=row.finish_reason,
            drafts=row.drafts,
            tokenizer=self.tokenizer,
            opening_draft=row.opening_draft,
            spacing=tuple(self.task.spacing) if self.task else (),
            logprobs=row.logprobs,
            thinking=self.tokenizer.decode(row.tokens[:thought]).removeprefix(THINK).removesuffix(THINK_END).strip(),
            cut_short=self.request.matches and row.finish_reason == "length" and row.constraint is None,
            schema=self.request.schema,
            top_logprobs=row.top_logprobs,
            prompt_tokens=len(row.prompt) + len(row.suffix),
            cached_tokens=row.reused,
            drafter_passes=row.drafter_passes,
            unsolved=self.unsolved(row),
        )
        if not self.request.calls_tools:
            return out
        if not (calls := self.constraints.calls_in(self.request, row.prompt, row.tokens)):
            return replace(out, cut_short=calls is None)
        form = self.constraints.call_format
        prose = self.tokenizer.show(row.tokens[thought:]).partition(form.tag or form.opening + calls[0]["name"])[0]
        return replace(out, calls=calls, prose=prose.strip())
