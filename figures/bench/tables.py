"""The table writer of every part. It writes Markdown, which reads well in a terminal too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dlm_helpers.common.printing import format_interval, markdown_table

Rows = Mapping[str, Mapping[str, Any]]  # by label


class Column(NamedTuple):
    """Shows the value under `key` in each row, times `scale`, in the format `form`."""

    heading: str
    key: str
    form: str = ""
    unit: str = ""
    scale: float = 1

    def cell(self, value: Any) -> str:
        """Format a number, an interval or a ready text. None leaves the cell blank."""
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, list | tuple):
            return format_interval([self.scale * each for each in value], self.form, self.unit)
        return f"{self.scale * value:{self.form}}{self.unit}"


def cells(row: Mapping[str, Any], *columns: Column) -> dict[str, str]:
    """Return a row's cells by heading, for the columns whose key it has."""
    return {column.heading: column.cell(row[column.key]) for column in columns if column.key in row}


def table(corner: str, rows: Rows, *columns: Column) -> str:
    """Return a table with the rows' labels under `corner`. Without `columns`, each row already holds its cells."""
    lines = [{corner: label, **(cells(row, *columns) if columns else row)} for label, row in rows.items()]
    return markdown_table(lines) if lines else ""


def table_by_task(corner: str, tasks: Rows) -> str:
    """Return a table with a column for each task, from each task's cells by decoder."""
    labels = dict.fromkeys(label for column in tasks.values() for label in column)
    rows = {label: {f"`{name}`": column.get(label, "") for name, column in tasks.items()} for label in labels}
    return table(corner, rows)


def sentences(*texts: str) -> str:
    return " ".join(filter(None, texts))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
