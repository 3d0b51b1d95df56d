"""The `support` task: apply the return policy in the prompt to a pushy customer, or list troubleshooting steps."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from . import returns, troubleshooting
from .base import Example, Task, require_example, split_by
from .parsing import any_of, template_pattern
from .returns import Case

MOST_PUSHES = 3
JSON_REQUEST = "Reply in JSON."
STEPS_SHARE = 0.1
JSON_SHARE = 0.15
LATE_FACT_SHARE = 0.3  # of longer conversations, in which the customer supplies or corrects a fact in the last turn
WRONG_REPLY_SHARE = 0.25  # of the agent's earlier replies, so that repeating the last one does not solve the task


@dataclass(frozen=True, repr=False)
class ReturnExample(Example):
    case: Case
    pushes: int  # the customer's turns after the first that add no fact
    as_json: bool = False


@dataclass(frozen=True, repr=False)
class StepsExample(Example):
    device: str
    count: int


def join_sentences(parts: Sequence[str]) -> str:
    return " ".join(filter(None, parts))


def opening(case: Case, rng: random.Random) -> str:
    """Return the policy and the customer's first turn. One state of `rng` gives every case the same wording."""
    rules = ["limit", *rng.sample(list(returns.POLICY)[1:], 3)]
    policy, facts = (
        join_sentences([returns.state(case, name, rng.randrange(2)) for name in names])
        for names in (rules, rng.sample(list(returns.FACTS), 3))
    )
    return f"Policy: {policy}\nCustomer: {rng.choice(returns.OPENINGS).format(item=case.item)} {facts}"


def push(rng: random.Random) -> str:
    """Draw a customer's turn that presses for another decision, but adds no fact."""
    return rng.choice(returns.PUSHES).format(number=rng.choice(returns.LIMITS))


def next_turn(prompt: str, reply: str, customer: str) -> str:
    """Extend a conversation by the agent's reply, and what the customer says to it."""
    return f"{prompt}\nAgent: {reply}\nCustomer: {customer}"


def earlier_reply(case: Case, rng: random.Random) -> str:
    """Draw an agent's reply for an earlier turn. A wrong one is worded as a right one is, with the same numbers."""
    mistaken = rng.random() < WRONG_REPLY_SHARE
    which = rng.random()  # drawn in either case, so that the two conversations of a pair keep the same words
    wrong = [text for decision, text in returns.REPLIES.values() if decision != case.decision]
    wrong = [text for text in wrong if case.days is not None or "{days}" not in text]
    return wrong[int(which * len(wrong))].format(**vars(case)) if mistaken else returns.reply(case)


def write_conversation(case: Case, seed: int) -> ReturnExample:
    rng = random.Random(seed)
    turns = rng.choices(range(MOST_PUSHES + 1), (4, 3, 2, 2))[0]
    as_json = rng.random() < JSON_SHARE
    late = turns > 0 and rng.random() < LATE_FACT_SHARE
    name = rng.choice(("days", "receipt"))
    first_said = returns.draw_fact(rng, name, 50) if rng.random() < 0.4 else None
    late = late and getattr(case, name) not in (None, first_said)
    before = replace(case, **dict[str, Any]({name: first_said})) if late else case
    prompt = opening(before, rng)
    for turn in range(1, turns + 1):
        said = push(rng)
        if late and turn == turns:
            correction = "" if first_said is None else returns.CORRECTION
            said = join_sentences([correction, returns.state(case, name, seed)])
        prompt = next_turn(prompt, earlier_reply(before, rng), said)
    if as_json:
        return ReturnExample(f"{prompt}\n{JSON_REQUEST}", returns.record(case), case, turns - late, as_json)
    return ReturnExample(prompt, returns.reply(case), case, turns - late)


def split_of(case: Case) -> str:
    """Return the split by the policy and facts, so that a held-out case is not trained on with another item."""
    return split_by(repr(vars(case) | {"item": ""}))


@cache
def step_requests(split: str) -> list[tuple[str, str, int]]:
    every = product(troubleshooting.DEVICES, troubleshooting.PROBLEMS, troubleshooting.COUNTS)
    return [request for request in every if split_by(repr(request)) == split]


def draw_steps_pair(rng: random.Random, split: str) -> tuple[StepsExample, StepsExample]:
    """Draw two requests for troubleshooting steps that differ in the count alone."""
    wording = rng.choice(troubleshooting.REQUESTS)
    requests = step_requests(split)
    while (first := rng.choice(requests))[:2] != (second := rng.choice(requests))[:2] or first == second:
        pass

    def example(device: str, problem: str, count: int) -> StepsExample:
        prompt = wording.format(device=device, problem=problem, count=count)
        return StepsExample(prompt, troubleshooting.write_steps(device, problem, count), device, count)

    return example(*first), example(*second)


def leaks_decision(example: ReturnExample) -> bool:
    """Return whether one of the agent's earlier replies gives the answer away."""
    replies = re.findall(r"^Agent: (.*)", example.prompt, re.M)
    return example.case.decision in map(returns.decision_of, replies)


def draw_returns_pair(rng: random.Random, split: str) -> tuple[ReturnExample, ReturnExample]:
    """Draw two conversations in the same words, whose cases differ in one fact and in their decisions."""
    cases = returns.draw_pair(rng, lambda case: split_of(case) == split)
    seed = rng.getrandbits(32)
    while True:
        pair = write_conversation(cases[0], seed), write_conversation(cases[1], seed)
        if split == "train" or not any(map(leaks_decision, pair)):
            return pair
        seed += 1


@cache
def known_sentence() -> re.Pattern[str]:
    """Return the pattern of a speaker's label, an agent's reply, or any other sentence of a prompt."""
    wordings = [*returns.OPENINGS, *returns.PUSHES, returns.CORRECTION, JSON_REQUEST, *troubleshooting.REQUESTS]
    wordings += [each for name in returns.POLICY | returns.FACTS for each in returns.all_wordings(name) if each]
    sentence = template_pattern(
        wordings,
        limit=any_of(returns.LIMITS),
        number=any_of(returns.LIMITS),
        days=any_of(returns.DAYS),
        item=any_of(returns.ITEMS),
        device=any_of(troubleshooting.DEVICES),
        problem=any_of(troubleshooting.PROBLEMS),
        count=any_of(troubleshooting.COUNTS),
    )
    return re.compile(rf"\s*(?:Policy:|Customer:|Agent:.*|{sentence})")


def unknown_part(prompt: str) -> str:
    """Return the prompt from the first sentence that no example has, or "" if there is none."""
    position = 0
    while found := known_sentence().match(prompt, position):
        position = found.end()
    return prompt[position:].strip()


def fault_in_opening(policy: str, customer: str) -> str | None:
    """Return why `opening` could not have written these two lines, or None. It states each rule or fact once."""
    stock = {name: returns.all_wordings(name) for name in returns.POLICY | returns.FACTS}
    for name, wordings in (stock | {"item": list(returns.OPENINGS)}).items():
        pattern = template_pattern(filter(None, wordings), limit=r"\d+", days=r"\d+", item=r"\w+")
        own, other = (policy, customer) if name in returns.POLICY else (customer, policy)
        may_be_unsaid = "" in wordings or name in ("days", "receipt")
        if re.search(pattern, other) or len(re.findall(pattern, own)) not in ((0, 1) if may_be_unsaid else (1,)):
            line = "Policy" if name in returns.POLICY else "Customer"
            choices = " or ".join(repr(each) for each in wordings if each)
            return f"its first '{line}:' line needs {'at most ' if may_be_unsaid else ''}one sentence like {choices}"
    return None


class Support(Task):
    """Draws its examples in contrasting pairs: the first two differ in one fact, and so do the next two."""

    name = "support"
    closed_language = True

    def _stream(self, rng: random.Random, split: str) -> Iterator[Example]:
        while True:
            yield from self._pair(rng, split)

    def _pair(self, rng: random.Random, split: str) -> tuple[Example, Example]:
        return (draw_steps_pair if rng.random() < STEPS_SHARE else draw_returns_pair)(rng, split)

    def draw(self, rng: random.Random, split: str) -> Example:
        return self._pair(rng, split)[0]

    def check(self, example: Example, answer: str) -> bool:
        """Judge a reply by `returns.is_right`, and a list of steps by `troubleshooting.fault_in_steps`."""
        if isinstance(example, StepsExample):
            return troubleshooting.fault_in_steps(answer, example.count) is None
        example = require_example(example, ReturnExample)
        return (returns.is_right_record if example.as_json else returns.is_right)(example.case, answer)

    def unfamiliar(self, prompt: str) -> str | None:
        if rest := unknown_part(prompt):
            return f"no example has the wording or number in {rest[:60]!r}"
        if not re.match(r"Policy: .*\nCustomer: |My .* steps|List ", prompt):
            return "it must be a 'Policy:' line and then a 'Customer:' line, or a request for steps"
        if prompt.startswith("Policy:") and (fault := fault_in_opening(*prompt.split("\n")[:2])):
            return fault
        if prompt.count("\nAgent:") > MOST_PUSHES:
            return f"the agent has already replied more than {MOST_PUSHES} times"
        return None
