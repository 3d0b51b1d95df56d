"""Where a user's data is, and its records in order. Nothing here holds more than a piece of it in memory."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from ..pretrained.hub import is_hub_name, settle_progress_bars
from ..text.corpus import opened_text
from .columns import SHAPES, USUAL_NAMES, Named, Pair, records_in
from .tables import READERS, Rows

PIECE = 2**16  # characters
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.I)
BINARY = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".gz", ".bz2", ".xz", ".zst"}

Item = Pair | tuple[str, bool]  # a pair, or a piece of text and whether its document ends there


def in_pieces(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """One document, cut after a word where there is one, so that the pieces have the tokens of the whole."""
    held = ""
    for chunk in chunks:
        held, start = held + chunk, 0
        while len(held) - start > PIECE:
            found = re.match(r"(?s).*\S(?=[ \n])", held[start : start + PIECE])
            yield held[start : (start := start + (found.end() if found else PIECE))], False
        held = held[start:]
    if held:
        yield held, True


def text_file(path: Path) -> Iterator[tuple[str, bool]]:
    with opened_text(path) as file:
        yield from in_pieces(iter(lambda: file.read(PIECE), ""))


@dataclass(frozen=True)
class Data:
    """A file, a folder, a `datasets.Dataset`, a list of rows or a hub name, with what cannot be guessed about it."""

    source: Any
    _: KW_ONLY
    text: str | None = None  # these four name columns
    prompt: str | None = None
    answer: str | None = None
    messages: str | None = None
    files: str | None = None  # a pattern, such as "*.md", for the files of a folder
    config: str | None = None  # these two are for a hub name
    split: str | None = None
    _reported: Counter[str] = field(default_factory=Counter, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not any(self._named.keys() <= set(shape) for shape in SHAPES):
            raise ValueError("name the column of text, or of messages, or those of prompt and answer; not a mixture")
        if not isinstance(self.source, os.PathLike | Iterable) or isinstance(self.source, Iterator | bytes):
            kind = type(self.source).__name__
            raise ValueError(f"data must be a path, a hub name, a datasets.Dataset or a list of rows, not {kind}")
        if hasattr(self.source, "to_dict") and hasattr(self.source, "iloc"):
            raise ValueError("pass a DataFrame as frame.to_dict('records')")
        if self.files and not (self._path and self._path.is_dir()):
            raise ValueError("files= chooses among the files of a folder, and this data is not one")
        if self.config and not is_hub_name(self.source):
            raise ValueError("config= belongs to a hub name, such as 'owner/data'")

    @property
    def _named(self) -> Named:
        return {part: name for part in USUAL_NAMES if (name := getattr(self, part)) is not None}

    @property
    def _path(self) -> Path | None:
        is_path = isinstance(self.source, str | os.PathLike) and not is_hub_name(self.source)
        return Path(self.source).expanduser() if is_path else None

    @property
    def name(self) -> str:
        """With no path of this machine in it."""
        if self._path:
            return self._path.resolve().name if self._path.is_dir() else self._path.name
        return self.source if isinstance(self.source, str) else f"a {type(self.source).__name__}"

    def would_read(self, folder: Path) -> bool:
        """Whether a run's files in `folder` would become part of this data."""
        return bool(self._path and not self.files and folder.resolve().is_relative_to(self._path.resolve()))

    def _dataset(self) -> Iterable[Any] | None:
        """The rows, if they are not ours to read from files."""
        path, found = self._path, self.source
        if path and not any((path / name).is_file() for name in ("state.json", "dataset_dict.json")):
            if self.split:
                raise ValueError("split= belongs to a hub name or a DatasetDict; for a folder, use files=")
            return None
        if path or isinstance(found, str):
            settle_progress_bars()
            import datasets

            try:
                found = datasets.load_from_disk(path) if path else datasets.load_dataset(found, self.config)
            except (OSError, RuntimeError) as error:
                raise ConnectionError(f"{self.name} is not a file here, and could not be loaded: {error}") from None
        if isinstance(found, Mapping):
            if (split := self.split or "train") not in found:
                raise ValueError(f"{self.name} has no split {split!r}; it has: {', '.join(map(str, found))}")
            return found[split]
        if self.split:
            raise ValueError(f"split={self.split!r} was given, but {self.name} has no splits")
        return found

    def _files(self, left_out: Counter[str]) -> list[Path]:
        assert self._path
        if not self._path.is_dir():
            if not self._path.exists():
                raise FileNotFoundError(f"{self._path} is neither a file nor a folder")
            return [self._path]
        every = sorted(path for path in self._path.rglob(self.files or "*") if path.is_file())
        left_out["links to folders"] += sum(path.is_symlink() and path.is_dir() for path in self._path.rglob("*"))
        shown = [path for path in every if not any(part[0] == "." for part in path.relative_to(self._path).parts)]
        left_out["hidden files"] += len(every) - len(shown)
        plain = [path for path in shown if not ABOUT_THE_DATA.fullmatch(path.name)]
        if not (tables := [path for path in plain if path.suffix.lower() in READERS]):
            return shown
        if other := next((path for path in plain if path.suffix.lower() not in READERS), None):
            raise ValueError(
                f"{self._path} holds both tables ({tables[0].name}) and other files ({other.name}). Choose with "
                f"dlm.Data(..., files='*{tables[0].suffix}'), or --files"
            )
        left_out["files that describe the data"] += len(shown) - len(plain)
        return tables

    def _from_rows(self, rows: Rows, left_out: Counter[str]) -> Iterator[Item]:
        named = self._named
        for place, row in rows:
            try:
                if not isinstance(row, str | Mapping):
                    raise ValueError(f"a row must be text or an object with named columns, not {type(row).__name__}")
                records = list(records_in({"text": row} if isinstance(row, str) else row, named, left_out))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            for record in records:
                yield from [record] if isinstance(record, Pair) else in_pieces([record])

    def read(self, left_out: Counter[str]) -> Iterator[Item]:
        """Whatever is passed over is counted in `left_out`, by its reason."""
        if (rows := self._dataset()) is not None:
            yield from self._from_rows(((f"{self.name}, row {n}", row) for n, row in enumerate(rows, 1)), left_out)
            return
        for path in self._files(left_out):
            if (suffix := path.suffix.lower()) in READERS:
                yield from self._from_rows(READERS[suffix](path, self._named, left_out), left_out)
            elif suffix in BINARY:
                raise ValueError(f"{path} is a {suffix} file; unpack it, or save it as text, CSV or JSON Lines")
            elif self._named:
                raise ValueError(f"{path} has no columns, since its name does not end in {', '.join(READERS)}")
            else:
                yield from text_file(path)


def as_data(source: Any) -> Data:
    return source if isinstance(source, Data) else Data(source)
