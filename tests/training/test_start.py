"""Continuing from a model of ours, and the batch that a twin gets."""

import pytest
import torch
from helpers import KINDS, TINY

import dlm_helpers as dlm
from dlm_helpers.training.defaults import twin_recipe

STILL = {"steps": 1, "learning_rate": 1e-9, "progress": False, "device": "cpu"}
PAIRS = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(200)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_starts_from_the_weights_tokenizer_and_objective_of_any_kind(kind, run_folders, models, tmp_path):
    model = dlm.train(PAIRS, start=run_folders[kind], out=tmp_path, **STILL)
    torch.testing.assert_close(model.network.state_dict(), models[kind].network.state_dict())
    assert model.tokenizer.to_json() == models[kind].tokenizer.to_json() and model.decoders == models[kind].decoders
    assert str(run_folders[kind].parent) not in (tmp_path / "config.json").read_text()


def test_a_shipped_model_goes_on_with_its_task_or_leaves_it_for_new_data(programs, tmp_path):
    same = dlm.train(start="programs", batch_size=2, out=tmp_path / "same", **STILL)
    new = dlm.train(PAIRS, start="programs", objective="ar", out=tmp_path / "new", **STILL)
    prompt = programs.example_prompts(1)[0]
    assert same.generate(prompt).text == programs.generate(prompt).text
    assert (same.task.name, new.task, new.recipe.wrong_tokens) == ("programs", None, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": "nano"}, "has size='tiny'"), ({"objective": "sedd"}, "time input"), ({"lora": 2}, "needs pretrained")],
)
def test_what_the_weights_fix_cannot_change(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dlm.train(PAIRS, start="programs", out=tmp_path, **settings, **STILL)


def test_against_the_clock_a_twin_takes_larger_batches_and_not_more_steps(tmp_path):
    record = {"positions": 10 * 8 * (16 + 64), "steps": 10}
    assert twin_recipe(dlm.Recipe(minutes=1), record, None).batch_size == 40
    assert twin_recipe(dlm.Recipe(steps=10), record, None).batch_size == 8
    dlm.train(PAIRS, objective="ar", steps=1, out=tmp_path, **TINY)
    assert twin_recipe(dlm.Recipe(minutes=1), record, tmp_path).batch_size == TINY["batch_size"]
