"""Measurements as the cells of a Markdown table, which reads well in a terminal too."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..common.terminal import harmless


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    columns = dict.fromkeys(column for row in rows for column in row)
    widths = {column: max(len(column), *(len(row.get(column, "")) for row in rows)) for column in columns}
    header = {column: column for column in widths}
    rule = {column: "-" * width for column, width in widths.items()}
    lines = (
        " | ".join(row.get(column, "").ljust(width) for column, width in widths.items())
        for row in (header, rule, *rows)
    )
    return "\n".join(f"| {line} |" for line in lines)


def with_range(interval: Sequence[float], form: str, unit: str = "") -> str:
    middle, low, high = interval
    return f"{middle:{form}}{unit} ({low:{form}} to {high:{form}})"


MEASURES: dict[str, tuple[str, Callable[[Any], str]]] = {  # each one's heading and form
    "speedup": ("Speed over AR", lambda interval: with_range(interval, ".2f", "x")),
    "tokens_per_second": ("Tokens/s", "{:,.0f}".format),
    "bytes_per_second": ("Bytes/s", "{:,.0f}".format),
    "tokens_per_pass": ("Tokens/pass", "{:.1f}".format),
    "seconds_to_first_text": ("First text, ms", lambda seconds: f"{1000 * seconds:.1f}"),
    "accuracy": ("Correct", lambda interval: with_range(interval, ".1%")),
    "judge_bits_per_byte": ("Judge's bits/byte", lambda interval: with_range(interval, ".2f")),
    "repeated": ("Repeated", "{0[0]:.0%}".format),
    "unique": ("Unique", "{0[0]:.0%}".format),
    "copied": ("Copied", "{0[0]:.0%}".format),
}


def describe_row(row: Mapping[str, Any], others: bool = False) -> dict[str, str]:
    """The cells for one entry of `speed_table`, with whatever quality was added to it, and perhaps all `others`."""
    cells = {}
    rest = dict(row)
    for key, (heading, form) in MEASURES.items():
        with suppress(KeyError, TypeError, ValueError, IndexError):  # absent, or not of the usual kind
            cells[heading] = form(row[key]) if not isinstance(row[key], str) else row[key]
            del rest[key]
    return cells | rest if others else cells


def describe_hardware(hardware: dict[str, Any]) -> str:
    text = "{processor}, {threads} threads, device {device}; {system}, Python {python}, PyTorch {torch}"
    return (text + "; decoding in {dtype}" if "dtype" in hardware else text).format(**hardware)


def as_text(name: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(
        f"(?![-+.,' ])[{re.escape(string.punctuation)}]",
        lambda found: f"\\{found[0]}",
        harmless(" ".join(name.split())),
    )
