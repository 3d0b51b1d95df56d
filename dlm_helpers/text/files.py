"""Opens a user's file, compressed or not, as bytes or as text."""

import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fsspec.compression import compr
from fsspec.utils import infer_compression


class NotText(ValueError):
    """The error for a binary file, such as a picture, where text was expected."""


def plain_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, looking past one of compression such as .gz."""
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """Open a file as bytes, and decompress it if its name says so."""
    path = Path(path).expanduser()
    with path.open("rb") as raw:
        compression = infer_compression(path.name)
        try:
            yield io.BufferedReader(compr[compression](raw, mode="rb")) if compression else raw
        except (EOFError, OSError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None


@contextmanager
def opened_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open a file as UTF-8, UTF-16 or UTF-32, whatever the locale. Line ends become `\\n`."""
    with opened(path) as raw:
        opening = raw.peek(4096)[:4096]
        encoding = json.detect_encoding(opening)
        if opening.decode(encoding, "replace").count("\0") > max(4, len(opening) / 1000):
            raise NotText(f"{path} is full of NUL bytes, so it is not text")
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            with opened(path) as again:
                lines = enumerate(io.TextIOWrapper(again, encoding, "replace"), 1)
                number = next((number for number, line in lines if "\ufffd" in line), 1)
            raise ValueError(
                f"{path} is not {error.encoding.upper()} text (byte {byte:#04x} on line {number}). "
                "If it is in another encoding, such as Windows-1252 or Latin-1, save it as UTF-8."
            ) from None


def read_text(path: str | os.PathLike[str]) -> str:
    """Return a file's text. It may be compressed, and in UTF-8, UTF-16 or UTF-32."""
    with opened_text(path) as file:
        return file.read()
