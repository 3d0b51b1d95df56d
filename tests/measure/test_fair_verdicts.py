"""A comparison scores nothing that was trained on, and says only what its numbers bear out."""

import pytest
import torch
from helpers import PROSE

import dlm_helpers as dlm
from dlm_helpers.diffusion import shuffles
from dlm_helpers.measure import score_rule
from dlm_helpers.measure.evaluation import Evaluation
from dlm_helpers.measure.held_out import HeldOut
from dlm_helpers.measure.verdict import advice, not_learned

OLD, OTHER, NEW = (
    [{"prompt": f"{word} {n}", "answer": str(n % 7)} for n in range(120)] for word in ("old", "other", "new")
)
SMALL = {"steps": 1, "progress": False, "device": "cpu"}


def prompts_scored(model, data):
    return {case.prompt.split()[0] for case in Evaluation([model], data, None, 200, 0).cases}


def test_no_prompt_that_any_earlier_run_trained_on_is_scored(tmp_path):
    own_splits = dlm.Data(OLD, validation=OTHER[:10], test=OTHER[10:20])
    dlm.train(own_splits, objective="ar", size="nano", out=tmp_path / "first", **SMALL)
    second = dlm.train(OTHER, start=tmp_path / "first", out=tmp_path / "second", **SMALL)
    assert prompts_scored(second, dlm.Data(OTHER, test=OLD[:40] + NEW[:10])) == {"new"}
    with pytest.raises(ValueError, match="trained on all the test cases"):
        prompts_scored(second, dlm.Data(OTHER, test=OLD[:40]))

    (tmp_path / "first" / "resume.safetensors").unlink()  # so only the data shows what it was trained on
    assert prompts_scored(dlm.load(tmp_path / "first", "cpu"), dlm.Data(OLD, test=OLD[:40] + NEW[:10])) == {"new"}


def test_text_is_learned_only_if_the_whole_interval_beats_a_compressor_that_saw_the_training_text():
    results = {"measures": [], "compressed_bits_per_byte": 4.0, "from_scratch": True}
    assert not_learned(results | {"rows": {"a": {"bits_per_byte": (3.67, 0.0, 7.91)}}})
    assert not not_learned(results | {"rows": {"a": {"bits_per_byte": (3.67, 3.5, 3.9)}}})
    cold, primed = (
        HeldOut([], [PROSE[-500:]], primer=primer).compressed_bits_per_byte() for primer in ("", PROSE[:-500])
    )
    assert primed < 0.7 * cold


def test_a_run_that_sees_little_of_its_data_says_so_early_and_in_its_verdict(tmp_path, capsys):
    model = dlm.train(OLD, objective="ar", size="nano", batch_size=2, steps=9, out=tmp_path, device="cpu")
    share = 18 / model.training["data"]["pairs_by_split"][0]
    assert f"will see about {share:.0%} of the pairs" in capsys.readouterr().err
    assert model.training["epochs"] == pytest.approx(share)
    assert "It saw 1% of the pairs, and one epoch would take about 300 minutes" in advice(
        {"epochs": 0.01, "minutes": 3}
    )


def test_speed_is_the_ratio_of_the_bytes_a_second_and_three_answers_are_shown(tmp_path):
    model = dlm.train(OLD, objective="ar", size="nano", out=tmp_path, **SMALL)
    report = dlm.compare(model, dlm.Data(OLD, test=NEW[:6]), batch_sizes=())
    baseline, *others = report.results["rows"].values()
    assert [row["speedup"][0] for row in others] == pytest.approx(
        [row["bytes_per_second"] / baseline["bytes_per_second"] for row in others]
    )
    assert len(report.results["answers"]) == 3 and "| Prompt" in str(report)


def test_a_rule_that_keeps_state_is_refused():
    passes = []

    def growing(logits, masked, progress, generator):
        passes.append(1)
        return masked & (torch.arange(masked.shape[1]) < len(passes))

    with pytest.raises(ValueError, match="keeps state"):
        score_rule(growing, shuffles(3))
