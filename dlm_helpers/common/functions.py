"""Users' own functions: finding one by `file.py:name`, and recording one without storing any code."""

import hashlib
import inspect
import runpy
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

STORED_PREFIX = "custom "


def is_reference(text: object) -> bool:
    """Return whether `text` names a function as `my.py:name`."""
    return isinstance(text, str) and text.rpartition(":")[0].endswith(".py")


def load_function(reference: str) -> Callable[..., Any]:
    """Run the file in `my.py:name`, and return its function of that name."""
    if not is_reference(reference):
        raise ValueError(f"expected a file and a function in it, as in my.py:name, not {reference!r}")
    file, _, name = reference.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"{reference!r} names the file {file}, which is not there")
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:  # it is the user's code
        raise ValueError(f"running {file} raised {type(error).__name__}: {error}") from error
    if not callable(function := defined.get(name)):
        names = [key for key, value in defined.items() if callable(value) and not key.startswith("_")]
        raise ValueError(f"{file} has no function {name!r}; it has: {', '.join(names) or 'none'}")
    return function


def fingerprint_fields(settings: object) -> str:
    return type(settings).__name__ + fingerprint(vars(settings))


def fingerprint(value: object, depth: int = 3) -> str:
    """Return text that changes with a function's code, and with the plain values and functions that it refers to.

    Other objects give only their type. Checkpoints store a hash of this text, so its form must not change.
    """
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if depth and isinstance(value, list | tuple | dict):
        return repr([fingerprint(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)])
    if isinstance(value, partial):
        keywords = value.keywords
        if (getattr(value.func, "__module__", None) or "").startswith("dlm_helpers."):  # ours may take a decoder
            keywords = {key: fingerprint_fields(each) if is_dataclass(each) else each for key, each in keywords.items()}
        return fingerprint(value.func, depth) + fingerprint([*value.args, *keywords.items()])
    if depth and inspect.isfunction(value) and not (value.__module__ or "").startswith(("dlm_helpers.", "torch.")):
        code = value.__code__
        found = inspect.getclosurevars(value)
        used = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *code.co_consts]
        used += [each for _, each in sorted({**found.globals, **found.nonlocals}.items())]
        return repr([code.co_code, code.co_names, *(fingerprint(each, depth - 1) for each in used)])
    if inspect.iscode(value):
        return repr([value.co_code, value.co_names, *map(fingerprint, value.co_consts)])
    return getattr(value, "__qualname__", type(value).__name__)


def stored_name(function: Callable[..., Any]) -> str:
    """Return a function's name and hash, which a checkpoint records so that a run never resumes with another loss."""
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)
    return f"{STORED_PREFIX}{name} {hashlib.sha256(fingerprint(function).encode()).hexdigest()[:12]}"
