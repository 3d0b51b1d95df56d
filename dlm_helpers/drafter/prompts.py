"""A drafter's default prompts, generated or public, and test requests that share no template with them."""

import ast
import json
import random
import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ..common.downloads import PublicFile
from ..text import stdlib_corpus

SELF_INSTRUCT = ("yizhongw/self-instruct", "0b26ccaa415992100fa32df62d41b994cf928e23")
SEED_TASKS = PublicFile(
    *SELF_INSTRUCT, "data/seed_tasks.jsonl", "7779004fa198fdf27cf70a159363879d8a26c53329e11b436af17b3941875f48"
)
USER_TASKS = PublicFile(
    *SELF_INSTRUCT,
    "human_eval/user_oriented_instructions.jsonl",
    "81d60a117db495cecedecd9193504fd07c5b5a42f6699ef6b0f9da10fc22f42e",
)
GSM8K_TRAIN = PublicFile(
    "openai/grade-school-math",
    "3101c7d5072418e28b9008a6636bde82a006892c",
    "grade_school_math/data/train.jsonl",
    "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
)
ARENA_HARD = [
    PublicFile(
        "lmarena/arena-hard-auto",
        "196f6b826783b3da7310e361a805fa36f0be83f3",
        f"data/arena-hard-{version}/question.jsonl",
        sha256,
    )
    for version, sha256 in (
        ("v0.1", "2650242d2883f22b2abd498f273b6a7e02253cce533f5c91a858e1d44aa3002f"),
        ("v2.0", "a75cef6623db6b27aec810497b059f0659705d7ff48dcbccc5bd5b130728ac73"),
    )
]
MAX_CHARACTERS = 400  # Reading a long prompt takes time, and teaches the drafter nothing


@cache
def prompt_file() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))


def generated_prompts(count: int, seed: int = 0) -> list[str]:
    """Return `count` distinct requests, made by filling the slots of templates."""
    rng = random.Random(seed)
    found = dict[str, None]()
    slots = {name: re.split(r"\s*[|\n]\s*", choices.strip()) for name, choices in prompt_file()["slots"].items()}

    def filled(slot: str) -> str:
        return re.sub(r"<(\w+)>", lambda match: filled(match[1]), rng.choice(slots[slot]))

    while len(found) < count:
        found[filled("request")] = None
    return list(found)


def held_out_requests() -> dict[str, list[str]]:
    """Return the test requests by kind: `chat` and `code`."""
    return dict(prompt_file()["test"])


def rows_in(file: PublicFile) -> list[Any]:
    return [json.loads(line) for line in file.read().splitlines()]


def instructions() -> Iterator[str]:
    for row in rows_in(SEED_TASKS) + rows_in(USER_TASKS):
        yield f"{row['instruction']}\n\n{row['instances'][0]['input']}".strip()


def completion_prompt(source: str) -> str:
    return f"Complete this Python code.\n```python\n{source}\n```"


def functions_to_complete() -> Iterator[str]:
    """Yield requests to complete the standard library's functions, each given up to the end of its docstring."""
    for text in stdlib_corpus().train:
        lines = text.split("\n")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                yield completion_prompt("\n".join(lines[node.lineno - 1 : node.body[0].end_lineno]))


def arena_prompts() -> Iterator[str]:
    """Yield Arena-Hard's prompts that are in ASCII, since most others are in languages that a small model lacks."""
    return (row["prompt"] for file in ARENA_HARD for row in rows_in(file) if row["prompt"].isascii())


def mixed_prompts(count: int, seed: int = 0, arena_hard: bool = True) -> list[str]:
    """Mix up to 30% instructions, 30% word problems, 10% code and 25% Arena-Hard with generated requests."""
    rng = random.Random(seed)
    problems = (row["question"] for row in rows_in(GSM8K_TRAIN))
    sources = [(instructions(), 0.3), (problems, 0.3), (functions_to_complete(), 0.1)]
    if arena_hard:
        sources.append((arena_prompts(), 0.25))
    chosen = []
    for source, share in sources:
        short = [text for text in dict.fromkeys(source) if len(text) <= MAX_CHARACTERS]
        chosen += rng.sample(short, min(int(share * count), len(short)))
    return chosen + generated_prompts(count - len(chosen), seed)
