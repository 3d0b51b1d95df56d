"""The record that every decoder writes, and that every plot, animation and benchmark reads."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .constraints import Constraint
from .protocols import Grammar, Session

FinishReason = Literal["stop", "length"]


class Draft(NamedTuple):
    """Records a row after one pass: the count of its final tokens, and the open ones after them, masks included."""

    settled: int
    pending: tuple[int, ...]
    seconds: float
    unverified: bool = False  # whether the next pass will accept only a prefix of `pending`


@dataclass
class Row:
    """Holds one prompt's answer as it grows. `tokens` has only new, final tokens, and never the end token."""

    prompt: list[int]
    budget: int
    end_id: int | None
    began: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached: int = 0  # the leading positions whose keys and values are final
    suffix: list[int] = field(default_factory=list)  # given text that follows the budget
    opening_draft: list[int] = field(default_factory=list)  # what denoising starts from, masks allowed
    frozen: frozenset[int] = frozenset()  # the places in that draft which no decoder may change
    constraint: Constraint | None = None  # which the finished tokens must match
    other_ends: frozenset[int] = frozenset()  # ids that end the text as `end_id` does
    first_tokens: Sequence[int] = field(default=(), repr=False)  # if any, the first new token must be one of these
    continues_text: bool = True  # or else it begins an answer
    holds_stop: Callable[[list[int]], bool] | None = None  # whether the text of these new tokens has a stop string
    # For a decoder that `keeps_controls`:
    grammar: Grammar | None = None
    repetition_penalty: float = 1.0
    prediction: Sequence[int] = field(default=(), repr=False)  # what the answer will mostly repeat
    logprobs: list[float] | None = None  # of `tokens`, if they are wanted
    logits: Tensor | None = field(default=None, repr=False)  # the latest pass's raw logits, kept for `logprobs`
    drafter_passes: list[Draft] = field(default_factory=list)  # the passes of a drafter of whole answers
    top_count: int = 0
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # the `top_count` likeliest in each one's place
    # For prefix caching:
    reused: int = 0  # how many of the `cached` positions came from an earlier call
    on_open: Callable[[Session], None] | None = None  # may fill the batch's new cache, and set `cached`
    rule_state: dict[str, Any] = field(default_factory=dict, repr=False)  # what a rule keeps from pass to pass
    offset: int = 0  # the answer's tokens before this row's own, if the row is a sliding window

    @property
    def room(self) -> int:
        return self.budget - len(self.tokens)

    def block(self, pending: Sequence[int], size: int, mask_id: int) -> list[int]:
        """Return the next `size` open positions: those `pending`, then the rest of the opening draft, then masks."""
        drafted = self.opening_draft[len(self.tokens) + len(pending) :]
        return [*pending, *drafted, *[mask_id] * size][:size]

    @property
    def passes(self) -> int:
        return len(self.drafts)

    def uncached(self) -> list[int]:
        """Return the final tokens that the next pass must read."""
        past_prompt = self.cached - len(self.prompt)
        return self.tokens[past_prompt:] if past_prompt >= 0 else self.prompt[self.cached :] + self.tokens

    def is_end(self, token: int | None) -> bool:
        return token is not None and (token == self.end_id or token in self.other_ends)

    def settle(self, final: Sequence[int]) -> None:
        """Append final tokens, up to an end token, a stop string or the budget, whichever comes first."""
        before = len(self.tokens)
        for token in final[: self.room]:
            if token == self.end_id or token in self.other_ends:  # `is_end`, without a call for each token
                self.finish_reason = "stop"
                break
            self.tokens.append(token)
        if self.holds_stop and self.holds_stop(self.tokens):
            counts = range(before + 1, len(self.tokens) + 1)
            del self.tokens[next(count for count in counts if self.holds_stop(self.tokens[:count])) :]
            self.finish_reason = "stop"
        if self.room == 0:
            self.finish_reason = self.finish_reason or "length"

    def follow(self, grammar: Grammar) -> None:
        """Append the tokens that the grammar forces, which need no pass unless their log-probabilities are wanted."""
        while self.finish_reason != "stop" and (token := grammar.forced(self.tokens)) is not None:
            if self.is_end(token):
                self.finish_reason = "stop"
            elif self.room and self.logprobs is None:
                self.settle([token])
            else:
                break

    def advance(
        self, final: Sequence[int], pending: Sequence[int] = (), cached: int = 0, unverified: bool = False
    ) -> None:
        """Record a pass that read `uncached()` and accepted the tokens `final`, the first `cached` of them cached."""
        self.cached = len(self.prompt) + len(self.tokens) + cached
        self.settle(final)
        if self.logprobs is not None and self.logits is not None:
            new = self.tokens[len(self.logprobs) :]
            log_p = self.logits[: len(new)].float().log_softmax(-1)
            self.logprobs += log_p[range(len(new)), new].tolist()
            values, ids = (each.tolist() for each in log_p.topk(min(self.top_count, log_p.shape[-1])))
            self.top_logprobs += [dict(zip(*each, strict=True)) for each in zip(ids, values, strict=True)]
            self.logits = None
        if self.grammar:
            self.follow(self.grammar)
        pending = () if self.finish_reason else tuple(pending[: self.room])
        self.drafts.append(Draft(len(self.tokens), pending, time.perf_counter() - self.began, unverified))

    def show_draft(self, draft: Sequence[int]) -> None:
        """Attach to the latest pass the draft that the next will verify, unless a drafter records its own passes."""
        if draft and not self.drafter_passes:
            settled, _, seconds, _ = self.drafts[-1]
            self.drafts[-1] = Draft(settled, tuple(draft[: self.room]), seconds, unverified=True)

    def record_drafter_pass(self, answer: Sequence[int]) -> None:
        """Record a drafter's pass. `answer` is its draft of the whole answer so far, masks included."""
        pending = tuple(answer[len(self.tokens) : self.budget])
        self.drafter_passes.append(Draft(len(self.tokens), pending, time.perf_counter() - self.began, unverified=True))
