"""A cache on disk of folders that are slow to make. A missing, damaged or read-only cache costs only time."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

from .files import scratch_folder
from .shipped import PACKAGE, cache_folder

MOST_BYTES = 10 * 10**9
CHECKSUMS = "checksums.json"


def hash_files(paths: Iterable[Path]) -> dict[str, str]:
    """Hash every byte of each file, by a method that is about as fast as reading it."""
    hashes = {}
    for path in sorted(paths):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return hashes


@cache
def source_hash() -> str:
    """Hash the source of the folders that write entries, so that a change to it makes new ones."""
    paths = (path for part in ("model", "pretrained", "transformer") for path in (PACKAGE / part).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))


def checksums_of(entry: Path) -> bytes:
    return json.dumps(hash_files(path for path in entry.iterdir() if path.name != CHECKSUMS)).encode()


def is_whole(entry: Path) -> bool:
    try:
        return (entry / CHECKSUMS).read_bytes() == checksums_of(entry)
    except OSError:
        return False


def evict(root: Path) -> None:
    """Delete the least recently used entries until the rest fit in `MOST_BYTES`, but never the latest."""
    entries = sorted((path for path in root.iterdir() if path.is_dir()), key=os.path.getmtime, reverse=True)
    total = 0
    for entry in entries:
        total += sum(path.stat().st_size for path in entry.iterdir())
        if total > MOST_BYTES and entry != entries[0]:
            shutil.rmtree(entry, ignore_errors=True)


def cached_folder(key: object, write: Callable[[Path], None]) -> Path | None:
    """Return the entry for `key`, which `write` fills if it is absent or damaged, or None if it cannot be stored."""
    root = cache_folder() / "models"
    entry = root / hashlib.sha256(repr((key, source_hash())).encode()).hexdigest()[:24]
    if is_whole(entry):
        with suppress(OSError):
            os.utime(entry)
        return entry
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # a private model's weights stay private
        with FileLock(root / ".lock", is_singleton=True):  # `write` may need another entry
            if not is_whole(entry):  # another process may have made it meanwhile
                shutil.rmtree(entry, ignore_errors=True)
                with scratch_folder(entry) as scratch:
                    write(scratch)
                    (scratch / CHECKSUMS).write_bytes(checksums_of(scratch))
                    scratch.rename(entry)
                evict(root)
    except OSError:
        return None
    return entry
