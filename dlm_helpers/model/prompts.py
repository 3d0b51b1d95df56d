"""Turning the prompts that a user gives into the rows that a decoder advances."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from ..decoding.checks import require_count
from ..decoding.loop import start_rows
from ..decoding.record import Row
from ..pretrained.tokenizer import PublishedTokenizer
from ..text.messages import Message, normalized_messages, plain, split_tool_results
from ..training.grids import BLANK
from .request import Request, warn_caller
from .runners import Parts

TEXT_BUDGET = 128
CHAT_BUDGET = 2048
OPEN = "░"  # an open position, in a draft
Prompt = str | Sequence[Mapping[str, Any]]


class UnfamiliarPromptWarning(UserWarning):
    """A task model was given a prompt outside the language that it learned."""


def require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")


def is_conversation(prompt: object) -> TypeGuard[Sequence[Mapping[str, str]]]:
    """Return whether this is a list of messages, and not a string or a batch."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_prompts(given: Any) -> tuple[Sequence[Any], bool]:
    """Return the prompts as a list, and whether several were given: as a list, an array, a Series or a DataFrame."""
    if hasattr(given, "columns") and hasattr(given, "iloc"):
        if len(given.columns) != 1:
            raise ValueError(f"choose the DataFrame's column of prompts, among {list(given.columns)}")
        given = given.iloc[:, 0]
    given = plain(given.tolist() if hasattr(given, "tolist") else given)
    many = isinstance(given, Sequence) and not isinstance(given, str | bytes) and not is_conversation(given)
    return given if many else [given], many


class Encoded(NamedTuple):
    """Holds a prompt's tokens, and how the answer joins on to them."""

    tokens: list[int]
    continues_text: bool = False
    first_tokens: Sequence[int] = ()  # for token healing
    is_chat: bool = False


class PromptEncoder:
    """Turns one model's prompts into rows."""

    def __init__(self, parts: Parts) -> None:
        self.tokenizer = parts.tokenizer
        self.task = parts.task
        self.in_place = parts.recipe.in_place
        self.answers = bool(parts.longest_answer)  # or else the model continues text
        self.learned_tools = "tools" in parts.training.get("data", {}).get("columns", ())
        self.budget = parts.longest_answer or TEXT_BUDGET
        # Under full attention, every pass reads the whole budget, however short the answer is.
        self.chat_budget = self.budget if self.answers or parts.recipe.full_attention else CHAT_BUDGET

    def _prepared(self, prompt: str, request: Request) -> str:
        """Return the text that a task's model reads, after checking that the prompt is in the task's language."""
        require_text("a prompt", prompt)
        if self.task is None:
            return prompt
        if reason := self.task.unfamiliar(prompt):
            outside = "this prompt is outside the language that the model learned"
            if self.task.closed_language and request.unfamiliar == "refuse":
                raise ValueError(
                    f"{outside}: {reason}. This one works: {self.task.example_prompts(1, 0)[0]!r}. "
                    "model.example_prompts() gives more, and unfamiliar='warn' answers anyway"
                )
            warning = f"{outside}, so the answer may be wrong: {reason}. See model.example_prompts()."
            warn_caller(warning, UnfamiliarPromptWarning)
        return self.task.prepare(prompt, request.effort or "high")

    def _continuation(self, encode: Callable[[str], list[int]], text: str, heal: bool) -> Encoded:
        """Encode text to continue. With `heal` (token healing), a trailing space moves to the first new token."""
        if heal and text.endswith(" ") and self.tokenizer.spaced_ids:
            return Encoded(encode(text[:-1]), True, self.tokenizer.spaced_ids)
        return Encoded(encode(text), True)

    def _conversation(self, given: Sequence[Mapping[str, Any]], request: Request, heal: bool) -> Encoded:
        """Encode messages. A last one from the assistant is continued."""
        *before, last = messages = normalized_messages(split_tool_results(given))
        if last["role"] != "assistant" or "tool_calls" in last:
            return Encoded(self._chat_tokens(messages, request), is_chat=True)
        if not before:
            raise ValueError("a conversation needs a message before the assistant's")
        encoded = self._continuation(partial(self._chat_tokens, before, request), last["content"], heal)
        return encoded._replace(continues_text=bool(last["content"]), is_chat=True)

    def _chat_tokens(self, messages: list[Message], request: Request, begun: str = "") -> list[int]:
        """Encode messages, and any `begun` answer. Tools are left out for a tuned model that never saw them listed."""
        tokenizer = self.tokenizer
        whole = [*messages, {"role": "assistant", "content": begun}]
        if self.answers and not (self.task or tokenizer.chats):
            given, answer = tokenizer.encode_pair(whole)
            return given + answer[:-1]
        if not (isinstance(tokenizer, PublishedTokenizer) and (template := tokenizer.template)):
            return tokenizer.encode_chat(messages)  # which says that there is no template
        if request.thinking is not None and "enable_thinking" not in template.source:
            raise ValueError("this model's chat template has no switch for thinking")
        knows_tools = not self.answers or self.learned_tools or template.for_tools.takes_tools
        tools = request.described_tools if request.calls_tools and knows_tools else ()
        if begun:
            return tokenizer.encode_begun(whole, tools, request.thinking)
        return tokenizer.encode_chat(messages, tools, request.thinking)

    def _encode(self, prompt: Prompt, request: Request, heal: bool) -> Encoded:
        """Encode messages or a string. To a chat model, a string is a user's message, unless `chat` is False."""
        chat = request.chat
        if is_conversation(prompt):
            if chat is not None and not chat:
                raise ValueError("with chat=False, a prompt must be a string, not messages")
            return self._conversation(prompt, request, heal)
        require_text("a prompt", prompt)
        if chat is None:  # a base model may come with a template that it never learned
            needs_template = request.calls_tools or request.thinking is not None
            chat = self.tokenizer.chats and (needs_template or not getattr(self.tokenizer, "looks_like_base", False))
        if chat:
            return self._conversation([{"role": "user", "content": str(prompt)}], request, heal)
        if request.thinking is not None or (request.calls_tools and not self.answers):
            raise ValueError("tools and thinking are for a chat, and this prompt is text to continue")
        if self.answers:
            return Encoded(self.tokenizer.encode_prompt(str(prompt), reply=True))
        return self._continuation(self.tokenizer.encode_prompt, str(prompt), heal)

    def encoded(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        """Return the tokens of a whole prompt, with no token healing."""
        return self._encode(prompt, Request(chat=chat), heal=False).tokens

    def to_answer(self, prompts: Sequence[Any], request: Request, context: float, heal: bool = False) -> list[Row]:
        """Return a row for each prompt. The default budget shrinks to fit the context."""
        texts = [prompt if is_conversation(prompt) else self._prepared(prompt, request) for prompt in prompts]
        began = time.perf_counter()
        encodings = [self._encode(text, request, heal) for text in texts]
        budget = request.max_new_tokens
        if self.in_place and budget is not None:
            require_count("for a grid, max_new_tokens", budget, smallest=self.budget - 1)
            budget = None
        usual = (
            min(self.chat_budget if each.is_chat else self.budget, context - len(each.tokens)) for each in encodings
        )
        budgets = [int(max(1, room)) if budget is None else budget for room in usual]
        tokens = [each.tokens for each in encodings]
        rows = start_rows(tokens, budgets, context, self.tokenizer.end_id, self.tokenizer.other_ends)
        for row, encoded in zip(rows, encodings, strict=True):
            row.began = began
            row.continues_text = encoded.continues_text
            row.first_tokens = encoded.first_tokens
            if self.in_place:
                self._write_clues(row, [self.tokenizer.mask_id] * (self.budget - 1))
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

    def to_revise(self, prompts: Sequence[Any], drafts: Sequence[str | Sequence[int]], context: int) -> list[Row]:
        """Return rows that start from drafts. Only a task's answer may come out longer or shorter than its draft."""
        rows = self.to_answer(prompts, Request(unfamiliar="warn"), context)
        for row, draft in zip(rows, map(self._draft_ids, drafts), strict=True):
            if not draft:
                raise ValueError("the draft is empty, so there is nothing to revise; use generate")
            if self.in_place:
                if len(draft) != row.budget - 1:
                    raise ValueError(f"a grid has {row.budget - 1} cells, but this draft has {len(draft)}")
                self._write_clues(row, draft)
                continue
            finished = self.answers and draft[-1] != self.tokenizer.mask_id
            row.opening_draft = [*draft, self.tokenizer.end_id] if finished else draft
            row.budget = max(row.budget if self.answers else 0, len(row.opening_draft))
            start_rows([row.prompt], [row.budget], context, None)
        return rows

    def to_fill(self, prefix: str, suffix: str, lengths: range, context: int, heal: bool) -> list[Row]:
        """Return a row for each length of the gap. None may stop early, since text follows."""
        require_text("prefix", prefix)
        require_text("suffix", suffix)
        before, _, first_tokens, _ = self._continuation(self.tokenizer.encode_prompt, prefix, heal)
        after = self.tokenizer.encode(suffix)
        if len(before) + lengths[-1] + len(after) > context:
            raise ValueError(
                f"{len(before)} prefix tokens, {lengths[-1]} new ones and {len(after)} suffix tokens exceed the "
                f"context of {context}"
            )
        return [Row(before, length, None, suffix=after, first_tokens=first_tokens) for length in lengths]
