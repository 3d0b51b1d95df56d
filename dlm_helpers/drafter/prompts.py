"""Prompts for a drafter: generated ones to train on, and a test set that shares no template with them."""

import random
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def stock() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))


def generated_prompts(count: int, seed: int = 0) -> list[str]:
    """Distinct requests, made by filling the slots of templates."""
    rng = random.Random(seed)
    found = dict[str, None]()
    slots = {name: re.split(r"\s*[|\n]\s*", choices.strip()) for name, choices in stock()["slots"].items()}

    def filled(slot: str) -> str:
        return re.sub(r"<(\w+)>", lambda match: filled(match[1]), rng.choice(slots[slot]))

    while len(found) < count:
        found[filled("request")] = None
    return list(found)


def held_out_requests() -> dict[str, list[str]]:
    """By kind: `chat` and `code`."""
    return dict(stock()["test"])
