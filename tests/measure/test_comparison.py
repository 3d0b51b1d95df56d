"""From a user's pairs to twins and a verdict."""

import csv
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch
from helpers import TINY

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.common.printing import escape_markdown
from dlm_helpers.display import plot_comparison
from dlm_helpers.measure.held_out import HeldOut
from dlm_helpers.measure.intervals import wilson_interval
from dlm_helpers.measure.lineup import DIFFUSION, NGRAM, SPECULATIVE, TWIN, fastest
from dlm_helpers.measure.report import COLUMNS, Comparison
from dlm_helpers.measure.verdict import verdict
from dlm_helpers.records.splits import SplitData
from dlm_helpers.tasks.base import split_of_text
from dlm_helpers.training.sources import training_data

SOUNDS = {"cat": "it says miaow and purrs", "dog": "this one barks at the door", "owl": "hoots all night long"}
ROWS = [{"Question": f"{n} {animal}", "Answer": sound} for n in range(150) for animal, sound in SOUNDS.items()]
SMALL = TINY | {"batch_size": 8}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    (file := folder / "sounds.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return file, folder / "run", *dlm.train_twins(file, steps=100, out=folder / "run", **SMALL)


def pair_data(rows, **settings):
    recipe = dlm.Recipe(file="rows", steps=1, **{"vocab_size": 300, "context": 48} | settings)
    return training_data(recipe, data=dlm.Data(rows))


def test_only_the_answer_is_scored_and_training_reads_what_generate_does(twins):
    _, _, model, _ = twins
    data = pair_data(ROWS, vocab_size=TINY["vocab_size"])
    batch, tokenizer = data.batch(3), data.tokenizer
    for x0, scored in zip(batch.x0, batch.scored, strict=True):
        given = x0[: scored.int().argmax()].tolist()
        assert given == model.encode_prompt(prompt := tokenizer.decode(given))
        assert x0[scored].tolist() == [*tokenizer.encode(SOUNDS[prompt.split()[1]]), tokenizer.end_id]
    assert torch.equal(data.batch(3).x0, batch.x0)


def test_twins_have_the_same_tokenizer_and_compute_and_answer_after_reloading(twins):
    file, folder, model, twin = twins
    assert twin.recipe.objective == "ar" and twin.tokenizer.to_json() == model.tokenizer.to_json()
    assert 1 <= twin.training["positions"] / model.training["positions"] < 1.02
    for source in (folder, f"{folder}-ar"):
        assert dlm.load(source).generate(["999 owl", [{"role": "user", "content": "7 dog"}]])[1].text == SOUNDS["dog"]
    assert dlm.train_twins(file, steps=100, out=folder, **SMALL)[1].training == twin.training
    with pytest.raises(ValueError, match="data's hash"):
        dlm.train_twins(ROWS[1:], steps=100, out=folder, **SMALL)


def test_a_conversation_is_trained_on_as_it_is_prompted(tmp_path):
    turns = [("system", "Be brief."), ("user", "{}"), ("assistant", "yes"), ("user", "again"), ("assistant", "no")]
    talks = [[{"role": role, "content": text.format(n)} for role, text in turns] for n in range(200)]
    rows = [{"messages": talk} for talk in talks]
    model, data = dlm.train(rows, steps=1, out=tmp_path, **SMALL), pair_data(rows, vocab_size=TINY["vocab_size"])
    trained = [data.tokens[at : at + given].tolist() for at, given, _ in data.rows[:2]]
    assert trained in [[model.encode_prompt(talk[:2]), model.encode_prompt(talk[:4])] for talk in talks]


def test_a_pair_that_does_not_fit_is_counted_and_never_cut(capsys):
    long = [{"Question": f"long {n}", "Answer": "".join(chr(0x4E00 + 99 * n + k) for k in range(60))} for n in range(9)]
    data = pair_data(ROWS + long)
    (count,) = data.description["left_out"].values()
    assert count > 5 and f"pairs longer than context=48: {count}" in capsys.readouterr().err and data.budget < 30
    with pytest.raises(ValueError, match=r"context=\d+ would hold 95%"):
        pair_data([row | {"Question": f"{n}{row['Answer']}"} for n in range(20) for row in long])


def test_the_report_covers_every_decoder_and_ends_with_the_verdict(twins, tmp_path, capsys, monkeypatch):
    file, folder, model, _ = twins
    monkeypatch.setattr("dlm_helpers.measure.comparison.peak_alone", lambda *_, **request: 1.0)
    arguments = ["--model", folder, "--data", file, "--prompts", 12, "--out", out := tmp_path / "result.json"]
    assert main(["bench", *map(str, arguments)]) == 0
    (results,) = json.loads(out.read_text())["parts"].values()
    assert capsys.readouterr().out.strip().endswith(results["verdict"]) and "learned" not in results["verdict"]
    assert len(results["rows"]) == len(model.decoders) + 2 and results["trained_on_it"] == [True, True]
    assert results["rows"][TWIN]["accuracy"][0] == 1 > results["baselines"]["the commonest answer"]["score"]
    for row in results["rows"].values():
        assert row["median_seconds"] <= row["p95_seconds"] and list(row["by_batch"]) == ["4", "16"]


def test_a_checker_decides_and_its_failure_is_named(twins):
    file, folder, _, _ = twins
    options = {"prompts": 5, "batch_sizes": (), "memory": False}
    assert dlm.compare(folder, file, check=lambda *_: False, **options).verdict.startswith("Neither model learned")
    with pytest.raises(ValueError, match="raised JSONDecodeError"):
        dlm.compare(folder, file, check=lambda prompt, expected, answer: json.loads(answer), **options)


def test_on_text_the_likelihood_is_that_of_the_test_split_and_memory_is_measured(book, run_folders, models):
    rows = dlm.compare(run_folders["ar"], book, prompts=5, batch_sizes=(2,), device="cpu").results["rows"]
    text = book.read_text(encoding="utf-8")
    expected = models["ar"].bits_per_byte(text[(int(0.9 * len(text)) + len(text)) // 2 :])
    for row in rows.values():
        assert row["bits_per_byte"][0] == pytest.approx(expected, rel=1e-4) and row["megabytes"] != 0
    with pytest.raises(ValueError, match="no AR mode to compare with"):
        dlm.compare(run_folders["mdlm"], book)


KNOWN = {"trained_on_it": [True, True], "own_test_split": False, "positions": [1, 1]}


def results_of(right, seconds, **changes):
    rows = {
        label: {"accuracy": wilson_interval(n, 100), "seconds": [s] * 9, "bytes_per_second": 1 / s, "speedup": 1 / s}
        | {"rival": label in (TWIN, NGRAM)}
        for label, n, s in zip((TWIN, NGRAM, SPECULATIVE, DIFFUSION), right, seconds, strict=True)
    }
    baselines = {
        "the commonest answer": {"score": 0.02, "chrf": 10},
        "a copy of the prompt": {"score": 0.3, "chrf": 20},
    }
    results = {"rows": rows, "baselines": baselines, "measures": ["accuracy"], "judged_by": "exact match"}
    return results | {"twin_is_weaker": False, "from_scratch": True} | KNOWN | changes


@pytest.mark.parametrize(
    ("right", "seconds", "opening"),
    [
        ((95, 95, 94, 50), (1, 0.5, 0.2, 0.1), 'Use diffusion: "speculative" (94% right) runs at 2.50x'),
        ((45, 45, 45, 2), (1, 0.5, 0.2, 0.1), 'Use diffusion: "speculative" (45% right)'),
        ((95, 95, 90, 50), (1, 0.5, 0.2, 0.1), f'Use "{NGRAM}"'),
        ((10, 95, 9, 9), (1, 1, 0.1, 0.1), f'Use "{NGRAM}"'),
        ((95, 95, 95, 95), (1, 0.1, 0.2, 0.3), "Diffusion is slower"),
        ((5, 5, 5, 90), (1, 1, 1, 2), "Use diffusion, for its quality"),
        ((34, 34, 30, 2), (1, 1, 0.1, 0.1), "Neither model learned"),
    ],
)
def test_the_verdict(right, seconds, opening):
    assert verdict(results_of(right, seconds)).startswith(opening)
    assert not verdict(results_of(right, seconds, twin_is_weaker=True)).startswith("Use diffusion")


def test_a_drafter_that_beats_its_own_model_is_a_sign_of_too_little_training():
    results = results_of((40, 40, 40, 90), (1, 1, 1, 0.1), epochs=0.25, minutes=20)
    assert "undertrained" not in verdict(results)
    results["rows"][DIFFUSION] |= {"drafter": True, "bound": True}
    assert verdict(results).startswith("None yet") and "undertrained. It saw 25% of the pairs" in verdict(results)
    after_epochs = verdict(results | {"epochs": 3})
    assert after_epochs.startswith("Use diffusion") and "probably undertrained" in after_epochs


def test_with_no_exact_answers_the_verdict_goes_by_overlap_and_else_says_what_to_try():
    results = results_of((0, 0, 0, 0), (1, 0.5, 0.2, 0.1), measures=["accuracy", "chrf"])
    for overlaps, opening in (((50, 50, 49, 40), 'Use diffusion: "speculative"'), ((21, 21, 21, 9), "Neither model")):
        for row, overlap in zip(results["rows"].values(), overlaps, strict=True):
            row["chrf"] = (overlap, overlap - 2, overlap + 2)
        assert verdict(results).startswith(opening)
    assert "a copy of the prompt chrF 20.0" in verdict(results) and "more minutes" in verdict(results)
    assert "pretrained=" in verdict(results) and "pretrained=" not in verdict(results | {"from_scratch": False})


def test_a_repeated_test_prompt_counts_once():
    once, thrice = (HeldOut.of(SplitData(dlm.Data(ROWS * times), 0.1), 0) for times in (1, 3))
    assert sorted(once.pairs) == sorted(thrice.pairs) and thrice.repeats == 2 * len(once.pairs)


def test_a_run_cannot_be_saved_among_its_data(tmp_path):
    with pytest.raises(ValueError, match="inside the data's folder"):
        dlm.train(tmp_path, out=tmp_path / "run")


def test_a_files_name_stays_text():
    assert escape_markdown("<b>$x$_1.csv") == r"\<b\>\$x\$\_1.csv"


def test_every_contestant_is_tuned_on_the_same_validation_prompts_and_then_raced_so(twins, monkeypatch):
    file, folder, _, _ = twins
    tuned_on = []

    def first(grid, entry, prompts, *_):
        tuned_on.append(tuple(prompts))
        return grid[0]

    monkeypatch.setattr("dlm_helpers.measure.lineup.fastest", first)
    rows = dlm.compare(folder, file, prompts=10, batch_sizes=(), memory=False).results["rows"]
    (prompts,) = set(tuned_on)
    assert len(tuned_on) == 5 and {split_of_text(prompt, 0.1) for prompt in prompts} == {"validation"}
    assert rows[SPECULATIVE]["settings"] == {"draft_length": 2} and rows[SPECULATIVE]["tokens_per_pass"] <= 1.5


def test_tuning_does_not_buy_speed_with_quality():
    def entry(right, seconds):
        return lambda prompt, seed: SimpleNamespace(text=right, tokens=[1], seconds=seconds)

    grid = [{"right": 1, "seconds": 3}, {"right": 1, "seconds": 2}, {"right": 0.9, "seconds": 1}]
    assert fastest(grid, entry, ["a"], 0, {}, quality=lambda outputs: outputs[0].text) == grid[1]
    assert fastest(grid, entry, ["a"], 0, {}) == grid[2]


QUICK = {"prompts": 10, "batch_sizes": (), "memory": False, "decoders": ["diffusion"]}


def test_a_numeric_score_is_averaged_and_not_taken_for_right(twins):
    file, folder, _, _ = twins
    report = dlm.compare(folder, file, check=lambda prompt, expected, answer: np.float32(0.25), **QUICK)
    assert list(report.results["rows"]) == [TWIN, DIFFUSION] and report.verdict.startswith("Neither model learned")
    assert all(row["score"] == (0.25, 0.25, 0.25) and "accuracy" not in row for row in report.results["rows"].values())
    with pytest.raises(ValueError, match="must be finite"):
        dlm.compare(folder, file, check=lambda *_: float("nan"), **QUICK)


def test_any_of_a_prompts_references_is_right_and_every_answer_is_kept(twins):
    _, folder, _, _ = twins
    test = [{"Question": f"{n} dog", "Answer": answer} for answer in ("woof", SOUNDS["dog"]) for n in range(900, 906)]
    test.append({"Question": "907 dog", "Answer": "that one barks"})
    report = dlm.compare(folder, dlm.Data(ROWS, test=test), **QUICK)
    ours = {each["prompt"]: each for each in report.predictions if each["decoder"] == TWIN}
    assert len(report.predictions) == 14 and report.results["rows"][TWIN]["accuracy"][0] == 6 / 7
    assert (ours["900 dog"]["expected"], ours["900 dog"]["score"]) == (["woof", SOUNDS["dog"]], True)
    assert ours["907 dog"]["chrf"] == pytest.approx(sacrebleu.corpus_chrf([SOUNDS["dog"]], [["that one barks"]]).score)
    assert report.results["baselines"]["a copy of the prompt"]["score"] == 0


def test_a_model_remembers_the_columns_that_were_named(tmp_path):
    rows = [{"fr": row["Question"], "en": row["Answer"]} for row in ROWS]
    dlm.train(dlm.Data(rows, prompt="fr", answer="en"), steps=1, out=tmp_path, **SMALL)
    assert dlm.compare(tmp_path, rows, **QUICK).results["trained_on_it"] == [True]


def test_predictions_open_as_text_in_a_spreadsheet_and_replace_only_their_own_kind(tmp_path):
    texts = ["=1+1", "+a", " -b", "@c", "\tx", 'é, "猫"\nb']
    each = dict.fromkeys(COLUMNS, -1.5) | {"expected": ["=a"]}
    report = Comparison({}, [each | {"answer": text} for text in texts])
    for _ in range(2):
        report.save_predictions(path := tmp_path / "answers.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["answer"] for row in rows] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert (rows[0]["score"], rows[0]["expected"]) == ("-1.5", '["=a"]')
    path.write_text("prompt,answer\n")
    with pytest.raises(FileExistsError, match="not a file of predictions"):
        report.save_predictions(path)


def test_results_are_saved_even_if_they_cannot_be_printed(twins, tmp_path, monkeypatch):
    file, folder, _, _ = twins
    monkeypatch.setattr("dlm_helpers.measure.comparison.peak_alone", lambda *_, **request: 1.0)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    arguments = ["--model", folder, "--data", file, "--prompts", 5, "--decoders", "diffusion", "--out", tmp_path]
    assert main(["bench", *map(str, arguments)]) == 0
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".csv", ".json"]


def test_in_a_notebook_a_report_is_its_tables_and_a_plot(twins, book, run_folders, monkeypatch):
    shown = []
    monkeypatch.setattr("dlm_helpers.display.plots.display", lambda bundle, raw: shown.append(bundle))
    for report in (dlm.compare(twins[1], twins[0], **QUICK), dlm.compare(run_folders["joint"], book, **QUICK)):
        report._ipython_display_()
        assert shown[-2]["text/markdown"] == str(report) and "image/png" in shown[-1]


def test_a_tick_between_whole_percentages_is_not_rounded(twins):
    axes = plot_comparison(dlm.compare(twins[1], twins[0], **QUICK)).axes[0]
    axes.set(ylim=(0, 0.2), yticks=[0.025, 0.05, 0.125])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["2.5%", "5.0%", "12.5%"]


def test_rows_left_out_are_reported_once_until_the_data_changes(capsys):
    data = dlm.Data(rows := [*ROWS, {"Question": "", "Answer": ""}])
    for expected in (1, 0):
        SplitData(data, 0.1)
        assert capsys.readouterr().err.count("Left out") == expected
    rows.append(rows[-1])
    SplitData(data, 0.1)
    assert ": 2." in capsys.readouterr().err


def test_a_verdict_on_mostly_wrong_answers_or_on_other_data_says_so():
    right, seconds = (45, 45, 45, 2), (1, 0.5, 0.2, 0.1)
    assert "most answers are not counted as right" in verdict(results_of(right, seconds))
    assert "Check that no model" in verdict(results_of(right, seconds, trained_on_it=[False, False]))
    assert "Check that no model" not in verdict(results_of(right, seconds))


def test_a_model_is_never_tested_on_a_share_of_what_it_trained_on(tmp_path):
    dlm.train(dlm.Data(ROWS[:400], test=ROWS[400:]), steps=1, out=tmp_path, **SMALL)
    with pytest.raises(ValueError, match="a test split of its own"):
        dlm.compare(tmp_path, ROWS[:400], **QUICK)


def test_a_model_of_the_first_reader_is_tested_on_what_that_held_out(twins):
    _, folder, _, _ = twins
    record = (model := dlm.load(folder, "cpu")).training["data"]
    del record["columns"], record["reader"]
    report = dlm.compare(model, {"train": ROWS, "test": ROWS[:60]}, **QUICK)
    assert {split_of_text(each["prompt"], 0.1) for each in report.predictions} == {"test"}


def test_a_checker_that_forgets_to_return_is_named(twins):
    with pytest.raises(ValueError, match="check gives None"):
        dlm.compare(twins[1], twins[0], check=lambda *_: None, **QUICK)
