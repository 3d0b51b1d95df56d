"""Parsing a user's data once: its records are counted, hashed, stored, and split into training and held-out parts."""

import hashlib
import os
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

from ..common.printing import escape_controls
from ..common.shipped import cache_folder
from ..tasks.base import SPLITS, Task, split_of_text
from .columns import DataMismatch, by_number
from .rows import Pair
from .source import Data, Item

FEWEST_PAIRS = 50
FEWEST_CHARACTERS = 1000
MANY_DOCUMENTS = 1000
CHUNK = 1_000_000  # characters
MOST_IN_MEMORY = 2**24  # bytes


def report_left_out(source: str, left_out: Mapping[str, int]) -> None:
    if counts := [f"{reason}: {count:,}" for reason, count in left_out.items() if count]:
        print(escape_controls(f"Left out of {source}: {'; '.join(counts)}."), file=sys.stderr)


def texts_of(item: Item) -> list[str]:
    """Return all the text in an item: a pair's turns and answer, or the one piece of a document."""
    return [*(text for _, text in item.turns), item.answer] if isinstance(item, Pair) else [item[0]]


def bytes_of(item: Item) -> bytes:
    """Return the bytes to hash for an item. Its separators are above 0xF4, so no UTF-8 text contains them."""
    if isinstance(item, Pair):
        return b"\xfe".join(text.encode() for turn in (*item.turns, [item.answer]) for text in turn) + b"\xfd"
    return item[0].encode() + (b"\xff" if item[1] else b"")


def prompt_key(item: Item) -> int:
    """Hash a prompt, or a piece of text, whatever its case and spacing. Stored runs rely on these values."""
    texts = [text for _, text in item.turns] if isinstance(item, Pair) else [item[0]]
    words = "\n".join(" ".join(text.casefold().split()) for text in texts)
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:7])


def in_chunks(items: Iterable[tuple[str, Item]]) -> Iterator[list[tuple[str, Item]]]:
    """Group items, each with its split, into lists of about `CHUNK` characters."""
    chunk = []
    size = 0
    for split, item in items:
        chunk.append((split, item))
        size += sum(map(len, texts_of(item)))
        if size > CHUNK:
            yield chunk
            chunk = []
            size = 0
    yield chunk


class Spool:
    """Stores items for reading again: in memory if they are few, and otherwise in a temporary file.

    The system deletes that file when it is closed, even if the process is killed, so no text is left behind.
    """

    def __init__(self, items: Iterable[tuple[str, Item]]) -> None:
        folder = cache_folder()  # the system's temporary folder is often held in memory, so it is the second choice
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        writable = folder.is_dir() and os.access(folder, os.W_OK)
        self.file = SpooledTemporaryFile(MOST_IN_MEMORY, dir=str(folder) if writable else None)  # noqa: SIM115
        self.close = weakref.finalize(self, self.file.close)
        self.offsets: list[int] = []
        try:
            for chunk in in_chunks(items):
                self.offsets.append(self.file.tell())
                pickle.dump(chunk, self.file)  # the pairs of one chat share their turns, which are stored once
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        for offset in self.offsets:
            self.file.seek(offset)
            yield from pickle.load(self.file)


class SplitData:
    """Holds data as it was when parsed, and yields each item with its split, as often as it is iterated over.

    The data's own splits are kept, and one that it lacks is held out of its training split. Pairs are then assigned by
    the hash of their first request, and many documents by that of their text. Of a few documents, the end is held out.
    """

    def __init__(self, data: Data, held_out: float) -> None:
        self.data = data
        self.held_out = held_out
        self.left_out = Counter[str]()
        self.own_splits: set[str] = set()
        self.leaked: set[int] = set()  # the `prompt_key` of the test prompts that also occur in the training split
        self.pairs = self.documents = self.characters = 0  # these are of the training split, before any is held out
        self.has_history = False  # whether any pair follows an earlier answer
        self.sha256 = ""
        self._items = Spool(self._counted(self._without_leaks()))
        if self.left_out != data._reported:  # a user may give one Data to many calls
            report_left_out(data.name, self.left_out)
            if leaked := len(self.leaked):
                print(f"{leaked:,} test prompts also occur in training, and are left out of it.", file=sys.stderr)
            data._reported.clear()
            data._reported.update(self.left_out)

    def close(self) -> None:
        """Delete the stored items now, and not only when this object is dropped."""
        self._items.close()

    def _without_leaks(self) -> Iterator[tuple[str, Item]]:
        """Parse the data, the test split first, and leave out each item whose prompt an earlier split has."""
        splits = self.data.read_splits(self.left_out)
        owners: dict[int, str] = {}
        for split in reversed(SPLITS):
            for item in splits.get(split, ()):
                key = prompt_key(item) if len(splits) > 1 else 0
                owner = owners.get(key, split) if split == "train" else owners.setdefault(key, split)
                if owner == split:
                    yield split, item
                else:
                    self.left_out[f"{split} examples that are also in the {owner} split"] += 1
                    if (split, owner) == ("train", "test"):
                        self.leaked.add(key)

    def _counted(self, items: Iterable[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
        """Yield the items while counting and hashing them. At the end, raise an error unless they suit training."""
        digest = hashlib.sha256()
        kinds = set()
        written = 0  # characters of text, less the white space around each piece
        for split, item in items:
            yield split, item
            digest.update(bytes_of(item) if split == "train" else bytes_of(item) + b"\xfc" + split.encode())
            if isinstance(item, Pair) and self.data._reader > 2:
                digest.update(item.with_calls.encode())
            kinds.add(isinstance(item, Pair))
            if split != "train":
                self.own_splits.add(split)
                continue
            self.characters += sum(map(len, texts_of(item)))
            if isinstance(item, Pair):
                self.pairs += 1
                self.has_history |= any(role == "assistant" for role, _ in item.turns)
            else:
                self.documents += item[1]
                written += len(item[0].strip())
        self.sha256 = digest.hexdigest()

        name = self.data.name
        if len(kinds) > 1:
            raise DataMismatch(f"{name} mixes plain text with prompts and answers; give one kind")
        if self.own_splits and not self.characters:
            report_left_out(name, self.left_out)
            held_out = " and ".join(sorted(self.own_splits))
            raise DataMismatch(f"{name} has nothing to train on besides its {held_out} split")
        if 0 < self.pairs < FEWEST_PAIRS:
            raise DataMismatch(
                f"{name} has {self.pairs} pairs; training needs at least {FEWEST_PAIRS}, and usually thousands. "
                "For a few prompts, see dlm.train_drafter"
            )
        if not self.pairs and written < FEWEST_CHARACTERS:
            report_left_out(name, self.left_out)
            raise DataMismatch(f"{name} has {written} characters of text; training needs at least {FEWEST_CHARACTERS}")

    def _by_position(self, piece: str, ends: bool, before: int) -> Iterator[tuple[str, Item]]:
        """Cut a piece of text that follows `before` characters at the edges of the splits."""
        last = self.characters
        first_cut = min(max(int(last * (1 - self.held_out)), 1), last - 2)
        middle = (first_cut + last) // 2
        second_cut = last if "test" in self.own_splits else middle
        if "validation" in self.own_splits:
            first_cut = second_cut
        elif "test" in self.own_splits:
            first_cut = middle
        edges = (0, first_cut, second_cut, last)
        for split, start, stop in zip(SPLITS, edges, edges[1:], strict=False):
            if part := piece[max(start - before, 0) : max(stop - before, 0)]:
                yield split, (part, ends or stop <= before + len(piece))

    def _by_hash(self, text: str) -> str:
        split = split_of_text(text, self.held_out)
        return "train" if split in self.own_splits else split

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        before = 0  # characters
        of_document = None
        for split, item in self._items:
            if split != "train":
                yield split, item
            elif isinstance(item, Pair):
                request = next((text for role, text in item.turns if role == "user"), item.turns[0][1])
                yield self._by_hash(request), item
            elif self.documents >= MANY_DOCUMENTS:
                of_document = of_document or self._by_hash(item[0])
                yield of_document, item
                of_document = None if item[1] else of_document
            else:
                yield from self._by_position(*item, before)
                before += len(item[0])

    def require(self, split: str, count: int) -> None:
        """Raise an error if `count`, the size of a split, is zero."""
        if not count:
            raise ValueError(
                f"{self.data.name} leaves nothing for the {split} split: it has too few different prompts or "
                f"documents for held_out={self.held_out}. A chat goes by its first request; dlm.Data also takes "
                "validation= and test="
            )


def as_split(data: Data | SplitData, held_out: float) -> SplitData:
    """Parse `data`, unless that has been done."""
    return data if isinstance(data, SplitData) else SplitData(data, held_out)


def task_data(chosen: Task, count: int) -> Data:
    """Return a task's examples as pairs in its own splits: all of them if it is finite, or else `count` of each."""
    examples = {
        split: chosen.every_example(split) if chosen.finite else chosen.examples(count, split) for split in SPLITS
    }
    return Data(
        {split: [{"prompt": each.prompt, "answer": each.answer} for each in examples[split]] for split in SPLITS}
    )


def readings_of(data: Data, record: dict[str, Any]) -> Iterator[Data]:
    """Yield the ways to read `data` for a model with this `record` of its training data, the likeliest first."""
    reader = record.get("reader", 2 if "columns" in record else 1)
    if record and reader != data._reader:  # an earlier version read it
        yield from readings_of(replace(data, _reader=reader), record)
    named = {} if data._named else record.get("named_columns", {})
    if named and not by_number(named):
        yield replace(data, **named)
    yield data
    if by_number(named):  # numbers would fit any table
        yield replace(data, **named)


def read_as_trained(data: Data, held_out: float, record: dict[str, Any]) -> SplitData:
    """Parse `data` as the run with this `record` did, if it is that run's. Its columns need not be named again."""
    other: SplitData | None = None  # data that is not the run's is read by today's rules, in the first way that fits
    errors = []
    for reading in readings_of(data, record):
        if other and not by_number(reading._named):  # only a table with no header can seem to have other columns
            break
        is_current = reading._reader == data._reader
        try:
            divided = SplitData(reading, held_out)
        except DataMismatch as error:
            if is_current:
                errors.append(str(error))
            continue
        if divided.sha256 == record.get("sha256"):
            return divided
        if is_current:
            other = other or divided
    if other is None:
        raise DataMismatch(errors[0])
    if "test" in record.get("own_splits", ()) and "test" not in other.own_splits:
        raise ValueError(
            f"the model was trained with a test split of its own, so a share of {data.name} may be text that it "
            "trained on. Give that split again, or another, as dlm.Data(training_data, test=...)"
        )
    return other
