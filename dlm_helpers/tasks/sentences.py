"""The grammar of the `story` task: a sentence of any length from 2 to 26 words, about two people in one setting."""

import random
import re
from functools import cache
from itertools import product

from .parsing import any_of

NAMES = "Mia Leo Ava Sam Zoe Ben Ivy Max Nora Omar Lily Theo Ruby Finn Tara Hugo".split()
SETTINGS = {  # things to find, and places to be
    "forest": ("fox owl nest path mushroom feather", "tree cave stream hill"),
    "harbour": ("boat net shell crab rope gull", "pier lighthouse beach cliff"),
    "castle": ("crown key sword ghost map candle", "tower gate wall bridge"),
    "city": ("cat bus ticket coin letter drum", "station market fountain school"),
}
WORDS = {
    "WHEN": "then soon later suddenly",
    "TIME": "night morning evening",
    "DID": "smiled waited laughed listened stopped whispered sang rested shivered waved",
    "HOW": "quietly bravely slowly happily again softly",
    "DID_TO": "found saw followed watched heard drew lost reached",
    "THE": "the one that another",
    "SIZE": "small big tiny huge",
    "LOOK": "old strange silver dark bright lonely",
    "WHERE": "outside nearby there",
    "AT": "near behind beside beyond",
    "LINK": "and but while because until",
}
# A sentence takes one phrase from each part, in order. A word in capitals is a slot to fill.
OPENINGS = ("", "WHEN", "that TIME", "after a while")
CLAUSE = (
    ("NAME", "NAME and OTHER"),
    ("DID", "DID HOW", "DID_TO THE THING", "DID_TO THE LOOK THING", "DID_TO THE SIZE LOOK THING"),
    ("", "WHERE", "AT the PLACE", "AT the LOOK PLACE"),
)


@cache
def templates(length: int) -> list[list[str]]:
    """Return every list of words and slots that has this length: one clause up to 9 words, and two above that."""
    clauses = [" ".join(parts) for parts in product(*CLAUSE)]
    bodies = clauses
    if length > 9:
        bodies = [f"{a} LINK {b.replace('NAME', 'SECOND')}" for a, b in product(clauses, clauses)]
    bodies = [body.replace("SECOND and OTHER", "both of them") for body in bodies]
    return [shape for parts in product(OPENINGS, bodies) if len(shape := " ".join(parts).split()) == length]


@cache
def slot_words(name: str, other: str, setting: str) -> dict[str, list[str]]:
    things, places = SETTINGS[setting]
    own = {"NAME": name, "OTHER": other, "SECOND": other, "THING": things, "PLACE": places}
    return {slot: words.split() for slot, words in (WORDS | own).items()}


def write_sentence(rng: random.Random, length: int, name: str, other: str, setting: str) -> str:
    words = slot_words(name, other, setting)
    text = " ".join(rng.choice(words[slot]) if slot in words else slot for slot in rng.choice(templates(length)))
    return f"{text[0].upper()}{text[1:]}."


@cache
def sentence_pattern() -> re.Pattern[str]:
    things, places = (" ".join(column) for column in zip(*SETTINGS.values(), strict=True))
    people = " ".join(NAMES)
    words = WORDS | {"NAME": people, "OTHER": people, "THING": things, "PLACE": places}

    def part(phrases: tuple[str, ...]) -> str:
        patterns = ("".join(" " + any_of(words.get(slot, slot).split()) for slot in each.split()) for each in phrases)
        return f"(?:{'|'.join(patterns)})"

    action = "".join(map(part, CLAUSE[1:]))
    second = part(("LINK",)) + part(("NAME", "both of them")) + action
    return re.compile(f"{part(OPENINGS)}{part(CLAUSE[0])}{action}(?:{second})?", re.IGNORECASE)


def is_grammatical(sentence: str) -> bool:
    """Return whether this grammar allows `sentence`, which is given without its full stop."""
    return sentence_pattern().fullmatch(f" {sentence.strip()}") is not None
