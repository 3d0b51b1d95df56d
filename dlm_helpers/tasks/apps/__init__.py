"""The `apps` task: from a description to a whole web page, in three families. A checker runs the page."""

import random
from dataclasses import dataclass, field

from ..base import Example, Task, require_example, split_by
from .blocks import check_blocks
from .desktop import check_desktop
from .families import FAMILIES, Options, UnknownDescription, describe, read_description, write_page
from .galaxy import check_galaxy
from .page import PageFault

__all__ = ["Apps", "PageExample"]

CHECKERS = {"blocks": check_blocks, "desktop": check_desktop, "galaxy": check_galaxy}


@dataclass(frozen=True, repr=False)
class PageExample(Example):
    family: str
    options: Options = field(hash=False)


def split_of(family: str, options: Options) -> str:
    """Return the split by the options that change the code, so no test page is a training page with new constants."""
    return split_by(" ".join([family, *(str(options[name]) for name in FAMILIES[family].structure)]))


class Apps(Task):
    name = "apps"
    closed_language = True
    max_new_tokens = 672
    sample_size = 600

    def draw(self, rng: random.Random, split: str) -> PageExample:
        family = rng.choice(list(FAMILIES))
        while True:
            options = {name: rng.choice(list(values)) for name, values in FAMILIES[family].options.items()}
            if split_of(family, options) == split:
                return PageExample(describe(family, options, rng), write_page(family, options), family, options)

    def example(self, prompt: str) -> PageExample:
        """Return the example for a description of your own. Raise `ValueError` if it is outside the language."""
        family, options = read_description(prompt)
        return PageExample(prompt, write_page(family, options), family, options)

    def fault(self, example: Example, answer: str) -> str | None:
        """Run the page, and return the first thing that it does wrong, or None."""
        example = require_example(example, PageExample)
        try:
            CHECKERS[example.family](answer, example.options)
        except PageFault as fault:
            return str(fault)
        return None

    def check(self, example: Example, answer: str) -> bool:
        return self.fault(example, answer) is None

    def unfamiliar(self, prompt: str) -> str | None:
        try:
            read_description(prompt)
        except UnknownDescription as error:
            return str(error)
        return None
