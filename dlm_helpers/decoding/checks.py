"""Checks of arguments. NumPy's numbers count as numbers, and booleans do not."""

import math
from numbers import Real
from typing import Any


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def require_count(name: str, value: Any, smallest: int = 1, largest: float = math.inf) -> None:
    if not (is_number(value) and hasattr(value, "__index__")) or value < smallest:
        raise ValueError(f"{name} must be a whole number of at least {smallest}, not {value!r}")
    if value > largest:
        raise ValueError(f"{name} can be at most {largest:,}, not {value:,}")


def require_share(name: str, value: Any) -> None:
    if not is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")


def require_flags(**flags: Any) -> None:
    """Raise unless each value is a boolean. Python would take the string "no" for true."""
    for name, value in flags.items():
        if is_number(value) or value not in (True, False):
            raise ValueError(f"{name} must be True or False, not {value!r}")
