import math
import random
from collections import Counter
from itertools import pairwise

import pytest
from dlm_helpers.bench.objectives import CONTESTANTS, planned_runs, stored_objectives
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, ttest_1samp

import dlm_helpers as dlm
from dlm_helpers.decoding.record import Draft
from dlm_helpers.measure import continuations, mean_interval, race, sample_quality, speed_table, wilson_interval
from dlm_helpers.measure.intervals import ratio_interval
from dlm_helpers.text import stdlib_corpus


@given(st.integers(1, 500), st.data())
def test_the_wilson_interval_agrees_with_scipy(total, data):
    right = data.draw(st.integers(0, total))
    assert wilson_interval(right, total)[1:] == pytest.approx(
        tuple(binomtest(right, total).proportion_ci(method="wilson"))
    )


@given(st.sampled_from([2, 3, 5, 30, 1000]), st.integers(0, 100))
def test_the_interval_for_a_mean_agrees_with_scipy(count, seed):
    rng = random.Random(seed)
    values = [rng.gauss(0, 1) for _ in range(count)]
    assert mean_interval(values)[1:] == pytest.approx(ttest_1samp(values, 0).confidence_interval(), rel=1e-3, abs=1e-4)


def output(tokens, passes, seconds):
    drafts = [Draft(0, (1,), seconds / 4), Draft(1, (), seconds / 2), Draft(tokens, (), seconds)]
    return dlm.Generation("é" * tokens, [1] * tokens, passes, seconds, "stop", drafts, None)


def recording(names, calls):
    return {name: lambda prompt, seed, name=name: calls.append(f"{name}{prompt}{seed}") or calls[-1] for name in names}


def test_a_race_warms_up_then_interleaves():
    entries = recording("ab", calls := [])
    assert race(entries, "xyz", seed=5, warm_up=1) == {"a": ["ax5", "ay6", "az7"], "b": ["bx5", "by6", "bz7"]}
    assert "".join(call[1] for call in calls) == "xxxxyyzz"


def test_no_entry_always_follows_the_same_rival():
    race(recording("abcd", calls := []), "x" * 400, warm_up=0)
    before_a = Counter(first[0] for first, second in pairwise(calls) if second[0] == "a")
    assert all(90 < before_a[rival] < 160 for rival in "bcd")


def test_a_turn_of_several_prompts_begins_with_an_untimed_answer():
    results = race(recording("ab", calls := []), "xyz", warm_up=0, turn=2)
    assert results == {"a": ["ax0", "ay1", "az2"], "b": ["bx0", "by1", "bz2"]}
    assert [call[1] for call in calls] == list("xxyxxyxzxz")
    assert len({call[0] for call in calls[:3]}) == 1


def test_the_speed_table_compares_tokens_per_second_round_by_round():
    results = {
        "slow": [output(10, 10, 1.0)] * 5,
        "fast": [output(20, 2, seconds) for seconds in (0.1, 0.2, 0.4, 0.5, 0.8)],
    }
    assert speed_table(results, "slow")["fast"] == {
        "speedup": pytest.approx((5, 2.5, 20)),
        "tokens_per_second": pytest.approx(50),
        "bytes_per_second": pytest.approx(100),
        "tokens_per_pass": 10,
        "seconds_to_first_text": pytest.approx(0.2),
    }


def test_the_stored_objectives_are_the_planned_runs_at_equal_compute():
    runs = stored_objectives()["runs"]
    assert sorted((run["name"], run["seed"], run["steps"]) for run in runs) == sorted(
        (name, recipe.seed, recipe.steps) for name, recipe in planned_runs()
    )
    assert all(math.isfinite(bits) for run in runs for _, bits in run["curve"])
    for measure in ("positions", "parameters"):
        values = [run[measure] for run in runs if run["name"] in CONTESTANTS]
        assert max(values) < 1.01 * min(values)


def test_sample_quality_tells_real_looped_shuffled_and_copied_text_apart():
    judge, corpus = dlm.load("python-ar", "cpu"), stdlib_corpus()
    prompts, real = zip(*continuations(corpus.validation, judge.tokenizer, 12), strict=True)
    kinds = {
        "real": real,
        "looped": ["\n        self.value = None" * 12] * 12,
        "shuffled": [" ".join(random.Random(0).sample(text.split(), len(text.split()))) for text in real],
        "copied": [text for _, text in continuations(corpus.train[:40], judge.tokenizer, 12)],
    }
    table = {kind: sample_quality(judge, prompts, texts, "\n".join(corpus.train)) for kind, texts in kinds.items()}
    highest = {column: max(table, key=lambda kind: table[kind][column][0]) for column in table["real"]}
    assert highest.pop("unique") != "looped" and table["looped"]["unique"][0] == 0 < table["real"]["unique"][0]
    assert highest == {"judge_bits_per_byte": "shuffled", "repeated": "looped", "copied": "copied"}
    assert table["looped"]["judge_bits_per_byte"][0] < table["real"]["judge_bits_per_byte"][0]


def test_a_ratios_interval_covers_the_truth_as_often_as_it_says():
    rng, covered = random.Random(0), 0
    for _ in range(300):
        passes = [rng.randint(10, 60) for _ in range(40)]
        _, low, high = ratio_interval([count * rng.uniform(1, 3) for count in passes], passes)
        covered += low < 2 < high
    assert 274 <= covered <= 295
