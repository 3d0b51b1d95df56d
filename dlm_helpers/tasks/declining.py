"""The `calls` task, with requests that no function serves: CLINC150 (Larson et al., arXiv 1909.02027; CC BY 3.0)."""

import json
import re
import tomllib
from functools import cached_property
from pathlib import Path
from random import Random

from ..records.public import PublicFile
from ..records.task import Example
from .calls import Calls, example_of

CLINC = PublicFile(
    "clinc/oos-eval",
    "828f8093932c8fe6ca7936c3d2e52903b1c523de",
    "data/data_full.json",
    "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
)
DECLINED = json.dumps({"name": None, "arguments": {}})
SERVED_INTENTS = set(  # CLINC150's intents that one of SNIPS's serves, or nearly does
    "weather play_music next_song update_playlist restaurant_reservation accept_reservations "
    "restaurant_suggestion".split()
)
SERVED_OUT_OF_SCOPE = {23, 113, 190, 380, 430, 431, 432, 512, 517}  # rows of "oos_test" that one serves; model-labelled
QUESTION = re.compile(r"(wh|how|is |are |can |could |do |does |did |will |would |should )")
TRAINING_SHARE = 0.35  # of CLINC150's training requests, so that they do not outnumber SNIPS's
OWN_DRAWS = {"none": 1400, "BookRestaurant": 160, "GetWeather": 80}


def unserved(part: str) -> list[str]:
    """Return the requests in one part of CLINC150, such as "test" or "oos_test", that no SNIPS intent serves."""
    rows = json.loads(CLINC.read())[part]
    served = SERVED_OUT_OF_SCOPE if part == "oos_test" else set()
    return [text for index, (text, intent) in enumerate(rows) if intent not in SERVED_INTENTS and index not in served]


def restyled(request: str, rng: Random) -> str:
    """Add capitals and punctuation at random. CLINC150 has neither, and a model would learn to decline by that."""
    if rng.random() < 0.6:
        request = re.sub(r"\bi\b", "I", request[0].upper() + request[1:])
    if rng.random() < 0.4:
        request += "?" if QUESTION.match(request.lower()) else "."
    return request


def near_misses(rng: Random) -> list[Example]:
    """Fill the templates of `near_misses.toml`. Most are declined, and the rest are terse requests that are served."""
    stock = tomllib.loads(Path(__file__).with_name("near_misses.toml").read_text(encoding="utf-8"))

    def pick(choices: str) -> str:
        return rng.choice(re.split(r"\s*[|\n]\s*", choices.strip()))

    def draw(intent: str) -> Example:
        parts = re.split(r"<(\w+)>", pick(stock["requests"][intent]))  # text and slots take turns
        spans = [
            {"text": pick(stock["slots"][part]), "entity": part} if index % 2 else {"text": part}
            for index, part in enumerate(parts)
        ]
        example = example_of(intent, spans)
        return Example(restyled(example.prompt, rng), DECLINED) if intent == "none" else example

    return list(dict.fromkeys(draw(intent) for intent, count in OWN_DRAWS.items() for _ in range(count)))


class CallsOrNone(Calls):
    name = "calls_or_none"
    greeting = f"{Calls.greeting} For anything else, I answer {DECLINED}."

    @cached_property
    def _splits(self) -> dict[str, list[Example]]:
        rng = Random(0)
        training = [text for text in unserved("train") if rng.random() < TRAINING_SHARE] + unserved("oos_train")
        declined = {
            "train": [restyled(text, rng) for text in training],
            "validation": unserved("val")[::30] + unserved("oos_val"),
            "test": unserved("oos_test"),
        }
        splits = {
            split: served + [Example(text, DECLINED) for text in declined[split]]
            for split, served in Calls()._splits.items()
        }
        splits["train"] += near_misses(rng)
        return splits
