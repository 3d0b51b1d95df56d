"""Public test prompts. Nothing is trained or tuned on them."""

import gzip
import json
from typing import Any

from dlm_helpers.common.downloads import PublicFile
from dlm_helpers.drafter.prompts import completion_prompt

MT_BENCH = PublicFile(
    "lm-sys/FastChat",
    "0e6d3e4beaab66f4d3f93db72541a4abab8af28d",
    "fastchat/llm_judge/data/mt_bench/question.jsonl",
    "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
)
HUMAN_EVAL = PublicFile(
    "openai/human-eval",
    "6d43fb980f9fee3c892a914eda09951f772ad10d",
    "data/HumanEval.jsonl.gz",
    "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
)
GSM8K = PublicFile(
    "openai/grade-school-math",
    "3101c7d5072418e28b9008a6636bde82a006892c",
    "grade_school_math/data/test.jsonl",
    "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
)


def spread(items: list[Any], count: int) -> list[Any]:
    """Return `count` evenly spaced items, since a set is often sorted by subject."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def rows_of(content: bytes, count: int) -> list[Any]:
    return spread([json.loads(line) for line in content.splitlines()], count)


def mt_bench(count: int) -> list[str]:
    """Return the first turns of `count` of MT-Bench's questions."""
    return [row["turns"][0] for row in rows_of(MT_BENCH.read(), count)]


def public_prompts(count: int) -> dict[str, list[str]]:
    """Return `count` prompts of each set, by the set's name."""
    return {
        "MT-Bench": mt_bench(count),
        "HumanEval": [
            completion_prompt(row["prompt"].strip()) for row in rows_of(gzip.decompress(HUMAN_EVAL.read()), count)
        ],
        "GSM8K": [row["question"] for row in rows_of(GSM8K.read(), count)],
    }
