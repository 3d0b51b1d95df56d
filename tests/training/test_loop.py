import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from helpers import KINDS, PROSE, TINY, random_network, run_python

import dlm_helpers as dlm
from dlm_helpers.common import files
from dlm_helpers.diffusion.objectives import ar_loss
from dlm_helpers.training.objectives import OBJECTIVES
from dlm_helpers.training.optimizer import Muon
from dlm_helpers.training.sources import training_data
from dlm_helpers.training.trainer import ModelTrainer

# Dies just before its nth replacement of the named file, as a kill in the middle of a save would.
KILLED = """
import json, os, sys, dlm_helpers as dlm
book, out, name, survive, settings = sys.argv[1:]
replace, seen = os.replace, []
def dying(source, target):
    if target.name == name and (seen.append(1) or len(seen) > int(survive)):
        os.truncate(source, 10)
        os._exit(9)
    replace(source, target)
os.replace = dying
dlm.train(book, out=out, **json.loads(settings))
"""


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.network.parameters(), second.network.parameters(), strict=True))


@pytest.mark.parametrize("objective", KINDS)
def test_each_objective_learns(models, objective):
    curve = models[objective].training["curve"]
    assert [point["step"] for point in curve] == list(range(4, 41, 4))
    assert curve[-1]["bits_per_byte"] < (0.9 if objective in ("sedd", "uniform") else 0.7) * curve[0]["bits_per_byte"]


@pytest.mark.parametrize(
    ("objective", "name"), [("ar", "resume.safetensors"), ("mdlm", "model.safetensors"), ("joint", "config.json")]
)
def test_killed_during_a_save_it_loads_and_resumes_exactly(book, models, run_folders, tmp_path, objective, name):
    settings = {"objective": objective, "steps": 40, **TINY}
    assert run_python(KILLED, book, tmp_path, name, 5, json.dumps(settings), check=False).returncode == 9
    halfway = dlm.load(tmp_path).training
    assert (halfway["steps"], halfway["finished"]) == (20, False)
    resumed = dlm.train(book, out=tmp_path, **settings)
    assert same_weights(resumed, models[objective]) and resumed.training["curve"][:5] == halfway["curve"]
    ours, theirs = (
        files.read_tensors(folder / "resume.safetensors")[0] for folder in (tmp_path, run_folders[objective])
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_nan_mid_run_leaves_the_last_good_checkpoint(book, models, tmp_path, monkeypatch):
    steps = []

    def failing(*arguments):
        return ar_loss(*arguments) * (steps.append(1) or (math.nan if len(steps) > 22 else 1))

    monkeypatch.setitem(OBJECTIVES, "ar", replace(OBJECTIVES["ar"], loss=failing))
    with pytest.raises(FloatingPointError, match="step 23"):
        dlm.train(book, objective="ar", steps=40, out=tmp_path, **TINY)
    assert dlm.load(tmp_path).training["steps"] == 20
    monkeypatch.undo()
    assert same_weights(dlm.train(book, objective="ar", steps=40, out=tmp_path, **TINY), models["ar"])


def test_the_same_call_twice_gives_the_same_model_and_another_seed_does_not(book, models, tmp_path):
    state = torch.get_rng_state()
    for _ in range(2):
        assert same_weights(dlm.train(book, steps=40, out=tmp_path, **TINY), models["joint"])
    assert not same_weights(dlm.train(book, steps=40, seed=1, out=tmp_path, overwrite=True, **TINY), models["joint"])
    assert torch.equal(state, torch.get_rng_state())


def test_another_run_is_never_continued_or_overwritten(book, run_folders, tmp_path):
    out = shutil.copytree(run_folders["joint"], tmp_path / "run")
    (other := tmp_path / "other.txt").write_text(PROSE + "more", encoding="utf-8")
    stored = (out / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="steps was 40 and is now 50"):
        dlm.train(book, steps=50, out=out, **TINY)
    with pytest.raises(ValueError, match="data's hash"):
        dlm.train(other, steps=40, out=out, **TINY)
    with FileLock(out / ".lock"), pytest.raises(FileExistsError, match="another process"):
        dlm.train(book, steps=40, out=out, overwrite=True, **TINY)
    (out / "resume.safetensors").unlink()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dlm.train(book, steps=40, out=out, **TINY)
    assert (out / "model.safetensors").read_bytes() == stored


def test_a_run_that_overfits_keeps_its_best_weights(tmp_path):
    (book := tmp_path / "short.txt").write_text(PROSE[:1200], encoding="utf-8")
    model = dlm.train(book, objective="ar", steps=150, out=tmp_path / "run", **TINY)
    curve = [point["bits_per_byte"] for point in model.training["curve"]]
    assert curve[-1] > 1.1 * min(curve)
    assert model.bits_per_byte(PROSE[1080:1140]) == pytest.approx(min(curve), rel=0.01)


def test_minutes_and_default_folders(book, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert dlm.train(book, minutes=0.001, **TINY).training["finished"]
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": "gan"}, "objective must be one of"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 1.5}, "steps must be"),
        ({"minutes": -1}, "minutes must be"),
        ({"steps": 5, "minutes": 1}, "either steps or minutes"),
        ({"size": "huge"}, "size must be"),
        ({"epochs": 3}, "no setting 'epochs'"),
        ({"schedule": "cosine"}, "only, not to"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(book, tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        dlm.train(book, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_task_batch_scores_the_answer_and_its_end_token_alone():
    data = training_data(dlm.RECIPES["programs"])
    batch, tokenizer = data.batch(9), data.tokenizer
    for x0, scored in zip(batch.x0, batch.scored, strict=True):
        answer = x0[scored].tolist()
        assert tokenizer.decode(answer).startswith("def ") and answer.index(tokenizer.end_id) == len(answer) - 1
        assert x0[scored.int().argmax() - 1] == tokenizer.reply_id
    assert not torch.equal(data.batch(1).x0[0, :20], batch.x0[0, :20]) and torch.equal(data.batch(9).x0, batch.x0)


@pytest.mark.parametrize("objective", ["mdlm", "block"])
def test_the_number_of_masks_does_not_give_away_a_task_answers_length(objective):
    data = training_data(dlm.Recipe(task="programs", objective=objective, steps=1, block_size=4))
    batches = [data.batch(step) for step in range(8)]
    ends = torch.cat([((batch.x0 == batch.end_id) & batch.scored).sum(1) for batch in batches])
    assert ends.min() >= 1 and len(ends.unique()) > 3
    assert objective == "mdlm" or all((batch.present.sum(1) % 4 == 0).all() for batch in batches)


def test_muon_agrees_with_pytorchs():
    ours, theirs = (list(random_network().layers[0].requires_grad_().parameters()) for _ in range(2))
    ours, theirs = ([weight for weight in weights if weight.ndim == 2] for weights in (ours, theirs))
    optimizers = Muon(ours, 0.1, 0.1, torch.float32), torch.optim.Muon(theirs, 0.1, 0.1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn(mine.shape, generator=generator)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)


def test_opening_steps_read_twice_the_rows_cut_short_and_teach_the_ar_mode_first():
    recipe = replace(dlm.RECIPES["apps"], opening_steps=5, batch_size=2)
    trainer = ModelTrainer(recipe, torch.device("cpu"))
    opening, whole = trainer.data.batch(4), trainer.data.batch(5)
    assert opening.scored.sum(1).tolist() == [56] * 4 and len(whole.x0) == 2 and whole.scored.sum(1).min() > 300
    assert not (opening.x0[opening.scored] == opening.end_id).any()
    noisy, progress = [], trainer.state.progress
    for step in range(6):
        before, (rows, length) = progress.positions, trainer.data.batch(step).x0.shape
        trainer.step()
        noisy.append((progress.positions - before) // rows - length)
    assert noisy == [0, 0, 64, 64, 64, 32 * recipe.blocks]
    with pytest.raises(ValueError, match="opening_steps applies only to a task"):
        dlm.Recipe(steps=10, opening_steps=5)


def test_opening_a_finished_run_on_another_machine_keeps_its_record(book, tmp_path, monkeypatch):
    trained_on = dlm.train(book, steps=2, out=tmp_path, **TINY).training["hardware"]
    monkeypatch.setattr("dlm_helpers.common.devices.processor_name", lambda: "another")
    assert dlm.train(book, steps=2, out=tmp_path, **TINY).training["hardware"] == trained_on
