from collections import Counter
from dataclasses import replace

import pytest

import dlm_helpers as dlm
from dlm_helpers.tasks import returns
from dlm_helpers.tasks.returns import Case
from dlm_helpers.tasks.support import ReturnExample, StepsExample
from dlm_helpers.tasks.troubleshooting import fault_in_steps, reading_grade, syllables, write_steps

TASK = dlm.task("support")
TRAIN, TEST = TASK.examples(1500, "train"), TASK.examples(200, "test")
CASE = Case(45, True, True, True, "lamp", 45, True, "unwanted")


def talks(examples):
    return [example for example in examples if isinstance(example, ReturnExample)]


@pytest.mark.parametrize(
    ("facts", "decision"),
    [
        ({}, "accept"),
        ({"days": 46}, "refuse"),
        ({"days": 46, "receipt": False, "condition": "faulty"}, "accept"),
        ({"days": 46, "condition": "faulty", "takes_faulty": False}, "refuse"),
        ({"condition": "sale"}, "refuse"),
        ({"condition": "sale", "sale_is_final": False}, "accept"),
        ({"receipt": False}, "refuse"),
        ({"receipt": False, "needs_receipt": False}, "accept"),
        ({"receipt": None}, "ask"),
        ({"receipt": None, "days": 46}, "refuse"),
        ({"days": None}, "ask"),
        ({"days": None, "receipt": False}, "refuse"),
    ],
)
def test_the_policy(facts, decision):
    assert replace(CASE, **facts).decision == decision


def test_the_agent_asks_just_when_a_missing_fact_could_change_the_decision():
    for case in {example.case for example in talks(TRAIN)}:
        days = (2, 99) if case.days is None else (case.days,)
        receipts = (True, False) if case.receipt is None else (case.receipt,)
        possible = {replace(case, days=d, receipt=r).decision for d in days for r in receipts}
        assert case.decision == ("ask" if len(possible) > 1 else possible.pop())


def test_answers_pass_and_prompts_are_familiar():
    assert all(TASK.check(each, each.answer) and TASK.unfamiliar(each.prompt) is None for each in TRAIN + TEST)


def test_pairs_differ_in_one_fact_and_neither_answer_passes_for_the_other():
    for first, second in zip(TEST[::2], TEST[1::2], strict=True):
        assert not TASK.check(first, second.answer) and not TASK.check(second, first.answer)
        if isinstance(first, ReturnExample):
            assert sum(value != vars(second.case)[name] for name, value in vars(first.case).items()) == 1


def test_decisions_are_balanced_and_held_out_cases_are_new():
    for examples, slack in ((talks(TRAIN), 0.03), (talks(TEST), 0.08)):
        counts = Counter(example.case.decision for example in examples)
        assert all(abs(counts[decision] / len(examples) - 1 / 3) < slack for decision in returns.DECISIONS)
    trained, tested = ({replace(each.case, item="") for each in talks(split)} for split in (TRAIN, TEST))
    lists = [
        {each.answer for each in split if isinstance(each, StepsExample) and each.count > 4} for split in (TRAIN, TEST)
    ]
    assert not trained & tested and lists[1] - lists[0]


@pytest.mark.parametrize("split", ["validation", "test"])
def test_no_held_out_talk_has_already_stated_its_decision(split):
    longer = [each for each in talks(TASK.examples(400, split)) if "Agent:" in each.prompt]
    assert len(longer) > 20
    for example in longer:
        earlier = [turn.partition("\n")[0] for turn in example.prompt.split("Agent: ")[1:]]
        assert not any(returns.is_right(example.case, reply) for reply in earlier)


@pytest.mark.parametrize("name", ["programs", "apps", "support", "arithmetic", "story", "sudoku6"])
def test_no_test_prompt_contains_its_answer(name):
    assert not any(example.answer.strip() in example.prompt for example in dlm.task(name).examples(40))


def test_repeating_the_agents_last_reply_is_not_enough():
    longer = [each for each in talks(TRAIN) if "Agent:" in each.prompt and not each.as_json]
    copies = [TASK.check(each, each.prompt.rpartition("Agent: ")[2].partition("\n")[0]) for each in longer]
    assert 0.5 < sum(copies) / len(copies) < 0.8


@pytest.mark.parametrize(
    ("facts", "reply", "right"),
    [
        ({}, "Of course, we will refund you.", True),
        ({}, "I can take it back. I cannot take it back.", False),
        ({}, "It has been 44 days, so I can take it back.", False),
        ({}, "Thank you.", False),
        ({}, "I can take the rug back.", False),
        ({"days": 47}, "Sale items are final, so I cannot take the lamp back.", False),
        ({"days": 47}, "It has been 45 days and our limit is 47 days, so I cannot take the lamp back.", False),
        ({"receipt": False}, "It has been 45 days and our limit is 45 days, so I cannot take the lamp back.", False),
        ({"days": 50}, "Sorry, I can't accept that after 45 days.", True),
        ({"days": None}, "How long have you had it?", True),
        ({"days": None}, "Do you have the receipt?", False),
        ({"days": None}, "When was it, and do you have the receipt?", False),
        ({"days": None}, "How are you?", False),
    ],
)
def test_a_reply_is_judged_by_what_it_decides(facts, reply, right):
    assert returns.is_right(replace(CASE, **facts), reply) == right


STEPS = write_steps("phone", "is very slow", 4)
HARD = "1. Investigate whether unnecessary applications consume considerable electricity.\n2. Communicate immediately."


@pytest.mark.parametrize(
    ("text", "count", "fault"),
    [
        (STEPS, 5, "4 steps, not 5"),
        (STEPS.replace("3.", "4."), 4, "not numbered"),
        (f"Here you go:\n{STEPS}", 4, "not numbered"),
        (STEPS.replace("Throw out old files.", "Turn the phone off and on."), 4, "repeats"),
        (STEPS.replace("old files", "the Cache"), 4, "jargon 'Cache'"),
        (HARD, 2, "reading grade"),
        ("", 3, "0 steps"),
    ],
)
def test_wrong_steps_fail_for_their_reason(text, count, fault):
    assert fault in fault_in_steps(text, count)


def test_reading_grade_is_flesch_kincaids():
    words = {"plugged": 1, "table": 2, "files": 1, "pages": 2, "wanted": 2, "the": 1, "password": 2, "computer": 3}
    assert {word: syllables(word) for word in words} == words
    assert reading_grade("The cat sat. The printer is on.") == pytest.approx(0.39 * 7 / 2 + 11.8 * 8 / 7 - 15.59)


def test_an_unfamiliar_prompt_is_explained():
    assert "365" in TASK.unfamiliar("Policy: Returns are allowed within 365 days.\nCustomer: Can I return my rug?")
    assert "'Policy:' line" in TASK.unfamiliar("Can I return my rug?")
