"""Checks on a user's settings, which are held in dataclasses and stored as JSON."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from ..decoding.checks import is_number


def convert_numpy_fields(settings: Any) -> None:
    """Turn the NumPy numbers among a frozen dataclass's fields into Python's."""
    for name, value in vars(settings).items():
        if isinstance(value, np.generic):
            object.__setattr__(settings, name, value.item())


def require_known(settings: Mapping[str, Any], kind: Any) -> None:
    """Raise unless every key of `settings` is a field of the dataclass `kind`."""
    known = [field.name for field in fields(kind)]
    if unknown := settings.keys() - set(known):
        raise ValueError(f"there is no setting {min(unknown)!r}; the settings are: {', '.join(known)}")


def require_positive(name: str, value: Any, or_zero: bool = False) -> None:
    if not (is_number(value) and (0 < value < math.inf or (or_zero and value == 0))):
        raise ValueError(f"{name} must be {'zero or ' if or_zero else ''}a positive number, not {value!r}")


class NotRegistered(ValueError):
    """Raised for an unknown task or objective, perhaps because the code that registers it has not been run."""
