import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlm_helpers as dlm
from dlm_helpers.tasks import arithmetic as working

TASK = dlm.task("arithmetic")
AS_PYTHON = {
    r"(\w+) more than (\w)|the sum of (\w) and (\w+)|(\w) plus (\w)": "{} + {}",
    r"(\w+) less than (\w)": "-{} + {}",
    r"(\w) minus (\w+)": "{} - {}",
    r"(\w) times (\w)|the product of (\w) and (\w)": "{} * {}",
    r"(\w) divided by (\w), rounded down": "{} // {}",
    r"the remainder when (\w) is divided by (\w)": "{} % {}",
    r"the sum of the digits of (\w)": "{0} // 100 + {0} // 10 % 10 + {0} % 10",
    r"(\w) with its digits reversed": "int(''.join(reversed(str({}))))",
    r"the gap between (\w) and (\w)": "max({0} - {1}, {1} - {0})",
    r"(\d+)": "{}",
}


def values_in(prompt):
    """A second reading of the English."""
    values = {}
    for name, words in re.findall(r"Let (\w) be ([^.]+)\.", prompt):
        ((match, code),) = [(match, code) for form, code in AS_PYTHON.items() if (match := re.fullmatch(form, words))]
        values[name] = eval(code.format(*filter(None, match.groups())), {}, values)
    return values


@given(st.integers(0, 10**6))
def test_every_written_value_follows_from_the_prompt(seed):
    (example,) = TASK.examples(1, "test", seed)
    values = values_in(example.prompt)
    assert 3 <= len(values) - 1 <= 6 and all(0 <= value <= 999 for value in values.values())
    assert example.value == values[example.prompt[-2]] and TASK.unfamiliar(example.prompt) is None
    assert [len(text) for text in example.workings] == sorted({len(text) for text in example.workings})
    for text in example.workings:
        assert TASK.check(example, text)
        assert all(values[line[-5]] == int(line[-3:]) for line in text.splitlines()[:-1])


@given(st.integers(0, 10**6))
def test_the_columns_of_each_step_spell_its_value(seed):
    (example,) = TASK.examples(1, "test", seed)
    for line in [line for line in example.answer.splitlines()[:-1] if "reversed" not in line]:
        stages = re.search(r"\((.*)\)", line)[1].split(",")
        if "summed" in line or "%" in line:
            spelled = stages[-1].rpartition("r")[2]
        else:
            spelled = "".join([stage[0] for stage in stages] if "//" in line else [stage[1] for stage in stages[::-1]])
        assert int(spelled) == int(line[-3:])


def test_carries_and_borrows_are_written():
    assert working.add(347, 129) == "347+129 (16,07,04)" and working.multiply(119, 7) == "119*7 (63,13,08)"
    assert working.gap(16, 907) == "016 vs 907:907-016 (01,19,08)"


def test_the_checker_reads_only_the_final_answer():
    (example,) = TASK.examples(1)
    right = example.value
    assert TASK.check(example, f"nonsense\nAnswer: {right}\n")
    for wrong in (
        "",
        f"Answer: {right + 1}",
        f"Answer: {right}0",
        f"Answer: -{right}",
        f"Answer: {right}\nAnswer: 1000",
    ):
        assert not TASK.check(example, wrong)


def test_no_held_out_problem_is_trained_on_in_any_wording():
    trained, held_out = (
        {tuple(re.findall(r"\d+", example.prompt)) for example in TASK.examples(3000, split)}
        for split in ("train", "test")
    )
    assert not trained & held_out


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("What is 2 + 2?", "must open with"),
        ("Let a be 10. Let b be 2 times a. Find b.", "3 to 6 steps"),
        ("Let a be 10. Let b be a squared. Let c be 2 times b. Let d be 2 times c. Find d.", "a squared"),
        ("Let a be 900. Let b be 2 times a. Let c be 2 times b. Let d be 2 times c. Find d.", "b is outside"),
    ],
)
def test_an_unfamiliar_problem_is_explained(prompt, cause):
    assert cause in TASK.unfamiliar(prompt)
