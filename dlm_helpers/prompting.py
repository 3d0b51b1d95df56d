"""From the text that a user gives to the rows that a decoder advances."""

import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeGuard

from .decoding import Constraint
from .decoding.loop import require_count, start_rows
from .decoding.record import Row
from .pretrained.tokenizer import require_messages
from .tasks import Task
from .text import Tokenizer
from .text.patterns import token_automaton
from .text.schemas import schema_pattern
from .training.grids import BLANK

TEXT_BUDGET = 128
OPEN = "░"  # an open position, in a draft
Prompt = str | Sequence[Mapping[str, str]]


class UnfamiliarPromptWarning(UserWarning):
    """A task model was given a prompt outside the language that it learned."""


def warn_caller(message: str, kind: type[Warning]) -> None:
    """Point at the first line outside this package."""
    frame, level, package = sys._getframe(), 1, str(Path(__file__).parent)
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, kind, stacklevel=level)


def require_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {type(text).__name__}")


def is_conversation(prompt: object) -> TypeGuard[Sequence[Mapping[str, str]]]:
    """A list of messages, as against a string or a batch."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Requests:
    def __init__(self, tokenizer: Tokenizer, task: Task | None, in_place: bool, longest_answer: int = 0) -> None:
        """A model that learned from a user's pairs has a `longest_answer`, in tokens."""
        self.tokenizer, self.task, self.in_place = tokenizer, task, in_place
        self.replies = bool(task or longest_answer)
        self.budget = task.max_new_tokens if task else longest_answer or TEXT_BUDGET
        self._built = lru_cache(maxsize=8)(
            lambda regex: Constraint(*token_automaton(regex, tokenizer), tokenizer.end_id)
        )

    def constraint(self, regex: str | None, schema: Mapping[str, Any] | None) -> Constraint | None:
        if regex is not None and schema is not None:
            raise ValueError("give regex or schema, not both")
        if regex is not None:
            require_text("regex", regex)
            return self._built(regex)
        return None if schema is None else self._built(schema_pattern(schema))

    def _prepared(self, prompt: str, effort: str | None) -> str:
        require_text("a prompt", prompt)
        if self.task is None:
            return prompt
        if reason := self.task.unfamiliar(prompt):
            warn_caller(
                f"this prompt is outside the language that the model learned, so the answer may be wrong: {reason}. "
                "See model.example_prompts().",
                UnfamiliarPromptWarning,
            )
        return self.task.prepare(prompt, effort or "high")

    def encoded(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        """To a chat model, a string is a user's message, unless `chat` is False."""
        if chat is not None and not isinstance(chat, bool):
            raise ValueError(f"chat must be True, False or None, not {chat!r}")
        if is_conversation(prompt):
            if chat is False:
                raise ValueError("with chat=False, a prompt must be a string, not messages")
            if self.replies and not (self.task or self.tokenizer.chats):
                require_messages(prompt)
                return self.tokenizer.join_turns(
                    (each["role"], self.tokenizer.encode(each["content"])) for each in prompt
                )
            return self.tokenizer.encode_chat(prompt)
        require_text("a prompt", prompt)
        if self.tokenizer.chats if chat is None else chat:
            return self.encoded([{"role": "user", "content": str(prompt)}])
        return self.tokenizer.encode_prompt(str(prompt), reply=self.replies)

    def to_answer(
        self, prompts: Sequence[Any], budget: int | None, context: float, effort: str | None, chat: bool | None = None
    ) -> list[Row]:
        texts = [prompt if is_conversation(prompt) else self._prepared(prompt, effort) for prompt in prompts]
        began, usual = time.perf_counter(), self.budget
        encoded = [self.encoded(text, chat) for text in texts]
        if self.in_place and budget is not None:
            require_count("for a grid, max_new_tokens", budget, smallest=usual - 1)
            budget = None
        budgets = [int(max(1, min(usual, context - len(ids)))) if budget is None else budget for ids in encoded]
        rows = start_rows(encoded, budgets, context, self.tokenizer.end_id, self.tokenizer.other_ends)
        for row in rows:
            row.began = began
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
                isinstance(id_, int) and (tokenizer.is_text(id_) or id_ == tokenizer.mask_id) for id_ in draft
            ):
                raise ValueError("a draft must be a string, or a list of this model's token ids and masks")
            return list(draft)
        if self.in_place and self.task:
            draft = self.task.prepare(draft.replace(OPEN, BLANK)).replace(BLANK, OPEN)
        return [id_ for part in draft.split(OPEN) for id_ in (*tokenizer.encode(part), tokenizer.mask_id)][:-1]

    def to_revise(
        self, prompts: Sequence[Any], drafts: Sequence[str | Sequence[int]], context: int, effort: str | None
    ) -> list[Row]:
        """A task's answer may come out longer or shorter than its draft. Other text keeps its number of tokens."""
        rows = self.to_answer(prompts, None, context, effort)
        for row, draft in zip(rows, map(self._draft_ids, drafts), strict=True):
            if not draft:
                raise ValueError("the draft is empty, so there is nothing to revise; use generate")
            if self.in_place:
                if len(draft) != row.budget - 1:
                    raise ValueError(f"a grid has {row.budget - 1} cells, but this draft has {len(draft)}")
                self._write_clues(row, draft)
                continue
            finished = self.replies and draft[-1] != self.tokenizer.mask_id
            row.opening_draft = draft + [self.tokenizer.end_id] * finished
            row.budget = max(row.budget if self.replies else 0, len(row.opening_draft))
            start_rows([row.prompt], [row.budget], context, None)
        return rows

    def to_fill(self, prefix: str, suffix: str, lengths: range, context: int) -> list[Row]:
        """A row for each length of the gap. None may stop early, since text follows."""
        require_text("prefix", prefix)
        require_text("suffix", suffix)
        before, after = self.tokenizer.encode_prompt(prefix), self.tokenizer.encode(suffix)
        if len(before) + lengths[-1] + len(after) > context:
            raise ValueError(
                f"{len(before)} prefix tokens, {lengths[-1]} new ones and {len(after)} suffix tokens exceed the "
                f"context of {context}"
            )
        return [Row(before, length, None, suffix=after) for length in lengths]
