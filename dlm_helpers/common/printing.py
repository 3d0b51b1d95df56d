"""Printing text that came from a user's files or from a model."""

import re
import string
from collections.abc import Sequence
from typing import Any

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def harmless(text: str) -> str:
    """Spell out control characters, so that none reaches a terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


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
