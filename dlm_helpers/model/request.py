"""A request to generate, which is checked before any pass."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..decoding.base import Decoder
from ..decoding.checks import is_number, require_count, require_flags
from ..text.tools import Tool, as_choice, as_tools

MOST_TOP_LOGPROBS = 20


def warn_caller(message: str, kind: type[Warning]) -> None:
    """Warn from the first line outside this package."""
    frame = sys._getframe()
    level = 1
    package = str(Path(__file__).parents[1])
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, kind, stacklevel=level)


@dataclass(frozen=True, kw_only=True)
class Request:
    """Holds the keywords of one call of `Model.generate`, which documents them."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    decoder: str | Decoder | None = None
    effort: str | None = None
    sliding_window: bool = False
    prediction: str | None = None

    regex: str | None = None
    schema: Any = None
    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    chat: bool | None = None
    thinking: bool | None = None
    unfamiliar: str = "refuse"

    def __post_init__(self) -> None:
        require_flags(logprobs=self.logprobs, sliding_window=self.sliding_window)
        require_count("top_logprobs", self.top_logprobs, smallest=0, largest=MOST_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        switches = {"chat": self.chat, "thinking": self.thinking, "parallel_tool_calls": self.parallel_tool_calls}
        require_flags(**{name: value for name, value in switches.items() if value is not None})
        if self.unfamiliar not in ("refuse", "warn"):
            raise ValueError(f"unfamiliar must be 'refuse' or 'warn', not {self.unfamiliar!r}")
        if not is_number(self.repetition_penalty) or not 1e-3 <= self.repetition_penalty <= 1e3:
            raise ValueError(f"repetition_penalty must be from 0.001 to 1,000, not {self.repetition_penalty!r}")
        for name in ("regex", "prediction"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {type(value).__name__}")
        if self.regex is not None and self.schema is not None:
            raise ValueError("give regex or schema, not both")
        if self.calls_tools and self.matches:
            raise ValueError("tools cannot be combined with a regex or schema, unless tool_choice='none'")
        if self.stops and self.matches:
            raise ValueError("stop cannot be combined with a regex or schema, since it could cut a match short")

    @cached_property
    def stops(self) -> tuple[str, ...]:
        given = () if self.stop is None else (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(given, list | tuple | set) or not all(isinstance(each, str) and each for each in given):
            raise ValueError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}")
        return tuple(given)

    @cached_property
    def described_tools(self) -> list[Tool]:
        return [] if self.tools is None else as_tools(self.tools)

    @cached_property
    def choice(self) -> str:
        return as_choice("auto" if self.tool_choice is None else self.tool_choice, self.described_tools)

    @property
    def calls_tools(self) -> bool:
        return self.choice != "none" and bool(self.described_tools)

    @property
    def matches(self) -> bool:
        return self.regex is not None or self.schema is not None

    @property
    def has_form(self) -> bool:
        """Return whether a regex, a schema or tools constrain the answer."""
        return self.matches or self.calls_tools

    @property
    def for_ar_mode(self) -> str | None:
        """Return the name of a given option that is defined only for text written from left to right."""
        given = {
            "prediction": self.prediction,
            "repetition_penalty": self.repetition_penalty != 1,
            "logprobs": self.logprobs,
            "tools": self.calls_tools,
        }
        return next((name for name, value in given.items() if value), None)
