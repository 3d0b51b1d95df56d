"""A drafter that writes whole answers, for a model that was trained on one job."""

import csv
import itertools
import json
import warnings
from collections import Counter

import pytest
import torch
from drafting import scored_in_training

import dlm_helpers as dlm
from dlm_helpers.cli import main
from dlm_helpers.decoding.protocols import DraftPlan
from dlm_helpers.drafter.distillation import stacked, trace_reference
from dlm_helpers.drafter.lookup import Respeller
from dlm_helpers.drafter.runner import without_opening
from dlm_helpers.measure.lineup import OWN_NGRAM_TREE

ANIMALS = "cat dog fox owl hen bee ant elk yak ram".split()
PLACES = "barn pond hill wood yard cave lake farm".split()
PAIRS = [
    {"prompt": f"{verb} the {animal} to the {place}", "answer": json.dumps({"who": animal, "where": place})}
    for verb, animal, place in itertools.product(("send", "lead", "take", "walk"), ANIMALS, PLACES)
]
PROMPTS = [pair["prompt"] for pair in PAIRS[::41]]
QUIET = {"progress": False, "device": "cpu"}
SMALL = {"width": 64, "layers": 1, **QUIET}
TREE = dlm.DraftTree(token_cost=0.01)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    dlm.train(PAIRS, objective="ar", size="micro", context=64, steps=250, out=folder / "model", **QUIET)
    dlm.train_drafter(folder / "model", PAIRS, steps=120, out=folder / "drafter", **SMALL)
    return folder


def drafted(job, dtype="float32"):
    return dlm.load(job / "model", "cpu", drafter=job / "drafter", dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_pass_of_the_model_reads_the_prompt_and_verifies_the_answer(job, dtype):
    model = drafted(job, dtype)
    plain = [model.generate(prompt, decoder="autoregressive").tokens for prompt in PROMPTS]
    for decoder in (TREE, "speculative", model.decoder(TREE, block_size=1)):
        outputs = model.generate(PROMPTS, decoder=decoder)
        assert [out.tokens for out in outputs] == plain
        assert min(out.passes for out in outputs) == 1
    assert [len(model.generate(PROMPTS[0], budget).tokens) for budget in (1, 2, 5)] == [1, 2, 5]


@pytest.mark.parametrize("decoder", [TREE, "speculative"])
@pytest.mark.parametrize(
    "options",
    [{"stop": "where"}, {"repetition_penalty": 50.0}, {"schema": {"type": "array", "items": {"enum": ["cat", 7]}}}],
)
def test_stop_strings_penalties_and_schemas_give_the_ar_text(job, decoder, options):
    model = drafted(job)
    with warnings.catch_warnings(action="ignore"):
        ours, plain = (model.generate(PROMPTS, decoder=name, **options) for name in (decoder, "autoregressive"))
    assert [out.text for out in ours] == [out.text for out in plain] != [out.text for out in model.generate(PROMPTS)]


@pytest.mark.parametrize("decoder", [TREE, "speculative"])
def test_sampling_keeps_the_models_distribution(job, decoder):
    model = drafted(job)
    plain, ours = (
        Counter(out.text for out in model.generate([PROMPTS[0]] * 400, 5, temperature=1.8, seed=seed, decoder=name))
        for seed, name in enumerate(("autoregressive", decoder))
    )
    assert len(plain) > 4
    for text, count in plain.most_common(4):
        assert abs(ours[text] - count) < 4 * (2 * count) ** 0.5


def test_its_cached_passes_forecast_what_training_scores(job):
    model = drafted(job)
    prompt, answer = model.encode_prompt(PAIRS[3]["prompt"]), model.tokenizer.encode(PAIRS[3]["answer"])
    traces = stacked([trace_reference(prompt, answer, model.tokenizer, 16)], multiple=1)
    first = len(without_opening(prompt, model.tokenizer)) - 2
    whole = scored_in_training(model.drafter, model.tokenizer, traces, [first + known for known in (0, 5, 2)])
    session = model.runner.open_drafting([prompt], 64)
    for scored, known in zip(whole, (0, 5, 2), strict=True):  # the last goes back, as after a rejection
        block = session.rows[0].denoise(answer[:known], 16)
        written = [column for column, token in enumerate(block.tokens) if token >= 0]
        tokens = [block.tokens[column] for column in written]
        torch.testing.assert_close(torch.tensor(block.marginals[:, written]), scored[:, tokens], atol=1e-4, rtol=0)


def test_onnx_runtime_forecasts_what_pytorch_does(job):
    forecasts = []
    for dtype in ("float32", "int8"):
        model = drafted(job, dtype)
        answer = model.tokenizer.encode(PAIRS[3]["answer"])
        session = model.runner.open_drafting([model.encode_prompt(PAIRS[3]["prompt"])], 64)
        forecasts.append([session.forecast(0, answer[:known], DraftPlan(children=4))(()) for known in range(8)])
    for exact, rounded in zip(*forecasts, strict=True):
        best = max(exact, key=exact.get)
        assert rounded[best] == pytest.approx(exact[best], abs=0.05)


def test_the_pointer_is_offered_each_word_in_its_other_spelling(job):
    tokenizer = drafted(job).tokenizer
    sources = Respeller(tokenizer).sources(tokenizer.encode("send the cat, owl"))
    words = itertools.groupby(sources, key=lambda source: source.position)
    assert [tokenizer.decode([source.token for source in word]) for _, word in words] == [" send", "the", "cat", "owl"]


def test_an_answers_history_shows_the_drafters_passes_before_the_models(job):
    out = drafted(job).generate(PROMPTS[0], decoder=TREE)
    assert len(out.history) > len(out.drafts) == out.passes and out.history[0].settled == 0


def test_minutes_cover_all_the_work(job, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: float(next(ticks)))  # a second at every reading
    dlm.train_drafter(job / "model", PAIRS, minutes=1.5, out=tmp_path / "run", **SMALL)
    assert 60 < next(ticks) < 110
    with pytest.raises(ValueError, match="too few: loading the model and the data took"):
        dlm.train_drafter(job / "model", PAIRS, minutes=0.01, out=tmp_path / "short", **SMALL)


def test_it_trains_on_the_training_split_alone(job):
    trained = json.loads((job / "drafter" / "drafter.json").read_text())["training"]
    assert 0.7 * len(PAIRS) < trained["references"] < 0.96 * len(PAIRS)


def test_compare_races_it_against_ngrams_in_the_same_tree(job):
    rows = dlm.compare(job / "model", PAIRS, drafter=job / "drafter", prompts=5, batch_sizes=(), memory=False).results[
        "rows"
    ]
    verified, alone, control = rows["speculative, in a tree"], rows["diffusion alone"], rows[OWN_NGRAM_TREE]
    assert verified["drafter"] and alone["drafter"] and control["rival"] and "bits_per_byte" not in alone
    assert verified["accuracy"] == control["accuracy"]


def test_a_jobs_model_needs_its_data_and_the_command_takes_a_table(job, tmp_path, capsys):
    with pytest.raises(ValueError, match="trained for one job, so give its data"):
        dlm.train_drafter(job / "model", out=tmp_path / "none", **SMALL)
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "answer"), *(pair.values() for pair in PAIRS)])
    arguments = [str(job / "model"), str(tmp_path / "pairs.csv"), "--steps", "2", "--out", str(tmp_path / "run")]
    assert main(["drafter", *arguments]) == 0
    assert "with a drafter" in capsys.readouterr().out
