"""`Data` names a user's data, and yields its records. Text, CSV, JSON Lines and Parquet are read piece by piece."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..common.hub import import_tqdm_quietly, is_hub_name
from ..common.settings import convert_numpy_fields
from ..tasks.base import SPLITS
from ..text.files import opened_text, plain_suffix
from ..text.messages import plain
from .columns import LAYOUTS, USUAL_NAMES, DataMismatch, Named
from .folders import by_split, data_files, is_binary, is_table, splits_named_in, without_unnamed
from .rows import Pair, cells_in, cells_of_reader_1, records_in
from .tables import READERS, PlacedRows, parquet_rows, with_class_names, without_arrow_nulls

PIECE = 2**16  # characters

# The version of the rules for reading. A run records its own, and continues under it on the same text.
# Version 2 added the data's own splits, class names, history, labels, the weights of turns, and tool calls.
# Version 3 added the columns of tools, messages as JSON in a cell, and the refusal of data that could be misread.
READER = 3

Item = Pair | tuple[str, bool]  # a pair, or a piece of text and whether its document ends there


def in_pieces(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield the pieces of one document, each with whether it is the last.

    Cuts fall after a word where possible, so that the pieces have the same tokens as the whole.
    """
    held = ""
    for chunk in chunks:
        held = held + chunk
        start = 0
        while len(held) - start > PIECE:
            found = re.match(r"(?s).*\S(?=[ \n])", held[start : start + PIECE])
            yield held[start : (start := start + (found.end() if found else PIECE))], False
        held = held[start:]
    if held:
        yield held, True


def text_file(path: Path) -> Iterator[tuple[str, bool]]:
    with opened_text(path) as file:
        yield from in_pieces(iter(lambda: file.read(PIECE), ""))


def rows_of(table: Any, reader: int) -> Iterable[Any]:
    """Return a DataFrame's rows as dictionaries, with None for what is missing. Other tables are rows already."""
    if not hasattr(table, "iloc"):
        return table
    if reader > 2 and hasattr(table, "columns"):  # pandas makes floats of an integer column that has a gap
        table = table.apply(
            lambda column: column.convert_dtypes() if column.dtype.kind == "f" and column.hasnans else column
        )
    table = table.astype(object).where(table.notna(), None)
    if not hasattr(table, "columns"):
        return table
    return (dict(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False))


@dataclass(frozen=True)
class Data:
    """Names a file, a folder, a hub data set, a `Dataset`, a DataFrame or a list of rows, and how to read it."""

    source: Any = None
    _: KW_ONLY
    text: str | int | None = None  # this and the next three: a column's name, or its number if there is no header
    prompt: str | int | None = None
    answer: str | int | None = None
    messages: str | int | None = None
    files: str | Sequence[str | os.PathLike[str]] | None = None  # patterns, such as "*.md", for the files of a folder
    config: str | None = None  # this and `split` are for a hub name
    split: str | None = None
    validation: Any = None  # this and `test`: another source, or a split of a hub name or a DatasetDict
    test: Any = None
    _reader: int = field(default=READER, repr=False)
    # What the last reading found, and what has already been printed about this data.
    _columns: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    _file_names: dict[str, list[str]] = field(default_factory=dict, init=False, repr=False, compare=False)  # by split
    _shown: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    _reported: Counter[str] = field(default_factory=Counter, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        convert_numpy_fields(self)
        if isinstance(self.source, list | tuple) and self.source and isinstance(self.source[0], os.PathLike):
            object.__setattr__(self, "files", [Path(path).expanduser().absolute() for path in self.source])
            object.__setattr__(self, "source", None)
        if self.source is None and self.files:
            object.__setattr__(self, "source", Path())
        if not any(self._named.keys() <= set(layout) for layout in LAYOUTS):
            raise ValueError("name the column of text, or of messages, or those of prompt and answer; not a mixture")
        if not isinstance(self.source, os.PathLike | Iterable) or isinstance(self.source, Iterator | bytes):
            kind = type(self.source).__name__
            raise ValueError(f"data must be a path, a hub name, a datasets.Dataset or a list of rows, not {kind}")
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
        """Return a name to show and to store, which has no path of this machine in it."""
        if self._path:
            return self._path.resolve().name if self._path.is_dir() else self._path.name
        return self.source if isinstance(self.source, str) else f"a {type(self.source).__name__}"

    def would_read(self, folder: Path) -> bool:
        """Return whether a run's files in `folder` would become part of this data."""
        inside = self._path and not self.files and folder.resolve().is_relative_to(self._path.resolve())
        return bool(inside) or any(each.would_read(folder) for each in self._held_out.values())

    @cached_property
    def _loaded(self) -> Any:
        """Return the rows or a dictionary of splits, or None for files that this package parses itself."""
        path = self._path
        if path and not any((path / name).is_file() for name in ("state.json", "dataset_dict.json")):
            return None
        if not (path or isinstance(self.source, str)):
            return self.source
        import_tqdm_quietly()
        import datasets

        try:
            if path:
                return datasets.load_from_disk(path)
            return datasets.load_dataset(self.source, self.config, split=self.split)
        except (OSError, RuntimeError) as error:
            raise ConnectionError(f"{self.name} is not a file here, and could not be loaded: {error}") from None

    @cached_property
    def _held_out(self) -> dict[str, "Data"]:
        """Return the sources that `validation` and `test` give, with this data's columns."""
        found = {}
        for split in SPLITS[1:]:
            given = getattr(self, split)
            alone = partial(replace, self, files=None, validation=None, test=None)
            if isinstance(given, Data):
                found[split] = given
            elif self._names_a_split(given):
                found[split] = alone(split=given)
            elif given is not None:
                found[split] = alone(source=given, config=None, split=None)
        return found

    def _names_a_split(self, given: Any) -> bool:
        if not isinstance(given, str):
            return False
        if is_hub_name(self.source):
            return bool(re.fullmatch(r"\w+(\[.*\])?", given))
        return isinstance(self._loaded, Mapping) and given in self._loaded

    def _own_splits(self, left_out: Counter[str]) -> dict[str, Any]:
        """Return the loaded rows by split."""
        loaded = self._loaded
        if not isinstance(loaded, Mapping):
            if self.split and not is_hub_name(self.source):
                raise ValueError(f"split={self.split!r} was given, but {self.name} has no splits")
            return {"train": loaded}
        if (split := self.split or "train") not in loaded:
            raise ValueError(f"{self.name} has no split {split!r}; it has: {', '.join(map(str, loaded))}")
        if self.split or self._reader == 1:
            return {"train": loaded[split]}
        names = {found[0]: name for name in sorted(loaded, key=len, reverse=True) if (found := splits_named_in(name))}
        used = {*names.values(), *(each.split for each in self._held_out.values())}
        left_out.update(
            {f"rows of the unused split {name!r}": len(loaded[name]) for name in loaded if name not in used}
        )
        return {split: loaded[name] for split, name in names.items()}

    def _own_files(self, left_out: Counter[str]) -> dict[str, list[Path]]:
        """Return the files to parse, by split."""
        assert self._path
        if self.split:
            raise ValueError("split= belongs to a hub name or a DatasetDict; for a folder, use files=")
        if not self._path.exists():
            raise FileNotFoundError(f"{self._path} is neither a file nor a folder")
        if not self._path.is_dir():
            return {"train": [self._path]}
        patterns = [self.files] if isinstance(self.files, str | os.PathLike) else self.files or []
        files = data_files(self._path, list(map(str, patterns)), left_out)
        listed = isinstance(self.files, list | tuple) and not any(re.search(r"[*?]", str(each)) for each in patterns)
        found = {"train": files} if listed or self._reader == 1 else by_split(self._path, files)
        if self._reader > 2 and not listed:
            found = without_unnamed(self._path, found, left_out)
        self._file_names.update({split: [path.name for path in paths] for split, paths in found.items()})
        return found

    def _from_rows(self, rows: PlacedRows, left_out: Counter[str], by_arrow: bool = False) -> Iterator[Item]:
        """Yield the records of rows. With `by_arrow`, the nulls that Arrow fills in are removed first."""
        named = self._named
        for place, row in rows:
            try:
                row = without_arrow_nulls(plain(row)) if by_arrow and self._reader > 2 else row
                columns, cells = cells_in(row, named, left_out, self._reader)
                self._columns.update(columns)
                cells = cells if self._reader > 1 else cells_of_reader_1(columns, cells)
                records = list(records_in(cells, left_out, self._reader))
            except ValueError as error:
                raise DataMismatch(f"{place}: {error}") from None
            for record in records:
                yield from [record] if isinstance(record, Pair) else in_pieces([record])

    def _from_file(self, path: Path, left_out: Counter[str]) -> Iterator[Item]:
        if is_binary(path):
            raise ValueError(f"{path} is neither text nor a table; unpack it, or save it as text, CSV or JSON Lines")
        if is_table(path):
            reader = READERS[plain_suffix(path)]
            by_arrow = reader is parquet_rows
            if by_arrow and self._reader == 1:
                reader = partial(parquet_rows, class_names=False)
            return self._from_rows(reader(path, self._named, left_out), left_out, by_arrow)
        if self._named:
            raise DataMismatch(f"{path} has no columns, since its name does not end in {', '.join(READERS)}")
        return text_file(path)

    def _from_table(self, table: Any, left_out: Counter[str]) -> Iterator[Item]:
        features = getattr(table, "features", None)
        has_features = isinstance(features, Mapping)
        rows = with_class_names(table, features) if has_features and self._reader > 1 else rows_of(table, self._reader)
        placed = ((f"{self.name}, row {n}", row) for n, row in enumerate(rows, 1))
        return self._from_rows(placed, left_out, by_arrow=has_features or hasattr(table, "iloc"))

    def read_splits(self, left_out: Counter[str]) -> dict[str, Iterator[Item]]:
        """Return the records of the training split, and of any others. Count what is skipped in `left_out`."""
        self._columns.clear()
        self._file_names.clear()
        found: dict[str, Iterator[Item]]
        if self._loaded is None:
            read = partial(self._from_file, left_out=left_out)
            found = {split: chain.from_iterable(map(read, paths)) for split, paths in self._own_files(left_out).items()}
        else:
            found = {split: self._from_table(table, left_out) for split, table in self._own_splits(left_out).items()}
        for split, data in self._held_out.items():
            parts = data.read_splits(left_out)
            self._file_names[split] = [data.split or data.name]
            found[split] = parts.get(split) or chain.from_iterable(parts.values())
        return found

    def read(self, left_out: Counter[str]) -> Iterator[Item]:
        """Yield all the records, whatever their splits."""
        return chain.from_iterable(self.read_splits(left_out).values())


def as_data(source: Any) -> Data:
    return source if isinstance(source, Data) else Data(source)
