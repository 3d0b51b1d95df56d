"""Grammars for decoding from left to right with any tokenizer, written in Lark and matched by llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from .tokenizer import Tokenizer, any_of, shared_length

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = r"TEXT: /(.|\n)*/"


def first_line(error: str) -> str:
    return error.strip().partition("\n")[0][:300]


class Engine:
    """Writes and compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance import LLTokenizer

        self.tokenizer = tokenizer
        ends = [tokenizer.end_id, *tokenizer.other_ends]
        spelled = tokenizers.Tokenizer.from_str(tokenizer.to_json())
        if spelled.get_vocab_size() == tokenizer.end_id:  # our own end token has no spelling
            spelled.add_special_tokens(["<|end of text|>"])
        self.vocabulary = LLTokenizer(spelled.to_str(), n_vocab=tokenizer.spelled_ids, eos_token=ends)
        # No text matches these, so a grammar must name their ids.
        self.special = {text: id_ for text, id_ in tokenizer.added.items() if self.vocabulary.is_special_token(id_)}

    def literal(self, text: str) -> str:
        """Return the Lark for a chat template's own text, in which a special token's spelling is that token."""
        parts = filter(None, any_of(self.special).split(text))
        return " ".join(f"<[{self.special[part]}]>" if part in self.special else json.dumps(part) for part in parts)

    def text_until(self, rule: str, marker: str) -> str:
        """Return a rule that matches any text, up to and including the first `marker`."""
        return f"{rule}{'' if marker in self.special else '[lazy]'}: TEXT {self.literal(marker)}"

    def compiled(self, rules: Sequence[str], what: str) -> "Matcher":
        """Compile `rules` to a matcher. `what` names their source for an error message."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, "\n".join([*rules, ANY_TEXT]), log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise ValueError(f"cannot use {what}: {re.sub(r'^at [0-9()]+: ', '', first_line(matcher.get_error()))}")
        return Matcher(matcher, self.tokenizer)


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the Lark for JSON on one line that is valid under `schema`."""
    return f"%json {json.dumps({**schema, 'x-guidance': ONE_LINE})}"


class Matcher:
    """Tracks one answer's place in a grammar, and goes back when a draft is rejected. It is a decoder's `Grammar`."""

    def __init__(self, matcher: Any, tokenizer: Tokenizer) -> None:
        self.matcher = matcher
        self.tokenizer = tokenizer
        self.size = tokenizer.spelled_ids
        self.read: list[int] = []

    def fresh(self) -> "Matcher":
        """Return a copy of this matcher, which must have read nothing."""
        return Matcher(self.matcher.deep_copy(), self.tokenizer)

    def admits(self, answer: Sequence[int]) -> bool:
        """Return whether the grammar allows `answer` so far, and move to its end, or as far as is allowed."""
        shared = shared_length(self.read, answer)
        self.matcher.rollback(len(self.read) - shared)
        del self.read[shared:]
        for token in answer[shared:]:
            if token >= self.size or self.matcher.is_stopped() or not self.matcher.try_consume_tokens([token]):
                return False
            self.read.append(token)
        return True

    def require_no_error(self) -> None:
        if self.matcher.is_error():
            raise ValueError(f"the grammar is too complex to follow: {first_line(self.matcher.get_error())}")

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        """Return a mask (V,) of the tokens that may follow `answer`, or None if `answer` breaks the grammar."""
        if not self.admits(answer):
            self.require_no_error()
            return None
        if forced := self.matcher.compute_ff_tokens():
            return torch.arange(self.size) == forced[0]
        bits = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        self.require_no_error()
        return torch.from_numpy(bits[: self.size].view(bool))

    def forced(self, answer: Sequence[int]) -> int | None:
        """Return the token that must follow `answer`, or None if there is a choice."""
        self.admits(answer)
        self.require_no_error()
        if self.matcher.is_stopped():
            return self.tokenizer.end_id
        return next(iter(self.matcher.compute_ff_tokens()), None)

    def captures(self, answer: Sequence[int]) -> list[tuple[str, bytes]] | None:
        """Return what the named rules match, or None if `answer` is incomplete. The matcher must be fresh."""
        matcher = self.fresh()
        complete = matcher.admits(answer) and matcher.matcher.is_accepting()
        return list(matcher.matcher.get_captures()) if complete else None
