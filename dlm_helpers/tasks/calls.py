"""The `calls` and `calls_or_none` tasks: turn a request that a person wrote into a function call, or decline it.

The calls are from SNIPS (Coucke et al., arXiv 1805.10190; CC0). Most requests to decline are from CLINC150 (Larson et
al., arXiv 1909.02027; CC BY 3.0).
"""

import json
import re
import tomllib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

from ..common.downloads import PublicFile
from .base import SPLITS, Example, Task, split_of_text
from .parsing import parse_json

REPOSITORY = "sonos/nlu-benchmark"
COMMIT = "b86ac7f1577868c42158d0dec77db50956046696"
HASHES = {  # of each intent's training file and test file
    "AddToPlaylist": (
        "fee1b4645352e70ed8a40f1f87c3b53fc3bf75f8ebc82252a22b82c107e75b01",
        "14cc9ee49ae477b1452632a6e835498cf4c32da397b16967c82abb3e50403e83",
    ),
    "BookRestaurant": (
        "7677e82cd6e9a8191f0a4502568c786278c984900b4796d3628e46f1abf73ef4",
        "4f7258ccc768b777b2eb8916532db9aa50dbd058ddf1ffb0dc59218963e7442a",
    ),
    "GetWeather": (
        "86f414b2ad8a993134d85d16e25e5d337beae47cef993c0af2a5f440405c60f6",
        "60c095e193655d6ca92be220fed3926ca25e18cd70c85664145efe25d80993af",
    ),
    "PlayMusic": (
        "901ddbe9781d1fdb8196e789c543f80df3d29ca6e237da64947905adcc0312e4",
        "922212775e26259d5bffeaf79b6048d070ca017d229df00b2cc9800f71c75d20",
    ),
    "RateBook": (
        "bb43e4b74134300d5766f6b420d0357a63402987a225f6dc92c806c9c040ce04",
        "c1f8b4114da0bb5e8afd78a8062766e18b2eabb0e717539598db01b09d04619b",
    ),
    "SearchCreativeWork": (
        "87b3432de48c71c205aa5238b41d9e3f2d70bdfcd0bea2427544fb9e4bd5e5bb",
        "8a5e830eddb185d3e4a9d27ded140a145d04766bdce0e58834676ede32d13e77",
    ),
    "SearchScreeningEvent": (
        "5447e9440c02e2fb08c3ae16b9f58a4d1332b4bc77fd34691402b02aa4399765",
        "81e1445713e03c7c3e615353c5f3fee05f369fe9834100b9b9735900a96b9498",
    ),
}
VALIDATION_SHARE = 0.03  # of the training files
OWN_REQUESTS = (  # written for this project, so that showing them needs no download
    "Any chance of snow in Tromsø on Friday?",
    "Table for two at a Thai place in Lyon tomorrow at 8 pm",
    "put on some Nina Simone from the sixties on Spotify",
    "Stick this track on my Sunday Cleaning playlist",
    "I'd give The Left Hand of Darkness 5 out of 6 stars",
    "What time is Spirited Away showing at the nearest cinema?",
    "Help me find the video game Outer Wilds",
)


def snips_files(intent: str) -> tuple[PublicFile, ...]:
    """Return an intent's training file, and its test file, which SNIPS calls `validate`."""
    names = (f"train_{intent}_full.json", f"validate_{intent}.json")
    return tuple(
        PublicFile(REPOSITORY, COMMIT, f"2017-06-custom-intent-engines/{intent}/{name}", sha256)
        for name, sha256 in zip(names, HASHES[intent], strict=True)
    )


def example_of(intent: str, spans: list[dict[str, str]]) -> Example:
    """Turn a request's labelled spans into an example. Arguments keep their order, and a repeated slot is a list."""
    arguments = with_repeats_listed([(span["entity"], span["text"].strip()) for span in spans if "entity" in span])
    request = "".join(span["text"] for span in spans).strip()
    return Example(request, json.dumps({"name": intent, "arguments": arguments}, ensure_ascii=False))


def read_snips(file: PublicFile) -> list[Example]:
    ((intent, requests),) = json.loads(file.read().decode(errors="replace")).items()  # one emoji is not UTF-8
    return [example_of(intent, request["data"]) for request in requests]


def normalized_prompt(example: Example) -> str:
    return " ".join(example.prompt.casefold().split())


def dict_unless_repeated(pairs: list[tuple[str, Any]]) -> dict[str, Any] | None:
    """Build a JSON object, or return None if a key is repeated."""
    found = dict(pairs)
    return found if len(found) == len(pairs) else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def with_repeats_listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object in which a key that is given several values has a list of them."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        merged[key] = as_list(merged[key]) + as_list(value) if key in merged else value
    return merged


class Calls(Task):
    name = "calls"
    finite = True
    default_decoder = "speculative"  # on validation requests, diffusion alone is no faster, and less often right
    greeting = (
        "I turn a request into a function call. I can get the weather, book a restaurant, play music, add to a "
        f'playlist, rate a book, find a creative work, and find film times. Try "{OWN_REQUESTS[0]}"'
    )

    @cached_property
    def _splits(self) -> dict[str, list[Example]]:
        training_files, test_files = zip(*map(snips_files, HASHES), strict=True)
        splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
        splits["test"] = [example for file in test_files for example in read_snips(file)]
        tested = set(map(normalized_prompt, splits["test"]))
        for example in (example for file in training_files for example in read_snips(file)):
            if normalized_prompt(example) not in tested:
                trained = split_of_text(example.prompt, VALIDATION_SHARE) == "train"
                splits["train" if trained else "validation"].append(example)
        return splits

    def examples(self, count: int, split: str = "test", seed: int = 0) -> list[Example]:
        if len(found := super().examples(count, split, seed)) < count:
            raise ValueError(f"the {split} split of calls has {len(found):,} examples, not {count:,}")
        return found

    def example_prompts(self, count: int, seed: int) -> list[str]:
        if not 0 <= count <= len(OWN_REQUESTS):
            raise ValueError(f"calls has {len(OWN_REQUESTS)} example prompts; task.examples gives SNIPS's own")
        return [OWN_REQUESTS[(seed + index) % len(OWN_REQUESTS)] for index in range(count)]

    def _stream(self, rng: Random, split: str) -> Iterator[Example]:
        return iter(rng.sample(self._splits[split], len(self._splits[split])))

    def draw(self, rng: Random, split: str) -> Example:
        return rng.choice(self._splits[split])

    def prepare(self, prompt: str, effort: str = "high") -> str:
        return prompt.strip()

    def tidy(self, answer: str) -> str:
        """Give a slot that the model names twice a list, as the data does. A JSON parser would drop the first value."""
        merged = parse_json(answer, with_repeats_listed)
        return answer if merged == parse_json(answer) else json.dumps(merged, ensure_ascii=False)

    def check(self, example: Example, answer: str) -> bool:
        """Return whether `answer` is the same call, whatever the spacing and the order of the keys."""
        return bool(parse_json(answer, dict_unless_repeated) == json.loads(example.answer))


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
NEAR_MISS_DRAWS = {"none": 1400, "BookRestaurant": 160, "GetWeather": 80}  # by intent; repeats are then dropped


def unserved(part: str) -> list[str]:
    """Return the requests in one part of CLINC150, such as "test" or "oos_test", that no SNIPS intent serves."""
    rows = json.loads(CLINC.read())[part]
    served = SERVED_OUT_OF_SCOPE if part == "oos_test" else set()
    return [text for index, (text, intent) in enumerate(rows) if intent not in SERVED_INTENTS and index not in served]


def with_random_style(request: str, rng: Random) -> str:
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
        return Example(with_random_style(example.prompt, rng), DECLINED) if intent == "none" else example

    return list(dict.fromkeys(draw(intent) for intent, count in NEAR_MISS_DRAWS.items() for _ in range(count)))


class CallsOrNone(Calls):
    name = "calls_or_none"
    greeting = f"{Calls.greeting} For anything else, I answer {DECLINED}."

    @cached_property
    def _splits(self) -> dict[str, list[Example]]:
        rng = Random(0)
        training = [text for text in unserved("train") if rng.random() < TRAINING_SHARE] + unserved("oos_train")
        declined = {
            "train": [with_random_style(text, rng) for text in training],
            "validation": unserved("val")[::30] + unserved("oos_val"),
            "test": unserved("oos_test"),
        }
        splits = {
            split: served + [Example(text, DECLINED) for text in declined[split]]
            for split, served in Calls()._splits.items()
        }
        splits["train"] += near_misses(rng)
        return splits
