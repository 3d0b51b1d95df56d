"""The three families of pages: their options, the words for each, and the template that writes one right page."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

import jinja2

Options = Mapping[str, Any]
APPS = ("Calculator", "Clock", "Counter", "Dice", "Notes")


class UnknownDescription(ValueError):
    """A prompt that `describe` could not have written. Its message says why."""


def wordings_for(values: Any, wordings: str) -> dict[Any, str]:
    return {value: wordings.replace("{}", str(value)) for value in values}


@dataclass(frozen=True)
class Family:
    openings: str  # wordings are separated by |
    structure: dict[str, dict[Any, str]]  # option -> value -> its wordings, for the options that change the code
    constants: dict[str, dict[Any, str]]  # the same, for the options that change one number or name

    @property
    def options(self) -> dict[str, dict[Any, str]]:
        return self.structure | self.constants


FAMILIES = {
    "blocks": Family(
        "Write a falling-block game.|Make a game like Tetris.",
        {
            "gravity": {
                "down": "Pieces fall down.|Gravity pulls down.",
                "up": "Pieces rise.|Gravity pulls up.",
                "left": "Pieces slide left.|Gravity pulls left.",
                "right": "Pieces slide right.|Gravity pulls right.",
            },
            "pieces": wordings_for(("tetrominoes", "trominoes", "dominoes"), "Use {}.|The shapes are {}."),
            "keys": {"arrows": "Steer with the arrow keys.|Arrows steer.", "wasd": "Steer with WASD.|WASD steers."},
            "turning": {True: "Space turns a piece.|Rotate with space.", False: ""},
            "scoring": {
                "none": "",
                "row": "Score ten points for each full row.|A cleared row earns ten points.",
                "piece": "Score a point for each landing.|Every landing earns a point.",
            },
        },
        {
            "across": wordings_for((6, 7, 8, 9, 10), "The board is {} cells across.|Make it {} cells across."),
            "deep": wordings_for((12, 14, 16, 18, 20), "The board is {} cells deep.|Make it {} cells deep."),
            "speed": wordings_for((100, 200, 300, 400, 500), "Step every {} ms.|A step takes {} ms."),
            "colour": wordings_for(("cyan", "lime", "orange", "pink"), "Draw in {}.|The blocks are {}."),
        },
    ),
    "desktop": Family(
        "Write a web desktop with SVG icons.|Make a desktop like macOS.",
        {
            "apps": wordings_for([apps for count in (2, 3, 4) for apps in combinations(APPS, count)], "{apps}"),
            "dock": wordings_for(("bottom", "left", "right"), "Put the dock on the {}.|The dock is at the {}."),
            "theme": wordings_for(("dark", "light"), "Use a {} theme.|The windows are {}."),
            "menu": {True: "Add a menu bar.|It has a menu bar.", False: ""},
        },
        {"wallpaper": wordings_for(("teal", "navy", "purple", "gray"), "The wallpaper is {}.|Use a {} background.")},
    ),
    "galaxy": Family(
        "Write an n-body galaxy.|Simulate a galaxy.",
        {
            "shape": wordings_for(("disc", "ring"), "Start from a {}.|It begins as a {}."),
            "spinning": {True: "It spins.|Give it a spin.", False: "It starts at rest.|Nothing moves at first."},
            "law": {
                "square": "The force is inverse-square.|Use Newton's law.",
                "distance": "The force is inverse-distance.|Use a long-range force.",
            },
            "holes": {
                "none": "",
                "pull": "A click adds a black hole.|Click for a black hole.",
                "swallow": "A click adds a black hole that swallows stars.|Click for a black hole that eats stars.",
            },
            "trails": {True: "Stars leave trails.|Show trails.", False: ""},
        },
        {
            "stars": wordings_for((50, 100, 200, 300, 400, 500), "It has {} stars.|Use {} stars."),
            "strength": wordings_for((1, 2, 3), "Set G to {}.|G is {}."),
            "colour": wordings_for(("white", "gold", "cyan", "pink"), "Draw in {}.|The stars are {}."),
        },
    ),
}
APP_LISTS = ("Its apps are {}.", "Include {}.")


def app_lists(apps: Sequence[str]) -> list[str]:
    """Return every sentence that lists these apps, in any order."""
    lists = [f"{', '.join(order[:-1])} and {order[-1]}" for order in permutations(apps)]
    return [wording.format(each) for wording in APP_LISTS for each in lists]


def describe(family: str, options: Options, rng: random.Random) -> str:
    """Write a prompt: an opening, then a sentence for each option, in random order."""
    parts = [rng.choice(wordings[options[name]].split("|")) for name, wordings in FAMILIES[family].options.items()]
    if "apps" in options:
        parts[parts.index("{apps}")] = rng.choice(app_lists(options["apps"]))
    rng.shuffle(parts)
    return " ".join([rng.choice(FAMILIES[family].openings.split("|")), *filter(None, parts)])


def read_description(prompt: str) -> tuple[str, Options]:
    """Return the family and options that a prompt states, or raise `UnknownDescription`."""
    opening, *sentences = re.split(r"(?<=\.) ", prompt)
    name = next((name for name, family in FAMILIES.items() if opening in family.openings.split("|")), None)
    if name is None:
        openings = (repr(family.openings.split("|")[0]) for family in FAMILIES.values())
        raise UnknownDescription(f"it must open like {' or '.join(openings)}")
    choices = FAMILIES[name].options
    meanings = {
        wording: (option, value)
        for option, values in choices.items()
        for value, wordings in values.items()
        for wording in (app_lists(value) if option == "apps" else wordings.split("|"))
    }
    options = {option: value for option, values in choices.items() for value, said in values.items() if not said}
    stated = set()
    for sentence in sentences:
        if not sentence or sentence not in meanings:
            raise UnknownDescription(f"no example has the wording or number in {sentence[:60]!r}")
        option, value = meanings[sentence]
        if option in stated:
            raise UnknownDescription(f"it gives the option {option!r} twice")
        stated.add(option)
        options[option] = value
    if missing := [option for option in choices if option not in options]:
        raise UnknownDescription(f"it does not give the option {missing[0]!r}")
    return name, options


@cache
def template(family: str) -> jinja2.Template:
    source = (Path(__file__).parent / "templates" / f"{family}.html.jinja").read_text(encoding="utf-8")
    return jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)


def write_page(family: str, options: Options) -> str:
    return template(family).render(options)
