"""The default corpus, which is the source of the running interpreter's standard library."""

import hashlib
import os
import platform
import sysconfig
import tokenize
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

# Other people's packages, tests that many installations omit, and generated tables.
NOT_LIBRARY_SOURCE = {
    *("site-packages", "dist-packages", "__pycache__", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}


@dataclass(frozen=True)
class Corpus:
    """Holds documents by split. Training reports its loss on `validation`, and never sees `test`."""

    train: list[str]
    validation: list[str]
    test: list[str]
    source: str

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for document in (*self.train, *self.validation, *self.test):
            digest.update(hashlib.sha256(document.encode()).digest())
        return digest.hexdigest()


def split_of_file(name: str) -> str:
    """Choose a split by a hash of the file's base name, so that it is the same in every version of Python."""
    bucket = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) % 20
    return {0: "test", 1: "validation"}.get(bucket, "train")


def stdlib_corpus() -> Corpus:
    """Read this interpreter's standard library, with about 5% of files as validation and 5% as test."""
    root = Path(sysconfig.get_path("stdlib"))
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and name not in NOT_LIBRARY_SOURCE)
        for name in sorted(names):
            # _sysconfigdata is generated, and holds the paths of the machine that built the interpreter.
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                with tokenize.open(Path(folder, name)) as file:
                    if text := file.read():
                        splits[split_of_file(name)].append(text)
    if not all(splits.values()):
        raise ValueError(f"this interpreter has too little standard-library source in {root}; train on a text file")
    return Corpus(**splits, source=f"Python {platform.python_version()} standard library")
