"""A published model's tokenizer and chat template. A special token's spelling in a user's text stays text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import jinja2
import tokenizers

from ..text.tokenizer import Tokenizer
from .template import PLAIN_TEMPLATE, ChatTemplate, Messages


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    vocab_size: int  # the network's, which may have spare rows
    ends: list[int]  # any of these ends an answer
    start: int
    starts_text: bool  # whether the model expects `start` before a text. If not, only an empty text gets it
    mask: int  # past the vocabulary, for a model that has none


def require_messages(messages: Messages) -> None:
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise ValueError(f"message {index} must be a dictionary with the strings 'role' and 'content'")
        if (role := message["role"]) not in ("system", "user", "assistant"):
            raise ValueError(f"a role must be 'system', 'user' or 'assistant', not {role!r}")


class PublishedTokenizer(Tokenizer):
    """`template` turns messages into the text that the model reads."""

    def __init__(self, source: str, ids: SpecialIds, template: ChatTemplate | None = None) -> None:
        self._bpe = tokenizers.Tokenizer.from_str(source)
        self._bpe.no_padding()
        self._bpe.no_truncation()
        self._bpe.encode_special_tokens = True
        self.ids, self.template = ids, template
        self.vocab_size, self.end_id, self.start_id, self.mask_id = ids.vocab_size, ids.ends[0], ids.start, ids.mask
        self.other_ends = frozenset(ids.ends[1:])
        added = self._bpe.get_added_tokens_decoder()
        self.special = {token.content: id_ for id_, token in added.items() if token.special}
        self._not_text = {*self.special.values(), *ids.ends, ids.mask}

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
        turns = (("user", "a"), ("assistant", "THE ANSWER"), ("user", "b"))
        text = self.template([{"role": role, "content": content} for role, content in turns])
        after = text.partition("THE ANSWER")[2].lstrip()
        closing = [token for spelling, token in self.special.items() if after.startswith(spelling)]
        ends = list(dict.fromkeys([*closing, *self.ids.ends]))
        return PublishedTokenizer(self.to_json(), replace(self.ids, ends=ends), self.template)

    @cached_property
    def _reading_specials(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.to_json())

    def is_text(self, token: int) -> bool:
        return 0 <= token < self.vocab_size and token not in self._not_text

    def encode_prompt(self, prompt: str, reply: bool = False) -> list[int]:
        tokens = self.encode(prompt)
        return [self.start_id] * (self.ids.starts_text or not tokens) + tokens

    def encode_chat(self, messages: Messages) -> list[int]:
        if self.template is None:
            return super().encode_chat(messages)
        require_messages(messages)
        spelling = re.compile(f"({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True))) or '(?!)'})")
        guard = secrets.token_hex(8)  # between the characters of a spelling, it hides that from the pattern
        for message in messages:
            self.encode(message["content"])  # refuses what is not valid Unicode
        guarded = [{**each, "content": spelling.sub(lambda m: guard.join(m[0]), each["content"])} for each in messages]
        try:
            text = self.template(guarded)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refused these messages: {error}") from None
        if guard not in text:
            return list(self._reading_specials.encode(text, add_special_tokens=False).ids)
        return [
            token
            for index, part in enumerate(spelling.split(text))
            for token in ([self.special[part]] if index % 2 else self.encode(part.replace(guard, "")))
        ]

    def decode_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Some tokenizers drop the space that a text begins with."""
        lead = list(before[-4:])
        head, whole = self.decode(lead), self.decode([*lead, *tokens])
        return whole[len(head) :] if whole.startswith(head) else self.decode(tokens)

    def pieces(self) -> list[bytes]:
        raise ValueError("regex and schema work only with this package's own tokenizers, not a published model's")

    def count_bytes(self, tokens: Sequence[int]) -> int:
        return len(self.decode(tokens).encode())
