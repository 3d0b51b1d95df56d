"""A published model's tokenizer and chat template. A special token's spelling in a user's text stays text."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import jinja2
import tokenizers

from ..text.messages import Message, normalized_messages, text_with_calls
from ..text.tokenizer import Tokenizer, as_plain_encoder, require_unicode
from .template import PLAIN_TEMPLATE, ChatTemplate, Messages


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    vocab_size: int  # the network's, which may have spare rows
    ends: list[int]  # any of these ends an answer
    start: int
    starts_text: bool  # whether the model expects `start` before a text. If not, only an empty text gets it
    mask: int  # past the vocabulary, for a model that has none


class PublishedTokenizer(Tokenizer):
    """`template` turns messages into the text that the model reads."""

    def __init__(self, source: str, ids: SpecialIds, template: ChatTemplate | None = None) -> None:
        self._bpe = as_plain_encoder(tokenizers.Tokenizer.from_str(source))
        self.ids = ids
        self.template = template
        self.vocab_size = ids.vocab_size
        self.end_id = ids.ends[0]
        self.start_id = ids.start
        self.mask_id = ids.mask
        self.other_ends = frozenset(ids.ends[1:])
        added = self._bpe.get_added_tokens_decoder()
        self.special = {token.content: id_ for id_, token in added.items() if token.special}
        self._not_text = {*self.special.values(), *ids.ends, ids.mask}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_json(), self.ids, self.template)

    @cached_property
    def spelled_ids(self) -> int:
        return 1 + int(max(*self._bpe.get_vocab().values(), *self.ids.ends))

    @property
    def chats(self) -> bool:
        return self.template is not None

    @property
    def identity(self) -> tuple[object, ...]:
        return (*super().identity, self.template) if self.template else super().identity

    @cached_property
    def opening(self) -> list[int]:
        if not self.chats:
            return []
        encoded = (self.encode_chat([{"role": "user", "content": text}]) for text in ("a", " b", "\n"))
        columns = zip(*encoded, strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    def spelling(self, token: int) -> str:
        return str(self._bpe.id_to_token(token))

    def for_text(self) -> "PublishedTokenizer":
        return PublishedTokenizer(self.to_json(), self.ids) if self.chats else self

    def for_pairs(self) -> "PublishedTokenizer":
        """With a chat template, and with the token that closes an answer in that template as its end token."""
        if self.template is None:
            start = self.spelling(self.start_id) if self.ids.starts_text else ""
            plain = ChatTemplate(PLAIN_TEMPLATE, {"bos_token": start, "eos_token": self.spelling(self.end_id)})
            return PublishedTokenizer(self.to_json(), self.ids, plain)
        ends = list(dict.fromkeys([*self.closing, *self.ids.ends]))
        return PublishedTokenizer(self.to_json(), replace(self.ids, ends=ends), self.template)

    @cached_property
    def closing(self) -> list[int]:
        """The special token, if any, that its template puts after an answer."""
        turns = (("user", "a"), ("assistant", "THE ANSWER"), ("user", "b"))
        text = self.template([{"role": role, "content": content} for role, content in turns]) if self.template else ""
        after = text.partition("THE ANSWER")[2].lstrip()
        return [token for spelling, token in self.special.items() if after.startswith(spelling)]

    @property
    def looks_like_base(self) -> bool:
        """A base model may come with a template, but its texts do not end as that template's answers do."""
        return bool(self.closing) and not set(self.closing) & set(self.ids.ends)

    @cached_property
    def _reading_specials(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.to_json())

    def is_text(self, token: int) -> bool:
        return 0 <= token < self.vocab_size and token not in self._not_text

    def encode_prompt(self, prompt: str, reply: bool = False) -> list[int]:
        tokens = self.encode(prompt)
        return [self.start_id, *tokens] if self.ids.starts_text or not tokens else tokens

    def encode_chat(self, messages: Messages, tools: Messages = (), thinking: bool | None = None) -> list[int]:
        if not self.template:
            return super().encode_chat(messages)
        return self._through_template(messages, True, tools, thinking)

    def encode_answer(self, messages: Sequence[Message]) -> list[int]:
        if self.template and self.template.writes_calls and "tool_calls" in messages[-1]:
            given = self.encode_chat(messages[:-1])
            whole = self._through_template(messages, to_answer=False)
            if whole[: len(given)] == given:
                return [*takewhile(lambda token: token not in self.ids.ends, whole[len(given) :]), self.end_id]
        return super().encode_answer(messages)

    def _through_template(
        self, given: Messages, to_answer: bool, tools: Messages = (), thinking: bool | None = None
    ) -> list[int]:
        assert self.template
        messages = normalized_messages(given)
        if not self.template.writes_calls:
            messages = [{"role": each["role"], "content": text_with_calls(each)} for each in messages]
        source = json.dumps([messages, tools], ensure_ascii=False, default=str)
        require_unicode(source)
        spelling = re.compile(f"({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True))) or '(?!)'})")
        guard = secrets.token_hex(8)  # between the characters of a spelling, it hides that from the pattern
        messages, tools = json.loads(spelling.sub(lambda found: guard.join(found[0]), source))
        try:
            text = self.template(messages, to_answer, tools, thinking)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refused these messages: {error}") from None
        if guard not in text:
            return list(self._reading_specials.encode(text, add_special_tokens=False).ids)
        return [
            token
            for index, part in enumerate(spelling.split(text))
            for token in ([self.special[part]] if index % 2 else self.encode(part.replace(guard, "")))
        ]

    def pieces(self) -> list[bytes]:
        raise ValueError("diffusion alone keeps to a regex or schema only with this package's own tokenizers")

    def count_bytes(self, tokens: Sequence[int]) -> int:
        return len(self.decode(tokens).encode())
