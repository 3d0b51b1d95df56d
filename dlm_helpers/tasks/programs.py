"""The `programs` task: from an English description to a Python function that chains 3-6 operations."""

import random
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from .base import Example, Task, require_example, split_by
from .operations import OPERATIONS, Operation
from .parsing import any_of, template_pattern
from .sandbox import run_function

Step = tuple[Operation, int | str | None]

FEWEST_STEPS = 3
MOST_STEPS = 6
VERBS = "clean tidy process prepare convert adjust filter select build make get update fix rank scan pack".split()
NOUNS = "data items values list input batch rows entries records results output report".split()
PARAMETERS = {
    "numbers": "numbers values scores prices ages counts data items nums xs weights points".split(),
    "words": "words names tokens labels tags lines data items keys terms".split(),
    "text": "text line sentence message title body note data".split(),
}
KINDS = {
    "numbers": ("a list of numbers", "a list of integers"),
    "words": ("a list of words", "a list of strings"),
    "text": ("a string", "a piece of text"),
}
OPENINGS = (
    "Write a function {name} that takes {kind} called {parameter}.",
    "Define {name}, whose argument {parameter} is {kind}.",
    "Given {kind} named {parameter}, write a function called {name}.",
    "I need a Python function {name} with one parameter, {parameter}, which is {kind}.",
    "The input {parameter} is {kind}. Name the function {name}.",
)
FIRST_LINKS = (" It should ", " First, ", " Please ")
LINKS = (", ", ", then ", "; ", ". Then ", ". Next, ", ". After that, ")
LAST_LINKS = (*LINKS, " and ", ", and finally ", ". Finally, ")


@dataclass(frozen=True, repr=False)
class ProgramExample(Example):
    name: str
    parameter: str
    kind: str
    steps: tuple[Step, ...]


def evaluate(steps: Sequence[Step], value: Any) -> Any:
    for operation, constant in steps:
        value = operation.apply(value, constant)
    return value


def split_of(steps: Sequence[Step]) -> str:
    """Return the split by the set of operations, so that training never has a test set, in any order."""
    return split_by(" ".join(sorted(operation.name for operation, _ in steps)))


@cache
def inputs(kind: str) -> list[Any]:
    """Return the inputs that a function is tested on. The longest list has every number that is near a constant."""
    rng = random.Random(kind)
    sizes = (30, 40, 25, 0, 1, 3, 8, 12, 20, 60)
    if kind == "numbers":
        return [*(rng.choices(range(-40, 140), k=size) for size in sizes), rng.sample(range(-110, 210), 320)]
    letters = string.ascii_lowercase * 3 + string.ascii_uppercase
    words = ["".join(rng.choices(letters, k=rng.randint(1, 13))) for _ in range(80)]
    lists = [rng.choices(words, k=size) for size in (*sizes, 150)]
    return lists if kind == "words" else [f"  {' '.join(chosen)} " for chosen in lists]


def depends_on_input(steps: Sequence[Step], kind: str) -> bool:
    """Return whether a chain's outputs are non-empty and vary. If not, a wrong program could pass for it."""
    outputs = [evaluate(steps, value) for value in inputs(kind)[:3]]
    return all(outputs) and outputs.count(outputs[0]) < len(outputs)


@cache
def operations_on(kind: str) -> list[Operation]:
    return [op for op in OPERATIONS if op.takes == kind or (op.takes == "list" and kind != "text")]


def draw_steps(rng: random.Random, kind: str, count: int) -> tuple[Step, ...]:
    """Draw a chain of `count` different operations, each of which takes what the one before it gives."""
    steps: list[Step] = []
    current = kind
    while len(steps) < count:
        used = {operation.name for operation, _ in steps}
        is_last = len(steps) == count - 1
        choices = [op for op in operations_on(current) if op.name not in used and (is_last or op.gives != "number")]
        if not choices:
            return draw_steps(rng, kind, count)
        operation = rng.choice(choices)
        steps.append((operation, rng.choice(operation.constants)))
        current = current if operation.gives == "list" else operation.gives
    return tuple(steps)


def describe(rng: random.Random, name: str, parameter: str, kind: str, steps: Sequence[Step]) -> str:
    prompt = rng.choice(OPENINGS).format(name=name, parameter=parameter, kind=rng.choice(KINDS[kind]))
    for links, (operation, constant) in zip([FIRST_LINKS, *[LINKS] * (len(steps) - 2), LAST_LINKS], steps, strict=True):
        prompt += rng.choice(links) + rng.choice(operation.wordings.split("|")).format(c=constant)
    return prompt + "."


def write_code(name: str, parameter: str, steps: Sequence[Step]) -> str:
    lines = [f"def {name}({parameter}):"]
    for index, (operation, constant) in enumerate(steps):
        lines.append("result = " + operation.code.format(v="result" if index else parameter, c=constant))
    return "\n    ".join([*lines, "return result"])


@cache
def opening_pattern(kind: str) -> re.Pattern[str]:
    """Return the pattern of a prompt's first sentence, for one kind of input."""
    name = f"{any_of(VERBS)}(?:_{any_of(NOUNS)})?"
    opening = template_pattern(OPENINGS, name=name, parameter=any_of(PARAMETERS[kind]), kind=any_of(KINDS[kind]))
    return re.compile(f"{opening}(?={any_of(FIRST_LINKS)})")


@cache
def step_pattern(operation: Operation) -> re.Pattern[str]:
    """Return the pattern of an operation's wordings, with the link before it."""
    wording = template_pattern(operation.wordings.split("|"), c=any_of(operation.constants))
    return re.compile(f"{any_of(FIRST_LINKS + LAST_LINKS)}{wording}(?=[,;.]| and |$)")


class Programs(Task):
    name = "programs"
    closed_language = True
    max_new_tokens = 144

    def draw(self, rng: random.Random, split: str) -> ProgramExample:
        kind = rng.choices(list(KINDS), weights=(5, 3, 2))[0]
        count = rng.randint(FEWEST_STEPS, MOST_STEPS)
        steps = draw_steps(rng, kind, count)
        while split_of(steps) != split or not depends_on_input(steps, kind):
            steps = draw_steps(rng, kind, count)
        name = rng.choice(VERBS) + (f"_{rng.choice(NOUNS)}" if rng.random() < 0.7 else "")
        parameter = rng.choice(PARAMETERS[kind])
        prompt = describe(rng, name, parameter, kind, steps)
        answer = write_code(name, parameter, steps)
        return ProgramExample(prompt, answer, name, parameter, kind, steps)

    def check(self, example: Example, answer: str) -> bool:
        """Return whether `answer` defines the function and parameter asked for, and is right on every input."""
        example = require_example(example, ProgramExample)
        values = inputs(example.kind)
        outcome = run_function(answer, example.name, [{example.parameter: value} for value in values])
        return outcome.reprs == [repr(evaluate(example.steps, value)) for value in values]

    def unfamiliar(self, prompt: str) -> str | None:
        opened = [(kind, match.end()) for kind in KINDS if (match := opening_pattern(kind).match(prompt))]
        if not opened:
            return "its opening has a wording, a function name or a parameter name that no example has"
        kind, position = opened[0]
        count = 0
        while prompt[position:] != ".":
            found = [(match.end(), op) for op in OPERATIONS if (match := step_pattern(op).match(prompt, position))]
            if not found and (rest := prompt[position:].lstrip(",;. ")):
                return f"no example has the wording or constant in {rest[:60]!r}"
            if not found:
                return "it must end in one full stop"
            end, operation = max(found, key=lambda pair: pair[0])
            if kind == "number" or operation not in operations_on(kind):
                return f"no example applies {prompt[position:end].lstrip(',;. ')!r} to this kind of value ({kind})"
            position = end
            count += 1
            kind = kind if operation.gives == "list" else operation.gives
        if not FEWEST_STEPS <= count <= MOST_STEPS:
            return f"it has {count} steps, and the examples have {FEWEST_STEPS} to {MOST_STEPS}"
        return None
