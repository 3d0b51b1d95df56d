"""`effort`, `revise` and `infill` on the model that users hold."""

import warnings

import pytest
from helpers import KINDS

import dlm_helpers as dlm
from dlm_helpers.measure import accuracy

EFFORTS = ("instant", "low", "medium", "high")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "ar"])
def test_effort_works_on_every_kind_of_diffusion_model(models, kind):
    with warnings.catch_warnings(action="error"):
        instant, low, medium, high = (models[kind].generate("the cat", 16, effort=effort).passes for effort in EFFORTS)
    assert instant < min(low, medium) and 3 * instant <= high


@pytest.mark.parametrize(("kind", "decoder"), [("ar", None), ("joint", "speculative"), ("joint", dlm.Diffusion())])
def test_an_effort_that_can_change_nothing_says_so(models, kind, decoder):
    with pytest.warns(dlm.EffortWarning, match="changes nothing") as caught:
        out = models[kind].generate("the", 8, decoder=decoder, effort="instant")
    assert out.tokens == models[kind].generate("the", 8, decoder=decoder).tokens and caught[0].filename == __file__


@pytest.mark.parametrize("name", ["sudoku", "arithmetic"])
def test_on_the_shipped_tasks_effort_buys_accuracy_with_passes(name):
    model = dlm.load(name, "cpu")
    examples = model.task.examples(30, "validation", seed=7)
    instant, high = ([model.generate(example.prompt, effort=effort) for example in examples] for effort in EFFORTS[::3])
    low_score, high_score = (accuracy(model.task, examples, [out.text for out in outs])[0] for outs in (instant, high))
    assert low_score < 0.5 and high_score > 0.75
    assert 4 * sum(out.passes for out in instant) <= sum(out.passes for out in high)
    assert model.generate(examples[0].prompt).passes == high[0].passes


@pytest.mark.parametrize("name", ["arithmetic", "story"])
def test_a_model_that_reveals_in_order_leaves_no_gaps_and_can_still_edit(name):
    model = dlm.load(name, "cpu")
    examples = model.task.examples(20, "validation")
    prompts = [example.prompt for example in examples]
    options = {"temperature": model.task.temperature, "seed": 0}
    outputs = model.generate(prompts, decoder="diffusion", **options)
    assert {token for out in outputs for draft in out.drafts for token in draft.pending} <= {model.tokenizer.mask_id}
    assert accuracy(model.task, examples, [out.text for out in outputs])[0] >= 0.85
    edited = model.generate(prompts, decoder="editing", **options)
    assert accuracy(model.task, examples, [out.text for out in edited])[0] >= 0.85


def test_the_twin_writes_the_working_that_the_effort_asks_for():
    twin = dlm.load("arithmetic-ar", "cpu")
    (example,) = twin.task.examples(1, "validation")
    with warnings.catch_warnings(action="error"):
        texts = [twin.generate(example.prompt, effort=effort).text for effort in EFFORTS]
    assert [text.count("=") for text in texts] == [working.count("=") for working in example.workings]


def test_revise_mends_a_program_and_fills_its_gaps(programs):
    examples = programs.task.examples(10, "validation")
    prompts, answers = ([getattr(example, name) for example in examples] for name in ("prompt", "answer"))
    for old, new in (("return", "def"), (" return", "░"), ("", "")):
        drafts = [answer.replace(old, new) for answer in answers]
        assert sum(out.text == right for out, right in zip(programs.revise(prompts, drafts), answers, strict=True)) >= 9


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("mdlm", {"prompt": "a", "draft": "cat"}, "wrong_tokens above 0"),
        ("joint-editor", {"prompt": "a", "draft": ""}, "draft is empty"),
        ("joint-editor", {"prompt": "a", "draft": None}, "must be a string"),
        ("joint-editor", {"prompt": "a", "draft": [10**6]}, "token ids"),
        ("joint-editor", {"prompt": ["a", "b"], "draft": "ab"}, "as many drafts"),
        ("joint-editor", {"prompt": "a", "draft": " cat" * 50}, "exceed the context"),
        ("joint-editor", {"prompt": "a", "draft": "cat", "decoder": "speculative"}, "cannot start from a draft"),
    ],
)
def test_a_bad_revision_is_named(models, kind, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        models[kind].revise(**arguments)


def test_infill_reads_both_sides_and_chooses_the_length():
    model = dlm.load("python-mdlm", "cpu")
    assert model.infill("    if not", "(name, str):\n        raise TypeError", 6).text == " isinstance"
    assert model.infill("try:\n    import os\n", " ImportError:\n    pass\n", 6).text.strip() == "except"


@pytest.mark.parametrize("kind", ["mdlm", "sedd", "uniform"])
def test_infill_counts_every_pass_and_keeps_to_its_lengths(models, kind):
    calls = []
    with models[kind].network.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        out = models[kind].infill("the cat", " stone", 5, min_new_tokens=3)
    assert 3 <= len(out.tokens) <= 5 and out.passes == len(calls)


def test_a_model_that_cannot_infill_names_one_that_can(models):
    with pytest.raises(ValueError, match="python-mdlm"):
        models["block"].infill("a", "b")
    with pytest.raises(ValueError, match="exceed the context of 48"):
        models["mdlm"].infill("a", " cat" * 40, 16)
