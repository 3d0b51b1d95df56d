"""A byte-level BPE tokenizer. Special ids have no spelling, so no text can be mistaken for one."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ..decoding.checks import require_flags
from .files import read_text
from .messages import Message, text_with_calls

SPECIAL_IDS = 4
SMALLEST_VOCABULARY = 256 + SPECIAL_IDS


class NoAutomaton(ValueError):
    """The error for a valid regex or schema that our automaton cannot enforce. A grammar may be able to."""


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of `spellings` at a place, and with none matches nothing."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: lone surrogate at character {error.start}") from None


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def as_plain_encoder(bpe: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Set `bpe` to pad nothing, cut nothing, and read a special token's spelling as text. Return it."""
    bpe.no_padding()
    bpe.no_truncation()
    bpe.encode_special_tokens = True
    return bpe


class Tokenizer:
    """Turns text into ids and back.

    The learned pieces are followed by four special ids: end, start, reply (after a task's prompt) and mask.
    """

    input_only = 3  # start, reply and mask are never predicted
    other_ends: frozenset[int] = frozenset()  # ids that end an answer, as `end_id` does

    def __init__(self, bpe: tokenizers.Tokenizer) -> None:
        self._bpe = as_plain_encoder(bpe)
        self.vocab_size: int = bpe.get_vocab_size() + SPECIAL_IDS
        self.end_id, self.start_id, self.reply_id, self.mask_id = range(bpe.get_vocab_size(), self.vocab_size)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int = 1024, split_digits: bool = False) -> "Tokenizer":
        """Learn at most `vocab_size` ids, special ones included. With `split_digits`, no token holds two digits."""
        if vocab_size < SMALLEST_VOCABULARY:
            raise ValueError(f"vocab_size must be at least {SMALLEST_VOCABULARY}, not {vocab_size}")
        require_flags(split_digits=split_digits)
        bpe = tokenizers.Tokenizer(models.BPE())
        bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if split_digits:
            bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), bpe.pre_tokenizer])
        bpe.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - SPECIAL_IDS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=48,
            show_progress=False,
        )
        bpe.train_from_iterator(texts, trainer)
        return cls(bpe)

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        return cls(tokenizers.Tokenizer.from_str(text))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    @property
    def spelled_ids(self) -> int:
        """Return how many ids a model may write. A published network can have spare rows after them."""
        return self.end_id + 1

    @cached_property
    def spaced_ids(self) -> list[int]:
        """Return the ids whose text begins with a space."""
        return sorted(token for spelling, token in self._bpe.get_vocab().items() if spelling.startswith(("Ġ", "▁")))

    @cached_property
    def added(self) -> dict[str, int]:
        """Return the ids of the tokens that were added to the learned pieces, by their spelling."""
        return {token.content: id_ for id_, token in self._bpe.get_added_tokens_decoder().items()}

    @cached_property
    def byte_level(self) -> bool:
        return isinstance(self._bpe.decoder, decoders.ByteLevel)

    def spelling(self, token: int) -> str:
        """Return the name under which a special id is shown."""
        names = {self.end_id: "<end>", self.start_id: "<start>", self.reply_id: "<reply>", self.mask_id: "<mask>"}
        return names[token]

    def show(self, tokens: Sequence[int]) -> str:
        """Decode tokens, with special ids spelled out."""
        runs = groupby(tokens, self.is_text)
        return "".join(self.decode(list(run)) if text else "".join(map(self.spelling, run)) for text, run in runs)

    def to_json(self) -> str:
        return str(self._bpe.to_str())

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"expected text, not {type(text).__name__}")
        require_unicode(text)
        return list(self._bpe.encode(text, add_special_tokens=False).ids)

    def encode_documents(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yield each text's ids, followed by the end token. It uses all cores."""
        for at in range(0, len(texts), 64):
            for encoding in self._bpe.encode_batch_fast(list(texts[at : at + 64]), add_special_tokens=False):
                yield [*encoding.ids, self.end_id]

    def encode_prompt(self, prompt: str, reply: bool = False) -> list[int]:
        """Encode a text to continue or, with `reply`, a request to answer."""
        tokens = [self.start_id, *self.encode(prompt)]
        return [*tokens, self.reply_id] if reply else tokens

    def join_turns(self, turns: Iterable[tuple[str, list[int]]]) -> list[int]:
        """Join encoded turns into a prompt for a model of pairs. One user's turn gives `encode_prompt`'s ids."""
        closing = {"system": self.start_id, "user": self.reply_id, "tool": self.reply_id, "assistant": self.end_id}
        return [self.start_id, *(token for role, tokens in turns for token in (*tokens, closing[role]))]

    @property
    def chats(self) -> bool:
        """Return whether the tokenizer has a chat template."""
        return False

    def for_pairs(self) -> "Tokenizer":
        """Return the tokenizer to use for training on prompts and answers."""
        return self

    def for_text(self) -> "Tokenizer":
        """Return the tokenizer to use for training on plain text."""
        return self

    @property
    def identity(self) -> tuple[object, ...]:
        """Return all that decides the ids of a text or a conversation, as a key for caches."""
        return self.to_json(), self.end_id

    @property
    def opening(self) -> list[int]:
        """Return the ids that every prompt of one user's message begins with. A chat template can add many."""
        return []

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, str]],
        tools: Sequence[Mapping[str, Any]] = (),
        thinking: bool | None = None,
    ) -> list[int]:
        raise ValueError("this model has no chat template, so its prompt must be a string, without chat=True")

    def encode_pair(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Return what a model reads of a conversation, and its last message with the end token."""
        turns = ((each["role"], self.encode(text_with_calls(each))) for each in messages[:-1])
        return self.join_turns(turns), self.encode_answer(messages)

    def encode_answer(self, messages: Sequence[Message]) -> list[int]:
        """Encode the last message as the model should write it after the others, with its end token."""
        return [*self.encode(text_with_calls(messages[-1])), self.end_id]

    def is_text(self, token: int) -> bool:
        return 0 <= token < self.end_id

    def is_fallback_byte(self, token: int) -> bool:
        """Return whether this is one of SentencePiece's bytes. One bad byte spoils the text of a whole run of them."""
        return bool(re.fullmatch(r"<0x[0-9A-F]{2}>", self._bpe.id_to_token(token) or ""))

    def decode_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Return the text that `tokens` add to those `before` them.

        Decoding them alone would lose a leading space, which SentencePiece drops.
        """
        if self.byte_level or not any(map(self.is_text, before)):
            return self.decode(tokens)
        anchor = self.encode("a")  # the real text might end in the middle of a run of bytes
        return self.decode([*anchor, *tokens]).removeprefix(self.decode(anchor))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the tokens' text. Special ids give none, and a character that is cut short gives U+FFFD."""
        return str(self._bpe.decode(list(filter(self.is_text, tokens))))

    def pieces(self) -> list[bytes]:
        """Return the bytes of each id before the end token, or raise `NoAutomaton` if they are not known."""
        if not self.byte_level or self._bpe.get_added_tokens_decoder():
            raise NoAutomaton("regex and schema need a byte-level tokenizer with no added tokens")
        printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]  # these spell themselves
        others = [byte for byte in range(256) if byte not in printable]
        byte_of = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
        return [bytes(map(byte_of.__getitem__, str(self._bpe.id_to_token(id_)))) for id_ in range(self.end_id)]

    def count_bytes(self, tokens: Sequence[int]) -> int:
        """Return the UTF-8 length of `tokens`, which is exact even where they split a character."""
        if not self.byte_level:
            return len(self.decode(tokens).encode())
        return sum(len(self._bpe.id_to_token(token) or "") for token in tokens if token < self.end_id)


def as_tokenizer(given: Any) -> Tokenizer:
    """Convert a tokenizer of ours, of `tokenizers` or of `transformers`, or the path of a tokenizer.json."""
    if isinstance(given, str | os.PathLike):
        source = read_text(given)
    elif isinstance(given, Tokenizer):
        source = given.to_json()
    elif hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
        source = backend.to_str()
    else:
        raise ValueError(f"tokenizer must be a fast tokenizer or a tokenizer.json, not {type(given).__name__}")
    try:
        return Tokenizer.from_json(source)
    except Exception as error:  # tokenizers raises a bare Exception
        raise ValueError(f"{given} is not a tokenizer.json: {error}") from None
