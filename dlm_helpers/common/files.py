"""Writing and reading a run's files, so that a crash never leaves half of one and damage is named."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

SCRATCH = ".{}.dlm-partial"


def new_run_folder(label: str) -> Path:
    """Return a path under `runs/` that sorts by time, and that two runs started at once do not share."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{secrets.token_hex(3)}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a run's folder against other processes, and remove what a killed save left there."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            for scratch in folder.glob(SCRATCH.format("*")):
                shutil.rmtree(scratch)
            yield
    except Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None


def follow_umask(path: Path) -> None:
    """Give a file the mode that any new file beside it gets, since `safetensors` makes its files private."""
    probe = path.with_name(f"{path.name}.mode")
    probe.touch()
    shutil.copymode(probe, path)
    probe.unlink()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`, in which to prepare it. What a killed process left there is removed."""
    scratch = path.with_name(SCRATCH.format(path.name))
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which atomically replaces `path` once it is whole and on the disk.

    It has a folder to itself, since a library may put temporary files of its own beside it.
    """
    with scratch_folder(path) as scratch:
        yield (written := scratch / path.name)
        follow_umask(written)
        with written.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(written, path)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically, with no second copy in memory, except of tied weights."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    alone = set(owners.values())
    separate = {name: tensor.to("cpu", copy=name not in alone).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file(separate, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read_tensors(path: Path, copy: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors and metadata. Without `copy`, the tensors are memory-mapped."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).to("cpu", copy=copy) for key in file.keys()}  # noqa: SIM118
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it does not hold a JSON object")
    return content
