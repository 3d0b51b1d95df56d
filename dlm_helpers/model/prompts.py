"""From the text that a user gives to the rows that a decoder advances."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from ..decoding.checks import require_count, require_flags
from ..decoding.loop import start_rows
from ..decoding.record import Row
from ..pretrained.tokenizer import PublishedTokenizer
from ..text.messages import Message, normalized_messages, plain, with_results_apart
from ..text.tools import Tool
from ..training.grids import BLANK
from .runners import Parts

TEXT_BUDGET = 128
CHAT_BUDGET = 2048
OPEN = "░"  # an open position, in a draft
Prompt = str | Sequence[Mapping[str, Any]]


class UnfamiliarPromptWarning(UserWarning):
    """A task model was given a prompt outside the language that it learned."""


def warn_caller(message: str, kind: type[Warning]) -> None:
    """Point at the first line outside this package."""
    frame = sys._getframe()
    level = 1
    package = str(Path(__file__).parents[1])
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, kind, stacklevel=level)


def require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")


def is_conversation(prompt: object) -> TypeGuard[Sequence[Mapping[str, str]]]:
    """A list of messages, as against a string or a batch."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_prompts(given: Any) -> tuple[Sequence[Any], bool]:
    """And whether several were given: as a list, an array, a Series, or a DataFrame of one column."""
    if hasattr(given, "columns") and hasattr(given, "iloc"):
        if len(given.columns) != 1:
            raise ValueError(f"choose the DataFrame's column of prompts, among {list(given.columns)}")
        given = given.iloc[:, 0]
    given = plain(given.tolist() if hasattr(given, "tolist") else given)
    many = isinstance(given, Sequence) and not isinstance(given, str | bytes) and not is_conversation(given)
    return given if many else [given], many


class Reading(NamedTuple):
    """A prompt as the model reads it: a template's or a request's tokens, and then any text to continue."""

    tokens: list[int]
    continues_text: bool = False
    first_tokens: Sequence[int] = ()
    is_chat: bool = False


class Briefing(NamedTuple):
    """What a chat template is told besides the messages."""

    tools: Sequence[Tool] = ()
    thinking: bool | None = None


NO_BRIEFING = Briefing()


class Requests:
    """Turns one model's prompts into rows."""

    def __init__(self, parts: Parts) -> None:
        self.tokenizer = parts.tokenizer
        self.task = parts.task
        self.in_place = parts.recipe.in_place
        self.replies = bool(parts.longest_answer)
        self.learned_tools = "tools" in parts.training.get("data", {}).get("columns", ())
        self.budget = parts.longest_answer or TEXT_BUDGET
        # Under full attention, every pass reads the whole budget, however short the answer is.
        self.chat_budget = self.budget if self.replies or parts.recipe.full_attention else CHAT_BUDGET

    def _prepared(self, prompt: str, effort: str | None, unfamiliar: str) -> str:
        require_text("a prompt", prompt)
        if self.task is None:
            return prompt
        if reason := self.task.unfamiliar(prompt):
            outside = "this prompt is outside the language that the model learned"
            if self.task.closed_language and unfamiliar == "refuse":
                raise ValueError(
                    f"{outside}: {reason}. This one works: {self.task.example_prompts(1, 0)[0]!r}. "
                    "model.example_prompts() gives more, and unfamiliar='warn' answers anyway"
                )
            warn_caller(
                f"{outside}, so the answer may be wrong: {reason}. See model.example_prompts().",
                UnfamiliarPromptWarning,
            )
        return self.task.prepare(prompt, effort or "high")

    def continuing(self, encode: Callable[[str], list[int]], text: str, heal: bool) -> Reading:
        """In training, a space went with the token after it. So a last one is left for the first new token to write."""
        if heal and text.endswith(" ") and self.tokenizer.spaced_ids:
            return Reading(encode(text[:-1]), True, self.tokenizer.spaced_ids)
        return Reading(encode(text), True)

    def _conversation(self, given: Sequence[Mapping[str, Any]], heal: bool, briefing: Briefing) -> Reading:
        """Read messages. A last one from the assistant is continued."""
        *before, last = messages = normalized_messages(with_results_apart(given))
        if last["role"] != "assistant" or "tool_calls" in last:
            return Reading(self._encoded_chat(messages, briefing), is_chat=True)
        if not before:
            raise ValueError("a conversation needs a message before the assistant's")
        reading = self.continuing(partial(self._encoded_chat, before, briefing), last["content"], heal)
        return reading._replace(continues_text=bool(last["content"]), is_chat=True)

    def _encoded_chat(self, messages: list[Message], briefing: Briefing, begun: str = "") -> list[int]:
        """Encode messages, and any `begun` answer. A tuned model is not told of tools in words that it never saw."""
        tokenizer = self.tokenizer
        whole = [*messages, {"role": "assistant", "content": begun}]
        if self.replies and not (self.task or tokenizer.chats):
            given, answer = tokenizer.encode_pair(whole)
            return given + answer[:-1]
        if not (isinstance(tokenizer, PublishedTokenizer) and (template := tokenizer.template)):
            return tokenizer.encode_chat(messages)  # which says that there is no template
        if briefing.thinking is not None and "enable_thinking" not in template.source:
            raise ValueError("this model's chat template has no switch for thinking")
        if self.replies and not (self.learned_tools or template.for_tools.takes_tools):
            briefing = briefing._replace(tools=())
        return tokenizer.encode_begun(whole, *briefing) if begun else tokenizer.encode_chat(messages, *briefing)

    def read(
        self, prompt: Prompt, chat: bool | None = None, heal: bool = True, briefing: Briefing = NO_BRIEFING
    ) -> Reading:
        """To a chat model, a string is a user's message, unless `chat` is False."""
        if chat is not None:
            require_flags(chat=chat)
        if is_conversation(prompt):
            if chat is not None and not chat:
                raise ValueError("with chat=False, a prompt must be a string, not messages")
            return self._conversation(prompt, heal, briefing)
        require_text("a prompt", prompt)
        if chat is None:  # a base model may come with a template that it never learned
            chat = self.tokenizer.chats and not getattr(self.tokenizer, "looks_like_base", False)
            chat = chat or (self.tokenizer.chats and briefing != NO_BRIEFING)
        if chat:
            return self._conversation([{"role": "user", "content": str(prompt)}], heal, briefing)
        if briefing.thinking is not None or (briefing.tools and not self.replies):
            raise ValueError("tools and thinking are for a chat, and this prompt is text to continue")
        if self.replies:
            return Reading(self.tokenizer.encode_prompt(str(prompt), reply=True))
        return self.continuing(self.tokenizer.encode_prompt, str(prompt), heal)

    def encoded(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        """The whole of it, a last space included."""
        return self.read(prompt, chat, heal=False).tokens

    def to_answer(
        self,
        prompts: Sequence[Any],
        budget: int | None,
        context: float,
        effort: str | None,
        chat: bool | None = None,
        heal: bool = True,
        briefing: Briefing = NO_BRIEFING,
        unfamiliar: str = "warn",
    ) -> list[Row]:
        texts = [
            prompt if is_conversation(prompt) else self._prepared(prompt, effort, unfamiliar) for prompt in prompts
        ]
        began = time.perf_counter()
        usual = self.budget
        readings = [self.read(text, chat, heal, briefing) for text in texts]
        encoded = [reading.tokens for reading in readings]
        if self.in_place and budget is not None:
            require_count("for a grid, max_new_tokens", budget, smallest=usual - 1)
            budget = None
        rooms = (min(self.chat_budget if each.is_chat else usual, context - len(each.tokens)) for each in readings)
        budgets = [int(max(1, room)) if budget is None else budget for room in rooms]
        rows = start_rows(encoded, budgets, context, self.tokenizer.end_id, self.tokenizer.other_ends)
        for row, reading in zip(rows, readings, strict=True):
            row.began = began
            row.continues_text = reading.continues_text
            row.first_tokens = reading.first_tokens
            if self.in_place:
                self._write_clues(row, [self.tokenizer.mask_id] * (usual - 1))
        return rows

    def _write_clues(self, row: Row, cells: list[int]) -> None:
        (blank,) = self.tokenizer.encode(BLANK)
        given = [*row.prompt[1:-1], self.tokenizer.end_id]
        row.frozen = frozenset(at for at, token in enumerate(given) if token != blank)
        row.opening_draft = [token if at in row.frozen else cells[at] for at, token in enumerate(given)]

    def _draft_ids(self, draft: str | Sequence[int]) -> list[int]:
        tokenizer = self.tokenizer
        if not isinstance(draft, str):
            if not isinstance(draft, list | tuple) or not all(
                hasattr(id_, "__index__") and (tokenizer.is_text(id_) or id_ == tokenizer.mask_id) for id_ in draft
            ):
                raise ValueError("a draft must be a string, or a list of this model's token ids and masks")
            return list(map(int, draft))
        if self.in_place and self.task:
            draft = self.task.prepare(draft.replace(OPEN, BLANK)).replace(BLANK, OPEN)
        return [id_ for part in draft.split(OPEN) for id_ in (*tokenizer.encode(part), tokenizer.mask_id)][:-1]

    def to_revise(
        self, prompts: Sequence[Any], drafts: Sequence[str | Sequence[int]], context: int, effort: str | None
    ) -> list[Row]:
        """A task's answer may come out longer or shorter than its draft. Other text keeps its number of tokens."""
        rows = self.to_answer(prompts, None, context, effort, heal=False)
        for row, draft in zip(rows, map(self._draft_ids, drafts), strict=True):
            if not draft:
                raise ValueError("the draft is empty, so there is nothing to revise; use generate")
            if self.in_place:
                if len(draft) != row.budget - 1:
                    raise ValueError(f"a grid has {row.budget - 1} cells, but this draft has {len(draft)}")
                self._write_clues(row, draft)
                continue
            finished = self.replies and draft[-1] != self.tokenizer.mask_id
            row.opening_draft = [*draft, self.tokenizer.end_id] if finished else draft
            row.budget = max(row.budget if self.replies else 0, len(row.opening_draft))
            start_rows([row.prompt], [row.budget], context, None)
        return rows

    def to_fill(self, prefix: str, suffix: str, lengths: range, context: int, heal: bool) -> list[Row]:
        """A row for each length of the gap. None may stop early, since text follows."""
        require_text("prefix", prefix)
        require_text("suffix", suffix)
        before, _, first_tokens, _ = self.continuing(self.tokenizer.encode_prompt, prefix, heal)
        after = self.tokenizer.encode(suffix)
        if len(before) + lengths[-1] + len(after) > context:
            raise ValueError(
                f"{len(before)} prefix tokens, {lengths[-1]} new ones and {len(after)} suffix tokens exceed the "
                f"context of {context}"
            )
        return [Row(before, length, None, suffix=after, first_tokens=first_tokens) for length in lengths]
