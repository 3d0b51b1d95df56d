"""Formatting results as Markdown, and escaping text that came from a user's files or from a model."""

import re
import string
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline
MARKUP = re.compile(f"(?![-+.,'])[{re.escape(string.punctuation)}]")  # punctuation that Markdown may act on


def escape_controls(text: str) -> str:
    """Escape control characters, so that none reaches a terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Return the rows as a left-aligned table, with a column for each key. Cells stay text; a missing one is empty."""
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def format_interval(interval: Sequence[float], form: str, unit: str = "") -> str:
    """Format (estimate, low, high) as "estimate (low to high)", each by the format spec `form`."""
    middle, low, high = interval
    return f"{middle:{form}}{unit} ({low:{form}} to {high:{form}})"


def describe_hardware(hardware: dict[str, Any]) -> str:
    threads = "1 thread" if hardware["threads"] == 1 else "{threads} threads"
    text = "{processor}, " + threads + ", device {device}; {system}, Python {python}, PyTorch {torch}"
    return (text + "; decoding in {dtype}" if "dtype" in hardware else text).format(**hardware)


def escape_markdown(name: str) -> str:
    """Return `name` on one line, escaped so that Markdown shows it literally."""
    return MARKUP.sub(r"\\\g<0>", escape_controls(" ".join(name.split())))
