"""Reading a table's file row by row, however it was saved. Each row comes with its place, for messages."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..text.files import opened, opened_text, plain_suffix
from ..text.messages import plain_name
from .columns import DataMismatch, Named, by_number, find_columns, no_columns
from .rows import LONGEST_RECORD, FormattedCell

PlacedRows = Iterator[tuple[str, Any]]
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # lines
LARGEST_JSON = 200_000_000  # characters, for one that is read whole


class SpelledFloat(float):
    """A JSON fraction that is a number in a tool call, and as text keeps the file's spelling, such as 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


parse_json = partial(json.loads, parse_float=SpelledFloat, strict=False)


def lines_of(path: Path) -> Iterator[str]:
    with opened_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD + 1), ""), 1):
            if len(line) > LONGEST_RECORD:
                raise ValueError(f"{path}, line {number}: it has more than {LONGEST_RECORD:,} characters, the limit")
            yield line


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(path: Path, readings: Mapping[str, list[list[str]]], named: Named) -> tuple[int, str]:
    """Return the number of lines above the header, and its delimiter.

    `readings` has the first lines as each delimiter splits them. A title such as "Text" loses to a wider header below.


    A title such as "Text" loses to a wider header below it.
    """
    found = []
    for delimiter, lines in readings.items():
        for above, cells in enumerate(lines if not by_number(named) else ()):
            try:
                columns = find_columns(cells, named)
            except DataMismatch as error:
                raise DataMismatch(f"{path}: {error}") from None
            # One such word in a row like those above it is data, as in a glossary.
            if columns and (len(columns) > 1 or len(cells) == 1 or len(cells) not in map(count_filled, lines[:above])):
                found.append((len(columns) == 1, above, delimiter))
    if found:
        return min(found, key=lambda each: each[:2])[1:]
    likeliest = max(
        readings, key=lambda each: min((len(cells) for cells in readings[each] if count_filled(cells)), default=0)
    )
    if not by_number(named):
        first = next((cells for cells in readings[likeliest] if count_filled(cells)), [])
        raise DataMismatch(f"{path}: {no_columns(first, named)}")
    return 0, likeliest


def rows_under_header(lines: Iterator[tuple[str, list[str]]], named: Named, left_out: Counter[str]) -> PlacedRows:
    """Yield each line as a row keyed by the header. `lines` begin at the header, if there is one."""
    header: list[Any] = []
    for place, cells in lines:
        if not count_filled(cells):
            left_out["blank rows"] += 1
            continue
        if not header:
            header = list(range(len(cells))) if by_number(named) else cells
            width = max(at + 1 for at, name in enumerate(header) if str(name).strip())
            if not by_number(named):
                continue
        if list(map(plain_name, cells)) == list(map(plain_name, header)) and not by_number(named):
            left_out["repeated headers"] += 1
        elif len(cells) < width or count_filled(cells[len(header) :]):
            raise csv.Error(f"{place}: it has {len(cells)} cells, and the header has {width}")
        else:
            yield place, dict(zip(header, cells, strict=False))


def csv_lines(path: Path, above: int, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(lines_of(path), above, None), strict=True, **dialect)
    number = above + 1
    try:
        for cells in reader:
            yield f"{path}, line {number}", cells
            number = above + 1 + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"{path}, line {number}: {error}") from None


def is_quoted(path: Path, above: int) -> bool:
    """Return whether a TSV uses quoting. If not, a quote that opens a cell closes only rows later, or never."""
    try:
        return not any(
            "\t" in cell and "\n" in cell for _, cells in csv_lines(path, above, delimiter="\t") for cell in cells
        )
    except csv.Error:
        return False


def csv_rows(path: Path, named: Named, left_out: Counter[str]) -> PlacedRows:
    csv.field_size_limit(max(LONGEST_RECORD, csv.field_size_limit()))
    first = list(islice(lines_of(path), HEADER_WITHIN))
    delimiters = "\t" + DELIMITERS if plain_suffix(path) == ".tsv" else DELIMITERS
    readings = {
        each: [next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for line in first]
        for each in delimiters
    }
    above, delimiter = find_header(path, readings, named)
    left_out["lines above a header"] += sum(bool(count_filled(cells)) for cells in readings[delimiter][:above])
    spaced = not by_number(named) and f"{delimiter} " in first[above]  # then a space follows every delimiter
    unquoted = plain_suffix(path) == ".tsv" and delimiter == "\t" and not is_quoted(path, above)
    quoting = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    try:
        lines = csv_lines(path, above, delimiter=delimiter, skipinitialspace=spaced, quoting=quoting)
        yield from rows_under_header(lines, named, left_out)
    except csv.Error as error:
        raise DataMismatch(
            f"{error}. A cell that holds {delimiter!r}, a line break or a quote must be in quotes, with its own "
            "quotes doubled"
        ) from None


def shown_text(cell: Any) -> str:
    """Return what a workbook's cell shows. Where that would take applying its format, the text is `FormattedCell`."""
    value = cell.value
    form = cell.number_format
    text = "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if cell.data_type != "e" and (isinstance(value, str | bool | None) or form in ("General", "@")):
        return text
    if form == "0" and text.lstrip("-").isdigit():
        return text
    marked = FormattedCell(text)
    marked.place = f"cell {cell.coordinate} has the " + (f"error {text}" if cell.data_type == "e" else f"format {form}")
    return marked


def excel_rows(path: Path, named: Named, left_out: Counter[str]) -> PlacedRows:
    """Return the rows of a workbook's first sheet."""
    import openpyxl

    try:
        with opened(path) as file:
            book = openpyxl.load_workbook(file, data_only=True)
    except KeyError as error:
        raise ValueError(f"{path} is not an Excel workbook: {error}") from None
    left_out["sheets after the first"] += len(book.sheetnames) - 1
    lines = [list(map(shown_text, row)) for row in book.worksheets[0].iter_rows()]
    while lines and not count_filled(lines[-1]):
        lines.pop()
    above, _ = find_header(path, {"": lines[:HEADER_WITHIN]}, named)
    left_out["lines above a header"] += sum(bool(count_filled(cells)) for cells in lines[:above])
    return rows_under_header(
        ((f"{path}, row {n}", cells) for n, cells in enumerate(lines[above:], above + 1)), named, left_out
    )


def json_lines(path: Path, named: Named, left_out: Counter[str]) -> PlacedRows:
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            left_out["blank rows"] += 1
            continue
        try:
            row = parse_json(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: it is not JSON ({error}); each line needs one object") from None
        yield f"{path}, line {number}", row


def is_json(text: str) -> bool:
    try:
        parse_json(text, parse_int=str)  # `int` refuses very long numbers, which are still JSON
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def json_rows(path: Path, named: Named, left_out: Counter[str]) -> PlacedRows:
    """Return the rows of a JSON list, of an object that holds one list, or of JSON Lines, whatever the suffix."""
    with opened_text(path) as file:
        text = file.read(LONGEST_RECORD)
        first, _, rest = text.strip().partition("\n")
        if (rest and is_json(first)) or (plain_suffix(path) != ".json" and not first.startswith("[")):
            return json_lines(path, named, left_out)
        text += file.read(max(LARGEST_JSON + 1 - len(text), 0))
    if len(text) > LARGEST_JSON:
        raise ValueError(f"{path} is one JSON value of more than {LARGEST_JSON / 1e6:.0f} MB; save it as JSON Lines")
    try:
        rows = parse_json(text.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if isinstance(rows, Mapping) and not find_columns(rows, named):
        lists = [key for key, value in rows.items() if isinstance(value, list)]
        if len(lists) > 1:
            raise DataMismatch(
                f"{path} holds several lists ({', '.join(lists)}); load it, and pass the one with the rows"
            )
        rows = rows[lists[0]] if lists else rows
    return ((f"{path}, item {number}", row) for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1))


def with_class_names(rows: Iterable[Any], features: Mapping[str, Any] | None) -> Iterable[Any]:
    """Replace each `datasets.ClassLabel` by its name. Its -1, which means no label, becomes None."""
    names = {column: kind.names for column, kind in (features or {}).items() if hasattr(kind, "int2str")}
    if not names:
        return rows
    return (row | {column: dict(enumerate(names[column])).get(row[column]) for column in names} for row in rows)


def without_arrow_nulls(value: Any, depth: int = 0) -> Any:
    """Remove the nulls of nested objects. Arrow gives every object in a column all the keys that any of them has."""
    if isinstance(value, list):
        return [without_arrow_nulls(each, depth) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {key: without_arrow_nulls(each, depth + 1) for key, each in value.items() if depth < 2 or each is not None}
    if len(kept) == len(value):
        return kept
    return {key: int(each) if isinstance(each, float) and each.is_integer() else each for key, each in kept.items()}


def parquet_rows(path: Path, named: Named, left_out: Counter[str], class_names: bool = True) -> PlacedRows:
    import pyarrow.parquet

    try:
        with opened(path) as raw, pyarrow.parquet.ParquetFile(raw) as file:
            rows: Iterable[Any] = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            if class_names and b"huggingface" in (file.schema_arrow.metadata or {}):
                from datasets import Features

                rows = with_class_names(rows, Features.from_arrow_schema(file.schema_arrow))
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is damaged, or is not Parquet: {error}") from None


READERS: dict[str, Callable[[Path, Named, Counter[str]], PlacedRows]] = {
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".xlsx": excel_rows,
    ".json": json_rows,
    ".jsonl": json_rows,
    ".jsonlines": json_rows,
    ".ndjson": json_rows,
    ".parquet": parquet_rows,
}
