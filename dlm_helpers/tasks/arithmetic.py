"""The `arithmetic` task: a chain of dependent steps, an answer from 0 to 999, and a chain of thought.

The chain of thought works one column at a time, on values of three digits. A column is written as its carry (or
borrow) and then its digit, from the right: `347+129 (16,07,04)` makes 476. Division goes from the left, as each digit
of the quotient and its remainder: `476//4 (1r0,1r3,9r0)` makes 119. So each digit is a small lookup, at a position
that is known in advance.
"""

import hashlib
import operator
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .base import EFFORTS, Example, Task, require_example

FEWEST_STEPS = 3
MOST_STEPS = 6
LARGEST = 999
NAMES = "abcdefg"
REQUESTS = {
    "instant": " Give only the answer.",
    "low": " Show every second value.",
    "medium": " Show each value.",
    "high": " Show all working.",
}


def digits(value: int) -> list[int]:
    return [value // 100, value // 10 % 10, value % 10]


def bracketed(stages: Iterable[str]) -> str:
    return f" ({','.join(stages)})"


def column_working(totals: list[int]) -> str:
    """Write each column's carry and digit from the right, given the totals before carrying from the left."""
    stages = []
    carry = 0
    for total in reversed(totals):
        carry, digit = divmod(total + carry, 10)
        stages.append(f"{abs(carry)}{digit}")
    return bracketed(stages)


def long_division(x: int, y: int) -> str:
    stages = []
    left = 0
    for digit in digits(x):
        quotient, left = divmod(10 * left + digit, y)
        stages.append(f"{quotient}r{left}")
    return bracketed(stages)


def add(x: int, y: int) -> str:
    return f"{x:03}+{y:03}" + column_working([a + b for a, b in zip(digits(x), digits(y), strict=True)])


def subtract(x: int, y: int) -> str:
    return f"{x:03}-{y:03}" + column_working([a - b for a, b in zip(digits(x), digits(y), strict=True)])


def multiply(x: int, y: int) -> str:
    return f"{x:03}*{y}" + column_working([digit * y for digit in digits(x)])


def divide(x: int, y: int) -> str:
    return f"{x:03}//{y}" + long_division(x, y)


def remainder(x: int, y: int) -> str:
    return f"{x:03}%{y}" + long_division(x, y)


def digit_sum(x: int, _: int) -> str:
    return f"{x:03} summed" + bracketed(f"{total:02}" for total in accumulate(digits(x)))


def reverse(x: int, _: int) -> str:
    return f"{x:03} reversed"


def gap(x: int, y: int) -> str:
    return f"{x:03} vs {y:03}:" + subtract(max(x, y), min(x, y))


class Operation(NamedTuple):
    wordings: tuple[str, ...]  # templates over x, the previous value, and y
    apply: Callable[[int, int], int]
    reasoning: Callable[[int, int], str]  # writes the step's chain of thought
    constants: range | None  # None: y is an earlier value


OPERATIONS = (
    Operation(("{y} more than {x}", "the sum of {x} and {y}"), operator.add, add, range(11, 500)),
    Operation(("{y} less than {x}", "{x} minus {y}"), operator.sub, subtract, range(11, 500)),
    Operation(("{y} times {x}", "the product of {x} and {y}"), operator.mul, multiply, range(2, 10)),
    Operation(("{x} divided by {y}, rounded down",), operator.floordiv, divide, range(2, 10)),
    Operation(("the remainder when {x} is divided by {y}",), operator.mod, remainder, range(3, 10)),
    Operation(("the sum of the digits of {x}",), lambda x, _: sum(map(int, str(x))), digit_sum, range(1)),
    Operation(("{x} with its digits reversed",), lambda x, _: int(str(x)[::-1]), reverse, range(1)),
    Operation(("{x} plus {y}", "the sum of {x} and {y}"), operator.add, add, None),
    Operation(("the gap between {x} and {y}",), lambda x, y: abs(x - y), gap, None),
)
WEIGHTS = (3, 3, 6, 2, 1, 1, 1, 2, 2)  # products often overflow and are redrawn


@dataclass(frozen=True)
class Problem(Example):
    value: int
    workings: tuple[str, ...]  # the whole answer at each effort


def draw_problem(rng: random.Random) -> Problem:
    values = [rng.randint(10, LARGEST)]
    prompt = f"Let a be {values[0]}."
    lines = list[str]()
    count = rng.randint(FEWEST_STEPS, MOST_STEPS)
    while len(lines) < count:
        (operation,) = rng.choices(OPERATIONS, WEIGHTS)
        at = len(lines)
        earlier = rng.randrange(max(at, 1))
        y = rng.choice(operation.constants) if operation.constants else values[earlier]
        value = operation.apply(values[at], y)
        if 0 <= value <= LARGEST and value not in values and values[at] and (at or operation.constants):
            names = {"x": NAMES[at], "y": y if operation.constants else NAMES[earlier]}
            prompt += f" Let {NAMES[at + 1]} be {rng.choice(operation.wordings).format(**names)}."
            lines.append(f"{operation.reasoning(values[at], y)}, {NAMES[at + 1]}={value:03}\n")
            values.append(value)
        elif not values[at]:  # nothing interesting follows a zero
            return draw_problem(rng)
    short = [f"{name}={value:03}\n" for name, value in zip(NAMES[1:], values[1:], strict=False)]
    workings = tuple("".join(shown) + f"Answer: {values[-1]:03}" for shown in ([], short[1::2], short, lines))
    return Problem(f"{prompt} Find {NAMES[count]}.", workings[-1], values[-1], workings)


def split_of(prompt: str) -> str:
    """Return the split by the problem's numbers, so that a held-out one is not trained on in other words."""
    numbers = " ".join(re.findall(r"\d+", prompt))
    return {0: "test", 1: "validation"}.get(hashlib.sha256(numbers.encode()).digest()[0] % 10, "train")


def without_request(prompt: str) -> str:
    """Return the prompt without its closing request for a length of working."""
    prompt = " ".join(prompt.split())
    return next((prompt.removesuffix(request) for request in REQUESTS.values() if prompt.endswith(request)), prompt)


class Arithmetic(Task):
    name = "arithmetic"
    closed_language = True
    max_new_tokens = 208
    split_digits = True
    writes_working = True
    effort_levels = ((0.0, None), (0.5, None), (0.9, None), (0.99, 2))  # chosen on validation examples

    def draw(self, rng: random.Random, split: str) -> Problem:
        """Draw a problem. In training it asks for some length of working, two times in three for the longest."""
        while split_of((problem := draw_problem(rng)).prompt) != split:
            pass
        if split != "train":
            return problem
        (level,) = rng.choices(range(len(EFFORTS)), weights=(1, 1, 2, 8))
        prompt = problem.prompt + REQUESTS[EFFORTS[level]]
        return Problem(prompt, problem.workings[level], problem.value, problem.workings)

    def prepare(self, prompt: str, effort: str = "high") -> str:
        """End the prompt with this effort's request for working, unless it already has such a request."""
        prompt = " ".join(prompt.split())
        return prompt if without_request(prompt) != prompt else prompt + REQUESTS[effort]

    def check(self, example: Example, answer: str) -> bool:
        """Return whether the last line is `Answer: N`, or just N, for the right N. The working is not judged."""
        example = require_example(example, Problem)
        found = re.fullmatch(r"(?:Answer:)?\s*([0-9]{1,9})", answer.strip().rpartition("\n")[2].strip())
        return found is not None and int(found[1]) == example.value

    def unfamiliar(self, prompt: str) -> str | None:
        opening, *steps = re.split(r"(?<=\.) ", without_request(prompt))
        if not (first := re.fullmatch(r"Let a be ([1-9][0-9]{1,2})\.", opening)):
            return "it must open with 'Let a be N.', for N from 10 to 999"
        if not FEWEST_STEPS <= len(steps) - 1 <= MOST_STEPS or steps.pop() != f"Find {NAMES[len(steps)]}.":
            return f"it must have {FEWEST_STEPS} to {MOST_STEPS} steps named b, c and so on, and ask to find the last"
        values = [int(first[1])]
        for step in steps:
            if (value := value_of(step, values)) is None:
                return f"no example has the wording, names or constant in {step[:60]!r}"
            if not 0 <= value <= LARGEST:
                return f"{NAMES[len(values)]} is outside 0 to {LARGEST}"
            values.append(value)
        return None


def value_of(step: str, values: list[int]) -> int | None:
    """Return the value that a step defines from the earlier `values`, or None if no example has its wording."""
    at = len(values) - 1
    stated = [int(number) for number in re.findall(r"[0-9]{1,3}", step)[:1]] or [0]
    earlier = dict(zip(NAMES[:at], values, strict=False))
    for operation in OPERATIONS:
        operands = {str(y): y for y in stated if y in operation.constants} if operation.constants else earlier
        for name, y in operands.items():
            if step in (f"Let {NAMES[at + 1]} be {each.format(x=NAMES[at], y=name)}." for each in operation.wordings):
                return operation.apply(values[at], y)
    return None
