"""The running interpreter's standard library, as a corpus."""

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
    """Documents by split. `validation` gives the held-out curve; `test`, if any, is never seen by the training loop."""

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
    """By a hash of the base name, so that a file stays held out in every Python version, even if it moves."""
    bucket = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) % 20
    return {0: "test", 1: "validation"}.get(bucket, "train")


def stdlib_corpus() -> Corpus:
    """This interpreter's standard-library source, with about 5% of files as validation and 5% as test."""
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
