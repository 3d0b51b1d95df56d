"""Compiles a Python regular expression to a deterministic automaton over bytes, and then over a tokenizer's ids.

Python's own parser reads the pattern, which is then translated for outlines-core, whose dialect is Rust's.
No match holds a NUL character. A valid pattern that cannot be compiled raises `NoAutomaton`.
"""

import json
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import torch
from torch import Tensor

from ..common.processes import run_child
from .tokenizer import NoAutomaton, Tokenizer

MAX_STATES = 5000
MAX_SECONDS = 20
MAX_MEGABYTES = 1024
CATEGORIES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\x09-\x0D\x20"}
UNSUPPORTED = {
    "ASSERT": "lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "AT": r"\b, or an anchor that is not at its very start or end",
    "POSSESSIVE": "a possessive repeat",
    "ATOMIC": "an atomic group",
    "FAILURE": "lookahead or lookbehind",
}


def character_range(low: int, high: int, flags: int) -> Iterator[str]:
    spans = [(low, min(high, 0xD7FF)), (max(low, 0xE000), high)]  # UTF-8 has no surrogates
    if flags & re.IGNORECASE:
        for first in b"Aa":  # the other case of an ASCII letter differs in one bit
            if low <= first + 25 and high >= first:
                spans.append((max(low, first) ^ 32, min(high, first + 25) ^ 32))
    return (rf"\x{{{first:X}}}-\x{{{last:X}}}" for first, last in spans if first <= last)


def character_class(items: list[tuple[Any, Any]], flags: int) -> str:
    parts: list[str] = []
    for kind, value in items:
        if kind.name == "CATEGORY":
            negation = "^" if "_NOT_" in value.name else ""
            parts.append(f"[{negation}{CATEGORIES[value.name.rpartition('_')[2]]}]")
        elif kind.name != "NEGATE":
            low, high = value if kind.name == "RANGE" else (value, value)
            parts += character_range(low, high, flags)
    if not parts:
        raise NoAutomaton("the regex asks for a lone surrogate, which UTF-8 text cannot hold")
    negation = "^" if items[0][0].name == "NEGATE" else ""
    return rf"[[{negation}{''.join(parts)}]--\x00]"


def translate(nodes: Any, flags: int, first: bool = True, last: bool = True) -> str:
    """Write parsed nodes in Rust's dialect.

    `first` and `last` say whether they begin and end the whole text, where an anchor changes nothing.
    """
    parts = []
    for at, (kind, value) in enumerate(nodes):
        name = kind.name
        ends = (first and at == 0, last and at == len(nodes) - 1)
        if name == "LITERAL":
            parts.append(character_class([(kind, value)], flags))
        elif name == "NOT_LITERAL":
            parts.append(character_class([(_parser.NEGATE, None), (kind, value)], flags))
        elif name == "IN":
            parts.append(character_class(value, flags))
        elif name == "ANY":
            parts.append(r"[^\x00]" if flags & re.DOTALL else r"[^\x00\n]")
        elif name == "BRANCH":
            parts.append(f"(?:{'|'.join(translate(branch, flags, *ends) for branch in value[1])})")
        elif name == "SUBPATTERN":
            parts.append(translate(value[3], (flags | value[1]) & ~value[2], *ends))
        elif name in ("MAX_REPEAT", "MIN_REPEAT"):
            fewest, most, body = value
            upper = "" if most is _parser.MAXREPEAT else most
            parts.append(f"(?:{translate(body, flags, False, False)}){{{fewest},{upper}}}")
        elif not (name == "AT" and "BOUNDARY" not in value.name and ends["END" in value.name]):
            raise NoAutomaton(f"the regex is unsupported: it has {UNSUPPORTED.get(name.partition('_')[0], name)}")
    return "".join(parts)


def in_rust_dialect(pattern: str) -> str:
    """Translate a Python regular expression, read with `re.ASCII`, for outlines-core and llguidance."""
    try:
        parsed = _parser.parse(pattern, re.ASCII)
        return translate(parsed, parsed.state.flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the regex is not valid: {error}") from None


@lru_cache(maxsize=16)
def byte_automaton(pattern: str) -> tuple[Tensor, Tensor]:
    """Return the moves (S, 256), with -1 for none, and the accepting states (S,) of an automaton over bytes.

    It starts in state 0, and accepts what `re.fullmatch(pattern, text, re.ASCII)` does.
    """
    whole = in_rust_dialect(pattern)
    # An automaton can be exponentially larger than its pattern, and only a process can be stopped while it is built.
    child = [sys.executable, "-P", Path(__file__).with_name("patterns_child.py"), MAX_STATES, MAX_MEGABYTES]
    too_large = (
        f"the pattern is too large: its automaton may have at most {MAX_STATES:,} states. Lower its counts and lengths"
    )
    try:
        done = run_child(child, whole, MAX_SECONDS)
    except TimeoutError:
        raise NoAutomaton(too_large) from None
    if done.returncode == 1:
        reason = done.stderr.splitlines()[-1]
        if "Found no transitions" in reason or reason.startswith("KeyError"):
            raise NoAutomaton("the regex has a part that only NUL, or no character, can match")
        raise NoAutomaton(f"outlines-core could not build the automaton: {reason[:300]}")
    if done.returncode:
        raise NoAutomaton(too_large)
    moves, accepting = json.loads(done.stdout)
    return torch.tensor(moves), torch.tensor(accepting)


def token_automaton(pattern: str, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Return the moves (S, end_id + 1) and the accepting states (S,) of an automaton over token ids.

    Every way to split a text into tokens is allowed. The end token has no move.
    """
    by_byte, accepting = byte_automaton(pattern)
    by_byte = torch.nn.functional.pad(by_byte, (0, 0, 0, 1), value=-1)  # so that state -1 stays -1
    pieces = tokenizer.pieces()
    moves = torch.arange(len(accepting))[:, None].repeat(1, len(pieces) + 1)
    for at in range(max(map(len, pieces))):
        ids, byte = torch.tensor([(id_, piece[at]) for id_, piece in enumerate(pieces) if at < len(piece)]).T
        moves[:, ids] = by_byte[moves[:, ids], byte]
    moves[:, tokenizer.end_id] = -1
    return moves, accepting
