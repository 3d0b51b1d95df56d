"""One reading of a user's data to count and hash it, and the rule that divides it into training and held-out parts."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping

from ..text.corpus import MINIMUM_CHARACTERS
from .columns import Pair
from .source import Data, Item

SPLITS = ("train", "validation", "test")
FEWEST_PAIRS, MANY_DOCUMENTS = 50, 1000


def report_left_out(source: str, left_out: Mapping[str, int]) -> None:
    if counts := [f"{reason}: {count:,}" for reason, count in left_out.items() if count]:
        print(f"Left out of {source}: {'; '.join(counts)}.", file=sys.stderr)


def texts_of(item: Item) -> list[str]:
    return [*(text for _, text in item.turns), item.answer] if isinstance(item, Pair) else [item[0]]


def bytes_of(item: Item) -> bytes:
    """No two sequences of items have the same bytes, since UTF-8 has none above 0xF4."""
    if isinstance(item, Pair):
        return b"\xfe".join(text.encode() for turn in (*item.turns, [item.answer]) for text in turn) + b"\xfd"
    return item[0].encode() + b"\xff" * item[1]


def split_at(place: float, held_out: float) -> str:
    """The last `held_out` of [0, 1) is half validation and half test."""
    return SPLITS[(place >= 1 - held_out) + (place >= 1 - held_out / 2)]


def split_of_text(text: str, held_out: float) -> str:
    """By its words alone, whatever their case and spacing. Stored runs rely on this, so it must never change."""
    digest = hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()
    return split_at(int.from_bytes(digest[:6]) / 2**48, held_out)


class SplitData:
    """Pairs go by their first request, and many documents by their text. Of a few documents, the end is held out."""

    def __init__(self, data: Data, held_out: float) -> None:
        self.data, self.held_out, self.left_out = data, held_out, Counter[str]()
        self.pairs = self.documents = self.characters = written = 0
        digest = hashlib.sha256()
        for item in data.read(self.left_out):
            digest.update(bytes_of(item))
            self.characters += sum(map(len, texts_of(item)))
            if isinstance(item, Pair):
                self.pairs += 1
            else:
                self.documents, written = self.documents + item[1], written + len(item[0].strip())
        self.sha256 = digest.hexdigest()
        if self.left_out != data._reported:  # one Data is read many times
            report_left_out(data.name, self.left_out)
            data._reported.clear()
            data._reported.update(self.left_out)
        if self.pairs and self.documents:
            raise ValueError(f"{data.name} mixes plain text with prompts and answers; give one kind")
        if 0 < self.pairs < FEWEST_PAIRS:
            raise ValueError(
                f"{data.name} has {self.pairs} pairs; training needs at least {FEWEST_PAIRS}, and usually thousands. "
                "For a few prompts, see dlm.train_drafter"
            )
        if not self.pairs and written < MINIMUM_CHARACTERS:
            raise ValueError(
                f"{data.name} has {written} characters of text; training needs at least {MINIMUM_CHARACTERS}"
            )

    def _by_position(self, piece: str, ends: bool, before: int) -> Iterator[tuple[str, Item]]:
        last = self.characters
        first_cut = min(max(int(last * (1 - self.held_out)), 1), last - 2)
        edges = (0, first_cut, (first_cut + last) // 2, last)
        for split, start, stop in zip(SPLITS, edges, edges[1:], strict=False):
            if part := piece[max(start - before, 0) : max(stop - before, 0)]:
                yield split, (part, ends or stop <= before + len(piece))

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        """Each item with its split."""
        digest, before, split = hashlib.sha256(), 0, None
        for item in self.data.read(Counter()):
            digest.update(bytes_of(item))
            if isinstance(item, Pair):
                request = next((text for role, text in item.turns if role == "user"), item.turns[0][1])
                yield split_of_text(request, self.held_out), item
            elif self.documents >= MANY_DOCUMENTS:
                split = split or split_of_text(item[0], self.held_out)
                yield split, item
                split = None if item[1] else split
            else:
                yield from self._by_position(*item, before)
                before += len(item[0])
        if digest.hexdigest() != self.sha256:
            raise ValueError(f"{self.data.name} changed while it was being read")

    def require(self, split: str, count: int) -> None:
        if not count:
            raise ValueError(
                f"{self.data.name} leaves nothing for the {split} split: it has too few different prompts or "
                f"documents for held_out={self.held_out}"
            )
