"""A published model's tokenizer and chat template. A special token's spelling in a user's text stays text."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

import jinja2
import tokenizers

from ..text.messages import Message, normalized_messages, text_with_calls
from ..text.tokenizer import NoAutomaton, Tokenizer, any_of, as_plain_encoder, require_unicode, shared_length
from ..text.tools import TAG
from .template import PLAIN_TEMPLATE, ChatTemplate, Messages, require_shown

# Where a rendered chat ends: after the prompt for an answer, within its last turn, or after that turn.
Ending = Literal["answer", "open", "closed"]


def hide_spellings(value: Any, spellings: Iterable[str], guard: str) -> Any:
    """Put `guard` between the characters of each of `spellings` in a JSON value, so that it is not read as a token."""
    require_unicode(source := json.dumps(value, ensure_ascii=False))
    return json.loads(any_of(spellings).sub(lambda found: guard.join(found[0]), source))


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    vocab_size: int  # the network's, which may have spare rows
    ends: list[int]  # any of these ends an answer
    start: int
    starts_text: bool  # whether the model expects `start` before a text. If not, only an empty text gets it
    mask: int  # past the vocabulary, for a model that has none


class PublishedTokenizer(Tokenizer):
    """Gives a published tokenizer the interface of ours, and encodes chats through its `template`."""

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
        """Return a tokenizer that has a chat template, and whose end token is the one that closes its answers."""
        if self.template is None:
            start = self.spelling(self.start_id) if self.ids.starts_text else ""
            plain = ChatTemplate(PLAIN_TEMPLATE, {"bos_token": start, "eos_token": self.spelling(self.end_id)})
            return PublishedTokenizer(self.to_json(), self.ids, plain)
        ends = list(dict.fromkeys([*self.closing, *self.ids.ends]))
        return PublishedTokenizer(self.to_json(), replace(self.ids, ends=ends), self.template)

    @cached_property
    def closing(self) -> list[int]:
        """Return the special token that the template puts after an answer, as a list that may be empty."""
        turns = (("user", "a"), ("assistant", "THE ANSWER"), ("user", "b"))
        text = self.template([{"role": role, "content": content} for role, content in turns]) if self.template else ""
        after = text.partition("THE ANSWER")[2].lstrip()
        return [token for spelling, token in self.special.items() if after.startswith(spelling)]

    @property
    def looks_like_base(self) -> bool:
        """Return whether this seems a base model: one whose texts do not end as its template's answers do."""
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
        return self._rendered(messages, "answer", tools, thinking)

    def encode_pair(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Split a whole conversation's tokens into what the model reads, and its last message with the end token."""
        thinking = True if messages[-1].get("reasoning_content") else None
        given, answer = self._last_turn(messages, "closed", (), thinking)
        if not set(answer) & set(self.ids.ends):  # the template closes a turn with plain text
            given, answer = self._last_turn(messages, "open", (), thinking)
        return given, [*takewhile(lambda token: token not in self.ids.ends, answer), self.end_id]

    def encode_answer(self, messages: Sequence[Message]) -> list[int]:
        return self.encode_pair(messages)[1] if self.template else super().encode_answer(messages)

    def encode_begun(self, messages: Sequence[Message], tools: Messages, thinking: bool | None) -> list[int]:
        """Encode a conversation whose last message is to be continued."""
        given, begun = self._last_turn(messages, "open", tools, thinking)
        return given + begun

    def _last_turn(
        self, messages: Sequence[Message], ending: Ending, tools: Messages, thinking: bool | None
    ) -> tuple[list[int], list[int]]:
        """Return a conversation's ids in two parts: what the model is given, and the last message."""
        given = self._rendered(messages[:-1], "answer", tools, thinking)
        if "tool_calls" not in messages[-1] or ending == "closed":
            whole = self._rendered(messages, ending, tools, thinking)
            cut = shared_length(given, whole)
            # They may differ in the generation prompt. If they differ sooner, the template moves earlier text about.
            if cut == len(given) or cut >= len(self._rendered(messages[:-1], "closed", tools, thinking)):
                return whole[:cut], whole[cut:]
        return given, self.encode(text_with_calls(messages[-1]))

    @cached_property
    def _tags(self) -> dict[str, int]:
        """Return the special tokens and added ones such as `<tool_call>`, which a tool's result must not write."""
        return self.special | {spelling: id_ for spelling, id_ in self.added.items() if TAG.fullmatch(spelling)}

    @cached_property
    def _reading_no_tags(self) -> tokenizers.Tokenizer:
        source = json.loads(self.to_json())
        for token in source["added_tokens"]:
            token["special"] = token["content"] in self._tags
        return as_plain_encoder(tokenizers.Tokenizer.from_str(json.dumps(source)))

    def _rendered(self, given: Messages, ending: Ending, tools: Messages, thinking: bool | None) -> list[int]:
        """Render a whole conversation as `transformers` does. Prompts and training both come through here."""
        assert self.template
        messages = normalized_messages(given)
        tools = messages[0].pop("tools", None) or tools  # a row of training data carries its own
        guard = secrets.token_hex(8)
        messages = [hide_spellings(m, self._tags if m["role"] == "tool" else self.special, guard) for m in messages]
        tools = hide_spellings(tools, self.special, guard)
        template = self.template.for_tools if tools else self.template
        messages = template.readable(messages, tools)
        end = secrets.token_hex(8)  # marks where an open turn is cut
        if ending == "open":
            messages[-1]["content"] += end
        try:
            text = template(messages, ending == "answer", tools if template.takes_tools else (), thinking)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refused these messages: {error}") from None
        require_shown(messages if ending == "answer" else messages[-1:], text)
        return self._encode_rendered(text.partition(end)[0], guard)

    def _encode_rendered(self, text: str, guard: str) -> list[int]:
        """Encode a rendered chat. A special token's spelling is that token, unless `guard` hides it."""
        if guard not in text:
            return list(self._reading_specials.encode(text, add_special_tokens=False).ids)
        tokens = []
        for index, part in enumerate(any_of(self._tags).split(text)):
            plain = self._reading_no_tags.encode(part.replace(guard, ""), add_special_tokens=False)
            tokens += [self._tags[part]] if index % 2 else plain.ids
        return tokens

    def pieces(self) -> list[bytes]:
        raise NoAutomaton("diffusion alone keeps to a regex or schema only with this package's own tokenizers")

    def count_bytes(self, tokens: Sequence[int]) -> int:
        return len(self.decode(tokens).encode())
