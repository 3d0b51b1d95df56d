"""What a drafter can copy: the guess of prompt lookup, and the tokens that its pointer chooses among."""

from functools import cache, lru_cache
from typing import NamedTuple

from ..decoding.ngrams import Copy, copy_from_text
from ..text import Tokenizer

LONGEST_MATCH = 8  # tokens. A drafter has an embedding for each length of match
MAX_PIECES = 6  # of a word, in its other spelling
MASK = -1


def look_up(text: str, count: int) -> Copy:
    """Guess `count` tokens to follow a `token_string` text. With no match, they are masks."""
    copy = copy_from_text(text, count, LONGEST_MATCH)
    return copy if copy.matched else Copy([MASK] * count, 0)


class Source(NamedTuple):
    """Holds a token that the pointer can copy."""

    position: int
    token: int
    piece: int  # 0 for the token at that position, or else which token of the other spelling of the word there


class Respeller:
    """Finds the other spelling of each word of a prompt: with a leading space, or without.

    " Tromsø" and "Tromsø" have different tokens, so a word that is copied after a quotation mark needs new ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.text_of = cache(self._text_of)
        self.respelled = lru_cache(maxsize=2**16)(self._respelled)

    def _text_of(self, token: int) -> str:
        """Return a token's text. A special token has none, and a part of a character counts as a letter."""
        return self.tokenizer.decode([token]).replace("\ufffd", "x") if self.tokenizer.is_text(token) else ""

    def _respelled(self, word: tuple[int, ...]) -> list[int]:
        text = self.tokenizer.decode(word)
        return self.tokenizer.encode(text[1:] if text.startswith(" ") else f" {text}")[:MAX_PIECES]

    def sources(self, tokens: list[int]) -> list[Source]:
        """Return the tokens of each word without its leading space, or with one if it had none."""
        words: dict[int, list[int]] = {}
        word: list[int] = []
        for position, token in enumerate(tokens):
            text = self.text_of(token)
            if word and text[:1].isalpha():
                word.append(token)
            elif text.removeprefix(" ")[:1].isalnum():
                word = words[position] = [token]
            else:
                word = []
        return [
            Source(position, token, piece)
            for position, word in words.items()
            for piece, token in enumerate(self.respelled(tuple(word)), 1)
        ]
