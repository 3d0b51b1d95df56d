"""Tokenizing a user's data once, into files that training maps into memory.

A split is `NAME.tokens`, one long array. For pairs, `NAME.rows` has each one's start, prompt length and whole length.
`train.keys` has the `prompt_key` of each training example.
"""

import hashlib
import json
import mmap
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ..common.shipped import cache_folder
from ..tasks.base import SPLITS
from ..text import Tokenizer
from .rows import Pair
from .splits import SplitData, in_chunks, prompt_key, texts_of

LAYOUT = 2  # the version of these files
MANIFEST = "hashes.json"
TOKENIZER_SAMPLE = 10_000_000  # characters


def sample_for_tokenizer(data: SplitData) -> Iterator[str]:
    """Yield texts to learn a tokenizer from, spread evenly over the training split."""
    training = (item for split, item in data if split == "train")
    for item in islice(training, 0, None, 1 + data.characters // TOKENIZER_SAMPLE):
        yield from texts_of(item)


def id_type(tokenizer: Tokenizer) -> type[np.integer]:
    return np.uint16 if tokenizer.vocab_size <= 2**16 else np.int32


def require_no_markup(texts: list[str], tokenizer: Tokenizer, name: str) -> None:
    """Refuse text that was written for a tokenizer. A special token's spelling within a text is only a mention."""
    spellings = tuple(getattr(tokenizer, "special", ()))
    for text in map(str.strip, texts if spellings else ()):
        if text.startswith(spellings) or text.endswith(spellings):
            found = next(each for each in spellings if text.startswith(each) or text.endswith(each))
            raise ValueError(
                f"a text in {name} begins or ends with the special token {found}, which would be learned as letters. "
                "Remove such tokens, or give chats as messages: the template and the end token are added for you"
            )


def write_tokens(data: SplitData, tokenizer: Tokenizer, folder: Path, show_progress: bool) -> None:
    """Tokenize all the splits into the files of a cache in `folder`."""
    written = dict.fromkeys(SPLITS, 0)
    with ExitStack() as stack:
        tokens = {split: stack.enter_context((folder / f"{split}.tokens").open("wb")) for split in SPLITS}
        rows = {split: stack.enter_context((folder / f"{split}.rows").open("wb")) for split in SPLITS}
        keys = stack.enter_context((folder / "train.keys").open("wb"))
        bar = tqdm(
            desc="tokenizing", total=data.characters, unit="", unit_scale=True, delay=5, disable=not show_progress
        )
        stack.enter_context(bar)
        for chunk in in_chunks(data):
            texts = list(chain.from_iterable(texts_of(item) for _, item in chunk))
            if data.data._reader > 2:
                require_no_markup(texts, tokenizer, data.data.name)
            keys.write(np.array([prompt_key(item) for split, item in chunk if split == "train"], np.int64).tobytes())
            # The pairs of one chat repeat its turns. A template has to see them together.
            distinct = [] if data.pairs and tokenizer.chats else list(dict.fromkeys(texts))
            encoded = dict(zip(distinct, tokenizer.encode_documents(distinct), strict=True))
            for split, item in chunk:
                if isinstance(item, Pair):
                    if tokenizer.chats:
                        given, answer = tokenizer.encode_pair(item.messages)
                    else:
                        given = tokenizer.join_turns([(role, encoded[text][:-1]) for role, text in item.turns])
                        answer = encoded[item.answer]
                    ids = given + answer
                    rows[split].write(np.array([written[split], len(given), len(ids)], np.int64).tobytes())
                else:
                    ids = encoded[item[0]][: None if item[1] else -1]
                tokens[split].write(np.array(ids, id_type(tokenizer)).tobytes())
                written[split] += len(ids)
            bar.update(sum(map(len, texts)))
    for split, count in written.items():
        data.require(split, count)


def memory_map(path: Path, kind: type[np.integer]) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), kind)


@dataclass(frozen=True)
class TokenCache:
    """Maps the files of a finished cache into memory."""

    folder: Path
    tokenizer: Tokenizer

    def tokens(self, split: str) -> np.ndarray:
        return memory_map(self.folder / f"{split}.tokens", id_type(self.tokenizer))

    @property
    def training_keys(self) -> np.ndarray:
        return memory_map(self.folder / "train.keys", np.int64)

    def rows(self, split: str) -> np.ndarray:
        """Return each pair's start, prompt length and whole length, as an array (pairs, 3)."""
        return memory_map(self.folder / f"{split}.rows", np.int64).reshape(-1, 3)


def manifest(folder: Path) -> bytes:
    """Return the hashes of a cache's files, as JSON."""
    hashes = {}
    for path in sorted(set(folder.iterdir()) - {folder / MANIFEST}):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return json.dumps(hashes).encode()


def is_intact(folder: Path) -> bool:
    """Return whether a cache's files match its manifest, which is written last."""
    try:
        return (folder / MANIFEST).read_bytes() == manifest(folder)
    except OSError:
        return False


def token_cache(data: SplitData, vocab_size: int, given: Tokenizer | None, show_progress: bool = True) -> TokenCache:
    """Return the data's tokens, by the `given` tokenizer or else one learned from the training split.

    They are made only if the cache lacks them, or is damaged.
    """
    key = (LAYOUT, data.data._reader, data.sha256, data.held_out, given.identity if given else vocab_size)
    folder = cache_folder() / "tokens" / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not is_intact(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                tokenizer = given or Tokenizer.train(list(sample_for_tokenizer(data)), vocab_size)
                (folder / "tokenizer.json").write_bytes(tokenizer.to_json().encode())
                write_tokens(data, tokenizer, folder, show_progress)
                (folder / MANIFEST).write_bytes(manifest(folder))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return TokenCache(folder, given or Tokenizer.from_json((folder / "tokenizer.json").read_bytes().decode()))
